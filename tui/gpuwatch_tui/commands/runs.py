"""`gpuwatch runs`: lists the recorded runs, and deletes old ones when asked."""

import shutil
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from gpuwatch_tui import units
from gpuwatch_tui.commands import options
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.outputs.printing import clipped, print_json, print_lines, table
from gpuwatch_tui.sources.catalog import Catalog, Entry


def _days(text: str) -> float:
    try:
        if 0 <= (days := float(text)) < float("inf"):
            return days
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number of days, such as 30")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--prune", metavar="DAYS", type=_days, help="delete runs that ended more than DAYS ago"
    )
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    catalog = Catalog()
    entries = catalog.entries()
    if arguments.prune is not None:
        kept = _prune([*entries, *catalog.parents], arguments.prune)
        entries = [entry for entry in entries if entry in kept]
    for folder, reason in catalog.unreadable.items():
        print(units.printable(f"gpuwatch: cannot open {folder}: {reason}"), file=sys.stderr)
    if arguments.json:
        keys = ("id", "name", "state", "steps", "started_unix_s", "wall_s")
        print_json({"runs": [{key: getattr(entry, key) for key in keys} for entry in entries]})
    elif entries:
        header = ("id", "name", "state", "steps", "time", "started")
        print_lines(table([header, *map(_row, entries)], "<<<>><"))
    else:
        print_lines([f"There are no runs in {catalog.runs}."])
    return 0


def _row(entry: Entry) -> tuple[str, ...]:
    return (
        entry.id,
        clipped(entry.name, 20),
        entry.state,
        f"{entry.steps:,}",
        units.elapsed(entry.wall_s),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.started_unix_s)),
    )


def _prune(entries: list[Entry], days: float) -> list[Entry]:
    """Returns the runs that are left."""
    before_unix_s = time.time() - days * 86_400
    kept = []
    for entry in entries:
        # A folder with another name is one that the user put there.
        is_ours = entry.folder.name == entry.id and not entry.folder.is_symlink()
        if (
            is_ours
            and entry.state != "running"
            and entry.started_unix_s + entry.wall_s < before_unix_s
        ):
            try:
                shutil.rmtree(entry.folder)
            except OSError as error:
                raise UsageError(f"cannot delete {entry.folder}: {error.strerror}") from error
        else:
            kept.append(entry)
    print(f"gpuwatch: deleted {units.count(len(entries) - len(kept), 'run')}", file=sys.stderr)
    return kept
