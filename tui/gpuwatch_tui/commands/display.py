"""The flags that say how the view, or what stands in for it, is shown."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Final, NamedTuple

from gpuwatch_tui.commands import options
from gpuwatch_tui.outputs import printing

_PRINT_PERIOD_S: Final = 5.0


class Display(NamedTuple):
    gpus: frozenset[int] | None
    interval_s: float | None
    low_bandwidth: bool

    @property
    def print_period_s(self) -> float:
        return self.interval_s or _PRINT_PERIOD_S


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--gpus", metavar="LIST", type=_indices, help="show only these GPUs, as in 0,2,4-7"
    )
    parser.add_argument(
        "--interval",
        metavar="SECONDS",
        type=options.number("a number", 0.5, 3600),
        help="between frames (default: 1), or between plain lines (default: 5)",
    )
    parser.add_argument("--ascii", action="store_true", help="draw with ASCII only")
    parser.add_argument(
        "--low-bandwidth", action="store_true", help="draw less often, to stay under 1 kB/s"
    )


def chosen(arguments: Namespace) -> Display:
    if arguments.ascii:
        printing.choose_ascii()
    return Display(arguments.gpus, arguments.interval, arguments.low_bandwidth)


def _indices(text: str) -> frozenset[int]:
    indices: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", part)
        if found is None or int(found[2] or found[1]) < int(found[1]):
            raise ArgumentTypeError(f"{text!r} is not a list of indices like 0,2,4-7")
        indices.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return frozenset(indices)
