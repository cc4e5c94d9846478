"""`gpuwatch --plain`: a line for each job at intervals, for logs, pipes and poor terminals."""

import time
from pathlib import Path

from gpuwatch_tui.commands.display import Display
from gpuwatch_tui.diagnosis.verdict import Verdict, judge_now
from gpuwatch_tui.outputs import snapshot
from gpuwatch_tui.outputs.alerts import Alerts
from gpuwatch_tui.outputs.printing import print_lines
from gpuwatch_tui.sources.catalog import Catalog
from gpuwatch_tui.sources.follower import Follower
from gpuwatch_tui.sources.local import LocalSampler
from gpuwatch_tui.sources.sampling import DETAIL
from gpuwatch_tui.syncing import status
from gpuwatch_tui.syncing.live import LiveUploads

_LOOK_PERIOD_S = 0.5


def follow(
    catalog: Catalog,
    folder: Path | None,
    display: Display,
    on_alert: str | None = None,
    uploads: LiveUploads | None = None,
) -> int:
    """Follows one run until it ends, or else every job until interrupted."""
    local = LocalSampler()
    machine = local.snapshot()
    machine.chosen = display.gpus
    alerts = Alerts(on_alert) if on_alert else None
    followers = {folder: Follower(folder, onward=True, depth=DETAIL)} if folder else {}
    # A job that starts and dies between two looks must alert too; one that died before need not.
    done = {entry.folder for entry in catalog.entries() if entry.state != "running"}
    verdicts: dict[Path, Verdict] = {}
    shown: object = None
    next_print = 0.0
    links: set[str] = set()
    while True:
        for entry in () if folder else catalog.entries():
            if entry.folder not in done and entry.folder not in followers:
                followers[entry.folder] = Follower(entry.folder, depth=DETAIL)
        for follower in followers.values():
            follower.poll()
        runs = {path: f.run for path, f in followers.items() if f.run.ranks}
        verdicts = {path: judge_now(run, verdicts.get(path)) for path, run in runs.items()}
        judged = [(run, verdicts[path]) for path, run in runs.items()]
        if alerts is not None:
            alerts.check(machine, judged)
        news = [
            (run.id, run.state, [f.kind for f in verdict.findings[:1]]) for run, verdict in judged
        ]
        if news != shown or time.monotonic() >= next_print:
            shown, next_print = news, time.monotonic() + display.print_period_s
            lines = [snapshot.one_line(machine, *pair) for pair in judged]
            _print_stamped(lines or [snapshot.one_line(machine, None, None)])
        earlier_links, links = links, set(filter(None, map(status.own_link, runs.values())))
        _print_stamped(sorted(links - earlier_links))
        if uploads is not None:
            for path, run in runs.items():
                uploads.offer(path, run)
            uploads.retry()
            _print_stamped(uploads.news())
        for path, run in runs.items():
            if run.state != "running":
                followers.pop(path).close()
                done.add(path)
        if folder and not followers:
            if alerts is not None:
                alerts.wait()
            while uploads is not None and not uploads.wait(_LOOK_PERIOD_S):
                _print_stamped(uploads.news())
            return 0
        time.sleep(_LOOK_PERIOD_S)
        local.sample_host()
        local.sample_gpus()


def _print_stamped(lines: list[str]) -> None:
    clock = time.strftime("%H:%M:%S")
    print_lines(f"{clock} {line}" for line in lines)
