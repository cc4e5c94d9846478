"""One rank, or a different one in each step, makes the others wait."""

import statistics
from collections import Counter
from dataclasses import replace
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import (
    Finding,
    at,
    culprit,
    in_phase,
    rank_and_host,
    sampled_lines,
)
from gpuwatch_tui.diagnosis.rule import Case, Loss, Scope, rule
from gpuwatch_tui.model.ranks import NOT_WORK, Ranks
from gpuwatch_tui.model.sites import SiteTotal, by_line
from gpuwatch_tui.model.window import MOST_RANKS_READ, Window

_LASTING: Final = 0.7  # A rank lags for good if it is late in this share of the steps.
_SMALLEST_GAP_S: Final = 0.001
_ROTATING_TOLERANCE: Final = 2  # No two ranks ever take quite the same time.
_ADVICE: Final = {
    "data": "Find what slows that rank's loading: its share of the data, its storage or its cores.",
    "other": "Spread that work over the ranks, or do it less often: the others skip it.",
    "gc": "Collect on every rank at the same step: gc.disable(), and gc.collect() on a schedule.",
}
_COMPUTING: Final = "Check whether that rank gets larger batches, or its GPU is hotter or slower."


@rule("straggler", scope=Scope.ACROSS_RANKS, loss=Loss.BY_PHASE)
def check(case: Case) -> Finding | None:
    return _constant(case.ranks, case) or _rotating(case.ranks, case)


def _constant(ranks: Ranks, case: Case) -> Finding | None:
    slowest = max(range(len(ranks.windows)), key=ranks.work_s.__getitem__)
    window, waits = ranks.windows[slowest], ranks.each_step_s("communication")
    case = replace(case, window=window)
    # Extra work counts only as far as the others really wait for it.
    extra_s = ranks.work_s[slowest] - ranks.usual_work_s
    extra_s = min(extra_s, statistics.median_high(waits) - waits[slowest])
    lost_s = extra_s * window.steps
    # Time with no CPU is the machine's doing, and falls on any rank by chance.
    if extra_s < _SMALLEST_GAP_S or not case.matters(lost_s - window.queued_s):
        return None
    gaps = [step[slowest] - statistics.median_low(step) for step in ranks.worked_s]
    late = sum(gap > 0 for gap in gaps)
    # Work that only one rank does now and then, such as logging, makes the gaps one-sided.
    if late < _LASTING * len(gaps) and sum(gaps) < _LASTING * sum(map(abs, gaps)):
        return None
    # If another rank is later still in most steps, mending this one buys little.
    latest_s = sum(max(step) - statistics.median_low(step) for step in ranks.worked_s)
    if len(ranks.windows) > 2 and 2 * sum(gaps) < latest_s:
        return None
    by_phase = {
        phase: (each := ranks.each_step_s(phase))[slowest] - statistics.median_low(each)
        for phase in window.time_s
        if phase not in NOT_WORK
    }
    phase = max(by_phase, key=by_phase.__getitem__)
    usual = ranks.windows[ranks.work_s.index(ranks.usual_work_s)]
    totals = _beyond(window, usual, phase)
    blame = culprit(totals)
    evidence = [
        f"It works for {units.duration(ranks.work_s[slowest])} in a step, and a typical rank for "
        f"{units.duration(ranks.usual_work_s)}. Of that gap, {units.duration(by_phase[phase])} is "
        f"{in_phase(phase)}."
    ]
    if gaps:
        evidence.append(f"It was behind in {late:,} of the last {len(gaps):,} steps.")
    evidence += sampled_lines(totals, "the gap")
    alike = [
        str(other.process.rank)
        for other, work_s in zip(ranks.windows, ranks.work_s, strict=True)
        if other is not window and work_s - ranks.usual_work_s > extra_s / 2
    ]
    if alike:
        more = f" and {len(alike) - 8} more" if len(alike) > 8 else ""
        listed = f"{', '.join(alike[:8])}{more}"
        evidence.append(f"Also slow: rank {listed}. The gain needs a fix there too.")
    who, rank = rank_and_host(window.process), window.process.rank
    cost = f"{case.part(lost_s)} of the time, {in_phase(phase)}{at(blame, totals)}"
    summary, advice = f"{who} holds up the others {cost}", _ADVICE.get(phase, _COMPUTING)
    return Finding(summary, advice, lost_s, phase, blame, evidence, rank=rank, names_rank=True)


def _beyond(window: Window, usual: Window, phase: str) -> list[SiteTotal]:
    """Returns the lines on which this rank spends more than a usual one does."""
    in_worker = bool(window.sites([phase], in_worker=True))
    same = {
        (line.site.place.file, line.site.place.line): line.seconds * window.steps / usual.steps
        for line in by_line(usual.sites([phase], in_worker))
    }
    extra = [
        replace(line, seconds=seconds)
        for line in by_line(window.sites([phase], in_worker))
        if (seconds := line.seconds - same.get((line.site.place.file, line.site.place.line), 0)) > 0
    ]
    return sorted(extra, key=lambda line: -line.seconds)


def _rotating(ranks: Ranks, case: Case) -> Finding | None:
    steps = ranks.worked_s
    if not steps or not ranks.recorded_s:
        return None
    # With the work shared evenly, each rank would take the mean.
    uneven_s = min(
        sum(max(step) - statistics.fmean(step) for step in steps),
        sum(statistics.fmean(step) - min(step) for step in ranks.waited_s),
    )
    window = case.window
    unpaused_s = window.seconds * (1 - window.share(*NOT_WORK - {"startup", "communication"}))
    lost_s = uneven_s / ranks.recorded_s * unpaused_s
    if uneven_s < _SMALLEST_GAP_S * len(steps):
        return None
    if not case.matters((lost_s - case.most_queued_s) / _ROTATING_TOLERANCE):
        return None
    slowest = Counter(step.index(max(step)) for step in steps)
    if max(slowest.values()) >= _LASTING * len(steps):
        return None
    phase = _most_uneven_phase(ranks)
    share = case.part(lost_s)
    summary = f"A different rank is slowest in each step, which costs {share} of the time"
    advice = "Even out the batches: group sequences by length, or pack them to one token count."
    if phase == "data":
        advice = "Load further ahead, with more workers or a larger prefetch_factor."
    evidence = [
        f"Over {len(steps):,} steps, {len(slowest):,} ranks took turns as the slowest. No rank "
        f"was slowest more than {max(slowest.values()):,} times.",
        f"The slowest took {units.duration(uneven_s / len(steps))} longer than the average rank.",
        *([f"Steps vary most {in_phase(phase)}."] if phase else []),
    ]
    return Finding(summary, advice, lost_s, phase, evidence=evidence, estimated=True)


def _most_uneven_phase(ranks: Ranks) -> str | None:
    changes: Counter[str] = Counter()
    for window in ranks.windows[:MOST_RANKS_READ]:
        changes.update(window.process.steps.unevenness)
    return next((phase for phase, _ in changes.most_common() if phase not in NOT_WORK), None)
