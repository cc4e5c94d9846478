"""Everything that `gpuwatch compare` finds, before it is put into words."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from gpuwatch_tui.comparison import breakdown, inference, setups
from gpuwatch_tui.comparison.steady import Unit
from gpuwatch_tui.comparison.trial import Trial

_UNITS: Final[tuple[Unit, ...]] = ("samples", "tokens", "steps")
_SAME_WORK: Final = 1.02
_BATCH_OPTION: Final = re.compile(r"batch|accum|^-+(bsz?|b)$", re.IGNORECASE)


@dataclass(frozen=True)
class Comparison:
    """With no runs `after`, the question is why those `before` vary."""

    before: Sequence[Trial]
    after: Sequence[Trial] = ()

    @cached_property
    def trials(self) -> list[Trial]:
        return [*self.before, *self.after]

    @cached_property
    def unit(self) -> Unit:
        """What throughput counts: the best that every run has."""
        return next(unit for unit in _UNITS if all(unit in t.rates for t in self.trials))

    @cached_property
    def per(self) -> Unit:
        """What times are given for: a step, unless steps hold different amounts of work."""
        work = [trial.rates[self.unit] * trial.step_s for trial in self.trials]
        return "steps" if max(work) <= min(work) * _SAME_WORK else self.unit

    @cached_property
    def differences(self) -> list[setups.Difference]:
        return setups.differences([trial.setup for trial in self.trials])

    @cached_property
    def unequal_work(self) -> list[str]:
        """The settings that make one run's step another amount of work than another's."""
        return [
            found.name
            for found in self.differences
            if found.kind == "work"
            or (
                self.unit == "steps"
                and found.kind == "command"
                and _BATCH_OPTION.search(found.name)
            )
        ]

    @property
    def is_measurable(self) -> bool:
        return self.unit != "steps" or not self.unequal_work

    @cached_property
    def change(self) -> inference.Change | None:
        """None with one side, or where only steps were counted and they are of unequal size."""
        if not self.after or not self.is_measurable:
            return None
        return inference.change(self._measured(self.before), self._measured(self.after))

    @cached_property
    def steadiness(self) -> inference.Steadiness | None:
        """None with two sides, or where the runs are plainly no repeats of one job."""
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
        known = [s for trial in self.trials if (s := trial.within(self.unit)) is not None]
        return statistics.fmean(spread**2 for spread in known) ** 0.5 if known else None

    @cached_property
    def carrier(self) -> breakdown.Carrier | None:
        return breakdown.carrier(self.before, self.per) if self.steadiness else None

    @cached_property
    def phases(self) -> list[breakdown.Move]:
        if not self.after:
            return []
        sides = (self.before, self.after)
        return breakdown.moves(*([trial.time_s(self.per) for trial in side] for side in sides))

    @cached_property
    def families(self) -> list[breakdown.Move]:
        return breakdown.family_moves(self.before, self.after, self.per)

    def rate(self, side: Sequence[Trial], unit: Unit | None = None) -> float:
        return statistics.geometric_mean(trial.rates[unit or self.unit] for trial in side)

    def scaling_efficiency(self, trial: Trial) -> float | None:
        """Its throughput for each rank, over that of the runs with the fewest ranks."""
        counts = {each.ranks for each in self.trials}
        if len(counts) == 1 or self.unit == "steps":
            return None
        smallest = [each for each in self.trials if each.ranks == min(counts)]
        base = statistics.geometric_mean(t.rates[self.unit] / t.ranks for t in smallest)
        return trial.rates[self.unit] / trial.ranks / base

    def _measured(self, side: Sequence[Trial]) -> list[inference.Measurement]:
        return [trial.measurement(self.unit) for trial in side]
