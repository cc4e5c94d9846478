"""`gpuwatch [RUN]`: the live view, or what stands in for it."""

import contextlib
import importlib
import os
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

import gpuwatch
from gpuwatch import system
from gpuwatch_tui import importing
from gpuwatch_tui.commands import display, options
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.outputs.printing import print_lines, tell, unbroken
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.live.this_machine import ThisMachine
from gpuwatch_tui.sources.live.watcher import PERIOD_S, Watcher
from gpuwatch_tui.sources.source import Source
from gpuwatch_tui.trackers.live import LiveUploads

_VIEW = "gpuwatch_tui.view.app"


def add_arguments(parser: ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--once", action="store_true", help="print one snapshot and exit")
    mode.add_argument("--plain", action="store_true", help="print a line at intervals")
    options.add_run(parser)
    options.add_json(parser)
    display.add_arguments(parser)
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
    if arguments.wandb is not None and arguments.ssh:
        raise UsageError("--wandb does not go with --ssh: run `gpuwatch sync` on the host")
    if arguments.on_alert is not None and not arguments.plain:
        raise UsageError("--on-alert goes with --plain")
    if arguments.json and not arguments.once:
        raise UsageError("--json goes with --once")
    if arguments.remote_path is not None and not arguments.ssh:
        raise UsageError("--remote-path goes with --ssh")
    if arguments.wandb is not None and arguments.once:
        raise UsageError("--wandb does not go with --once: use `gpuwatch sync`")
    if arguments.wandb is not None and system.IS_WINDOWS:
        raise UsageError("--wandb does not work on Windows: use it where the job ran")
    if system.IS_WINDOWS and not (arguments.once or arguments.plain) and sys.stdout.isatty():
        tell("Windows has no live view, so here are plain lines. In WSL, the view works.")
    shown = display.chosen(arguments)
    if not arguments.ssh:
        return _present(ThisMachine(Catalog()), arguments, shown)
    from gpuwatch_tui.sources.ssh.fleet import Fleet  # a local view starts sooner without it

    path = "gpuwatch" if arguments.remote_path is None else arguments.remote_path
    with contextlib.closing(Fleet(arguments.ssh, path)) as fleet:
        if has_terminal() and not (arguments.once or arguments.plain):
            # Logging in takes a dozen round trips, which is time enough to load the view.
            threading.Thread(target=importlib.import_module, args=[_VIEW]).start()
        fleet.connect()
        return _present(fleet, arguments, shown)


def _present(source: Source, arguments: Namespace, shown: display.Display) -> int:
    source.choose_gpus(shown.gpus)
    folder = source.find(arguments.run) if arguments.run else None
    if arguments.once:
        from gpuwatch_tui.commands import once

        return once.print_once(source, folder, arguments.json)
    uploads = None if arguments.wandb is None else LiveUploads(arguments.wandb, folder)
    try:
        if arguments.plain or not has_terminal():
            from gpuwatch_tui.commands import plain

            return plain.follow(source, folder, shown, arguments.on_alert, uploads)
        watcher = Watcher(source, folder)
        if uploads is not None:
            uploads.accompany(watcher)
        return show(watcher, shown, on_hang_up=source.close)
    finally:
        if uploads is not None:
            print_lines(line for sentence in uploads.close() for line in unbroken(sentence))


def has_terminal() -> bool:
    streams = (sys.stdin, sys.stdout, sys.stderr)  # the view is drawn on the last
    is_tty = all(stream is not None and stream.isatty() for stream in streams)
    can_draw = not system.IS_WINDOWS and os.environ.get("TERM", "") not in ("", "dumb", "unknown")
    return is_tty and can_draw


def show(
    watcher: Watcher,
    shown: display.Display,
    waiting_for: str | None = None,
    on_hang_up: Callable[[], None] = lambda: None,
) -> int:
    watcher.machine.chosen, watcher.interval_s = shown.gpus, shown.interval_s or PERIOD_S
    watcher.start()  # first, so that the run loads while the pages do
    try:
        with importing.without_collections():
            from gpuwatch_tui.view import terminal

        code = terminal.show(watcher, waiting_for, on_hang_up, shown.low_bandwidth)
    finally:
        watcher.stop()
    if watcher.error is not None:
        raise watcher.error
    return code
