"""Gathers many ticks' metrics into one record: for a thinned journal, and for a sampled one."""

import itertools
from typing import Final

from gpuwatch.records.metrics import FIELDS, FlatPoints, Metrics, MetricsRecap, packed, thinned

_BINS_IN_A_RECAP: Final = 1024
_MOST_BINS_OF_A_METRIC: Final = 64
_FEWEST_BYTES_BETWEEN: Final = 256 << 10
_SHORTEST_SAMPLED_BYTES: Final = 8 << 10  # as one rank's of very many
_ROOM_BETWEEN: Final = 32  # times the last recap's size
_POINT_BYTES: Final = 20

Key = tuple[str, bool]  # a name, and whether it is observed


class GatheredMetrics:
    """Shares some bins between the metrics, and keeps the extremes of each bin."""

    def __init__(self, bins: int) -> None:
        self.points: dict[Key, FlatPoints] = {}
        self.t_ns = self.step = 0
        self._bins = bins

    @property
    def _bins_each(self) -> int:
        return max(1, min(_MOST_BINS_OF_A_METRIC, self._bins // max(1, len(self.points))))

    def add(self, record: Metrics) -> None:
        self.t_ns, self.step = record.t_ns, record.step
        bins = self._bins_each
        for points in record.series:
            key = points.name, points.is_observed
            held = self.points.setdefault(key, [])
            held += itertools.chain.from_iterable(record.each_of(points))
            if len(held) > 16 * bins * FIELDS:
                self.points[key] = thinned(held, 2 * bins)

    def take(self) -> dict[Key, FlatPoints]:
        bins, taken, self.points = self._bins_each, self.points, {}
        return {key: thinned(points, bins) for key, points in taken.items()}

    def as_record(self, kind: type[Metrics], taken: dict[Key, FlatPoints]) -> Metrics:
        series = [
            packed(name, points, is_observed, self.t_ns, self.step)
            for (name, is_observed), points in taken.items()
        ]
        return kind(self.t_ns, self.step, series)


class Recaps:
    """Makes a recap whenever the journal has grown enough, and one at the end of a long one."""

    def __init__(self) -> None:
        self._gathered = GatheredMetrics(_BINS_IN_A_RECAP)
        self._extremes: dict[Key, FlatPoints] = {}
        self._due_bytes = _FEWEST_BYTES_BETWEEN

    def add(self, record: Metrics) -> None:
        self._gathered.add(record)

    def take_if_due(self, journal_bytes: int, is_last: bool) -> Metrics | None:
        is_due = journal_bytes >= self._due_bytes and self._gathered.points
        has_any = self._extremes or self._gathered.points
        if not is_due and not (is_last and has_any and journal_bytes > _SHORTEST_SAMPLED_BYTES):
            return None
        recap = self._extremes | {
            key: self._with_extremes(key, points) for key, points in self._gathered.take().items()
        }
        size = sum(len(name) + _POINT_BYTES * len(p) // FIELDS for (name, _), p in recap.items())
        self._due_bytes = journal_bytes + max(_FEWEST_BYTES_BETWEEN, _ROOM_BETWEEN * size)
        return self._gathered.as_record(MetricsRecap, recap)

    def _with_extremes(self, key: Key, points: FlatPoints) -> FlatPoints:
        points = self._extremes.get(key, []) + points
        self._extremes[key] = thinned(points, 1)
        return points
