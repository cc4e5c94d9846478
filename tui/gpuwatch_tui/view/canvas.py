"""The one Textual widget: it holds the frame, and knows what a click on each cell means."""

import re

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import COLOR_SYSTEMS
from rich.segment import Segment
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from gpuwatch_tui.outputs.printing import ASCII
from gpuwatch_tui.view.components import colours
from gpuwatch_tui.view.render import changes
from gpuwatch_tui.view.render.text import TARGET, Line


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, unicode: bool) -> None:
        super().__init__()
        self.lines: list[Line] = []
        self._with_targets: list[Line] = []
        self._unicode = unicode
        self._shown_size = Size()
        self._colours: ColorSystem | None = None

    def on_mount(self) -> None:
        system = COLOR_SYSTEMS.get(self.app.console.color_system or "")
        self._colours = None if self.app.no_color else system
        has_many = self._colours in (ColorSystem.EIGHT_BIT, ColorSystem.TRUECOLOR)
        colours.choose_palette(has_many and self._unicode)

    def show(self, lines: list[Line]) -> str:
        """Takes lines as wide as the widget, and returns what to write to the terminal. Textual
        would send every changed row whole, so it draws only after a change of size."""
        earlier, given = self.lines, self._with_targets
        self._with_targets = lines
        self.lines = [
            earlier[y] if given[y : y + 1] == [line] else self._as_sent(line)
            for y, line in enumerate(lines)
        ]
        if len(earlier) == len(lines) and self.size == self._shown_size:
            return changes.between(earlier, self.lines, self._colours)
        self._shown_size = self.size
        self.refresh()
        return ""

    def forget(self) -> None:
        """Has the next frame drawn whole. A terminal that shrank and grew again has lost cells."""
        self._shown_size = Size()

    def target_at(self, x: int, y: int) -> str | None:
        for text, style in self._with_targets[y] if 0 <= y < len(self._with_targets) else ():
            if (x := x - cell_len(text)) < 0:
                return style.partition(TARGET)[2] or None
        return None

    def render_lines(self, crop: Region) -> list[Strip]:
        """Draws without Textual's cache, which has not seen the changes."""
        strips = [self.render_line(y).crop_extend(*crop.column_span, None) for y in crop.line_range]
        return [s if not self.app.no_color else Strip(Segment.remove_color(s)) for s in strips]

    def render_line(self, y: int) -> Strip:
        if y >= len(self.lines):
            return Strip.blank(self.size.width)
        return Strip([Segment(text, changes.parsed(style)) for text, style in self.lines[y]])

    def _as_sent(self, line: Line) -> Line:
        return [
            (text if self._unicode else _as_ascii(text), style.partition(TARGET)[0])
            for text, style in line
            if text
        ]


def _as_ascii(text: str) -> str:
    return re.sub(r"[^\x00-\x7f]", lambda match: "?" * cell_len(match[0]), text.translate(ASCII))
