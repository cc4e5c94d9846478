"""A metric's chart, and the stretch of steps or time that all the charts of a page share."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from rich.cells import cell_len

from gpuwatch_tui import units
from gpuwatch_tui.model.metrics import Metric
from gpuwatch_tui.view.components.colours import METRIC, OTHER_RUN
from gpuwatch_tui.view.render import lines
from gpuwatch_tui.view.render.layout import justified, width_of
from gpuwatch_tui.view.render.text import FAINT, STRONG, TROUBLE, Line

SMOOTHINGS: Final = {"off": 0.0, "light": 0.03, "medium": 0.08, "strong": 0.2}
_CURSOR_MOVES: Final = 40  # from one side of a chart to the other
_NARROWEST: Final = 4  # steps, or milliseconds


class Look(NamedTuple):
    title: str
    smoothing: str  # a key of `SMOOTHINGS`
    is_log: bool
    is_chosen: bool


@dataclass
class Stretch:
    """What is in view, in steps or in milliseconds. It follows the end until the cursor is set."""

    in_steps: bool = True
    whole: float = 1.0
    span: float | None = None  # None is the whole run.
    cursor: float | None = None
    _end: float | None = None

    def xs(self, metric: Metric) -> Sequence[float]:
        return metric.steps if self.in_steps else metric.times_ms

    @property
    def ends(self) -> tuple[float, float]:
        span = min(self.whole, self.span or self.whole)
        last = self.whole if self._end is None else min(self.whole, max(span, self._end))
        return last - span, last

    def label(self, x: float) -> str:
        if self.in_steps:
            return f"{x:,.0f}"
        return f"{x / 1e3:.4g}s" if x < 60e3 else units.elapsed(x / 1e3)

    def zoom(self, direction: int) -> None:
        """Halves or doubles the span, around the cursor."""
        first, last = self.ends
        span = max(_NARROWEST, math.ceil((last - first) * 2.0**direction))
        self.span = span if span < self.whole else None
        if self.cursor is not None:
            self._end = self.cursor + span // 2

    def move_cursor(self, direction: int, metric: Metric) -> None:
        """Moves it to one of the metric's points, and brings that into view."""
        xs, (first, last) = self.xs(metric), self.ends
        by = (last - first) / _CURSOR_MOVES
        if self.cursor is None:
            at = bisect_right(xs, last) - 1
        elif direction < 0:
            at = min(bisect_left(xs, self.cursor - by), bisect_left(xs, self.cursor) - 1)
        else:
            at = max(bisect_right(xs, self.cursor + by) - 1, bisect_right(xs, self.cursor))
        self.put_cursor(xs[max(0, min(len(xs) - 1, at))])

    def put_cursor(self, x: float | None) -> None:
        first, last = self.ends
        self.cursor = x
        self._end = None if x is None else max(x, min(last, x + last - first))

    def point(self, metric: Metric) -> int | None:
        """Returns the place of the last point up to the cursor, or up to the end."""
        x = self.whole if self.cursor is None else self.cursor
        return at - 1 if (at := bisect_right(self.xs(metric), x)) else None


def figure(value: float | None, style: str = STRONG) -> Line:
    return [(units.precise(value), style if value is None or math.isfinite(value) else TROUBLE)]


def draw(
    metric: Metric,
    other: Metric | None,
    stretch: Stretch,
    look: Look,
    width: int,
    height: int,
) -> list[Line]:
    """Draws a title and a chart. `other` is the same metric of another run."""
    drawn = [(other, OTHER_RUN), (metric, METRIC)] if other else [(metric, METRIC)]
    traces = [
        lines.Trace(stretch.xs(each), each.values, colour, SMOOTHINGS[look.smoothing])
        for each, colour in drawn
    ]
    first, last = stretch.ends
    ends = stretch.label(first), stretch.label(last)
    axes = lines.Axes(first, last, ends, units.compact, look.is_log, stretch.cursor)
    title = _title(metric, other, stretch, look, width)
    return [title, *lines.chart(traces, axes, width, height - 2)]


def _title(metric: Metric, other: Metric | None, stretch: Stretch, look: Look, width: int) -> Line:
    values: Line = [(" ", ""), *_reading(metric, stretch, STRONG)]
    if other is not None:
        values += [(" vs ", FAINT), *_reading(other, stretch, OTHER_RUN)]
    name, room = units.printable(look.title), max(4, width - width_of(values) - 2)
    while cell_len(name) > room:  # Names mostly differ at their ends.
        name = "…" + name[2:]
    label: Line = (
        [("▸ ", STRONG), (name, "bold reverse")] if look.is_chosen else [("  " + name, "")]
    )
    return justified(label, values, width)


def _reading(metric: Metric, stretch: Stretch, style: str) -> Line:
    """Gives the value at the cursor, and its place if that is an earlier one."""
    if (at := stretch.point(metric)) is None:
        return figure(None, style)
    x = stretch.xs(metric)[at]
    is_earlier = stretch.cursor is not None and stretch.label(x) != stretch.label(stretch.cursor)
    return figure(metric.values[at], style) + [(f" at {stretch.label(x)}", FAINT)] * is_earlier
