"""Writes the journal from a thread of its own, since a write to a dead mount never returns."""

import queue
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Final

from gpuwatch.publishing import thinning
from gpuwatch.records import frames
from gpuwatch.records.journal import JournalWriter
from gpuwatch.records.structs import AnyRecord
from gpuwatch.threads import start_daemon

_MAX_WAITING_BYTES: Final = 8 << 20


class Recorder:
    def __init__(
        self,
        path: Path,
        budget_bytes: int,
        while_open: Callable[[Path], AbstractContextManager[None]],
        on_failure: Callable[[str], None],
    ) -> None:
        self.path = path
        self.working = True
        self._budget_bytes = budget_bytes
        self._while_open = while_open
        self._on_failure = on_failure
        self._queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._queued_bytes = 0
        self._written_bytes = 0
        self._thinner = thinning.Thinner()
        self._last_tick = 0
        self._last_time = time.monotonic()
        self._thread = start_daemon("journal", self._write)

    @property
    def period_s(self) -> float:
        return thinning.period_s(self._queued_bytes, self._budget_bytes)

    def add(self, tick: int, records: list[AnyRecord], encoded: bytes, last: bool) -> None:
        if not self.working:
            return
        if self._queued_bytes - self._written_bytes > _MAX_WAITING_BYTES:
            self._fail(f"writes to {self.path.parent} do not return")
            return
        if period_s := self.period_s:
            self._thinner.add(records)
            if not last and time.monotonic() - self._last_time < period_s:
                return
            encoded = frames.encode(frames.Frame(self._last_tick + 1, tick, self._thinner.take()))
        self._last_tick, self._last_time = tick, time.monotonic()
        self._queued_bytes += len(encoded)
        self._queue.put(encoded)

    def close(self, timeout_s: float) -> None:
        self._queue.put(None)
        self._thread.join(timeout_s)
        if self._thread.is_alive():
            self._fail(f"writes to {self.path.parent} do not return")

    def _write(self) -> None:
        try:
            writer = JournalWriter(self.path)
            with self._while_open(self.path):
                while (encoded := self._queue.get()) is not None:
                    writer.append(encoded)
                    self._written_bytes += len(encoded)
        except OSError as error:
            self._fail(f"cannot write to {self.path.parent}: {error.strerror}")

    def _fail(self, reason: str) -> None:
        if self.working:
            self.working = False
            self._on_failure(reason)
