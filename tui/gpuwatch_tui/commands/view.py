"""`gpuwatch [RUN]`: the live view, or what stands in for it."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

import gpuwatch
from gpuwatch_tui.commands import options
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.outputs.printing import print_lines
from gpuwatch_tui.sources.catalog import Catalog
from gpuwatch_tui.sources.watcher import Watcher
from gpuwatch_tui.syncing import status
from gpuwatch_tui.syncing.live import LiveUploads


def add_arguments(parser: ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--once", action="store_true", help="print one snapshot and exit")
    mode.add_argument("--plain", action="store_true", help="print a line at intervals")
    options.add_run(parser)
    options.add_json(parser)
    parser.add_argument(
        "--on-alert",
        metavar="COMMAND",
        help="with --plain: run this shell command on a hang, a death or a GPU fault, "
        "with the details as JSON on its standard input",
    )
    parser.add_argument(
        "--wandb",
        metavar="PROJECT",
        nargs="?",
        const="",
        help="send RUN, or each running job on show, to Weights & Biases as it goes "
        "(default project: WANDB_PROJECT, or gpuwatch)",
    )
    parser.add_argument(
        "--ssh",
        metavar="HOST",
        action="append",
        help="watch this host through your ssh, and draw here; can be repeated",
    )
    parser.add_argument(
        "--remote-path",
        metavar="PATH",
        help="with --ssh: where the gpuwatch command is on the host (default: on its PATH)",
    )
    parser.add_argument("--version", action="version", version=f"gpuwatch {gpuwatch.__version__}")


def run(arguments: Namespace) -> int:
    if arguments.on_alert is not None and not arguments.plain:
        raise UsageError("--on-alert goes with --plain")
    if arguments.json and not arguments.once:
        raise UsageError("--json goes with --once")
    if arguments.remote_path is not None:
        raise UsageError("--remote-path goes with --ssh")
    if arguments.wandb is not None and arguments.once:
        raise UsageError("--wandb does not go with --once: use `gpuwatch sync`")
    catalog = Catalog()
    if arguments.once:
        from gpuwatch_tui.commands import once

        return once.print_once(catalog, arguments.run, arguments.json)
    folder = catalog.find(arguments.run) if arguments.run else None
    if folder is not None and catalog.summary(folder) is None:
        catalog.open(str(folder))  # raises, with the reason
    uploads = None if arguments.wandb is None else LiveUploads(arguments.wandb, folder)
    try:
        if arguments.plain or not has_terminal():
            from gpuwatch_tui.commands import plain

            return plain.follow(catalog, folder, arguments.on_alert, uploads)
        watcher = Watcher(catalog, folder)
        if uploads is not None:
            uploads.accompany(watcher)
        return show(watcher)
    finally:
        if uploads is not None:
            print_lines(line for sentence in uploads.close() for line in status.lines(sentence))


def has_terminal() -> bool:
    is_tty = all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))
    return is_tty and os.environ.get("TERM", "dumb") != "dumb"


def show(
    watcher: Watcher, waiting_for: str | None = None, on_hang_up: Callable[[], None] = lambda: None
) -> int:
    watcher.start()  # first, so that the run loads while Textual does
    try:
        from gpuwatch_tui.screens import terminal

        code = terminal.show(watcher, waiting_for, on_hang_up)
    finally:
        watcher.stop()
    if watcher.error is not None:
        raise watcher.error
    return code
