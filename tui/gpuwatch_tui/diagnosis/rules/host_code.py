"""The job's own code holds training up: between steps, or wherever a GPU waits for it."""

from collections.abc import Callable
from typing import Final

from gpuwatch.records.goals import GRAPH
from gpuwatch_tui.diagnosis import finding, sync
from gpuwatch_tui.diagnosis.finding import Finding, at, culprit, sampled_lines, whereabouts
from gpuwatch_tui.diagnosis.rule import COMPUTING, Case, rule
from gpuwatch_tui.model.exposure import Exposure
from gpuwatch_tui.model.sites import (
    SiteTotal,
    by_line,
    first_call,
    grouped,
    largest_first,
    seconds_in,
    shared_out,
)

# A cause is what one fix would change: a line of the loop, a helper, or a library call.
Cause = list[SiteTotal]

# Lines that are each too small to name add up to more than the threshold only by chance.
_SCATTERED_TOLERANCE: Final = 3
_TENSOR_WORK_TOLERANCE: Final = 3  # A few operations on tensors are a part of most steps.
_SURELY_NOT_UPKEEP: Final = 0.3  # This share of the time decides where there are no samples.
_MOSTLY_BLOCKED: Final = 0.5
_ONE_LINE: Final = 0.8  # With this share of a helper's time, a line stands for the helper.


@rule("host_code")
def check(case: Case) -> Finding | None:
    own = _exposed(case, case.exposure) if case.exposure else _between_steps(case)
    return finding.costliest([own, case.once(sync.check)])


def _exposed(case: Case, exposure: Exposure) -> Finding | None:
    def matters(cause: Cause, tolerance: int) -> bool:
        return finding.is_well_sampled(cause) and case.matters(seconds_in(cause) / tolerance)

    totals = [total for total in exposure.host_code if not total.follows_the_steps]
    evidence = []
    if (wait := culprit(sync.waits(case))) is not None and case.matters(wait.seconds):
        line = finding.where(wait.site.place)
        evidence.append(f"The host waits for the GPU at {line}, so no work is queued afterwards.")
    doing = "in host code, while the GPU had nothing to do"
    return _costliest(case, totals, matters, "The GPU waits for host code", doing, evidence)


def _between_steps(case: Case) -> Finding | None:
    """Finds costly code on a CPU, and wherever exposed time was not measured."""
    window = case.window
    if not window.share(*COMPUTING, GRAPH):  # As with JAX, `other` then holds the training itself.
        return None
    between = shared_out(window.sites(["other"]), window.time_s["other"])
    if not between and window.share("other") > _SURELY_NOT_UPKEEP:
        summary = f"Code between steps takes {case.part(window.time_s['other'])} of the time"
        advice = "Run for longer to see which line: no stack sample has landed there yet."
        return Finding(summary, advice, window.time_s["other"], "other")
    totals = [total for total in between if _trains_nothing(case, total)]
    if not window.last.device_timed:  # On a device, queued work may hide these.
        inside = shared_out(window.sites(["forward"]), window.time_s["forward"])
        totals += [total for total in inside if _is_beside_the_model(case, total)]
    elif window.gpu_busy is not None:  # `other` also holds kernels, such as those of clipping.
        totals = shared_out(totals, min(seconds_in(totals), (1 - window.gpu_busy) * window.seconds))

    def matters(cause: Cause, tolerance: int) -> bool:
        tensor_work_s = seconds_in(total for total in cause if total.site.launches)
        counted_s = seconds_in(cause) - tensor_work_s * (1 - 1 / _TENSOR_WORK_TOLERANCE)
        # The phase was timed, so a few samples will do for a cause that has most of it.
        has_the_phase = 2 * seconds_in(t for t in cause if t.phase == "other") > seconds_in(between)
        is_sure = finding.is_well_sampled(cause) or (has_the_phase and culprit(cause) is not None)
        return is_sure and case.matters(counted_s / tolerance)

    doing = "in code that neither loads data nor trains"
    return _costliest(case, totals, matters, "Code between steps takes", doing, [])


