"""The escape sequences that turn one frame into the next, cell by cell."""

import functools
from typing import Final

from rich.color import ColorSystem
from rich.style import Style

from gpuwatch_tui.widgets.text import Line, is_narrow

_LONGEST_RESENT: Final = 3  # cells; a jump over more is shorter than they are


def between(earlier: list[Line], later: list[Line], has_colour: bool) -> str:
    parts: list[str] = []
    pen = ""
    for y, (old, new) in enumerate(zip(earlier, later, strict=True), 1):
        if old == new:
            continue
        cells, at = _cells(new), None
        for x in _to_send(old, new, cells):
            if at != x:
                parts.append(f"\x1b[{y};{x + 1}H" if at is None else f"\x1b[{x - at}C")
            character, style = cells[x]
            if style != pen and not (character == " " and _hides(style) and _hides(pen)):
                parts.append(_escape(pen := style, has_colour))
            parts.append(character)
            at = x + 1
    return "".join(parts) + "\x1b[m" * bool(pen)


def _hides(style: str) -> bool:
    """Whether a space in this style looks like any other."""
    return "reverse" not in style and "underline" not in style


@functools.cache
def parsed(style: str) -> Style:
    return Style.parse(style.strip() or "none")


def _cells(line: Line) -> list[tuple[str, str]]:
    cells: list[tuple[str, str]] = []
    for text, style in line:
        blank = (" ", "" if _hides(style) else style)
        cells += [blank if character == " " else (character, style) for character in text]
    return cells


def _to_send(old: Line, new: Line, cells: list[tuple[str, str]]) -> list[int]:
    before = _cells(old)
    text = "".join([text for text, _ in (*old, *new)])
    if len(before) != len(cells) or not is_narrow(text):
        return list(range(len(cells)))
    places: list[int] = []
    for x in [x for x, cell in enumerate(cells) if cell != before[x]]:
        if places and x - places[-1] <= _LONGEST_RESENT + 1:
            places += range(places[-1] + 1, x)
        places.append(x)
    return places


@functools.cache
def _escape(style: str, has_colour: bool) -> str:
    shown = parsed(style) if has_colour else parsed(style).without_color
    opening = shown.render("|", color_system=ColorSystem.STANDARD).partition("|")[0]
    return opening.replace("[", "[0;") or "\x1b[m"
