"""A wait for the device is the device's time. But it empties the queue, so that the launching
after it, which the queue would have hidden, is exposed. That is a `host_code` at the wait."""

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import finding
from gpuwatch_tui.diagnosis.finding import Finding, at, culprit, is_well_sampled
from gpuwatch_tui.diagnosis.rule import Case
from gpuwatch_tui.model.sites import SiteTotal, by_line, seconds_in

_TOLERANCE = 3  # Samples cannot tell how much of the launching follows the wait.
# One line must have this share of the waiting. Of several, removing one leaves the queue empty.
_ONLY_WAIT = 0.9
_PIN_MEMORY = (
    "Copy to the GPU from pinned memory with non_blocking=True, and read results less often."
)
_READ_RARELY = "Keep the value on the GPU, and read it only now and then, such as when you log."


def check(case: Case) -> Finding | None:
    return _from_profile(case) or _from_samples(case)


def _finding(case: Case, call: str, lost_s: float, evidence: list[str]) -> Finding:
    totals = waits(case)
    blame = culprit(totals)
    idle = f"idle {case.part(lost_s)} of the time{at(blame, totals)}"
    summary = f"Each step waits for the GPU in {call}, and that leaves the GPU {idle}"
    advice = _PIN_MEMORY if call in ("aten::to", "aten::copy_") else _READ_RARELY
    return Finding(summary, advice, lost_s, blame=blame, evidence=evidence, estimated=True)


def waits(case: Case) -> list[SiteTotal]:
    return [total for total in case.window.sites() if total.site.role == "sync"]


def _could_be_hidden(case: Case) -> list[SiteTotal]:
    """Returns the exposed launching and framework code. Other code has its own line to blame."""
    if case.exposure is None:
        return []
    in_framework = [total for total in case.exposure.host_code if total.site.scope == "loop"]
    return [t for t in (*case.exposure.launching, *in_framework) if t.site.role != "sync"]


def _from_samples(case: Case) -> Finding | None:
    exposed, totals = _could_be_hidden(case), waits(case)
    waited_s = sum(total.seconds - total.exposed_s for total in totals)
    # With no wait, host and device overlap, which saves the lesser of their times at most.
    lost_s = min(waited_s, seconds_in(exposed))
    if not case.matters(lost_s / _TOLERANCE) or not is_well_sampled(exposed):
        return None
    if by_line(totals)[0].seconds < _ONLY_WAIT * seconds_in(totals):
        return None
    name = finding.called_function(totals[0]) + "()"
    evidence = [f"The host waits for the GPU {case.part(waited_s)} of the time."]
    return _finding(case, name, lost_s, evidence)


def _from_profile(case: Case) -> Finding | None:
    if (profiled := case.profiled) is None:
        return None
    syncs = [sync for sync in profiled.gpu.syncs if sync.calls >= profiled.steps and sync.idle_ns]
    busy_s = profiled.scaled_s(profiled.gpu.busy_ns)
    idle_s = case.computing_s + case.window.time_s["other"] - busy_s
    if case.exposure is not None:
        idle_s = min(idle_s, seconds_in(_could_be_hidden(case)))
    lost_s = min(profiled.scaled_s(sum(sync.idle_ns for sync in syncs)), busy_s, idle_s)
    if not case.matters(lost_s):
        return None
    evidence = [
        f"{profiled.source}, {sync.operator} waited {units.count(sync.calls, 'time')} in "
        f"{units.count(profiled.steps, 'step')}, for {units.duration(sync.waited_ns / 1e9)} in all."
        for sync in syncs[:3]
    ]
    return _finding(case, max(syncs, key=lambda sync: sync.idle_ns).operator, lost_s, evidence)
