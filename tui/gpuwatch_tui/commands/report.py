"""`gpuwatch report [RUN]`: a whole run, explained."""

import contextlib
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator

from gpuwatch_tui.commands import options
from gpuwatch_tui.diagnosis.verdict import judge_whole
from gpuwatch_tui.outputs import objects, report, report_page
from gpuwatch_tui.outputs.printing import print_json, print_lines
from gpuwatch_tui.sources.catalog import Catalog
from gpuwatch_tui.sources.sampling import DETAIL

_PROGRESS_PERIOD_S = 0.25


def add_arguments(parser: ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("--html", metavar="FILE", help="also write a page with charts")
    parser.add_argument(
        "--exact", action="store_true", help="read a long recording whole, and not a sample of it"
    )
    options.add_json(parser)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[float], None]]:
    """One line on a terminal's stderr, once reading has taken a while. It is wiped afterwards."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    due, shown = time.monotonic() + _PROGRESS_PERIOD_S, ""

    def show(share: float) -> None:
        nonlocal due, shown
        if is_terminal and time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_PERIOD_S
            shown = f"Reading the recording: {share:.0%}"
            print(f"\r{shown}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)


def run(arguments: Namespace) -> int:
    with _progress() as show:
        chosen = Catalog().open(arguments.run, None if arguments.exact else DETAIL, show)
    verdict = judge_whole(chosen)
    if arguments.html is not None:
        report_page.write(arguments.html, chosen, verdict)
    if arguments.json:
        print_json(objects.report(chosen, verdict))
    else:
        print_lines(report.lines(chosen, verdict))
    return 0
