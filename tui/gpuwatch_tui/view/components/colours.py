"""The colour of each kind of thing, which is the same on every page."""

from typing import Final

from gpuwatch.records import phases

STUCK: Final = "red"
GPU: Final = "green"
MEMORY: Final = "magenta"
METRIC: Final = "blue"
OTHER_RUN: Final = "yellow"

_has_palette = False


def choose_palette(is_wanted: bool) -> None:
    """With 256 colours or more, phases have colours of our own choosing. Otherwise they have the
    terminal's 16, which are too few to tell them apart without textures."""
    global _has_palette
    _has_palette = is_wanted


def has_palette() -> bool:
    return _has_palette


def of_phase(name: str) -> str:
    phase = phases.BY_NAME.get(name, phases.SCRIPTS_OWN)
    return phase.colour if _has_palette else phase.basic_colour
