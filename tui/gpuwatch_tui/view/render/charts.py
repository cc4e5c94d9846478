"""Bars, sparklines and column charts. A gap in the data is drawn as a gap."""

import math
from collections.abc import Callable, Sequence
from typing import Final

from rich.cells import cell_len

from gpuwatch_tui.view.render.text import FAINT, Line, Span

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
    whole, eighths = divmod(round(8 * width * min(1.0, max(0.0, share))), 8)
    filled = "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()
    return [(filled, colour), ("·" * (width - len(filled)), FAINT)]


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
    colour: str,
    ends: tuple[str, str],
    height: int,
    label: Callable[[float], str],
    top: float,
) -> list[Line]:
    """Draws `height` rows that are filled from zero. A value above `top` gets a mark."""
    # As characters, the heights can be turned into each row by one quick `translate`.
    heights = "".join(map(chr, _heights(values, top, 8 * height)))
    rows: list[Line] = []
    for row in range(height):
        by_level = " " * 8 * (height - 1 - row) + _LEVELS + ("█" * (8 * row + 1) if row else "▲")
        rows.append([(heights.translate(by_level), colour)])
    return with_axes(rows, len(values), ends, label, top)


def with_axes(
    rows: list[Line],
    across: int,
    ends: tuple[str, str],
    label: Callable[[float], str],
    top: float,
    title: str = "",
) -> list[Line]:
    """Adds a scale from zero to `top`, and an axis below that is labelled with `ends`."""
    ticks = {0: label(top)}
    if len(rows) >= 5:
        ticks[len(rows) // 2] = label(top / 2)
    lines = [[tick(ticks.get(number)), *row] for number, row in enumerate(rows)]
    return [*lines, axis("0", across, ends, title)]


def tick(text: str | None) -> Span:
    return f"{_gutter(text or '')}{'│' if text is None else '┤'}", FAINT


def axis(bottom: str, across: int, ends: tuple[str, str], title: str = "") -> Line:
    left, right = ends
    room = max(0, across - cell_len(left + right) - 3)
    title = f" {title} " if 0 < cell_len(title) < room - 4 else ""
    return [(f"{_gutter(bottom)}┴ {left} {title:─^{room}} {right}", FAINT)]


def _gutter(text: str) -> str:
    room = AXIS_WIDTH - 1
    text = text.replace("e-0", "e-").replace("e+", "e")
    if len(text) > room and "e" in text:  # Its decimals go, and its exponent stays.
        text = f"{float(text):.0e}".replace("e-0", "e-").replace("e+", "e")
    return f"{text} ".rjust(room)[:room]
