"""A trace's summary, with where it came from and the figures that follow from it."""

from typing import NamedTuple

from gpuwatch.records.profiles import TraceSummary
from gpuwatch.traces.peaks import peak_flop_per_s


class Profile(NamedTuple):
    summary: TraceSummary
    file: str | None = None
    rank: int | None = None
    first_step: int | None = None
    usual_step_s: float | None = None  # of the run's steps with no profiler, which slows them

    @property
    def step_s(self) -> float | None:
        steps = self.summary.steps
        return self.usual_step_s or (self.summary.wall_ns / 1e9 / steps if steps else None)

    def shares(self) -> dict[str, float]:
        """Each family's part of the GPU's time; or with no GPU, of the host's. Largest first."""
        on_gpu = self.summary.gpu is not None
        spent = {f.name: f.device_ns if on_gpu else f.self_cpu_ns for f in self.summary.families}
        total = sum(spent.values()) or 1
        return {name: ns / total for name, ns in spent.items()}

    @property
    def flops_per_step(self) -> float | None:
        flops, steps = self.summary.flops, self.summary.steps
        return flops / steps if flops and steps else None

    @property
    def flop_per_s(self) -> float | None:
        if self.flops_per_step and self.step_s:
            return self.flops_per_step / self.step_s
        flops, wall_ns = self.summary.flops, self.summary.wall_ns
        return flops * 1e9 / wall_ns if flops and wall_ns else None

    @property
    def flops_utilisation(self) -> float | None:
        peak = peak_flop_per_s(self.summary.device)
        return self.flop_per_s / peak if self.flop_per_s and peak else None
