"""Bars, sparklines and column charts. A gap in the data is drawn as a gap."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Final

from rich.cells import cell_len

from gpuwatch_tui.view.render.text import FAINT, Line

AXIS_WIDTH: Final = 9
_LEVELS: Final = " ▁▂▃▄▅▆▇█"


def _heights(values: Sequence[float | None], top: float, most: int) -> list[int]:
    """Returns each value's height. It is at least one, so that a true 0 looks different from no
    reading. One more than `most` is off the scale."""
    scale = most / top if top > 0 else 0.0
    heights = []
    for value in values:
        if value is None:
            heights.append(0)
        elif value > top:
            heights.append(most + 1)
        else:
            heights.append(round(value * scale) or 1 if value > 0 else 1)
    return heights


def sparkline(percents: Sequence[float | None]) -> str:
    """Draws a row of levels that stop short of a full cell, so that a table's rows stay apart."""
    return "".join([" ▁▂▃▄▅▆▇▇"[height] for height in _heights(percents, 100, 7)])


def bar(share: float, width: int, colour: str) -> Line:
    whole, half = divmod(round(2 * width * min(1.0, max(0.0, share))), 2)
    filled = "━" * whole + ("╸" if half else "")
    return [(filled, colour), ("─" * (width - whole - half), "bright_black")]


def round_up(value: float) -> float:
    """Rounds up to a round figure, so that a scale seldom moves."""
    if value < 1e-300:
        return 1.0
    magnitude = 10.0 ** math.floor(math.log10(value))
    return magnitude * next(m for m in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if m * magnitude >= value)


def round_range(least: float, most: float) -> tuple[float, float]:
    """Returns round figures either side, as close as three digits can label."""
    size = max(abs(least), abs(most))
    if size < 1e-300:
        return 0.0, 1.0
    span = max(most - least, size / 10)
    step = 10.0 ** math.floor(math.log10(span))
    step /= 5 if span < 2 * step else 2 if span < 5 * step else 1
    bottom = math.floor(least / step) * step
    return bottom, max(bottom + step, math.ceil(most / step) * step)


def chart(
    values: Sequence[float | None],
    colours: Sequence[str] | str,
    ends: tuple[str, str],
    height: int,
    label: Callable[[float], str],
    top: float,
    title: str = "",
) -> list[Line]:
    """Draws `height` rows, and an axis labelled with `ends`. A value above `top` gets a mark."""
    # As characters, the heights can be turned into each row by one quick `translate`.
    heights = "".join(map(chr, _heights(values, top, 8 * height)))
    runs = [(colours, slice(None))] if isinstance(colours, str) else _runs(colours)
    lines = []
    for row in range(height):
        by_level = " " * 8 * (height - 1 - row) + _LEVELS + ("█" * (8 * row + 1) if row else "▲")
        cells = heights.translate(by_level)
        has_label = row == 0 or (height >= 5 and row == height // 2)
        tick = label(top if row == 0 else top / 2) if has_label else ""
        line: Line = [(f"{tick:>{AXIS_WIDTH - 2}} {'┤' if has_label else '│'}", FAINT)]
        lines.append(line + [(cells[part], colour) for colour, part in runs])
    left, right = ends
    room = max(0, len(values) - cell_len(left + right) - 3)
    title = f" {title} " if 0 < cell_len(title) < room - 4 else ""
    axis = f" {left} {title:─^{room}} {right}"
    return [*lines, [(f"{0:>{AXIS_WIDTH - 2}} ┴{axis}", FAINT)]]


def _runs(colours: Sequence[str]) -> list[tuple[str, slice]]:
    """Returns each colour with the neighbouring columns that have it."""
    runs, end = [], 0
    for colour, run in groupby(colours):
        start, end = end, end + len(list(run))
        runs.append((colour, slice(start, end)))
    return runs
