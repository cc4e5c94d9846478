"""Writes the journal from a thread of its own, since a write to a dead mount never returns."""

import contextlib
import time
from _queue import SimpleQueue  # gevent replaces the one in `queue`
from collections.abc import Callable
from pathlib import Path
from typing import Final, Protocol

from gpuwatch.notices import say, say_is_off
from gpuwatch.publishing import thinning
from gpuwatch.publishing.recaps import Recaps
from gpuwatch.records import frames, paths
from gpuwatch.records.journal import JournalWriter
from gpuwatch.records.metrics import Metrics
from gpuwatch.records.structs import AnyRecord, End, Start
from gpuwatch.threads import Flag, start_daemon

_MAX_WAITING_BYTES: Final = 8 << 20
# Nothing can be read without the `Start`, so copies of it go before these frames of a journal.
_START_BEFORE_FRAMES: Final = frozenset({1, 2, 4, 16, 64})


class Notes(Protocol):
    """Files that lie beside the journal while it is written."""

    def keep_beside(self, journal: Path) -> None: ...

    def remove(self) -> None: ...


class Recorder:
    """Writes frames. What cannot be written, as on a full disk, waits in memory to be retried."""

    def __init__(
        self,
        path: Path,
        start: Start,
        budget_bytes: int,
        notes: Notes,
        on_failure: Callable[[str], None],
    ) -> None:
        self.path = path
        self.taken: Path | None = None  # This journal turned out to be another process's.
        self.gave_way = False
        self.opened = Flag()  # It is set after the first try.
        self._start = start
        self._budget_bytes = budget_bytes
        self._notes = notes
        self._on_failure = on_failure
        self._has_failed = False  # A failure is for good.
        self._obstacle: str | None = None  # This says why nothing is written for now.
        self._queue: SimpleQueue[bytes | Callable[[], object] | None] = SimpleQueue()
        self._moving_to: tuple[Path, Start] | None = (path, start)
        self._writer: JournalWriter | None = None
        self._written_to = path
        self._unwritten = bytearray()
        self._gives_way = False
        self._queued_bytes = self._written_bytes = self._frames = 0
        self._thinner = thinning.Thinner()
        self._recaps = Recaps()
        self._last_tick = 0
        self._last_time = time.monotonic()
        self._thread = start_daemon("journal", self._write)

    @property
    def working(self) -> bool:
        return not self._has_failed and self._obstacle is None

    @property
    def period_s(self) -> float:
        return thinning.period_s(self._queued_bytes, self._budget_bytes)

    @property
    def has_written(self) -> bool:
        return self._written_bytes > 0

    def add(self, tick: int, records: list[AnyRecord], encoded: bytes, at_once: bool) -> None:
        if self._has_failed:
            return
        is_backed_up = self._queued_bytes - self._written_bytes > _MAX_WAITING_BYTES
        if is_backed_up:
            self._pause(f"writes to {self.path.parent} do not return")
        period_s = self.period_s
        if period_s or is_backed_up or tick > self._last_tick + 1:
            self._thinner.add(records)
            is_early = time.monotonic() - self._last_time < period_s
            if (is_early or is_backed_up) and not at_once:
                if self._obstacle is not None and self._queue.empty():
                    self._queue.put(b"")  # This makes the thread try again.
                return
            records, encoded = self._thinner.take(), b""
        if (recap := self._recap(records)) is not None:
            records, encoded = [recap, *records], b""
        encoded = encoded or frames.encode(frames.Frame(self._last_tick + 1, tick, records))
        if self._frames in _START_BEFORE_FRAMES:
            encoded = _heading(self._start) + encoded
        self._frames += 1
        self._last_tick, self._last_time = tick, time.monotonic()
        self._queued_bytes += len(encoded)
        self._queue.put(encoded)

    def _recap(self, records: list[AnyRecord]) -> Metrics | None:
        """Returns a recap of the frames before this one, if one is due."""
        is_last = any(isinstance(record, End) for record in records)
        recap = self._recaps.take_if_due(self._queued_bytes, is_last)
        for record in records:
            if isinstance(record, Metrics):
                self._recaps.add(record)
        return recap

    def then(self, action: Callable[[], object]) -> None:
        """Calls it on the journal's thread, after trying to write all that was added before."""
        self._queue.put(action)

    def move(self, path: Path, start: Start) -> None:
        self.path, self._start, self._frames = path, start, 0

        def aim() -> None:
            self._moving_to = (path, start)

        self.then(aim)

    def touch(self, path: Path) -> None:
        def touch() -> None:
            with contextlib.suppress(OSError):
                path.touch(0o600)

        self.then(touch)

    def close(self, timeout_s: float, gives_way: bool = False) -> None:
        self._gives_way = gives_way
        self._queue.put(None)
        self._thread.join(timeout_s)
        if self._thread.is_alive():
            self._pause(f"writes to {self.path.parent} do not return")

    def _write(self) -> None:
        try:
            self._catch_up()
            self.opened.set()
            while not self._has_failed and (item := self._queue.get()) is not None:
                if isinstance(item, bytes):
                    self._unwritten += item
                else:
                    item()
                self._catch_up()
            self._notes.remove()
            if self._writer is None:
                if self._obstacle is None:
                    self._fail(f"{self.path} is another process's")
            elif self._gives_way and paths.spawned_path(self._written_to).exists():
                self.gave_way = True
                _remove(self._written_to)
        except Exception as error:  # noqa: BLE001 - the edge of a thread of ours
            self._fail(f"{type(error).__name__}: {error}")
        finally:
            self.opened.set()

    def _catch_up(self) -> None:
        try:
            if self._moving_to is not None:
                self._open(*self._moving_to)
                self._moving_to = None
            if self._writer is None:
                return
            self._notes.keep_beside(self._written_to)
            self._append(self._writer)
            # Some file systems count no links at all.
            is_removed = self._writer.is_unlinked() and not self._written_to.exists()
        except OSError as error:
            is_removed = self._writer is not None and isinstance(error, FileNotFoundError)
            if not is_removed:
                self._pause(f"cannot write to {self.path.parent}: {error.strerror}")
        if is_removed:
            self._written_bytes = 0
            self._fail(f"{self._written_to} was removed")

    def _append(self, writer: JournalWriter) -> None:
        size = writer.size
        try:
            writer.append(self._unwritten)
        finally:  # What is left may be the rest of a frame.
            self._written_bytes += writer.size - size
            del self._unwritten[: writer.size - size]
        if writer.size > size and self._obstacle is not None and self._queue.empty():
            self._obstacle = None
            say("recording is on again, and has caught up")

    def _open(self, path: Path, start: Start) -> None:
        """Opens the journal. One that has moved begins with `start`, for the list of runs."""
        if self._writer is not None and path == self._written_to:
            return
        try:
            writer = JournalWriter(path)
        except FileExistsError:
            if not path.exists():  # A file has the name of one of its folders.
                raise
            self.taken = path
            return
        try:
            if start.revision:
                writer.append(2 * _heading(start))  # One may be damaged.
            if self._writer is not None:
                with contextlib.suppress(FileNotFoundError):
                    writer.append_journal(self._written_to)
        except OSError:
            writer.close()
            path.unlink()
            raise
        earlier, old = self._writer, self._written_to
        self._writer, self._written_to = writer, path
        if earlier is not None:
            earlier.close()
            self._notes.keep_beside(path)
            for trace in old.parent.glob(f"{old.stem}.profile-*"):
                trace.rename(path.with_name(trace.name))  # Its record holds this name.
            _remove(old)

    def _pause(self, reason: str) -> None:
        """Says why nothing is written. A record of that would be untrue once it was written."""
        if self.working:
            self._obstacle = reason
            say_is_off("recording", reason)

    def _fail(self, reason: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._on_failure(reason)


def _heading(start: Start) -> bytes:
    return frames.encode(frames.Frame(0, 0, [start]))


def _remove(journal: Path) -> None:
    journal.unlink(missing_ok=True)
    paths.spawned_path(journal).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Other ranks are still in it.
        journal.parent.rmdir()
