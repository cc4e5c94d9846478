"""Steps have become slower, all at once or little by little. Each trial is judged alone."""

import math
import statistics
from functools import reduce
from itertools import pairwise
from typing import Final, NamedTuple

from gpuwatch.records.phases import PAUSES
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import finding
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.rule import Case, Loss, rule
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.sites import SiteTotal, by_line, site_totals
from gpuwatch_tui.model.steps import Block, merge_blocks

_MOST_BLOCKS: Final = 48
_MOST_TRIALS: Final = 8
_FEWEST_A_SIDE: Final = 4
_SMALLEST_RATIO: Final = 1.3
_PARTS: Final = 4  # A cost keeps growing if each of these is clearly above the one before.
_SMALLEST_RISE: Final = 0.12  # of the whole rise
_TELLING_SHARE: Final = 0.02  # A phase with less of a step is mostly noise.
_FEWEST_SAMPLES: Final = 5
_LINES_PART: Final = 0.4  # of its phase's growth, for a line to be named
# Episodes grow longer as an agent learns, and it acts more often as it explores less.
_NOT_COUNTED: Final = frozenset({*PAUSES, "rollout"})
_GROW_WITH_EPISODES: Final = ("rollout", "backward")
_LONGER: Final = 1.15


class _Change(NamedTuple):
    before: list[Block]
    after: list[Block]
    is_gradual: bool


@rule("slowdown", loss=Loss.BY_PHASE, is_symptom=True)
def check(case: Case) -> Finding | None:
    window = case.window
    spans = [
        span
        for span in window.process.trial_spans()
        if span.began_ns < window.end_ns and span.ended_ns > window.first.t_ns
    ]
    blocks = window.process.steps.blocks
    each = [blocks.between(s.began_ns, min(s.ended_ns, window.end_ns)) for s in spans]
    # The first block of each is warm-up.
    return finding.costliest(_in_trial(case, trial[1:]) for trial in each[-_MOST_TRIALS:])


def _in_trial(case: Case, blocks: list[Block]) -> Finding | None:
    if (change := _find_change(blocks)) is None:
        return None
    before, after = change.before, change.after
    before_s, after_s = _step_s(before), _step_s(after)
    if after_s <= before_s:  # A smaller batch costs more for each sample.
        return None
    if all(_step_s(after, name) > _LONGER * _step_s(before, name) for name in _GROW_WITH_EPISODES):
        return None
    since_ns = max(before[-1].t_ns, case.window.first.t_ns)
    slow = [block for block in blocks if block.t_ns > since_ns]
    slow_steps = sum(block.steps for block in slow)
    typical_s = _step_s(slow) if change.is_gradual and slow else after_s
    most_s = case.window.seconds * (1 - before_s / after_s)
    if not case.matters(lost_s := min(slow_steps * (typical_s - before_s), most_s)):
        return None
    phase = max(_phases(after), key=lambda name: _step_s(after, name) - _step_s(before, name))
    return _worded(case, change, phase, lost_s)


def _worded(case: Case, change: _Change, phase: str, lost_s: float) -> Finding:
    before, after, shift = change.before, change.after, change.before[-1]
    in_phase = finding.in_phase(phase)
    times = f"from {units.duration(_step_s(before))} to {units.duration(_step_s(after))}"
    summary = f"Steps went {times} near step {shift.last_step:,}"
    advice = f"Look for what changed {in_phase}, {units.elapsed(shift.t_ns / 1e9)} into the run."
    if change.is_gradual:
        summary = f"Steps keep getting slower, {times} by step {after[-1].last_step:,}"
        advice = f"Look {in_phase} for work on something that grows with every step."
    summary += f", most of all {in_phase}"
    if blame := _line_that_grew(case.window.process, change, phase):
        summary += f", {finding.whereabouts(blame)}"
        advice = advice.replace(in_phase, f"at {finding.fix_at(blame)}", 1)
    earlier, later = (units.duration(_step_s(side, phase)) for side in (before, after))
    evidence = [f"A step spent {earlier} {in_phase} before, and {later} after."]
    return Finding(summary, advice, lost_s, phase, blame, evidence)


