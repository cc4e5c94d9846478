"""Waste inside forward, backward or the optimizer. Traced steps say what each line does, and stack
samples cover the steps that were not traced."""

from collections import defaultdict
from typing import Final, NamedTuple

from gpuwatch.records.places import Place
from gpuwatch.records.structs import Site
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import (
    Finding,
    is_well_sampled,
    where,
)
from gpuwatch_tui.diagnosis.rule import COMPUTING, Case, Loss, rule
from gpuwatch_tui.diagnosis.rules import host_code
from gpuwatch_tui.diagnosis.waste import causes, sampled
from gpuwatch_tui.diagnosis.waste.cause import Waste, matters
from gpuwatch_tui.diagnosis.waste.tree import StepPart, StepTree
from gpuwatch_tui.model.sites import SiteTotal, seconds_in

_MOST_TRACES: Final = 5
_ENOUGH_TO_BE_SAMPLED_S: Final = 0.5
_LEAST_SAMPLED_PART: Final = 0.15
_ABOUT_AS_MUCH: Final = 0.7
_SAMPLES_TO_OVERRULE: Final = 20
_GROWN: Final = 1.5


class _Costed(NamedTuple):
    """A cause in one traced step, with what it costs the whole window."""

    waste: Waste
    lost_s: float
    saved_s: float


@rule("hot_spot", loss=Loss.BY_PHASE)
def check(case: Case) -> Finding | None:
    window = case.window
    steps = window.process.traced_steps.between(-1, window.end_ns)[-_MOST_TRACES:]
    if not window.steps or not window.share(*COMPUTING):
        return None
    if not steps:
        return sampled.without_a_trace(case)
    trees = [StepTree(step, window, is_the_only_trace=len(steps) == 1) for step in steps]
    found = [
        each for each in (_in_usual_steps(case, trees), sampled.in_some_steps(case, trees)) if each
    ]
    return max(found, key=lambda finding: finding.lost_s or 0.0, default=None)


