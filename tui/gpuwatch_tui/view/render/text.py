"""Lines of styled text. Users' text only ever goes in as text, never as markup."""

import functools
from typing import Final

Span = tuple[str, str]  # text, style
Line = list[Span]

TARGET: Final = "@"  # In a style, this comes before what a click on the span means.
_KEY_NAMES: Final = {"esc": "escape", "←→": "left", "+-": "+", "↑↓": "down", "[ ]": "["}

# These are the terminal's own colours, so that the user's theme decides. Red is only for trouble.
FAINT: Final = "dim"
STRONG: Final = "bold"
TROUBLE: Final = "bold red"
WARNING: Final = "bold yellow"
GOOD: Final = "green"


def labelled(label: str, value: str, style: str = "") -> Line:
    return [(f"{label} ", FAINT), (value, style)]


@functools.lru_cache(maxsize=256)
def key_hint(name: str, meaning: str, chosen: bool = False) -> Line:
    """Draws a key and its meaning. The result is shared between frames, and must not be changed."""
    hint = (
        [(f"[{name} {meaning}]", "reverse")] if chosen else [(name, STRONG), (f" {meaning}", FAINT)]
    )
    return clickable(hint, _KEY_NAMES.get(name, name))


def clickable(line: Line, target: str) -> Line:
    """Marks a line with what a click on it means: a key, or "kind:which" for a page to take."""
    return [(text, f"{style}{TARGET}{target}") for text, style in line]
