"""Reads the kernel's small files of counters, in as few system calls as it can.

Each call gives up the GIL, and `Path.read_bytes` makes eight. No file is kept open, since the
descriptors are the job's.
"""

import os
from pathlib import Path
from typing import Final

_ROOM_BYTES: Final = 1 << 14


def head(path: str | Path) -> bytes:
    """One read: all of a file that the kernel writes at once, and the first rows of a table."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, _ROOM_BYTES)
    finally:
        os.close(fd)


def table(path: str) -> list[bytes]:
    """Every row. The kernel hands these over a page at a time."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, _ROOM_BYTES), b"")).splitlines()
    finally:
        os.close(fd)


def counter(text: bytes, name: bytes) -> int | None:
    """The number on the line that begins with this name."""
    words = (b"\n" + text).partition(b"\n" + name + b" ")[2].split(None, 1)
    return int(words[0]) if words and words[0].isdigit() else None
