"""`gpuwatch --ssh HOST`: the view, or what stands in for it, of other machines."""

import contextlib
import time
from argparse import Namespace
from pathlib import Path

from gpuwatch_tui.commands import display, view
from gpuwatch_tui.diagnosis.verdict import Verdict, judge_now
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import snapshot
from gpuwatch_tui.outputs.alerts import Alerts
from gpuwatch_tui.outputs.printing import print_json, print_lines
from gpuwatch_tui.remote.copies import Mirror
from gpuwatch_tui.remote.fleet import Fleet
from gpuwatch_tui.remote.host import Host
from gpuwatch_tui.remote.watcher import RemoteWatcher
from gpuwatch_tui.sources.catalog import Entry
from gpuwatch_tui.sources.jobs import Jobs

_LOOK_PERIOD_S = 0.5

Judged = list[tuple[Run, Verdict]]


def run(arguments: Namespace) -> int:
    if getattr(arguments, "wandb", None) is not None:
        raise UsageError("--wandb does not go with --ssh: run `gpuwatch sync` on the host")
    if arguments.on_alert is not None and not arguments.plain:
        raise UsageError("--on-alert goes with --plain")
    if arguments.json and not arguments.once:
        raise UsageError("--json goes with --once")
    path = "gpuwatch" if arguments.remote_path is None else arguments.remote_path
    shown = display.chosen(arguments)
    with contextlib.closing(Fleet(arguments.ssh, path)) as fleet:
        for host in fleet.hosts:
            host.machine.chosen = shown.gpus
        fleet.connect()
        folder = fleet.find(arguments.run) if arguments.run else None
        if arguments.once:
            return _print_once(fleet, folder, arguments.json)
        if arguments.plain or not view.has_terminal():
            return _follow(fleet, folder, arguments.on_alert, shown.print_period_s)
        return view.show(RemoteWatcher(fleet, folder), shown, on_hang_up=fleet.close)


def _load(fleet: Fleet, folder: Path) -> Mirror:
    mirror = fleet.follow(folder, onward=True)
    fleet.wait_until(lambda: mirror.is_whole or mirror.error is not None)
    mirror.poll()
    return mirror


def _print_once(fleet: Fleet, folder: Path | None, as_json: bool) -> int:
    fleet.wait_until(fleet.has_answered)
    running = [entry.folder for entry in fleet.entries() if entry.state == "running"]
    mirrors = [_load(fleet, each) for each in ([folder] if folder else running)]
    with fleet.lock:
        shown: dict[Host, Judged] = {host: [] for host in fleet.hosts}
        for mirror in (mirror for mirror in mirrors if mirror.run.ranks):
            shown[fleet.host_of(mirror.folder)].append((mirror.run, judge_now(mirror.run)))
        if as_json:
            each = [
                snapshot.as_object(h.machine, runs) | {"ssh": h.name} for h, runs in shown.items()
            ]
            print_json(each[0] if len(each) == 1 else {"hosts": each})
            return 0
        for number, (host, runs) in enumerate(shown.items()):
            title = [""] * bool(number) + [f"── {host.name} ──"] * (len(shown) > 1)
            print_lines([*title, *snapshot.lines(host.machine, runs)])
    return 0


class _Log:
    """The lines and alerts of one host: of one run, or else of every job."""

    def __init__(
        self, fleet: Fleet, host: Host, folder: Path | None, on_alert: str | None, period_s: float
    ) -> None:
        self._period_s = period_s
        self.has_ended = False
        self._fleet = fleet
        self._host = host
        self._only = _load(fleet, folder) if folder else None
        self._jobs = Jobs(fleet.follow)
        self._judged: Judged = []
        self._alerts = Alerts(on_alert) if on_alert else None
        self._shown: object = None
        self._next_print = 0.0

    def look(self, entries: list[Entry]) -> None:
        host = self._host
        if host.error is not None:
            raise host.error
        if self._only is not None:
            self._only.poll()
        else:
            self._jobs.poll([e for e in entries if self._fleet.host_of(e.folder) is host])
        with self._fleet.lock:
            if (late := host.delay()) is not None:  # old figures are neither printed nor judged
                news: object = late.state
                lines = [f"{late}: {host.trouble}" if host.trouble else str(late)]
            else:
                lines = self._judge()
                news = [(r.id, r.state, [f.kind for f in v.findings[:1]]) for r, v in self._judged]
        if lines and (news != self._shown or time.monotonic() >= self._next_print):
            self._shown, self._next_print = news, time.monotonic() + self._period_s
            print_lines(f"{time.strftime('%H:%M:%S')} {host.name}  {line}" for line in lines)
        if self.has_ended and self._alerts is not None:
            self._alerts.wait()

    def _judge(self) -> list[str]:
        machine = self._host.machine
        if self._only is None:
            self._judged = list(self._jobs.judge().values())
        elif (job := self._only.run).ranks:
            self._judged = [(job, judge_now(job, self._judged[0][1] if self._judged else None))]
            self.has_ended = job.state != "running"
        else:
            self._judged = []
        if self._alerts is not None:
            self._alerts.check(machine, self._judged)
        lines = [snapshot.one_line(machine, *pair) for pair in self._judged]
        return lines if lines or self._jobs.is_loading else [snapshot.one_line(machine, None, None)]


def _follow(fleet: Fleet, folder: Path | None, on_alert: str | None, period_s: float) -> int:
    """Follows one run until it ends, or else every job until interrupted."""
    fleet.wait_until(fleet.has_answered)
    hosts = [fleet.host_of(folder)] if folder else fleet.hosts
    logs = [_Log(fleet, host, folder, on_alert, period_s) for host in hosts]
    while True:
        entries = fleet.entries()
        for log in logs:
            log.look(entries)
        if logs[0].has_ended:
            return 0
        time.sleep(_LOOK_PERIOD_S)
