"""A run in one line, as the list of runs shows it."""

from collections.abc import Callable
from typing import Literal

import msgspec

from gpuwatch_tui.model.run import Run

Tone = Literal["healthy", "neutral", "advice", "trouble"]


class Brief(msgspec.Struct, frozen=True):
    finding: str
    tone: Tone = "neutral"
    pace: str | None = None


Describe = Callable[[Run], Brief]
