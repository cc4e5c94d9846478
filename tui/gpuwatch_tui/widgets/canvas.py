"""The one Textual widget: it shows lines, and sends the terminal only the cells that changed."""

import functools

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gpuwatch_tui.outputs.printing import ASCII, can_draw_unicode
from gpuwatch_tui.widgets.text import Line, fitted, width_of


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Line] = []
        self._unicode = can_draw_unicode()

    def show(self, lines: list[Line]) -> None:
        width, height = self.size
        earlier = self.lines
        self.lines = [fitted(line, width) for line in [*lines, *[[]] * height][:height]]
        if not self._unicode:
            self.lines = [[(_as_ascii(text), style) for text, style in line] for line in self.lines]
        if len(earlier) != height:
            self.refresh()
            return
        # Textual resends a dirty region without comparing it, so the comparing is done here.
        for y, (old, new) in enumerate(zip(earlier, self.lines, strict=True)):
            if old != new:
                start, end = _shared_width(old, new), width - _shared_width(old[::-1], new[::-1])
                self.refresh(Region(start, y, max(1, end - start), 1))

    def render_line(self, y: int) -> Strip:
        if y >= len(self.lines):
            return Strip.blank(self.size.width)
        return Strip([Segment(text, _style(style)) for text, style in self.lines[y] if text])


def _shared_width(first: Line, second: Line) -> int:
    shared = next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), 0)
    return width_of(first[:shared])


def _as_ascii(text: str) -> str:
    return text.translate(ASCII).encode("ascii", "replace").decode()


@functools.cache
def _style(name: str) -> Style:
    return Style.parse(name or "none")
