"""Another run, read in the background to be drawn over the one on show."""

import threading
import time
from pathlib import Path
from typing import Final

from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.metrics import Metric
from gpuwatch_tui.sources.journal.catalog import Entry
from gpuwatch_tui.sources.live.watcher import Watcher

_READ_AGAIN_S: Final = 15.0  # while it runs


class OtherRun:
    def __init__(self, watcher: Watcher) -> None:
        self.entry: Entry | None = None
        self._watcher = watcher
        self._read: tuple[Path, dict[str, Metric] | str] | None = None  # A text is an error.
        self._due: float | None = None
        self._reading: threading.Thread | None = None

    def choose_next(self, by: int) -> None:
        """Goes through the other runs, newest first, and then none."""
        watcher = self._watcher
        turns = [None, *(entry for entry in watcher.entries if entry.folder != watcher.folder)]
        folders = [entry and entry.folder for entry in turns]
        present = self.entry and self.entry.folder
        at = folders.index(present) if present in folders else 0
        self.entry, self._due = turns[(at + by) % len(turns)], 0.0

    @property
    def _result(self) -> dict[str, Metric] | str | None:
        read, entry = self._read, self.entry
        return read[1] if read and entry and read[0] == entry.folder else None

    @property
    def metrics(self) -> dict[str, Metric]:
        return result if isinstance(result := self._result, dict) else {}

    @property
    def trouble(self) -> str | None:
        """Says why it has nothing to draw."""
        if (result := self._result) is None:
            return "reading…"
        return result if isinstance(result, str) else None if result else "no metrics"

    def read_if_due(self) -> None:
        is_busy = self._reading is not None and self._reading.is_alive()
        if self.entry and not is_busy and self._due is not None and time.monotonic() >= self._due:
            self._due = None
            self._reading = threading.Thread(target=self._open, args=(self.entry,), daemon=True)
            self._reading.start()

    def _open(self, entry: Entry) -> None:
        try:
            run = self._watcher.open(entry.folder)
        except (UsageError, OSError) as error:
            self._read = entry.folder, str(error)
        else:
            self._read = entry.folder, run.metrics()
            if self._due is None and run.ranks and run.state == "running":
                self._due = time.monotonic() + _READ_AGAIN_S
        self._watcher.on_change()
