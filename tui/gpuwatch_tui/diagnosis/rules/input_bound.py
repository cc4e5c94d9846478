import math

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Case, Finding, at, culprit, sampled_lines, timed
from gpuwatch_tui.diagnosis.rules.worker_startup import restart_s
from gpuwatch_tui.model.window import SiteTotal

_MOST_WORKERS = 32


def check(case: Case) -> Finding | None:
    window, loader = case.window, case.loader
    lost_s = window.time_s["data"] - restart_s(window)
    if not case.matters(lost_s):
        return None
    workers = loader.num_workers if loader else 0
    # While the training thread waits on workers, its own line says nothing.
    totals = window.sites(["data"], in_worker=workers > 0)
    blame = culprit(totals)
    blocked = _blocked_share(case, totals, workers)
    evidence = [timed(case, lost_s, "waiting for batches")]
    evidence += sampled_lines(totals, "the workers' time" if workers else "the wait")
    if blocked is not None:
        evidence.append(
            f"Loading was blocked, not computing, {units.percent(blocked)} of its time."
        )
    if loader is not None:
        evidence.append(
            f"The loader of {loader.dataset}: batch_size={loader.batch_size}, "
            f"num_workers={loader.num_workers}, prefetch_factor={loader.prefetch_factor}."
        )
    return case.finding(
        "input_bound",
        f"Waiting for data {case.part(lost_s)} of the time{at(blame, totals)}",
        _advice(case, lost_s, blame, is_blocked=blocked is not None and blocked > 0.5),
        lost_s=lost_s,
        phase="data",
        blame=blame,
        evidence=evidence,
        estimated=window.last.data_sampled,
    )


def _blocked_share(case: Case, totals: list[SiteTotal], workers: int) -> float | None:
    loading_s = sum(total.seconds for total in totals)
    if not loading_s:
        return None
    # Waiting for a CPU is also time off it, but no sign of slow storage.
    queued_s = case.window.workers_queued_s if workers else case.window.queued_s
    return max(0.0, sum(total.off_cpu_s for total in totals) - queued_s) / loading_s


def _advice(case: Case, lost_s: float, blame: SiteTotal | None, is_blocked: bool) -> str:
    line = units.line_of(blame.site.place) if blame else "loading"
    if case.window.last.data_sampled and case.window.last.samples is not None:
        return "The prefetch thread cannot keep up: give its loader more workers."
    if case.loader is None:
        return "Fetch ahead of the loop, in a DataLoader with workers or in a thread."
    workers, idle = case.loader.num_workers, case.idle_cores
    working_s = max(case.window.seconds - lost_s, 1e-9)
    loading_s = workers * case.window.seconds if workers else lost_s
    enough = max(workers + 1, min(_MOST_WORKERS, math.ceil(1.2 * loading_s / working_s)))
    if is_blocked:
        return f"Raise num_workers from {workers} to {enough}: reads are blocked on storage."
    if idle is None:
        return f"Make {line} cheaper, or raise num_workers from {workers} if cores are idle."
    spare = int(idle + 0.35)
    if not spare:
        return f"No core is idle for more workers: make {line} cheaper, or cache it."
    cores = "1 core is" if spare == 1 else f"{spare} cores are"
    # With no workers, the core that the training thread loads on comes free too.
    affordable = workers + spare + (not workers and case.window.last.device_timed)
    if affordable < enough:
        return (
            f"Make {line} cheaper. Raise num_workers from {workers} to {affordable}: {cores} idle."
        )
    return f"Raise num_workers from {workers} to {enough}: {cores} idle."
