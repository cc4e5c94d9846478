"""The one Textual widget: it holds the frame, and knows what a click on each cell means."""

from rich.cells import cell_len
from rich.segment import Segment
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from gpuwatch_tui.view.components.appearance import Appearance
from gpuwatch_tui.view.render import changes
from gpuwatch_tui.view.render.text import TARGET, Line


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, appearance: Appearance, first_frame: list[Line]) -> None:
        super().__init__()
        self.lines = list(map(appearance.as_sent, first_frame))
        self._with_targets = first_frame
        self._appearance = appearance
        self._shown_size = Size()

    def show(self, lines: list[Line]) -> str:
        """Takes lines as wide as the widget, and returns what to write to the terminal. Textual
        would send every changed row whole, so it draws only after a change of size."""
        earlier, given = self.lines, self._with_targets
        self._with_targets = lines
        self.lines = [
            earlier[y] if given[y : y + 1] == [line] else self._appearance.as_sent(line)
            for y, line in enumerate(lines)
        ]
        if len(earlier) == len(lines) and self.size == self._shown_size:
            return changes.between(earlier, self.lines, self._appearance.colours)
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