def _trains_nothing(case: Case, total: SiteTotal) -> bool:
    window, role = case.window, total.site.role
    is_misplaced = role == "model" and total.last_step is None  # Old recordings have such samples.
    if total.follows_the_steps or role in ("upkeep", "anomaly") or is_misplaced:
        return False
    if role == "sync" and window.last.device_timed:  # It waits for kernels of its own.
        return False
    updates_by_hand = window.share("backward") > 0 and not window.share("optimizer", GRAPH)
    return not updates_by_hand or _is_surely_no_tensor_work(case, total)


def _is_beside_the_model(case: Case, total: SiteTotal) -> bool:
    """Whether a line of the forward phase does something else, such as logging the loss."""
    is_in_the_model = total.site.role in ("model", "anomaly")
    return not is_in_the_model and _is_surely_no_tensor_work(case, total)


def _is_surely_no_tensor_work(case: Case, total: SiteTotal) -> bool:
    return total.site.without_torch or total.site.role == "logging" or _is_blocked(case, [total])


def _is_blocked(case: Case, totals: list[SiteTotal]) -> bool:
    """Waiting for a CPU is also time off it, so that share is taken away."""
    queued_share = case.window.queued_s / case.window.seconds
    off_cpu_s = sum(total.off_cpu_s for total in totals)
    return off_cpu_s > (_MOSTLY_BLOCKED + queued_share / 2) * seconds_in(totals)


def _costliest(
    case: Case,
    totals: list[SiteTotal],
    matters: Callable[[Cause, int], bool],
    subject: str,
    doing: str,
    more_evidence: list[str],
) -> Finding | None:
    """Words the costliest cause alone, since mending it is what the gain is for."""
    causes = grouped(largest_first(totals), _cause_of)
    named = [cause for cause in causes if _has_a_place(cause[0]) and matters(cause, 1)]
    if named:
        cause, blame = named[0], by_line(named[0])[0]
        advice = _advice(case, cause, blame)
    else:
        cause, blame = largest_first(t for t in totals if not _happened_once([t])), None
        advice = "No one line is to blame: do more work in each step, with a larger batch."
        if not cause or not matters(cause, _SCATTERED_TOLERANCE):
            return None
    lost_s = seconds_in(cause)
    evidence = [case.timed(lost_s, doing), *sampled_lines(cause)]
    for other in named[1:4]:
        place = whereabouts(by_line(other)[0])
        evidence.append(f"Another {case.part(seconds_in(other))} of the time is {place}.")
    summary = f"{subject} {case.part(lost_s)} of the time{at(blame, cause)}"
    evidence += more_evidence
    saved_s = lost_s if blame else 0.0  # With no one line to mend, no gain is promised.
    phase = cause[0].phase
    return Finding(summary, advice, lost_s, phase, blame, evidence, estimated=True, saved_s=saved_s)


def _cause_of(total: SiteTotal) -> object:
    place = total.site.place
    if total.site.scope == "function" and not place.function.startswith("<"):
        return place.file, place.function
    return place.file, place.line, first_call(total)


def _has_a_place(total: SiteTotal) -> bool:
    """A call such as `trainer.train()` holds the whole loop, so only a call under it will do."""
    return total.site.scope != "loop" or total.hands_over


def _happened_once(cause: Cause) -> bool:
    steps = {step for total in cause for step in (total.first_step, total.last_step)}
    # A single sample says nothing of how often its line runs.
    return len(steps) == 1 and None not in steps and finding.is_well_sampled(cause)


def _advice(case: Case, cause: Cause, blame: SiteTotal) -> str:
    target = finding.fix_at(blame)
    if blame.seconds < _ONE_LINE * seconds_in(cause):
        target = f"{blame.site.place.function} ({target})"
    if _happened_once(cause):
        when = f"It ran once, after step {cause[0].first_step:,}"
        return f"{when}: make {target} quicker, or hand it to a background thread."
    if blame.site.role == "sync" and case.window.last.device_timed:
        return f"{target} waits for the GPU: keep the value there, and read it only now and then."
    if _is_blocked(case, cause):
        return f"Remove the wait at {target}, or hand it to a background thread."
    return f"Make {target} cheaper, or run it less often."
