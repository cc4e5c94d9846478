"""The answer at the top of a comparison, and the notes on how far to trust it."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.comparison import inference, outcomes
from gpuwatch_tui.comparison.inference import Change, Steadiness
from gpuwatch_tui.comparison.measured_run import MeasuredRun
from gpuwatch_tui.comparison.result import Comparison
from gpuwatch_tui.comparison.setups import Difference
from gpuwatch_tui.diagnosis.finding import in_phase
from gpuwatch_tui.outputs.documents.blocks import Answer, Tone
from gpuwatch_tui.outputs.printing import clipped

_TONES: Final[dict[str, Tone]] = {
    "faster": "good",
    "steady": "good",
    "same": "good",
    "slower": "bad",
    "unsteady": "bad",
    "unclear": "unclear",
}
_TOO_SHORT: Final = "A run has under three steps after its warm-up. Let it train for longer."
_COUNT_SAMPLES: Final = "Count samples with gpuwatch.batches() or gpuwatch.step(samples=n)."
_MOST_NAMED: Final = 4


def ratio(value: float) -> str:
    return f"{value:.2g}×" if value < 0.1 else units.speedup(value)


def spread(share: float | None) -> str:
    return units.DASH if share is None else f"{share:.{1 if share < 0.0995 else 0}%}"


def short_time(seconds: float) -> str:
    """Words a duration down to nanoseconds, since one sample or token can take that little."""
    if 0 < seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} µs" if seconds >= 0.9995e-6 else f"{seconds * 1e9:.3g} ns"
    return units.duration(seconds)


def title(comparison: Comparison) -> str:
    if not comparison.after:
        return _side_name(comparison.before)
    before, after = _side_name(comparison.before), _side_name(comparison.after)
    return before if before == after else f"{before} → {after}"


def _side_name(side: Sequence[MeasuredRun]) -> str:
    return _some([clipped(name, 40) for name in dict.fromkeys(run.name for run in side)])


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def side_values(found: Difference, comparison: Comparison) -> tuple[str, str]:
    def joined(values: Sequence[str | None]) -> str:
        return " or ".join(units.DASH if v is None else v or "''" for v in dict.fromkeys(values))

    count = len(comparison.before)
    return joined(found.values[:count]), joined(found.values[count:])


def answer(comparison: Comparison) -> Answer:
    if not comparison.is_measurable:
        why = f"Only steps were counted, and the runs differ in {_some(comparison.unequal_work)}."
        return Answer("unclear", "Unclear: their steps cannot be compared", [why, _COUNT_SAMPLES])
    if comparison.change is not None:
        return _of_change(comparison, comparison.change)
    if comparison.steadiness is not None:
        return _of_repeats(comparison, comparison.steadiness)
    rates = [run.rates[comparison.unit] for run in comparison.runs]
    best = rates.index(max(rates))
    headline = f"Run {best + 1} has the highest throughput: {units.number(max(rates))} "
    headline += f"{comparison.unit}/s, {ratio(max(rates) / min(rates))} the lowest"
    why = f"These are not repeats of one job: they differ in {_some(comparison.unequal_work)}."
    how = "To learn whether a difference is more than noise, put one side after --vs."
    return Answer("plain", headline, [why, how])


def _of_change(comparison: Comparison, change: Change) -> Answer:
    headline = f"{change.verdict.capitalize()}: {ratio(change.ratio)} the throughput"
    if change.interval is not None:
        headline += " (95% interval {} to {})".format(*map(ratio, change.interval))
    before, after = (
        f"{units.number(comparison.rate(side))} {comparison.unit}/s "
        f"({_side_name(side)}, {units.count(len(side), 'run')})"
        for side in (comparison.before, comparison.after)
    )
    details = [f"From {before} to {after}."]
    if change.verdict in ("faster", "slower"):
        details += _largest_change(comparison, gained=change.verdict == "faster")
    details += [_what_changed(comparison), *_final_loss(comparison)]
    if change.interval is None:
        details.append(_TOO_SHORT)
    if change.repeats is not None:
        details.append(_repeats(change.repeats, " a side"))
    if change.assumed:
        assumption = f"the interval assumes that repeats vary by {inference.ASSUMED_SPREAD:.0%}"
        if len(comparison.runs) > 2:
            details.append(f"With so few runs, {assumption} or more.")
        else:
            details.append(f"With one run a side, {assumption}.")
    return Answer(_TONES[change.verdict], headline, details)


def _largest_change(comparison: Comparison, gained: bool) -> Iterator[str]:
    for part in [m for m in comparison.phases if (m.after_s < m.before_s) == gained][:1]:
        yield (
            f"The largest {'gain' if gained else 'loss'} is {in_phase(part.name)}: from "
            f"{short_time(part.before_s)} to {short_time(part.after_s)} a {comparison.per[:-1]}."
        )


def _what_changed(comparison: Comparison) -> str:
    count = len(comparison.before)
    changed = [d for d in comparison.differences if set(d.values[:count]) != set(d.values[count:])]
    if not changed:
        return "No recorded setting differs between the sides."
    first, *rest = changed
    before, after = (clipped(value, 24) for value in side_values(first, comparison))
    how = f", from {before} to {after}"
    if first.kind == "files":
        how = ", by an edit"
    elif units.DASH in (before, after):
        how = f", set only {'after' if before == units.DASH else 'before'}"
    also = f"; also {_some([found.name for found in rest])}" if rest else ""
    return f"What differs: {first.name}{how}{also}."


def side_outcomes(found: outcomes.Outcome, comparison: Comparison) -> list[float | None]:
    count = len(comparison.before)
    return [outcomes.typical(found.values[:count]), outcomes.typical(found.values[count:])]


def _final_loss(comparison: Comparison) -> Iterator[str]:
    """Sets the loss beside the speed, since a faster run may have learnt less."""
    for found in comparison.outcomes[:1]:
        before, after = side_outcomes(found, comparison)
        if before is None or after is None or not outcomes.is_loss(found.name):
            return
        steps = [
            units.count(statistics.median_low(run.total_steps for run in side), "step")
            for side in (comparison.before, comparison.after)
        ]
        when = f"after {steps[0]}" if steps[0] == steps[1] else f"after {steps[0]} and {steps[1]}"
        yield (
            f"The final {clipped(found.name, 40)} went from {units.number(before)} to "
            f"{units.number(after)}, {when}."
        )


def _repeats(count: int, where: str = "") -> str:
    if count >= inference.MOST_REPEATS:
        return f"It would take {count} runs{where} or more to settle it: look for the noise first."
    return f"About {count} runs{where}, in all, should settle it."


def _of_repeats(comparison: Comparison, steadiness: Steadiness) -> Answer:
    runs, verdict = comparison.runs, steadiness.verdict
    paces = sorted(run.rates[comparison.unit] for run in runs)
    if steadiness.between is None:
        headline = "Unclear: one run cannot show how much runs vary"
        details = [f"Within it, the pace varies by {spread(comparison.within)}."]
    else:
        gap = paces[-1] / paces[0]
        apart = ratio(gap) if gap >= 1.5 else spread(gap - 1)
        headline = f"{verdict.capitalize()}: the fastest and slowest of {len(runs)} runs "
        headline += f"are {apart} apart"
        details = [
            f"The pace varies by {spread(steadiness.between)} between runs, and by "
            f"{spread(comparison.within)} within a run."
        ]
    if verdict != "steady" and (source := comparison.spread_source):
        where = "" if source.rank is None else f" on rank {source.rank}"
        alike = ", and no rank stands out" if not where and runs[0].ranks > 1 else ""
        part = "All" if source.share >= 0.995 else units.percent(source.share)
        phase = in_phase(source.phase)
        details.append(f"{part} of the spread between runs is {phase}{where}{alike}.")
    if verdict == "unsteady":
        details.append("Do not tune against this baseline: a change would be lost in the noise.")
    elif verdict == "steady":
        details.append(
            f"It is steady enough to tune against: {inference.FEWEST_REPEATS} runs a side would "
            f"show a change of about {units.percent(steadiness.detectable)}."
        )
    else:
        details.append(_TOO_SHORT if steadiness.repeats is None else _repeats(steadiness.repeats))
    if names := [found.name for found in comparison.differences]:
        details.append(
            f"They are not exact repeats: they differ in {_some(names)}. If that is a change to "
            "judge, put one side after --vs."
        )
    return Answer(_TONES[verdict], headline, details)


def notes(comparison: Comparison) -> Iterator[str]:
    for number, run in enumerate(comparison.runs, 1):
        if run.state == "running":
            yield f"Run {number} is still running"
        elif run.state != "finished":
            yield f"Run {number} did not finish: {clipped(run.error or run.state, 200)}"
        if not run.has_setup and any(other.has_setup for other in comparison.runs):
            yield f"Run {number} has no record of its model, optimizer, config or edits"
        if run.restarted:
            yield f"Run {number} is measured from its last restart on"
        if run.lacks_ranks:
            yield (
                f"Run {number}'s throughput is estimated from {len(run.shares)} of its "
                f"{run.ranks} ranks. Its CPU, RAM and net are theirs alone"
            )
    if comparison.unit == "steps" and comparison.is_measurable:
        yield f"Steps are compared, which is fair only at one batch size. {_COUNT_SAMPLES}"
    if comparison.change is None:
        return
    sides = {"before": comparison.before, "after": comparison.after}
    for name, side in sides.items():
        found = inference.steadiness([run.measurement(comparison.unit) for run in side])
        if found.verdict == "unsteady":
            yield (
                f"The runs {name} are unsteady: they vary by {spread(found.between)}. Compare "
                "them without --vs to see where"
            )
    if all("tokens" in run.rates for run in comparison.runs):
        before, after = (comparison.rate(side, "tokens") for side in sides.values())
        if abs(after / before / comparison.change.ratio - 1) > inference.TOLERANCE:
            yield f"The samples differ in length. In tokens a second it is {ratio(after / before)}"
