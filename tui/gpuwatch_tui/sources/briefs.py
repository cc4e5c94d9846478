"""Reads and judges the runs that a list has in sight, one at a time, in the background."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from gpuwatch.records.structs import clean_text
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.brief import Brief, Describe
from gpuwatch_tui.sources.journal.catalog import Entry
from gpuwatch_tui.sources.journal.sampling import DETAIL, OUTLINE
from gpuwatch_tui.sources.live.follower import load

_RUNNING_KEPT_S: Final = 5.0
_REST_PER_READ: Final = 10  # A job that is slow to read is read less often, by this factor.
_TOO_OLD_S: Final = 60.0  # for a running job's figures to be shown while new ones are awaited


def read_brief(folder: Path, is_running: bool, describe: Describe) -> Brief:
    """A running job is judged by its recent past, which its outline holds."""
    try:
        run = load(folder, OUTLINE if is_running else DETAIL)
        if run.ranks and is_running and run.state != "running":
            run = load(folder, DETAIL)
    except (UsageError, OSError) as error:
        return Brief(clean_text(error))
    return describe(run) if run.ranks else Brief("Its journal is empty, damaged or gone")


class _Known(NamedTuple):
    brief: Brief | None  # None if its host did not answer
    version: object
    due: float  # when to read it again


def _version(entry: Entry) -> object:
    """Returns what changes when a brief stops being true of the run."""
    return entry.state if entry.state == "running" else (entry.state, entry.wall_s)


class Briefs:
    def __init__(
        self, read: Callable[[Entry], Brief | None], on_news: Callable[[], object]
    ) -> None:
        self._read = read
        self._on_news = on_news
        self._known: dict[Path, _Known] = {}
        self._lock = threading.Lock()  # over the next two
        self._wanted: list[Entry] = []
        self._is_reading = False

    def of(self, entry: Entry) -> Brief | None:
        known = self._known.get(entry.folder)
        if known is None or known.version != _version(entry):
            return None
        return known.brief if time.monotonic() < known.due + _TOO_OLD_S else None

    def want(self, entries: Sequence[Entry]) -> None:
        """Has these read if they are due, in place of any that were wanted before."""
        with self._lock:
            self._wanted = list(entries)
            if not self._is_reading and any(map(self._is_due, entries)):
                self._is_reading = True
                threading.Thread(target=self._work, daemon=True).start()

    def _is_due(self, entry: Entry) -> bool:
        known = self._known.get(entry.folder)
        return known is None or known.version != _version(entry) or time.monotonic() >= known.due

    def _next(self) -> Entry | None:
        with self._lock:
            self._wanted = list(filter(self._is_due, self._wanted))
            self._wanted.sort(key=lambda entry: self.of(entry) is not None)  # The blank go first.
            self._is_reading = bool(self._wanted)
            return self._wanted.pop(0) if self._wanted else None

    def _work(self) -> None:
        while (entry := self._next()) is not None:
            began = time.monotonic()
            brief = self._read(entry)
            now, due = time.monotonic(), math.inf
            if brief is None or entry.state == "running":
                due = now + max(_RUNNING_KEPT_S, _REST_PER_READ * (now - began) * bool(brief))
            self._known[entry.folder] = _Known(brief, _version(entry), due)
            self._on_news()
