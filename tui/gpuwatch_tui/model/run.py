"""A run: the processes of one job, and the figures that speak for them all."""

import statistics
from typing import Final, NamedTuple

from gpuwatch.records.structs import Progress, RunState
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.profiles import Profile
from gpuwatch_tui.model.steps import StepTimes

_PACE_NS: Final = 10_000_000_000
_PACE_STEPS: Final = 5
_MOST_STEPS_SORTED: Final = 4096


class Pace(NamedTuple):
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    steps_per_s: float | None = None


class Run:
    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self.damaged_frames = 0
        self._processes: dict[int, Process] = {}

    def process(self, rank: int) -> Process:
        if rank not in self._processes:
            self._processes = dict(sorted({**self._processes, rank: Process(rank)}.items()))
        return self._processes[rank]

    @property
    def ranks(self) -> list[Process]:
        """Those that have been heard from."""
        return [p for p in self._processes.values() if p.start and p.progress.latest]

    @property
    def lead(self) -> Process:
        """The rank whose step times stand for the job's."""
        return self.ranks[0]

    @property
    def name(self) -> str:
        return self._progress(None)[0].name

    @property
    def started_unix_s(self) -> float:
        return min(process.start.unix_s for process in self.ranks if process.start)

    @property
    def world_size(self) -> int:
        return max(process.start.world_size for process in self.ranks if process.start)

    @property
    def t_ns(self) -> int:
        return self.lead.t_ns

    @property
    def state(self) -> RunState:
        is_running = any(process.state == "running" for process in self.ranks)
        return "running" if is_running else self.culprit.state

    @property
    def culprit(self) -> Process:
        """The rank that died first, if any has. A launcher sends SIGTERM to those that are left."""

        def order(process: Process) -> tuple[bool, float]:
            started_unix_s = process.start.unix_s if process.start else 0
            return "SIGTERM" in (process.pulse.cause or ""), started_unix_s + process.t_ns / 1e9

        return min((p for p in self.ranks if p.error), key=order, default=self.lead)

    @property
    def error(self) -> str | None:
        culprit = self.culprit
        return (
            f"Rank {culprit.rank}: {culprit.error}"
            if culprit.error and self.world_size > 1
            else culprit.error
        )

    def _progress(self, t_ns: int | None) -> list[Progress]:
        found = (p.progress.latest if t_ns is None else p.progress.at(t_ns) for p in self.ranks)
        return [progress for progress in found if progress is not None]

    def steps(self, t_ns: int | None = None) -> int:
        return max((progress.steps for progress in self._progress(t_ns)), default=0)

    def samples(self, t_ns: int | None = None) -> int | None:
        return _total([progress.samples for progress in self._progress(t_ns)])

    def tokens(self, t_ns: int | None = None) -> int | None:
        return _total([progress.tokens for progress in self._progress(t_ns)])

    def profiles(self) -> list[Profile]:
        """Oldest first."""
        found = [profile for process in self.ranks for profile in process.profiles()]
        return sorted(found, key=lambda profile: (profile.first_step or 0, -(profile.rank or 0)))

    def step_times(self) -> StepTimes | None:
        return self.lead.steps.times()

    def pace(self, t_ns: int | None = None) -> Pace:
        """Over the whole run, or over the ten seconds before `t_ns`."""
        paces = [_pace(process, t_ns) for process in self.ranks]
        samples, tokens, steps = zip(*paces, strict=True)
        return Pace(
            None if None in samples or self.samples(t_ns) is None else sum(samples),
            None if None in tokens or self.tokens(t_ns) is None else sum(tokens),
            steps[0],
        )

    def recent_step_s(self, start_ns: int, end_ns: int) -> tuple[float, float | None] | None:
        """The median step, and the 99th percentile where single steps are still at hand."""
        stretches = self.lead.steps.stretches.between(start_ns, end_ns)[-_MOST_STEPS_SORTED:]
        if not stretches:
            return None
        times = sorted(stretch.duration_ns / stretch.steps / 1e9 for stretch in stretches)
        single = all(stretch.steps == 1 for stretch in stretches)
        return statistics.median_low(times), times[int(len(times) * 0.99)] if single else None


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts or not counts else sum(filter(None, counts))


def _pace(process: Process, t_ns: int | None) -> Pace:
    history = process.steps
    stretches, overrun_ns = [history.whole], 0.0
    if t_ns is not None:
        span_ns = max(_PACE_NS, int(_PACE_STEPS * (history.usual_ns or 0)))
        last = history.stretches.at(t_ns)
        if last is None:
            return Pace()
        stretches = history.stretches.between(t_ns - span_ns, t_ns)
        since_ns = max(last.t_ns, history.profiled_until_ns)
        # Whole steps only, so the figure is steady; but a step that runs late pulls it down.
        overrun_ns = max(0.0, min(t_ns, process.t_ns) - since_ns - 2 * (history.usual_ns or 0))
    seconds = (sum(stretch.duration_ns for stretch in stretches) + overrun_ns) / 1e9
    if not seconds:
        return Pace()
    return Pace(
        sum(stretch.samples for stretch in stretches) / seconds,
        sum(stretch.tokens for stretch in stretches) / seconds,
        sum(stretch.steps for stretch in stretches) / seconds,
    )
