"""The escape sequences that turn one frame into the next, cell by cell."""

import functools
from collections.abc import Sequence
from itertools import compress
from operator import ne
from typing import Final

from rich.cells import get_character_cell_size
from rich.color import ColorSystem
from rich.style import Style

from gpuwatch_tui.view.render.text import Line

_LONGEST_RESENT: Final = 3  # A jump over more cells than this is shorter than they are.


def between(earlier: list[Line], later: list[Line], colours: ColorSystem | None) -> str:
    parts: list[str] = []
    current = ""
    for y, (old, new) in enumerate(zip(earlier, later, strict=True), 1):
        if old == new:
            continue
        characters, styles = _cells(new)
        at = None
        for x in _to_send(old, characters, styles):
            if at is None or x - at > _LONGEST_RESENT:
                parts.append(f"\x1b[{y};{x + 1}H" if at is None else f"\x1b[{x - at}C")
                at = x
            while at <= x:
                character, style = characters[at], styles[at]
                if style != current and _shows(character, style + current):
                    parts.append(_escape(current := style, colours))
                parts.append(character)
                at += 1
    return "".join(parts) + ("\x1b[m" if current else "")


def _shows(character: str, style: str) -> bool:
    """Whether a style can be seen on this character. Most cannot on a space."""
    return character != " " or "reverse" in style or "underline" in style or " on " in style


@functools.cache
def parsed(style: str) -> Style:
    return Style.parse(style.strip() or "none")


def _cells(line: Line) -> tuple[str, list[str]]:
    """Returns the characters, and the style of each."""
    characters = ""
    styles: list[str] = []
    for text, style in line:
        characters += text
        styles += [style] * len(text)
    return characters, styles


@functools.lru_cache(maxsize=256)
def _is_narrow(text: str) -> bool:
    """Whether each character takes one cell, so that its index is its column."""
    return set(map(get_character_cell_size, set(text))) == {1}


def _to_send(old: Line, characters: str, styles: list[str]) -> Sequence[int]:
    """Returns the cells that would look different. With wide characters, that is all of them."""
    before, old_styles = _cells(old)
    if len(before) != len(characters) or not (_is_narrow(before) and _is_narrow(characters)):
        return range(len(characters))
    columns = range(len(characters))
    if styles == old_styles:  # This is the usual case, and it is quicker without a loop.
        return list(compress(columns, map(ne, before, characters)))
    return [
        x
        for x in columns
        if characters[x] != before[x]
        or (styles[x] != old_styles[x] and _shows(characters[x], styles[x] + old_styles[x]))
    ]


@functools.cache
def _escape(style: str, colours: ColorSystem | None) -> str:
    shown = parsed(style) if colours else parsed(style).without_color
    opening = shown.render("|", color_system=colours or ColorSystem.STANDARD).partition("|")[0]
    return opening.replace("[", "[0;") or "\x1b[m"
