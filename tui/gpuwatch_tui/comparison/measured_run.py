"""A run, reduced to what a comparison needs, so that many fit in memory."""

import math
import statistics
from dataclasses import dataclass
from typing import Final

from gpuwatch.records.structs import RunState
from gpuwatch_tui.comparison import outcomes, resources, setups
from gpuwatch_tui.comparison.distributions import student_95
from gpuwatch_tui.comparison.inference import NORMAL_95, Measurement
from gpuwatch_tui.comparison.steady import StepGroup, Unit, after_warm_up, step_groups
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.profiles import Profile
from gpuwatch_tui.model.run import Run

_PARTS: Final = 8  # They are few and long, so that neighbours are nearly independent.
_CURVE_POINTS: Final = 80


@dataclass(frozen=True)
class MeasuredRun:
    """A run's figures, with the warm-up left out."""

    id: str
    name: str
    state: RunState
    error: str | None
    ranks: int
    restarted: bool
    sampled: bool  # Parts of a long journal were passed over.
    command: list[str] | None
    setup: setups.Setup
    steps: int
    warm_up_steps: int
    rates: dict[Unit, float]  # Each counted unit has a rate a second, over all ranks.
    shares: dict[int, dict[str, float]]  # These divide the time by rank and phase.
    data_sampled: bool
    parts: list[StepGroup]  # These and the curves are the lead rank's.
    warm_up_curve: list[StepGroup]
    curve: list[StepGroup]
    used: resources.Resources
    profile: Profile | None
    total_steps: int  # with the warm-up
    metrics: dict[str, float]  # the last value of each
    has_setup: bool  # An earlier gpuwatch recorded less of it.

    @property
    def step_s(self) -> float:
        return 1 / self.rates["steps"]

    @property
    def lacks_ranks(self) -> bool:
        return len(self.shares) < self.ranks

    @property
    def energy_per_sample_j(self) -> float | None:
        power_w, rate = self.used.gpu_power_w, self.rates.get("samples")
        return power_w / (rate * len(self.shares) / self.ranks) if power_w and rate else None

    def within(self, unit: Unit) -> float | None:
        """Returns the standard deviation of the pace's logarithm, over the run's parts."""
        paces = [math.log(part.rate(unit)) for part in self.parts if part.rate(unit)]
        return statistics.stdev(paces) if len(paces) > 2 else None

    def measurement(self, unit: Unit) -> Measurement:
        within, count = self.within(unit), len(self.parts)
        if within is not None:
            within *= student_95(count - 1) / NORMAL_95 / math.sqrt(count)
        return Measurement(math.log(self.rates[unit]), within)

    def time_s(self, per: Unit, rank: int | None = None) -> dict[str, float]:
        """Returns the wall time of a step, sample or token by phase, for one rank or as the mean
        over ranks."""
        chosen = list(self.shares.values()) if rank is None else [self.shares[rank]]
        return {
            phase: statistics.fmean(shares.get(phase, 0) for shares in chosen) / self.rates[per]
            for phase in dict.fromkeys(phase for shares in chosen for phase in shares)
        }


def measure(run: Run) -> MeasuredRun:
    # A restart brings another warm-up, and maybe another number of ranks.
    since = ((p, p.endings[-1].t_ns if p.endings else 0) for p in run.ranks)
    ranks = [(p, steady) for p, ns in since if (steady := after_warm_up(p.steps, ns)) is not None]
    if not ranks:
        when = " since its last restart" if run.attempt else ""
        raise UsageError(f"{run.name} ({run.id}) has no timed step{when}: no pace to compare")
    lead, steady = ranks[0]
    rates: dict[Unit, float] = {"steps": steady.total.rate("steps")}
    counted: dict[Unit, int | None] = {"samples": run.samples(), "tokens": run.tokens()}
    for unit, count in counted.items():
        if count and steady.total.rate(unit):
            # Ranks that are not seen count as these do, or a missing node would read as a slowdown.
            distinct = run.world_size * len(run.counted(unit)) / len(run.ranks)
            rates[unit] = distinct * statistics.fmean(s.total.rate(unit) for _, s in ranks)
    profiles = [profile for profile in run.profiles() if profile.summary.steps]
    warm_up_steps = sum(stretch.steps for stretch in steady.warm_up)
    return MeasuredRun(
        run.id,
        run.name,
        run.state,
        run.error,
        run.world_size,
        run.attempt > 0,
        run.has_unread_parts,
        lead.environment.command if lead.environment else None,
        setups.describe(run),
        steady.total.steps,
        warm_up_steps,
        rates,
        {process.rank: each.shares for process, each in ranks},
        any(p.progress.latest.data_sampled for p, _ in ranks if p.progress.latest),
        steady.without_pauses(lead.steps, _PARTS),
        step_groups(steady.warm_up, math.ceil(_CURVE_POINTS * warm_up_steps / steady.total.steps)),
        step_groups(steady.stretches, _CURVE_POINTS),
        resources.used(ranks),
        profiles[-1] if profiles else None,
        run.steps(),
        outcomes.final_metrics(run),
        bool(run.lead.setup),
    )
