"""Line charts in braille dots. A column of dots spans all its values, so no spike is lost."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Final, NamedTuple

from gpuwatch_tui.view.render import charts
from gpuwatch_tui.view.render.text import FAINT, TROUBLE, Line

_ACROSS, _DOWN = 2, 4  # dots in a cell
_BLANK: Final = 0x2800
_BITS: Final = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # by column, from the top
_LARGEST: Final = 1e300  # NaN is not below this, and differences of what is stay finite.


class Trace(NamedTuple):
    """A line. Its `xs` must not fall. A value that is not finite breaks it, and gets a mark."""

    xs: Sequence[float]
    ys: Sequence[float]
    style: str
    smoothing: float = 0.0  # the share of the chart's width over which values are averaged


class Axes(NamedTuple):
    first: float
    last: float
    ends: tuple[str, str]  # the labels of those two
    label: Callable[[float], str]
    is_log: bool = False  # It stays linear if a value is negative. A 0 lies on the bottom.
    cursor: float | None = None
    scale: tuple[float, float] | None = None  # the bottom and the top; else the values decide


class _Column(NamedTuple):
    """The finite values in one column of dots. One just outside the chart leads the line in."""

    at: float
    first: float
    last: float
    low: float
    high: float
    total: float
    weight: int
    is_joined: bool  # to the column before


Cells = dict[tuple[int, int], tuple[str, str]]  # text and style, by row and column


def chart(traces: Sequence[Trace], axes: Axes, width: int, height: int) -> list[Line]:
    """Draws `height` rows, and the axis below. Where lines cross, the later one shows."""
    across = max(1, width - charts.AXIS_WIDTH)
    layers: list[tuple[list[_Column], str]] = []
    odd: set[int] = set()
    for trace in traces:
        columns = _columns(trace, axes, across * _ACROSS, odd)
        if trace.smoothing:
            layers.insert(0, (columns, FAINT))
            columns = _smoothed(columns, trace.smoothing * across * _ACROSS / 2)
        layers.append((columns, trace.style))
    scale = _Scale([columns for columns, _ in layers], axes, across * _ACROSS, height * _DOWN)
    cells: Cells = {}
    if axes.cursor is not None and axes.first <= axes.cursor <= axes.last:
        at = min(across - 1, int(_place(axes.cursor, axes, across)))
        cells = {(row, at): ("│", FAINT) for row in range(height)}
    for columns, style in layers:
        cells |= _dots(columns, scale, across * _ACROSS, style)
    cells |= {(0, at // _ACROSS): ("×", TROUBLE) for at in odd}
    ticks = {0: axes.label(scale.top)}
    if height >= 5:
        ticks[height // 2] = axes.label(scale.middle)
    lines = [_row(cells, row, across, ticks.get(row)) for row in range(height)]
    note = "log" if scale.is_log else ""
    return [*lines, charts.axis(axes.label(scale.bottom), across, axes.ends, note)]


def _place(x: float, axes: Axes, size: int) -> float:
    return size * (x - axes.first) / (axes.last - axes.first or 1)


def _columns(trace: Trace, axes: Axes, size: int, odd: set[int]) -> list[_Column]:
    """Sums up each column. Adds to `odd` those that hold a value which cannot be drawn."""
    xs, ys, span = trace.xs, trace.ys, axes.last - axes.first or 1
    edges = [bisect_left(xs, axes.first + span * n / size) for n in range(size)]
    edges.append(max(edges[-1], bisect_right(xs, axes.last)))
    parts: list[tuple[float, Sequence[float]]] = [
        (at, ys[start:end]) for at, (start, end) in enumerate(pairwise(edges)) if start < end
    ]
    if edges[0] > 0:
        parts.insert(0, (min(-1, _place(xs[edges[0] - 1], axes, size)), [ys[edges[0] - 1]]))
    if edges[-1] < len(xs):
        parts.append((max(size, _place(xs[edges[-1]], axes, size)), [ys[edges[-1]]]))
    columns, is_joined = [], False
    for at, part in parts:
        total, low, high = sum(part), min(part), max(part)
        ends_well = abs(part[-1]) < _LARGEST
        if not (math.isfinite(total) and low > -_LARGEST and high < _LARGEST):
            if 0 <= at < size:
                odd.add(int(at))
            part = [value for value in part if abs(value) < _LARGEST]
            total, low, high = sum(part), min(part, default=0), max(part, default=0)
        if part:
            columns.append(_Column(at, part[0], part[-1], low, high, total, len(part), is_joined))
        is_joined = ends_well
    return columns


def _smoothed(columns: list[_Column], reach: float) -> list[_Column]:
    """Gives each column the mean of those within `reach`. Near an end the reach shrinks on both
    sides, or a falling line would seem to start lower than it does."""
    places = [column.at for column in columns]
    means = [0.0, *accumulate(column.total / column.weight for column in columns)]
    found = []
    for column in columns:
        near = min(reach, max(1, min(column.at - places[0], places[-1] - column.at)))
        start, end = bisect_left(places, column.at - near), bisect_right(places, column.at + near)
        mean = (means[end] - means[start]) / (end - start)
        found.append(_Column(column.at, mean, mean, mean, mean, mean, 1, column.is_joined))
    return found


class _Scale:
    def __init__(self, layers: list[list[_Column]], axes: Axes, across: int, down: int) -> None:
        every = [column for columns in layers for column in columns]
        shown = [column for column in every if 0 <= column.at < across] or every
        values = [end for column in shown for end in (column.low, column.high)] or [0.0]
        self.is_log = axes.is_log and min(values) >= 0 and max(values) > 0
        if axes.scale is not None:
            self.bottom, self.top = axes.scale
        elif self.is_log:
            least = max(1 / _LARGEST, min(filter(None, values)))
            self.bottom, self.top = least, max(*values, 1.1 * least)
        else:
            self.bottom, self.top = charts.round_range(min(values), max(values))
        self._down = down
        self._low, self._high = self._level(self.bottom), self._level(self.top)

    def _level(self, value: float) -> float:
        return math.log10(max(value, self.bottom)) if self.is_log else value

    @property
    def middle(self) -> float:
        level = (self._low + self._high) / 2
        return 10**level if self.is_log else level

    def dot(self, value: float) -> float:
        """Returns how many dots from the top it lies, which may be off the chart."""
        share = (self._high - self._level(value)) / (self._high - self._low or 1)
        return max(-1e9, min(1e9, share)) * (self._down - 1)

    def rows(self, one: float, other: float) -> range:
        top, bottom = sorted((round(one), round(other)))
        return range(max(0, top), min(self._down - 1, bottom) + 1)


def _dots(columns: list[_Column], scale: _Scale, size: int, style: str) -> Cells:
    bits: dict[tuple[int, int], int] = {}

    def stroke(at: int, one: float, other: float) -> None:
        for row in scale.rows(one, other):
            cell = row // _DOWN, at // _ACROSS
            bits[cell] = bits.get(cell, 0) | _BITS[at % _ACROSS][row % _DOWN]

    for column in columns:
        if 0 <= column.at < size:
            stroke(int(column.at), scale.dot(column.high), scale.dot(column.low))
    for before, after in pairwise(columns):
        if after.is_joined:
            start, gap = scale.dot(before.last), after.at - before.at
            slope = (scale.dot(after.first) - start) / gap
            for at in range(max(0, math.ceil(before.at)), min(size - 1, int(after.at)) + 1):
                left, right = max(0, at - before.at - 0.5), min(gap, at - before.at + 0.5)
                # A gentle line is one dot thick. A steep one needs every dot on its way.
                if abs(slope) <= 1:
                    left = right = at - before.at
                stroke(at, start + slope * left, start + slope * right)
    return {cell: (chr(_BLANK + dots), style) for cell, dots in bits.items()}


def _row(cells: Cells, row: int, across: int, tick: str | None) -> Line:
    line: Line = [charts.tick(tick)]
    style, styled = "", []
    for at in range(across):  # A blank takes the style before it, which makes for fewer spans.
        text, style = cells.get((row, at)) or (" ", style)
        styled.append((text, style))
    runs = groupby(styled, itemgetter(1))
    return line + [("".join(map(itemgetter(0), run)), style) for style, run in runs]