def _in_usual_steps(case: Case, trees: list[StepTree]) -> Finding | None:
    """Takes the costliest cause that most of the traces show, at its median cost."""
    by_cause: defaultdict[object, dict[StepTree, _Costed]] = defaultdict(dict)
    for tree in trees:
        for costed in _costed_in(case, tree):
            place = costed.waste.blame.place
            seen = by_cause[place.file, place.function, costed.waste.least_share]
            if tree not in seen or costed.saved_s > seen[tree].saved_s:
                seen[tree] = costed
    usual = []
    for seen in by_cause.values():
        ranked = sorted(seen.values(), key=lambda costed: costed.saved_s)
        if 2 * len(ranked) > len(trees):
            usual.append(ranked[(len(ranked) - 1) // 2])
    usual = [costed for costed in usual if matters(case, costed.saved_s, costed.waste.least_share)]
    return _worded(case, _most_telling(usual), len(trees)) if usual else None


def _most_telling(found: list[_Costed]) -> _Costed:
    """Causes can hold the same time. One with a name then says more than one without, and of two
    with names the first was found by the more exact test."""
    largest = max(found, key=lambda costed: costed.saved_s)
    for costed in found:
        is_named = costed.waste.left_s is not None
        comparable_s = costed.lost_s if largest.waste.left_s is None else costed.saved_s
        if is_named and comparable_s >= _ABOUT_AS_MUCH * largest.saved_s:
            return costed
    return largest


def _costed_in(case: Case, tree: StepTree) -> list[_Costed]:
    window, has_device = case.window, case.window.last.device_timed
    device_s = window.time_s["optimizer"] / window.steps if has_device else None
    costed = []
    for waste in causes.in_step(tree, device_s):
        if not waste.seconds or (waste.left_s != 0.0 and _belongs_to_another_phase(case, waste)):
            continue
        if _is_left_to_host_code(case, waste):
            continue
        if has_device and waste.is_on_the_host:
            lost_s = _exposed_s(case, tree, waste)
        elif tree.step.is_whole:
            if not has_device and _is_belied_by_samples(case, waste):
                continue
            lost_s = waste.seconds * window.steps / tree.running_share
            lost_s += 0.0 if has_device else _missed_by_the_trace_s(case, tree, waste)
        else:
            lost_s = _sampled_s(case, waste)
        lost_s = min(lost_s, window.seconds)
        costed.append(_Costed(waste, lost_s, lost_s * waste.saved_s / waste.seconds))
    return costed


def _lines_of(parts: list[StepPart]) -> frozenset[tuple[str, int]]:
    return frozenset((part.place.file, part.place.line) for part in parts)


def _samples_at(totals: list[SiteTotal], parts: list[StepPart]) -> list[SiteTotal]:
    """A sample names the innermost line of the user's own, also for time in a library."""
    own = [
        next((each for each in (part, *part.ancestors()) if not each.place.library), part)
        for part in parts
    ]
    lines = _lines_of(own)
    return [total for total in totals if (total.site.place.file, total.site.place.line) in lines]


def _sampled_s(case: Case, waste: Waste) -> float:
    """Returns a cause's time where the trace was cut short. It is taken to have as much of the
    backward pass as of the forward pass."""
    window = case.window
    sampled_s = seconds_in(_samples_at(window.sites(), waste.parts))
    if not any(part.node.recorded_operators for part in waste.parts):
        return sampled_s
    share = min(1.0, sampled_s / (window.time_s["forward"] or 1))
    return sampled_s + share * window.time_s["backward"]


def _missed_by_the_trace_s(case: Case, tree: StepTree, waste: Waste) -> float:
    """Returns what samples add to a cause that has grown since the trace. Most traces are early."""
    lines, own = _lines_of(waste.parts), set(waste.parts)
    at_lines = (part for part in tree.parts if (part.place.file, part.place.line) in lines)
    # A sample cannot tell the cause from other work on its line.
    if any(each not in own or each.place.library for part in at_lines for each in part.subtree):
        return 0.0
    totals = _samples_at(case.window.sites({part.phase for part in own}), waste.parts)
    traced_s = sum(part.own_s for part in own) * case.window.steps / tree.running_share
    is_sure = sum(total.samples for total in totals) >= _SAMPLES_TO_OVERRULE
    return (
        seconds_in(totals) - traced_s if is_sure and seconds_in(totals) > _GROWN * traced_s else 0.0
    )


def _is_left_to_host_code(case: Case, waste: Waste) -> bool:
    """Logging or waiting in the loop itself is the same fault before `backward` as after it."""
    blamed = waste.blame
    node = blamed.node
    if blamed.phase != "forward" or blamed.module or node.operators.count or node.runs > 1:
        return False
    if not node.is_in_loop_function and node.blocked_ns < node.time_ns / 2:
        return False
    other = case.once(host_code.check.check)
    return bool(other and other.blame and _samples_at([other.blame], waste.parts))


def _is_belied_by_samples(case: Case, waste: Waste) -> bool:
    """A traced step may have been held up by chance, or be from before the job changed."""
    window = case.window
    expected_s = sum(part.own_s for part in waste.parts) * window.steps
    if expected_s < _ENOUGH_TO_BE_SAMPLED_S or not window.sites():
        return False
    return seconds_in(_samples_at(window.sites(), waste.parts)) < _LEAST_SAMPLED_PART * expected_s


def _belongs_to_another_phase(case: Case, waste: Waste) -> bool:
    """Only afterwards is it known that code between steps was a fetch, or a rollout."""
    if waste.blame.phase != "other":
        return False
    totals = _samples_at(case.window.sites(), waste.parts)
    ours = [total for total in totals if total.phase in (*COMPUTING, "other", "gc", "profiling")]
    return seconds_in(ours) < seconds_in(totals) / 2


def _exposed_s(case: Case, tree: StepTree, waste: Waste) -> float:
    """Returns how long the device waited for these lines to launch work, backward included."""
    if (exposure := case.exposure) is None:
        return 0.0
    totals = _samples_at(exposure.launching, waste.parts)
    # A sample cannot always tell that a line launches work. Its operators can.
    totals += _samples_at(exposure.host_code, [p for p in waste.parts if p.node.operators.count])
    totals = [total for total in totals if total.phase != "backward"]
    if not is_well_sampled(totals):
        return 0.0
    # On a device the host's time in a backward pass goes by the number of operators.
    operators = sum(part.node.operators.count for part in tree.parts)
    share = sum(part.node.operators.count for part in waste.parts) / max(1, operators)
    in_backward = [total for total in exposure.launching if total.phase == "backward"]
    return seconds_in(totals) + share * seconds_in(in_backward)


def _worded(case: Case, costed: _Costed, traces: int) -> Finding:
    waste, lost_s, saved_s = costed
    blamed, module = waste.blame, waste.blame.module
    name = module.name if module else None
    inside = f", in module {name} ({module.type})" if module and name else ""
    fields = {
        "share": case.part(lost_s),
        "where": where(blamed.place) + inside,
        "line": units.line_of(blamed.place),
    }
    blame, lines = _as_sampled(case, blamed), _lines_of([*waste.parts, blamed])
    evidence = [case.timed(lost_s, f"on it, judging by {units.count(traces, 'traced step')}")]
    evidence += waste.evidence + _largest_lines(waste)
    if waste.left_s:
        left = units.duration(waste.left_s)
        evidence.append(f"After the fix, it would still take about {left} a step.")
    if case.matters(collecting_s := collecting_at(case, lines)):
        evidence.append(case.timed(collecting_s, "collecting garbage that it caused"))
        lost_s, saved_s = lost_s + collecting_s, saved_s + collecting_s
    return Finding(
        waste.summary.format_map(fields),
        waste.advice.format_map(fields),
        lost_s=lost_s,
        saved_s=0.0 if waste.left_s is None else saved_s,
        phase=_phase_of(case, waste),
        blame=blame,
        evidence=evidence,
        estimated=True,
        is_forecast=bool(waste.left_s),
        module=name or None,
        lines=lines,
    )


def collecting_at(case: Case, lines: frozenset[tuple[str, int]]) -> float:
    """Returns the time of the garbage collections that these lines set off."""
    totals = case.window.sites(["gc"])
    at_lines = [
        total for total in totals if (total.site.place.file, total.site.place.line) in lines
    ]
    return case.window.time_s["gc"] * seconds_in(at_lines) / (seconds_in(totals) or 1)


def _phase_of(case: Case, waste: Waste) -> str:
    """With no loader, samples may have put the code before the model's call in `data`."""
    totals = _samples_at(case.window.sites(["other", "data"]), waste.parts)
    in_data = [total for total in totals if total.phase == "data"]
    is_data = waste.blame.phase == "other" and 2 * seconds_in(in_data) > seconds_in(totals)
    return "data" if is_data else waste.blame.phase


def _as_sampled(case: Case, blamed: StepPart) -> SiteTotal:
    """Gives the line the call that stack samples found under it, if they found one."""
    sampled = _samples_at(case.window.sites(), [blamed])
    if sampled and sampled[0].site.place.line == blamed.place.line:
        return sampled[0]
    return SiteTotal(Site(0, blamed.place, None, ""), blamed.phase, in_worker=False)


def _largest_lines(waste: Waste) -> list[str]:
    by_place: defaultdict[Place, float] = defaultdict(float)
    for part in waste.parts:
        by_place[part.place] += part.seconds
    largest = sorted(by_place.items(), key=lambda pair: -pair[1])[:4]
    shares = [(place, seconds / waste.seconds) for place, seconds in largest]
    lines = [
        f"{units.percent(share)} of that time is at {where(at)}"
        for at, share in shares
        if share >= 0.05
    ]
    return lines if len(lines) > 1 else []
