"""A job's metrics, each in bounded memory. Thinning keeps the extremes, at their own steps."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Final

from gpuwatch.records.metrics import NS_IN_MS, Metrics, MetricsRecap, telling_points
from gpuwatch.records.structs import Scalars

_POINTS_OF_A_RANK: Final = 1 << 19
_MOST_POINTS: Final = 8192  # of one metric
_FEWEST_POINTS: Final = 64


class Metric:
    """`last`, `min` and `max` are exact, however much was thinned. The last two are of the finite
    values, and are None if there was none."""

    def __init__(self, name: str, is_observed: bool) -> None:
        self.name = name
        self.is_observed = is_observed  # The script did not log it.
        self.steps, self.times_ms, self.values = array("d"), array("d"), array("d")
        self.min: float | None = None
        self.max: float | None = None
        self.first_non_finite_step: int | None = None

    @property
    def last(self) -> float:
        return self.values[-1]

    def at(self, t_ns: int) -> float | None:
        """Returns the last value no later than `t_ns`."""
        count = bisect_right(self.times_ms, t_ns / NS_IN_MS)
        return self.values[count - 1] if count else None

    def note_extremes(self, steps: Sequence[int], values: Sequence[float]) -> None:
        finite = values
        if not math.isfinite(sum(values)):
            finite = list(filter(math.isfinite, values))
            odd = [s for s, value in zip(steps, values, strict=True) if not math.isfinite(value)]
            if self.first_non_finite_step is not None:
                odd.append(self.first_non_finite_step)
            self.first_non_finite_step = min(odd, default=None)
        if finite:
            low, high = min(finite), max(finite)
            if self.min is None or low < self.min:
                self.min = low
            if self.max is None or high > self.max:
                self.max = high

    def extend(self, steps: list[int], times_ms: list[int], values: list[float]) -> None:
        _extend_in_order(self.steps, steps)
        _extend_in_order(self.times_ms, times_ms)
        self.values.fromlist(values)

    def thin(self, limit: int) -> None:
        """Leaves the latest points as they are, and the extremes of even bins before them."""
        old = len(self.values) - limit // 4
        kept = sorted({0, *telling_points(self.steps[:old], self.values[:old], limit // 6)})
        for column in (self.steps, self.times_ms, self.values):
            column[:old] = array("d", map(column.__getitem__, kept))


def _extend_in_order(column: "array[float]", later: list[int]) -> None:
    """Steps begin again if the first ones turn out to be warm-up. What came before is put there."""
    if (not column or column[-1] <= later[0]) and (len(later) == 1 or later == sorted(later)):
        column.extend(later)
        return
    for each in later:
        after = bisect_right(column, each)
        column[after:] = array("d", [each]) * (len(column) - after + 1)


class MetricHistory(dict[str, Metric]):
    """One rank's metrics by name, in the order in which they first came."""

    _room = _POINTS_OF_A_RANK

    def thin(self, by: int) -> None:
        """Keeps far fewer points, as one rank among many does."""
        self._room //= 16 * by

    def add(self, record: Metrics | Scalars) -> None:
        if isinstance(record, Scalars):
            for name, value in record.values.items():
                self._add(name, False, [record.step], [record.t_ns // NS_IN_MS], [value], False)
            return
        is_recap = type(record) is MetricsRecap
        for points in record.series:
            steps, times_ms = record.steps_of(points), record.times_ms_of(points)
            if 0 < len(points.values) == len(steps) == len(times_ms):
                self._add(points.name, points.is_observed, steps, times_ms, points.values, is_recap)

    def _add(
        self,
        name: str,
        is_observed: bool,
        steps: list[int],
        times_ms: list[int],
        values: list[float],
        may_repeat: bool,
    ) -> None:
        metric = self.get(name)
        if metric is None or (metric.is_observed and not is_observed):
            metric = self[name] = Metric(name, is_observed)
        elif is_observed and not metric.is_observed:
            return
        metric.note_extremes(steps, values)
        if may_repeat and metric.values:
            known = bisect_right(times_ms, metric.times_ms[-1])
            steps, times_ms, values = steps[known:], times_ms[known:], values[known:]
        if values:
            metric.extend(steps, times_ms, values)
        if (count := len(metric.values)) > _FEWEST_POINTS:
            limit = max(_FEWEST_POINTS, min(_MOST_POINTS, self._room // len(self)))
            if count > limit:
                metric.thin(limit)


def of_ranks(histories: Iterable[MetricHistory]) -> dict[str, Metric]:
    """Takes each metric from the first rank that logs it, or else from the first that has it."""
    found: dict[str, Metric] = {}
    for history in histories:
        for name, metric in history.items():
            if name not in found or (found[name].is_observed and not metric.is_observed):
                found[name] = metric
    return found


def foremost(metrics: dict[str, Metric]) -> list[Metric]:
    """Sorts losses first, and what the script logged before what was observed."""
    return sorted(metrics.values(), key=lambda m: ("loss" not in m.name.lower(), m.is_observed))
