"""The journal: one append-only file of frames for each process."""

import os
from collections.abc import Iterator
from pathlib import Path

from gpuwatch.descriptors import Descriptor
from gpuwatch.records.frames import MAX_PAYLOAD_BYTES, Frame, FrameParser, last_frame
from gpuwatch.records.structs import Start
from gpuwatch.system import read_at

_CHUNK_BYTES = 1 << 20
_PEEK_BYTES = 4096
_APPEND = os.O_WRONLY | os.O_APPEND


class JournalWriter:
    def __init__(self, path: Path) -> None:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path = path
        self.size = 0
        for tries_left in (2, 1, 0):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            try:
                self._file = Descriptor.open(path, _APPEND | os.O_CREAT | os.O_EXCL)
                return
            except FileNotFoundError:  # a process that left the folder empty has removed it
                if not tries_left:
                    raise

    def fileno(self) -> int:
        if not self._file.is_open:  # the script has closed it
            self._file = Descriptor.open(self._path, _APPEND)
        return self._file.fileno()

    def append(self, encoded: bytes | bytearray) -> None:
        """Writes all the bytes. After an error, `size` tells how far it got."""
        begun_at = self.size
        while (done := self.size - begun_at) < len(encoded):
            self.size += os.write(self.fileno(), encoded[done:] if done else encoded)

    def append_journal(self, path: Path) -> None:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                self.append(chunk)

    def is_unlinked(self) -> bool:
        return os.fstat(self.fileno()).st_nlink == 0

    def close(self) -> None:
        self._file.close()


class JournalReader:
    """Reads a journal that may still be growing, and holds no file open between two frames."""

    def __init__(self, path: Path, chunk_bytes: int | None = None) -> None:
        self.path = path
        self.offset = 0
        self._chunk_bytes = chunk_bytes or _CHUNK_BYTES
        self._parser = FrameParser()

    @property
    def damaged(self) -> int:
        return self._parser.damaged

    def new_frames(self) -> Iterator[Frame]:
        while chunk := read_bytes(self.path, self.offset, self._chunk_bytes):
            self.offset += len(chunk)
            yield from self._parser.parse(chunk)
            if len(chunk) < self._chunk_bytes:
                return


def read_bytes(path: Path, offset: int, length: int) -> bytes:
    # NFS shows another node's appends only to a file that is opened anew.
    with open(path, "rb", buffering=0) as file:
        return read_at(file.fileno(), length, offset)


def opening_frame(path: Path) -> Frame | None:
    """Returns the first frame that says whose journal this is, or else the very first."""
    reader, first = JournalReader(path, _PEEK_BYTES), None
    for frame in reader.new_frames():
        if any(isinstance(record, Start) for record in frame.records):
            return frame
        first = first or frame
        if reader.offset > _CHUNK_BYTES:
            break
    return first


def first_and_last_frames(path: Path) -> list[Frame]:
    """Returns enough to list a run with its totals, however long its journal is."""
    if (first := opening_frame(path)) is None:
        return []
    size, tail_bytes = os.stat(path).st_size, _PEEK_BYTES
    while (last := last_frame(read_bytes(path, max(0, size - tail_bytes), tail_bytes))) is None:
        if tail_bytes >= min(size, 2 * MAX_PAYLOAD_BYTES):
            return [first]
        tail_bytes *= 8
    return [first, last]
