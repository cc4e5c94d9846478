"""Titled frames around a part of the screen."""

from typing import Final

from gpuwatch_tui.view.render.layout import fitted, width_of
from gpuwatch_tui.view.render.text import FAINT, Line

EXTRA_WIDTH: Final = 4  # two sides, each with a blank inside
EXTRA_HEIGHT: Final = 2

_LEFT: Final = ("│ ", FAINT)
_RIGHT: Final = (" │", FAINT)


def framed(title: Line, lines: list[Line], width: int, below: Line | None = None) -> list[Line]:
    """`width` is that of the frame. `below` is set into its lower edge."""
    inside = [[_LEFT, *fitted(line, width - EXTRA_WIDTH), _RIGHT] for line in lines]
    return [_edge("╭", title, "╮", width), *inside, _edge("╰", below or [], "╯", width)]


def _edge(left: str, text: Line, right: str, width: int) -> Line:
    if not text:
        return [(left + "─" * (width - 2) + right, FAINT)]
    if (room := width - EXTRA_WIDTH - width_of(text)) < 0:
        text, room = fitted(text, width - EXTRA_WIDTH), 0
    return [(f"{left} ", FAINT), *text, (f" {'─' * room}{right}", FAINT)]
