"""Bars, sparklines and column charts. A gap in the data is drawn as a gap."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Final, TypeVar

from gpuwatch_tui import units
from gpuwatch_tui.model.series import Series, Timed
from gpuwatch_tui.widgets.scene import Scene
from gpuwatch_tui.widgets.text import FAINT, Line

T = TypeVar("T", bound=Timed)

AXIS_WIDTH: Final = 9
_LEVELS: Final = " ▁▂▃▄▅▆▇█"
_HELD_NS: Final = 2_500_000_000
_LARGEST: Final = 1e300  # which NaN is not below, and sums stay finite


def columns(
    histories: Sequence[tuple[Series[T], int]],
    value: Callable[[T], float | None],
    span_ns: int,
    count: int,
) -> list[float | None]:
    """The mean reading in each column, over the span that ends at each history's own end."""
    found: list[float | None] = [None] * count
    for series, end_ns in histories:
        if None not in found:
            break
        start_ns = end_ns - span_ns
        items = series.between(start_ns, end_ns)
        items += [item for item in (series.after(end_ns + 1),) if item is not None]
        sums, counts = [0.0] * count, [0] * count
        earlier_ns = earlier.t_ns if (earlier := series.at(start_ns)) else None
        # Thinned history is sparse all through; a lone long gap is time in which nothing was read.
        usual_gap_ns = (items[-1].t_ns - items[0].t_ns) / len(items) if items else 0
        reach_ns, latest = max(_HELD_NS, int(4 * usual_gap_ns)), series.latest
        for item in items:
            t_ns = item.t_ns
            from_ns = t_ns if earlier_ns is None else earlier_ns
            earlier_ns = t_ns
            if (reading := value(item)) is None or not -_LARGEST < reading < _LARGEST:
                continue
            # No min() or max(): this loop is the dearest part of a frame.
            if t_ns - from_ns > reach_ns:
                from_ns = t_ns - reach_ns
            column = (from_ns - start_ns) * count // span_ns if from_ns > start_ns else 0
            last = (t_ns + _HELD_NS * (item is latest) - start_ns) * count // span_ns
            while column <= last and column < count:
                sums[column] += reading
                counts[column] += 1
                column += 1
        for column in range(count):
            if found[column] is None and counts[column]:
                found[column] = sums[column] / counts[column]
    return found


def _eighths(value: float, top: float, height: int) -> int:
    """At least one, so that a true 0 looks different from no reading."""
    return max(1, min(8 * height, round(8 * height * value / top))) if top > 0 else 1


def sparkline(values: Sequence[float | None], top: float) -> str:
    """Stops short of a full cell, so that the rows of a table stay apart."""
    return "".join(" " if v is None else _LEVELS[_eighths(v * 7 / 8, top, 1)] for v in values)


def bar(share: float, width: int, colour: str) -> Line:
    whole, half = divmod(round(2 * width * min(1.0, max(0.0, share))), 2)
    filled = "━" * whole + "╸" * half
    return [(filled, colour), ("─" * (width - len(filled)), "bright_black")]


def round_up(value: float) -> float:
    """To a round figure, so that a scale seldom moves."""
    if value < 1e-300:
        return 1.0
    magnitude = 10.0 ** math.floor(math.log10(value))
    return magnitude * next(m for m in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if m * magnitude >= value)


def round_range(least: float, most: float) -> tuple[float, float]:
    """Round figures either side, as close as three digits can label: a loss moves little."""
    size = max(abs(least), abs(most))
    if size < 1e-300:
        return 0.0, 1.0
    step = 10.0 ** math.floor(math.log10(max(most - least, size / 10)))
    bottom = math.floor(least / step) * step
    return bottom, max(bottom + step, math.ceil(most / step) * step)


def chart(
    scene: Scene,
    values: Sequence[float | None],
    colours: Sequence[str] | str,
    *,
    height: int,
    top: float,
    label: Callable[[float], str],
    bottom: float = 0.0,
    ends_now: bool = False,
    title: str = "",
) -> list[Line]:
    """`height` rows and a time axis. A value above `top` gets a mark at the top of its column."""
    colours = [colours] * len(values) if isinstance(colours, str) else colours
    levels = [0 if v is None else _eighths(v - bottom, top - bottom, height) for v in values]
    runs = [(colour, len(list(run))) for colour, run in groupby(colours)]
    lines = []
    for row in range(height):
        by_level = " " * 8 * (height - 1 - row) + _LEVELS + "█" * 8 * row
        cells = "".join([by_level[level] for level in levels])
        if row == 0:
            cells = "".join(
                ["▲" if (v or 0) > top else c for v, c in zip(values, cells, strict=True)]
            )
        has_label = row == 0 or (height >= 6 and height % 2 == 0 and row == height // 2)
        tick = label(top if row == 0 else (top + bottom) / 2) if has_label else ""
        line: Line = [(f"{tick:>{AXIS_WIDTH - 2}} {'┤' if has_label else '│'}", FAINT)]
        for colour, length in runs:
            line.append((cells[:length], colour))
            cells = cells[length:]
        lines.append(line)
    base = label(bottom) if bottom else "0"
    axis = _time_axis(scene, len(values), ends_now, title)
    return [*lines, [(f"{base:>{AXIS_WIDTH - 2}} ┴{axis}", FAINT)]]


def _time_axis(scene: Scene, width: int, ends_now: bool, title: str) -> str:
    def time(t_ns: int) -> str:
        return (
            f"{t_ns / 1e9:.3g}s" if t_ns < 60e9 else units.elapsed(t_ns / 1e9).removesuffix("00s")
        )

    if ends_now or scene.end_label != "":
        left, right = f"-{time(scene.span_ns)}", (None if ends_now else scene.end_label) or "now"
    else:  # time into the run
        start_ns = scene.end_ns - scene.span_ns
        left, right = "-" * (start_ns < 0) + time(abs(start_ns)), time(scene.end_ns)
    room = max(0, width - len(left) - len(right) - 3)
    title = f" {title} " if 0 < len(title) < room - 4 else ""
    return f" {left} {title:─^{room}} {right}"
