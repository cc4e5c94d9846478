from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Case, Finding, timed
from gpuwatch_tui.model.window import Window


def check(case: Case) -> Finding | None:
    lost_s = restart_s(case.window)
    if not case.matters(lost_s) or not _restarts(case.window):
        return None
    restarts = units.count(_restarts(case.window), "time")
    workers = units.count(case.loader.num_workers, "worker") if case.loader else "workers"
    return case.finding(
        "worker_startup",
        f"Restarting the loader's workers takes {case.part(lost_s)} of the time",
        f"Set persistent_workers=True, to keep the {workers} between epochs.",
        lost_s=lost_s,
        phase="data",
        evidence=[
            timed(case, lost_s, "starting and stopping workers"),
            f"They started {'about ' * case.window.is_sampled}{restarts}.",
        ],
    )


def restart_s(window: Window) -> float:
    """The wait for an epoch's first batch, less the loading of it, which kept workers do too."""
    loading_s = sum(total.seconds for total in window.sites(["data"], in_worker=True))
    first_batches_s = _restarts(window) * loading_s / max(1, window.steps)
    return max(0.0, window.worker_start_s - first_batches_s)


def _restarts(window: Window) -> int:
    starts = window.process.steps.events.worker_starts
    before, now = starts.at(window.first.t_ns), starts.at(window.end_ns)
    return (now.step if now else 0) - (before.step if before else 0)
