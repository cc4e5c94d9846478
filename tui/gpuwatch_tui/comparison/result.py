"""Everything that `gpuwatch compare` finds, before it is put into words."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from gpuwatch_tui.comparison import breakdown, inference, outcomes, setups
from gpuwatch_tui.comparison.measured_run import MeasuredRun
from gpuwatch_tui.comparison.steady import Unit

_UNITS: Final[tuple[Unit, ...]] = ("samples", "tokens", "steps")
_SAME_WORK: Final = 1.02
_BATCH_OPTION: Final = re.compile(r"batch|accum|^-+(bsz?|b)$", re.IGNORECASE)


@dataclass(frozen=True)
class Comparison:
    """Compares two sides of runs. With none `after`, the question is why those `before` vary."""

    before: Sequence[MeasuredRun]
    after: Sequence[MeasuredRun] = ()

    @cached_property
    def runs(self) -> list[MeasuredRun]:
        return [*self.before, *self.after]

    @cached_property
    def sided_runs(self) -> list[tuple[str, MeasuredRun]]:
        """Each run after the name of its side, which is empty if there is only one side."""
        sides = {"before" if self.after else "": self.before, "after": self.after}
        return [(side, run) for side, runs in sides.items() for run in runs]

    @cached_property
    def unit(self) -> Unit:
        """What throughput counts: the best that every run has."""
        return next(unit for unit in _UNITS if all(unit in t.rates for t in self.runs))

    @cached_property
    def per(self) -> Unit:
        """What times are given for: a step, unless steps hold different amounts of work."""
        work = [run.rates[self.unit] * run.step_s for run in self.runs]
        return "steps" if max(work) <= min(work) * _SAME_WORK else self.unit

    @cached_property
    def differences(self) -> list[setups.Difference]:
        return setups.differences([run.setup for run in self.runs])

    @cached_property
    def outcomes(self) -> list[outcomes.Outcome]:
        return outcomes.outcomes([run.metrics for run in self.runs])

    @cached_property
    def unequal_work(self) -> list[str]:
        """The settings that make one run's step another amount of work than another's."""
        names = [found.name for found in self.differences if found.kind == "work"]
        if self.unit == "steps":
            options = (found.name for found in self.differences if found.kind == "command")
            names += filter(_BATCH_OPTION.search, options)
        return names

    @property
    def is_measurable(self) -> bool:
        return self.unit != "steps" or not self.unequal_work

    @cached_property
    def change(self) -> inference.Change | None:
        """How the pace changed. It is None with one side, or if only unequal steps were counted."""
        if not self.after or not self.is_measurable:
            return None
        return inference.change(self._measured(self.before), self._measured(self.after))

    @cached_property
    def steadiness(self) -> inference.Steadiness | None:
        """How much repeats vary. It is None with two sides, or if they are plainly no repeats."""
        if self.after or self.unequal_work:
            return None
        return inference.steadiness(self._measured(self.before))

    @property
    def verdict(self) -> str:
        if self.change is not None:
            return self.change.verdict
        return "same" if self.steadiness and self.steadiness.verdict == "steady" else "unclear"

    @cached_property
    def within(self) -> float | None:
        known = [s for run in self.runs if (s := run.within(self.unit)) is not None]
        return statistics.fmean(spread**2 for spread in known) ** 0.5 if known else None

    @cached_property
    def spread_source(self) -> breakdown.SpreadSource | None:
        return breakdown.spread_source(self.before, self.per) if self.steadiness else None

    @cached_property
    def phases(self) -> list[breakdown.TimeChange]:
        if not self.after:
            return []
        sides = (self.before, self.after)
        return breakdown.time_changes(*([run.time_s(self.per) for run in side] for side in sides))

    @cached_property
    def families(self) -> list[breakdown.TimeChange]:
        return breakdown.family_time_changes(self.before, self.after, self.per)

    def rate(self, side: Sequence[MeasuredRun], unit: Unit | None = None) -> float:
        return statistics.geometric_mean(run.rates[unit or self.unit] for run in side)

    def scaling_efficiency(self, run: MeasuredRun) -> float | None:
        """Returns its throughput for each rank, over that of the runs with the fewest ranks."""
        counts = {each.ranks for each in self.runs}
        if len(counts) == 1 or self.unit == "steps":
            return None
        smallest = [each for each in self.runs if each.ranks == min(counts)]
        base = statistics.geometric_mean(t.rates[self.unit] / t.ranks for t in smallest)
        return run.rates[self.unit] / run.ranks / base

    def _measured(self, side: Sequence[MeasuredRun]) -> list[inference.Measurement]:
        return [run.measurement(self.unit) for run in side]
