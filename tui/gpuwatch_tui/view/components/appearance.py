"""Which colours and characters the terminal gets."""

import os
import re

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import COLOR_SYSTEMS, Console

from gpuwatch_tui.outputs.printing import ASCII
from gpuwatch_tui.view.components import colours
from gpuwatch_tui.view.render.text import TARGET, Line


class Appearance:
    def __init__(self, unicode: bool) -> None:
        self._unicode = unicode
        system = COLOR_SYSTEMS.get(Console(force_terminal=True).color_system or "")
        self.colours = None if "NO_COLOR" in os.environ else system
        has_many = self.colours in (ColorSystem.EIGHT_BIT, ColorSystem.TRUECOLOR)
        colours.choose_palette(has_many and unicode)

    def as_sent(self, line: Line) -> Line:
        return [
            (text if self._unicode else _as_ascii(text), style.partition(TARGET)[0])
            for text, style in line
            if text
        ]


def _as_ascii(text: str) -> str:
    return re.sub(r"[^\x00-\x7f]", lambda match: "?" * cell_len(match[0]), text.translate(ASCII))
