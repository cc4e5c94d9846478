"""The journal: one append-only file of frames for each process."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gpuwatch.records.frames import MAX_PAYLOAD_BYTES, Frame, FrameParser, last_frame

_CHUNK_BYTES = 1 << 20
_PEEK_BYTES = 4096


class JournalWriter:
    def __init__(self, path: Path) -> None:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        for tries_left in (2, 1, 0):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            try:
                self._fd = os.open(path, flags, 0o600)
                return
            except FileNotFoundError:  # a process that left the folder empty has removed it
                if not tries_left:
                    raise

    def append(self, encoded: bytes) -> None:
        remaining = memoryview(encoded)
        while remaining:
            remaining = remaining[os.write(self._fd, remaining) :]

    def append_journal(self, path: Path) -> None:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                self.append(chunk)

    def is_unlinked(self) -> bool:
        return os.fstat(self._fd).st_nlink == 0

    def close(self) -> None:
        os.close(self._fd)


class JournalReader:
    """Reads a journal that may still be growing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._parser = FrameParser()
        self._offset = 0

    @property
    def damaged(self) -> int:
        return self._parser.damaged

    def new_frames(self) -> Iterator[Frame]:
        # Opened anew each time: NFS shows another node's appends only then.
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self._offset)
            while chunk := file.read(_CHUNK_BYTES):
                self._offset += len(chunk)
                yield from self._parser.feed(chunk)


def first_frame(path: Path) -> Frame | None:
    with path.open("rb") as file:
        return next(iter(_first(file)), None)


def _first(file: BinaryIO) -> list[Frame]:
    parser = FrameParser()
    first: list[Frame] = []
    while not first and file.tell() < _CHUNK_BYTES and (chunk := file.read(_PEEK_BYTES)):
        first = parser.feed(chunk)[:1]
    return first


def first_and_last_frames(path: Path) -> list[Frame]:
    """Enough to list a run with its totals, however long its journal is."""
    with path.open("rb") as file:
        first = _first(file)
        size = file.seek(0, os.SEEK_END)
        tail_bytes = _PEEK_BYTES
        while True:
            file.seek(max(0, size - tail_bytes))
            if (last := last_frame(file.read(tail_bytes))) is not None:
                return [*first, last]
            if tail_bytes >= min(size, 2 * MAX_PAYLOAD_BYTES):
                return first
            tail_bytes *= 8