def _line_that_grew(process: Process, change: _Change, phase: str) -> SiteTotal | None:
    def lines(side: list[Block]) -> dict[object, SiteTotal]:
        """Returns the phase's lines, each with its time in one step."""
        start_ns = side[0].t_ns - side[0].time_ns.total()
        totals = site_totals(process, start_ns, side[-1].t_ns)
        found = by_line([t for t in totals if t.phase == phase and not t.in_worker])
        scale = _step_s(side, phase) / (sum(line.seconds for line in found) or 1)
        return {line.site.place: line.scaled(scale) for line in found}

    earlier, later = lines(change.before), lines(change.after)
    growth_s = {
        place: line.seconds - (earlier[place].seconds if place in earlier else 0)
        for place, line in later.items()
        if line.samples >= _FEWEST_SAMPLES
    }
    if phase == "backward" or not growth_s:  # All of a backward pass is at one line.
        return None
    place = max(growth_s, key=growth_s.__getitem__)
    all_s = _step_s(change.after, phase) - _step_s(change.before, phase)
    return later[place] if growth_s[place] >= _LINES_PART * all_s else None


def _phases(blocks: list[Block]) -> list[str]:
    return sorted({name for block in blocks for name in block.time_ns} - _NOT_COUNTED)


def _training_ns(block: Block) -> int:
    time_ns = block.time_ns
    if time_ns.keys().isdisjoint(_NOT_COUNTED):
        return sum(time_ns.values())
    return sum(spent for phase, spent in time_ns.items() if phase not in _NOT_COUNTED)


def _step_s(blocks: list[Block], phase: str | None = None) -> float:
    return statistics.median(
        (block.time_ns[phase] if phase else _training_ns(block)) / block.steps / 1e9
        for block in blocks
    )


def _costs(groups: list[list[Block]]) -> list[float]:
    """Returns the time for each unit of work, so that a larger batch is no slowdown."""
    work = [sum([block.work for block in group]) for group in groups]
    if not all(work):
        work = [sum([block.steps for block in group]) for group in groups]
    return [sum(map(_training_ns, group)) / done for group, done in zip(groups, work, strict=True)]


def _find_change(blocks: list[Block]) -> _Change | None:
    size = math.ceil(len(blocks) / _MOST_BLOCKS) or 1
    groups = [blocks[at : at + size] for at in range(0, len(blocks), size)]
    costs = _costs(groups)
    if len(costs) < 2 * _FEWEST_A_SIDE or _latest(costs) < _SMALLEST_RATIO * min(costs):
        return None
    merged = [reduce(merge_blocks, group) for group in groups]
    part = len(costs) // _PARTS
    gradual = _Change(merged[:part], merged[-part:], is_gradual=True)
    if _keeps_growing(costs) and _spares_a_phase(gradual):
        return gradual
    if (split := _find_shift(costs)) is not None:
        return _Change(merged[:split], merged[split:], is_gradual=False)
    return None


def _latest(costs: list[float]) -> float:
    return statistics.median(costs[-3:])


def _keeps_growing(costs: list[float]) -> bool:
    edges = [len(costs) * part // _PARTS for part in range(_PARTS + 1)]
    levels = [statistics.median(costs[start:end]) for start, end in pairwise(edges)]
    least_rise = _SMALLEST_RISE * (levels[-1] - levels[0])
    rises = all(later - earlier >= least_rise for earlier, later in pairwise(levels))
    return rises and min(levels[-1], _latest(costs)) >= _SMALLEST_RATIO * levels[0] > 0


def _spares_a_phase(change: _Change) -> bool:
    """A machine that grows busier slows every phase alike, and a growing cost does not."""
    before, after = change.before, change.after
    if not (step_s := _step_s(before)):
        return False
    telling = [name for name in _phases(before) if _step_s(before, name) > _TELLING_SHARE * step_s]
    ratios = [_step_s(after, name) / _step_s(before, name) for name in telling]
    return len(ratios) < 2 or min(ratios) < math.sqrt(_step_s(after) / step_s)


def _misfit(*sides: list[float]) -> float:
    """Returns how far in all the costs are from the median of their own side."""
    middles = zip(sides, map(statistics.median, sides), strict=True)
    return sum(abs(cost - middle) for side, middle in middles for cost in side)


def _find_shift(costs: list[float]) -> int | None:
    """Returns where the cost rose and stayed up."""
    split = min(range(1, len(costs)), key=lambda at: _misfit(costs[:at], costs[at:]))
    if min(split, len(costs) - split) < _FEWEST_A_SIDE:
        return None
    before, after = sorted(costs[:split]), sorted(costs[split:])
    # Nearly every block after must be slower than nearly every one before, the latest included.
    slow_before, quick_after = before[-1 - len(before) // 5], after[len(after) // 5]
    return split if min(quick_after, _latest(costs)) >= _SMALLEST_RATIO * slow_before > 0 else None
