"""Columns that are each a stack of parts, with a mark above."""

import functools
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Final, NamedTuple

from gpuwatch_tui.view.render.text import FAINT, Line, Span

_EIGHTHS: Final = " ▁▂▃▄▅▆▇█"
_BLANK: Final = (" ", "")


class Fill(NamedTuple):
    """How one part is drawn."""

    texture: str
    colour: str


class Stack(NamedTuple):
    parts: Sequence[tuple[Fill, float]]  # from the bottom up
    mark: float | None = None


def rows(stacks: Sequence[Stack], top: float, height: int, can_split: bool) -> list[Line]:
    """Draws the columns, top row first. With `can_split`, two parts may share a cell."""
    scale = 8 * height / top
    columns = []
    for parts, mark in stacks:
        level, edges = 0.0, []
        for fill, size in parts:
            level += size * scale
            edges.append((fill, min(8 * height + 8, round(level))))
        mark_row = None if mark is None else min(height, int(mark * scale / 8))
        columns.append(_column(tuple(edges), mark_row, height, can_split))
    return [_joined(cells) for cells in zip(*columns, strict=True)]


@functools.lru_cache(maxsize=1024)
def _column(
    edges: tuple[tuple[Fill, int], ...], mark_row: int | None, height: int, can_split: bool
) -> list[Span]:
    """Each edge is where a part ends, in eighths of a cell from the bottom."""
    total = max(1, edges[-1][1]) if edges else 0

    def fill_at(level: int) -> Fill:
        return next((fill for fill, edge in edges if level < edge), edges[-1][0])

    cells: list[Span] = []
    for base in range(0, 8 * height, 8):
        if total <= base:
            cells.append(_BLANK)
        elif total < base + 8:
            cells.append(_top_cell(fill_at((base + total) // 2), total - base, is_lowest=not base))
        elif can_split and (lower := fill_at(base + 2)) != (upper := fill_at(base + 6)):
            cells.append(("▄", f"{lower.colour} on {upper.colour}"))
        else:
            cells.append(fill_at(base + 4))
    if total > 8 * height:
        cells[-1] = "▲", edges[-1][0].colour
    elif mark_row == height:
        cells[-1] = ("^", FAINT) if cells[-1] is _BLANK else cells[-1]
    elif mark_row is not None and cells[mark_row] is _BLANK:
        cells[mark_row] = "·", FAINT
    return cells[::-1]


def _top_cell(fill: Fill, eighths: int, is_lowest: bool) -> Span:
    """Only a solid block comes in eighths. A texture is rounded to a whole cell, or to none."""
    if fill.texture == _EIGHTHS[-1]:
        return _EIGHTHS[eighths], fill.colour
    return fill if eighths >= 4 or is_lowest else _BLANK


def _joined(cells: Sequence[Span]) -> Line:
    runs = groupby(cells, itemgetter(1))
    return [("".join(map(itemgetter(0), run)), style) for style, run in runs]
