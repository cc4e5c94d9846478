"""`gpuwatch --ssh HOST`: the view, or what stands in for it, of other machines."""

import contextlib
import time
from argparse import Namespace
from pathlib import Path

from gpuwatch_tui.commands import view
from gpuwatch_tui.diagnosis.verdict import Verdict, judge_now
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import snapshot
from gpuwatch_tui.outputs.alerts import Alerts
from gpuwatch_tui.outputs.printing import print_json, print_lines
from gpuwatch_tui.remote.copies import Mirror
from gpuwatch_tui.remote.fleet import Fleet, delay
from gpuwatch_tui.remote.host import Host
from gpuwatch_tui.remote.watcher import RemoteWatcher
from gpuwatch_tui.sources.jobs import Jobs

_LOOK_PERIOD_S = 0.5
_PRINT_PERIOD_S = 5.0

Judged = dict[Path, tuple[Run, Verdict]]


def run(arguments: Namespace) -> int:
    if getattr(arguments, "wandb", None) is not None:
        raise UsageError("--wandb does not go with --ssh: run `gpuwatch sync` on the host")
    if arguments.on_alert is not None and not arguments.plain:
        raise UsageError("--on-alert goes with --plain")
    if arguments.json and not arguments.once:
        raise UsageError("--json goes with --once")
    path = "gpuwatch" if arguments.remote_path is None else arguments.remote_path
    with contextlib.closing(Fleet(arguments.ssh, path)) as fleet:
        fleet.connect()
        folder = fleet.find(arguments.run) if arguments.run else None
        if arguments.once:
            return _print_once(fleet, folder, arguments.json)
        if arguments.plain or not view.has_terminal():
            return _follow(fleet, folder, arguments.on_alert)
        return view.show(RemoteWatcher(fleet, folder), on_hang_up=fleet.close)


def _on(host: Host, fleet: Fleet, judged: Judged) -> list[tuple[Run, Verdict]]:
    return [pair for folder, pair in judged.items() if fleet.host_of(folder) is host]


def _load(fleet: Fleet, folder: Path) -> Mirror:
    mirror = fleet.follow(folder)
    fleet.wait_until(lambda: mirror.polled_ns is not None or mirror.error is not None)
    mirror.poll()
    return mirror


def _print_once(fleet: Fleet, folder: Path | None, as_json: bool) -> int:
    fleet.wait_until(fleet.has_answered)
    running = [entry.folder for entry in fleet.entries() if entry.state == "running"]
    mirrors = [_load(fleet, each) for each in ([folder] if folder else running)]
    with fleet.lock:
        judged = {m.folder: (m.run, judge_now(m.run)) for m in mirrors if m.run.ranks}
        shown = [(host, _on(host, fleet, judged)) for host in fleet.hosts]
        if as_json:
            each = [snapshot.as_object(h.machine, runs) | {"ssh": h.name} for h, runs in shown]
            print_json(each[0] if len(each) == 1 else {"hosts": each})
            return 0
        for number, (host, runs) in enumerate(shown):
            title = [""] * bool(number) + [f"── {host.name} ──"] * (len(shown) > 1)
            print_lines([*title, *snapshot.lines(host.machine, runs)])
    return 0


def _follow(fleet: Fleet, folder: Path | None, on_alert: str | None) -> int:
    """Follows one run until it ends, or else every job until interrupted."""
    fleet.wait_until(fleet.has_answered)
    hosts = [fleet.host_of(folder)] if folder else fleet.hosts
    alerts = {host: Alerts(on_alert) for host in hosts} if on_alert else {}
    mirror = _load(fleet, folder) if folder else None
    jobs = Jobs(fleet.follow)
    judged: Judged = {}
    shown: object = None
    next_print = 0.0
    while True:
        if error := next((host.error for host in hosts if host.error), None):
            raise error
        if mirror is None:
            jobs.poll(fleet.entries())
        else:
            mirror.poll()
        with fleet.lock:
            if mirror is None:
                judged = jobs.judge()
            elif mirror.run.ranks:
                earlier = judged[mirror.folder][1] if judged else None
                judged = {mirror.folder: (mirror.run, judge_now(mirror.run, earlier))}
            for host, alert in alerts.items():
                alert.check(host.machine, _on(host, fleet, judged))
            lines = [
                f"{host.name}  {line}"
                for host in hosts
                for line in _lines(host, _on(host, fleet, judged), jobs.is_loading)
            ]
            states = [(r.id, r.state, [f.kind for f in v.findings[:1]]) for r, v in judged.values()]
        news = states, [(host.trouble is None, delay(host) is None) for host in hosts]
        if news != shown or time.monotonic() >= next_print:
            shown, next_print = news, time.monotonic() + _PRINT_PERIOD_S
            print_lines(f"{time.strftime('%H:%M:%S')} {line}" for line in lines)
        if mirror is not None and all(state != "running" for _, state, _ in states):
            for alert in alerts.values():
                alert.wait()
            return 0
        time.sleep(_LOOK_PERIOD_S)


def _lines(host: Host, runs: list[tuple[Run, Verdict]], is_loading: bool) -> list[str]:
    if (late := delay(host)) is not None:  # old figures are left out, but how a job ended is not
        ended = [snapshot.one_line(host.machine, r, v) for r, v in runs if r.state != "running"]
        return [*ended, f"{late}: {host.trouble}" if host.trouble else late]
    if runs:
        return [snapshot.one_line(host.machine, *pair) for pair in runs]
    return [] if is_loading else [snapshot.one_line(host.machine, None, None)]
