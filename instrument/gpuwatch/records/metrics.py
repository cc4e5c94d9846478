"""The records of a job's metrics, and the one way in which their points are thinned."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, Final

from gpuwatch.records.base import Part, Record

# In a job, a metric's points lie end to end in one list, which makes no work for the garbage
# collector. Each is the job's step, the time in milliseconds, the value and the logger's step.
FlatPoints = list[Any]
FIELDS: Final = 4
NS_IN_MS: Final = 1_000_000


class Points(Part, frozen=True):
    """Points of one metric, oldest first. They count back from their record, to stay small."""

    name: str
    steps_ago: list[int]
    ms_ago: list[int]
    values: list[float]
    is_observed: bool = False  # We saw it for ourselves, so a logged one of this name replaces it.
    logged_steps: list[int | None] = []  # as the script numbered them for its logger, if it did


class Metrics(Record, tag=45, frozen=True):
    """The points since the last such record."""

    t_ns: int
    step: int
    series: list[Points]

    def steps_of(self, points: Points) -> list[int]:
        return [self.step - ago for ago in points.steps_ago]

    def times_ms_of(self, points: Points) -> list[int]:
        now_ms = self.t_ns // NS_IN_MS
        return [now_ms - ago for ago in points.ms_ago]

    def each_of(self, points: Points) -> Iterator[tuple[int, int, float, int | None]]:
        logged_steps = points.logged_steps or itertools.repeat(None)
        columns = self.steps_of(points), self.times_ms_of(points), points.values, logged_steps
        return zip(*columns, strict=False)


class MetricsRecap(Metrics, tag=46, frozen=True):
    """Repeats a few of the points since the last recap, and each metric's extremes so far. It is
    for a reader that passes over parts of a long journal."""


def packed(name: str, flat: FlatPoints, is_observed: bool, t_ns: int, step: int) -> Points:
    """Returns the points as they stand in a record of that time and step."""
    now_ms, logged_steps = t_ns // NS_IN_MS, flat[3::FIELDS]
    return Points(
        name,
        [step - each for each in flat[0::FIELDS]],
        [now_ms - each for each in flat[1::FIELDS]],
        flat[2::FIELDS],
        is_observed,
        logged_steps if logged_steps.count(None) < len(logged_steps) else [],
    )


def thinned(flat: FlatPoints, bins: int) -> FlatPoints:
    if len(flat) <= 2 * bins * FIELDS:
        return flat
    kept = telling_points(flat[0::FIELDS], flat[2::FIELDS], bins)
    return [field for at in kept for field in flat[at * FIELDS : (at + 1) * FIELDS]]


def telling_points(steps: Sequence[float], values: Sequence[float], bins: int) -> list[int]:
    """Cuts the steps into equal bins. Returns the places of each bin's lowest value, its highest
    and its first that is not finite, and the place of the last value."""
    count, span = len(values), steps[-1] - steps[0]
    if span > 0:
        edges = [bisect_left(steps, steps[0] + span * n / bins) for n in range(1, bins)]
    else:
        edges = [count * n // bins for n in range(1, bins)]
    kept = {count - 1}
    for start, end in itertools.pairwise(sorted({0, *edges, count})):
        part = finite = values[start:end]
        if not math.isfinite(sum(part)):
            finite = list(filter(math.isfinite, part))
            odd = (at for at, value in enumerate(part, start) if not math.isfinite(value))
            kept.update(itertools.islice(odd, 1))
        if finite:
            kept.update((start + part.index(min(finite)), start + part.index(max(finite))))
    return sorted(kept)
