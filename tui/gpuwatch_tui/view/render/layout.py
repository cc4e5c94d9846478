"""Pads, cuts and joins lines. Every width is in a terminal's cells."""

import functools
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size

from gpuwatch_tui.outputs.printing import clipped, wrapped
from gpuwatch_tui.units import printable
from gpuwatch_tui.view.render.text import Line

_GAP = 3

# rich reads its table of widths from disk on first use, which must not be under the model's lock.
cell_len("…")
# Wrapping is slow, and most text is the same from frame to frame.
_wrapped = functools.lru_cache(maxsize=128)(wrapped)


def width_of(line: Line) -> int:
    return cell_len("".join([text for text, _ in line]))


def fitted(line: Line, width: int) -> Line:
    """Makes a line printable and exactly `width` cells: padded, or cut with an ellipsis."""
    whole = "".join([text for text, _ in line])
    if not whole.isprintable():
        return fitted([(printable(text), style) for text, style in line], width)
    if (room := width - cell_len(whole)) >= 0:
        return [*line, (" " * room, "")]
    kept: Line = []
    room = width - 1
    for text, style in line if width > 0 else ():
        if cell_len(text) > room:
            return [*kept, (set_cell_size(text, room) + "…", style)]
        kept.append((text, style))
        room -= cell_len(text)
    return kept


def to_height(lines: list[Line], height: int) -> list[Line]:
    """Cuts lines, or adds blank ones, to make exactly `height`."""
    return lines[: max(0, height)] + [[] for _ in range(height - len(lines))]


def blank_if(has_room: bool) -> list[Line]:
    return [[]] if has_room else []


def after_blank(lines: list[Line]) -> list[Line]:
    """Puts a blank line above these, if there are any."""
    return [[], *lines] if lines else []


def spaced(parts: Iterable[Line], width: int, gap: int = _GAP) -> Line:
    """Joins as many whole parts as fit on one line."""
    return next(iter(flowed(parts, width, gap)), [])


def flowed(parts: Iterable[Line], width: int, gap: int = _GAP) -> list[Line]:
    """Joins every part, on as many lines as that takes."""
    lines: list[Line] = []
    used = 0
    for part in parts:
        part_width = width_of(part)
        used += gap + part_width
        if lines and used <= width:
            lines[-1] += [(" " * gap, ""), *part]
        else:
            lines.append(list(part))
            used = part_width
    return lines


def justified(left: Line, right: Line, width: int) -> Line:
    return [*fitted(left, max(0, width - width_of(right))), *right]


def paragraph(
    text: str, width: int, style: str = "", first: str = "", most: int | None = None
) -> list[Line]:
    """Wraps text. Past `most` lines, it ends in an ellipsis."""
    lines = _wrapped(text, first, width=max(10, width))
    if most is not None and len(lines) > most:
        lines = [*lines[: most - 1], clipped(lines[most - 1] + "…", width)]
    return [[(line, style)] for line in lines]


def side_by_side(panels: Sequence[list[Line]], width: int) -> list[Line]:
    each = panel_width(len(panels), width)
    return beside(panels, [*[each + _GAP] * (len(panels) - 1), each])


def beside(panels: Sequence[list[Line]], widths: Sequence[int]) -> list[Line]:
    return [
        [span for line, width in zip(row, widths, strict=True) for span in fitted(line, width)]
        for row in zip_longest(*panels, fillvalue=[])
    ]


def panel_width(panels: int, width: int) -> int:
    return (width - _GAP * (panels - 1)) // panels
