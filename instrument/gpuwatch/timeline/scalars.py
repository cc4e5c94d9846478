"""Holds the points of the job's metrics, from any thread, until the publisher takes them."""

import threading
from collections.abc import Hashable
from functools import partial
from typing import Any, Final, NamedTuple

from gpuwatch.records.metrics import FIELDS, NS_IN_MS, FlatPoints, Metrics, Points, packed, thinned
from gpuwatch.records.structs import clean_text
from gpuwatch.timeline.detector import Detector
from gpuwatch.timeline.device_values import DeviceValues

MAX_NAMES: Final = 2048
_LONGEST_NAME: Final = 250
_MOST_POINTS_HELD: Final = 1 << 16  # The publisher may be late, or there may be none yet.
_BINS_WHEN_FULL: Final = 8

# What we observe has two points in so many steps, so a job that logs nothing has a small journal.
_STEPS_IN_AN_OBSERVED_BIN: Final = 16
_MOST_OBSERVED_BINS: Final = 16
# Metrics must leave the journal's room to the steps. Past this allowance they are thinned, and
# all but the first few are sent less often.
_FIRST_ALLOWANCE_BYTES: Final = 16 << 20
_ALLOWANCE_BYTES_PER_S: Final = 8 << 10
_ALWAYS_SENT: Final = 8
_POINT_BYTES: Final = 16

# Where two sources have the same name, the higher standing wins.
OBSERVED, RETURNED, LOGGED = range(3)


class Source(NamedTuple):
    """Where a metric comes from: a logger, or a probe of ours."""

    name: Hashable
    standing: int = LOGGED


_OUR_PROBES: Final = Source("gpuwatch", OBSERVED)


class _Series:
    __slots__ = ("last_step", "name", "points", "rival", "source")

    def __init__(self, name: str, source: Source) -> None:
        self.name = clean_text(name, _LONGEST_NAME)
        self.source = source
        self.points: FlatPoints = []
        self.last_step = -1
        self.rival: tuple[Source, FlatPoints] | None = None  # its point, since the source's last

    def gives_way(self, source: Source, point: FlatPoints) -> bool:
        """A metric that goes to two loggers is taken from one. The other takes over only once it
        has had two points in a row."""
        if self.rival is None or self.rival[0] != source:
            self.rival = source, point
            return False
        self.source, earlier = self.rival
        if earlier[0] > self.last_step:
            self.points += earlier
        return True


class MetricPoints:
    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._series: dict[str, _Series] = {}
        self._device_values = DeviceValues()
        self._held = 0
        self._thinning = threading.Lock()  # The script's threads never wait for it.
        self._allowance_bytes = float(_FIRST_ALLOWANCE_BYTES)
        self._taken_ns = 0

    def observe(self, name: str, value: float, step: int, source: Source = _OUR_PROBES) -> None:
        """Takes a value that we saw for ourselves, of the step with that number, from 1."""
        detector = self._detector
        t_ms = (detector.clock_ns() - detector.began_ns) // NS_IN_MS
        self._add(name, source, [step, t_ms, value, None])

    def observe_steps(self, name: str, steps: list[int], values: list[float]) -> None:
        """Takes such values of the steps since the last frame, and spreads them over that time."""
        now_ms, count = self._detector.now_ns() // NS_IN_MS, len(steps)
        since_ms = self._taken_ns // NS_IN_MS
        points: FlatPoints = [None] * (FIELDS * count)
        points[0::FIELDS], points[2::FIELDS] = steps, values
        points[1::FIELDS] = [
            since_ms + (now_ms - since_ms) * n // count for n in range(1, count + 1)
        ]
        self._add(name, _OUR_PROBES, points)

    def put(self, name: str, value: Any, source: Source, logged_step: int | None = None) -> None:
        """Takes a value of the present step, which may be on a device. It raises TypeError or
        ValueError for one that cannot be recorded."""
        if (series := self._series.get(name)) is None:
            if len(self._series) >= MAX_NAMES:
                raise ValueError(f"only {MAX_NAMES:,} names are kept")
        elif series.source.standing > source.standing:
            return
        step, t_ms = self._detector.present_step(), self._detector.now_ns() // NS_IN_MS
        if type(value) is float and not self._device_values.is_awaited(name):
            self._add(name, source, [step, t_ms, value, logged_step])
        else:
            deliver = partial(self._arrived, name, source, step, t_ms, logged_step)
            self._device_values.read(name, value, deliver)

    def poll(self) -> None:
        """Takes the values that have come from a device. Call it on the training thread."""
        self._device_values.poll()

    def _arrived(
        self, name: str, source: Source, step: int, t_ms: int, logged_step: int | None, value: float
    ) -> None:
        self._add(name, source, [step, t_ms, value, logged_step])

    def _add(self, name: str, source: Source, point: FlatPoints) -> None:
        series = self._series.get(name)
        if series is None or series.source != source:
            if series is None or series.source.standing < source.standing:
                series = self._series[name] = _Series(name, source)
            elif series.source.standing > source.standing or not series.gives_way(source, point):
                return
        series.points += point
        series.last_step, series.rival = point[0], None
        self._held += 1
        if self._held > _MOST_POINTS_HELD:
            self._make_room(series.points)

    def _make_room(self, points: FlatPoints) -> None:
        count = len(points)
        if count > 8 * _BINS_WHEN_FULL * FIELDS and self._thinning.acquire(blocking=False):
            try:
                count = len(points)  # The publisher may just have taken them.
                points[:count] = thinned(points[:count], _BINS_WHEN_FULL)
            finally:
                self._thinning.release()

    def take(self, t_ns: int, step: int, takes_all: bool) -> list[Metrics]:
        """Gives the publisher's thread a record of the new points, if there are any."""
        earned_bytes = _ALLOWANCE_BYTES_PER_S * (t_ns - self._taken_ns) / 1e9
        self._allowance_bytes = min(_FIRST_ALLOWANCE_BYTES, self._allowance_bytes + earned_bytes)
        self._taken_ns = t_ns
        every = list(self._series.values())
        if self._allowance_bytes < 0 and not takes_all:
            every = every[:_ALWAYS_SENT]
        else:
            self._held = 0
        found = [self._take(series, t_ns, step) for series in every if series.points]
        self._allowance_bytes -= sum(len(p.name) + _POINT_BYTES * len(p.values) for p in found)
        return [Metrics(t_ns, step, found)] if found else []

    def _take(self, series: _Series, t_ns: int, step: int) -> Points:
        with self._thinning:
            points = series.points[:]
            del series.points[: len(points)]
        is_observed = series.source.standing != LOGGED
        if is_observed:
            bins = len(points) // (FIELDS * _STEPS_IN_AN_OBSERVED_BIN)
            points = thinned(points, max(1, min(_MOST_OBSERVED_BINS, bins)))
        elif self._allowance_bytes < _ALLOWANCE_BYTES_PER_S:
            points = thinned(points, 1)
        return packed(series.name, points, is_observed, t_ns, step)
