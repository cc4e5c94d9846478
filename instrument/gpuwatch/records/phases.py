"""Declares each phase once, for the timeline, the view and the reports."""

from typing import Final, NamedTuple


class Phase(NamedTuple):
    name: str
    meaning: str  # for the help page
    basic_colour: str  # one of a terminal's 16
    colour: str  # for dark and light backgrounds alike; one of the 256 that terminals share
    cause: str | None = None  # what an event calls time lost here, where the name will not do
    doing: str | None = None  # what the header says while a job is in it
    is_pause: bool = False  # it interrupts training, and keeps all that happens inside it
    is_slow_by_nature: bool = False  # a long silence in it is no hang


DECLARED: Final = (
    Phase(
        "startup",
        "from watch() until training begins",
        "bright_black",
        "#6c6c6c",
        is_slow_by_nature=True,
    ),
    Phase(
        "data",
        "time that training waited for a batch; loading that is hidden does not count",
        "yellow",
        "#d7af00",
        cause="waited for data",
    ),
    Phase(
        "transfer",
        "large copies between host and GPU, during which no kernel ran",
        "white",
        "#875f5f",
    ),
    Phase("forward", "the model and the loss", "blue", "#005fff"),
    Phase("backward", "working out the gradients", "cyan", "#00afff"),
    Phase("optimizer", "updating the weights", "green", "#5faf5f"),
    Phase("communication", "waiting for other ranks", "bright_magenta", "#d75faf"),
    Phase(
        "eval",
        "running the model without training it",
        "magenta",
        "#af00af",
        cause="validation",
        doing="validating",
        is_pause=True,
        is_slow_by_nature=True,
    ),
    Phase(
        "checkpoint",
        "saving a checkpoint",
        "default",
        "#d75f00",
        doing="saving a checkpoint",
        is_pause=True,
        is_slow_by_nature=True,
    ),
    Phase(
        "compile",
        "torch.compile at work",
        "bright_cyan",
        "#005faf",
        cause="compilation",
        doing="compiling",
        is_pause=True,
        is_slow_by_nature=True,
    ),
    Phase(
        "gc", "Python's garbage collector", "bright_yellow", "#5f5f00", cause="garbage collection"
    ),
    Phase(
        "profiling",
        "the steps of a profiler's capture",
        "bright_black",
        "#6c6c6c",
        doing="profiling",
        is_pause=True,
    ),
    Phase(
        "other",
        "the script's own code between the other phases",
        "bright_black",
        "#808080",
        cause="code between steps",
    ),
    Phase(
        "rollout",
        "acting and stepping an environment, in reinforcement learning",
        "bright_green",
        "#87af87",
    ),
)
SCRIPTS_OWN: Final = Phase("", "a span that the script has named", "bright_blue", "#5f5f87")
BY_NAME: Final = {phase.name: phase for phase in DECLARED}
PHASES: Final = tuple(BY_NAME)
PAUSES: Final = tuple(phase.name for phase in DECLARED if phase.is_pause)
