"""Words the job's own alerts, other than a hang's, for when no viewer may be looking."""

from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from gpuwatch.records import exhaustion, growth_policy, pressure_policy, tracebacks
from gpuwatch.records.incidents import Checkpoint
from gpuwatch.records.memory import MemoryUse, shape_text
from gpuwatch.records.numerics import Divergence, NonFinite
from gpuwatch.records.structs import (
    AllocatorSample,
    AnyRecord,
    End,
    GpuSample,
    HostSample,
    JobSample,
    Progress,
    Start,
)

_READINGS: Final = (JobSample, HostSample, AllocatorSample, Checkpoint)
_MOST_READINGS: Final = growth_policy.HORIZON_NS // 1_000_000_000
_GROWTH_PERIOD_NS: Final = 5_000_000_000
_LONGEST_ERROR: Final = 300

Alert = tuple[str, str]  # a title, and a text


class TroubleWatch:
    def __init__(self) -> None:
        self._latest: dict[type, Any] = {}
        self._readings: defaultdict[type, deque[Any]] = defaultdict(_new_readings)
        self._gpus: defaultdict[int, deque[GpuSample]] = defaultdict(_new_readings)
        self._told: set[object] = set()
        self._next_growth_ns = 0

    def add(self, record: AnyRecord) -> None:
        self._latest[type(record)] = record
        if (now := self._latest.get(Progress)) is None or not growth_policy.has_warmed_up(now):
            return
        if isinstance(record, GpuSample):
            self._gpus[record.index].append(record)
        elif isinstance(record, _READINGS):
            readings = self._readings[type(record)]
            if isinstance(record, Checkpoint) and readings and readings[-1].step == record.step:
                readings.pop()
            readings.append(record)

    def new_alerts(self) -> Iterator[Alert]:
        """Yields each trouble once."""
        for key, title, words in self._troubles():
            if key not in self._told:
                self._told.add(key)
                yield self._alert(title, words)

    def of_death(self, end: End) -> Alert:
        error = (end.error or "").partition("\n")[0][:_LONGEST_ERROR]
        place = tracebacks.own_place(end.traceback or "")
        at = f", at {Path(place.file).name}:{place.line}" if place else ""
        is_memory = exhaustion.of(end.traceback or "") in ("gpu", "host", "shm")
        title = "out of memory" if is_memory else "an error ended the run"
        return self._alert(title, f"has ended on an error{at}: {error}")

    def _alert(self, title: str, words: str) -> Alert:
        start, now = self._latest[Start], self._latest.get(Progress)
        name = now.name if now else "the job"
        who = f"Rank {start.rank} of {name}" if start.world_size > 1 else name
        details = f"On {start.host}, run: gpuwatch report {start.run_id}"
        return f"gpuwatch: {title}", f"{who} {words.rstrip('.')}. {details}"

    def _troubles(self) -> Iterator[tuple[object, str, str]]:
        bad, rise = self._latest.get(NonFinite), self._latest.get(Divergence)
        if bad is not None and not bad.is_over:
            words = f"has had values that are not finite since step {bad.step:,}"
            yield (NonFinite, bad.step), "NaN or infinity", words
        elif rise is not None and not rise.is_over:
            levels = f"from {rise.trend:.3g} to {rise.level:.3g}"
            words = f"has seen its loss rise {levels} since step {rise.step:,}"
            yield (Divergence, rise.step), "the loss has diverged", words
        if (now := self._latest.get(Progress)) is not None and now.t_ns >= self._next_growth_ns:
            self._next_growth_ns = now.t_ns + _GROWTH_PERIOD_NS
            yield from self._shortages()

    def _shortages(self) -> Iterator[tuple[object, str, str]]:
        jobs, hosts, allocator, saves = (list(self._readings[kind]) for kind in _READINGS)
        if retries := pressure_policy.recent_retries(allocator):
            words = f"has had to empty torch's cache {retries:,} times to make room"
            yield MemoryUse, "GPU memory is nearly full", words
        elif large := pressure_policy.shape_that_would_not_fit(self._latest.get(MemoryUse)):
            words = f"has no room for a batch of {shape_text(large.shape)}, and its batches vary"
            yield MemoryUse, "GPU memory is nearly full", words
        gpus = {index: list(samples) for index, samples in self._gpus.items()}
        pools = [
            *growth_policy.memory_pools(jobs, hosts, allocator, gpus),
            *growth_policy.counted_pools(jobs),
        ]
        for growth in (*map(growth_policy.of, pools), growth_policy.of_the_disk(saves)):
            if growth is not None and growth.is_urgent:
                name = growth.pool.name
                words = f"may have {growth.left_s / 60:.0f} min left. {name}: the use keeps growing"
                yield growth.pool.resource, f"running out: {name}", words


def _new_readings() -> deque[Any]:
    return deque(maxlen=_MOST_READINGS)
