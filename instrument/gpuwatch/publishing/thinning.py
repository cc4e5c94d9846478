"""Keeps a journal within its budget, by writing less often and in less detail as it fills."""

import itertools
import statistics
from collections.abc import Hashable
from typing import Final

from gpuwatch.publishing.recaps import GatheredMetrics
from gpuwatch.records.metrics import Metrics
from gpuwatch.records.profiles import Capture
from gpuwatch.records.structs import (
    RECOUNT,
    AnyRecord,
    GpuSample,
    Lines,
    Site,
    Steps,
    merge_lines,
)

_FIRST_PERIOD_S: Final = 10.0
_OUTLIER_RATIO: Final = 3
_MAX_OUTLIERS: Final = 8
_MAX_ROWS_HELD: Final = 4096
_BINS_OF_METRICS: Final = 16


def period_s(written_bytes: int, budget_bytes: int) -> float:
    """Returns the time between writes, which is 0 for the first half of the budget. Then it grows
    fourfold each time the room left halves, so each stage lasts twice as long as the one before."""
    room = max(1e-3, 1 - written_bytes / budget_bytes)
    return 0.0 if room > 0.5 else _FIRST_PERIOD_S * (0.5 / room) ** 2


class Thinner:
    """Gathers many ticks' records into one frame's: the latest of each reading, and steps merged
    into totals with their outliers kept, and each metric's extremes."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, AnyRecord] = {}
        self._steps: list[Steps] = []
        self._rows = 0
        self._metrics = GatheredMetrics(_BINS_OF_METRICS)

    def add(self, records: list[AnyRecord]) -> None:
        for record in records:
            if isinstance(record, Steps):
                self._steps.append(record)
                self._rows += len(record.counts)
                continue
            if isinstance(record, Metrics):
                self._metrics.add(record)
                continue
            key = _key(record)
            earlier = self._latest.pop(key, None)
            if isinstance(record, Lines) and isinstance(earlier, Lines):
                record = merge_lines(earlier, record)
            self._latest[key] = record
        if self._rows > _MAX_ROWS_HELD:
            self._merge_steps()

    def take(self) -> list[AnyRecord]:
        self._merge_steps()
        records: list[AnyRecord] = [*self._steps]
        if taken := self._metrics.take():
            records.append(self._metrics.as_record(Metrics, taken))
        records += self._latest.values()
        self._latest, self._steps, self._rows = {}, [], 0
        return records

    def _merge_steps(self) -> None:
        if self._steps:
            self._steps = [_thin(self._steps)]
            self._rows = len(self._steps[0].counts)


def _key(record: AnyRecord) -> Hashable:
    if isinstance(record, GpuSample):
        return GpuSample, record.index
    if isinstance(record, Site):
        return Site, record.id
    if isinstance(record, Capture):
        return Capture, record.state, max(-1, record.ticket)  # The automatic ones share a key.
    is_reading = hasattr(record, "t_ns")
    return type(record) if is_reading else id(record)


def _thin(parts: list[Steps]) -> Steps:
    def joined(columns: list[list[int]]) -> list[int]:
        return [
            value
            for part, column in zip(parts, columns, strict=True)
            for value in column or [0] * len(part.counts)
        ]

    names = dict.fromkeys(name for part in parts for name in part.time_ns)
    times = {name: joined([part.time_ns.get(name, []) for part in parts]) for name in names}
    counts = joined([part.counts for part in parts])
    durations = [sum(row) for row in zip(*times.values(), strict=True)] or [0] * len(counts)
    each = [duration / max(1, count) for duration, count in zip(durations, counts, strict=True)]
    usual = statistics.median(each)
    slow = [row for row, spent in enumerate(each) if spent > _OUTLIER_RATIO * usual]
    alone = sorted(slow, key=each.__getitem__)[-_MAX_OUTLIERS:]
    alone += [row for row, count in enumerate(counts) if count in (0, RECOUNT)]
    alone += [row for row, spent in enumerate(times.get("profiling", ())) if spent]
    edges = sorted({0, len(counts), *alone, *(row + 1 for row in alone)})

    def merged(column: list[int]) -> list[int]:
        return [sum(column[start:end]) for start, end in itertools.pairwise(edges)]

    worker_start = merged(joined([part.worker_start_ns for part in parts]))
    return Steps(
        parts[0].start_ns,
        parts[0].first_step,
        merged(counts),
        merged(joined([part.samples for part in parts])),
        merged(joined([part.tokens for part in parts])),
        {name: merged(column) for name, column in times.items()},
        worker_start if any(worker_start) else [],
    )
