"""The colour of each kind of thing, which is the same on every page."""

from typing import Final

from gpuwatch.records import phases

STUCK: Final = "red"
GPU: Final = "green"
MEMORY: Final = "magenta"
METRIC: Final = "blue"
OTHER_RUN: Final = "yellow"
_SCRIPTS_OWN_PHASE: Final = "white"


def of_phase(name: str) -> str:
    phase = phases.BY_NAME.get(name)
    return _SCRIPTS_OWN_PHASE if phase is None else phase.terminal_colour
