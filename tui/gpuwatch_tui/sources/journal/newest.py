"""Finds the few runs that a view could open on, among thousands that it has no time to read."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from gpuwatch.records import paths
from gpuwatch_tui.sources.journal import folders

_LAST_WRITTEN: Final = 8
_CLOCK_SKEW_S: Final = 60.0  # between a job's machine and the one that keeps its files


def among(runs: Path, names: Iterable[str]) -> set[str]:
    """Returns the run that started last, and those written last, which may be running on another
    machine. A run is written after it starts, so the files' times rule most out unread."""
    written = sorted(((_written_unix_s(f"{runs}/{name}"), name) for name in names), reverse=True)
    newest_unix_s, newest = 0.0, set()
    for written_unix_s, name in written:
        if written_unix_s + _CLOCK_SKEW_S < newest_unix_s:
            break
        start = folders.start_of(folders.journals_in(runs / name))
        if start is not None and start.unix_s > newest_unix_s:
            newest_unix_s, newest = start.unix_s, {name}
    return newest | {name for _, name in written[:_LAST_WRITTEN]}


def _written_unix_s(folder: str) -> float:
    """Takes plain text, since making a `Path` costs more than asking for a file's time."""
    try:
        journals = (name for name in os.listdir(folder) if name.endswith(paths.JOURNAL_SUFFIX))
        # Of several attempts, the last one's journals are the ones that grow.
        last = max(journals, key=lambda name: paths.attempt_and_rank(name) or (0, 0), default="")
        return os.stat(f"{folder}/{last}").st_mtime
    except OSError:
        return 0.0
