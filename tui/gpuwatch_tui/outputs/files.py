"""Writes a file whole, or leaves things as they were."""

import contextlib
import errno
import os
import secrets
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gpuwatch.records import places
from gpuwatch_tui.errors import UsageError


@contextlib.contextmanager
def whole_file(name: str) -> Iterator[BinaryIO]:
    if not name:
        raise UsageError("the name of the file to write is empty")
    given = Path(os.path.expanduser(name))
    target = Path(os.path.realpath(given))
    if target.suffix in (places.JOURNAL_SUFFIX, places.COPY_SUFFIX):
        raise UsageError(f"cannot write {name}: that is the name of a recording")
    try:
        if name.endswith(os.sep):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        # A pipe or a device has nothing to replace, and /dev/stdout may be a log in mid-write.
        if name.startswith(("/dev/std", "/dev/fd/")) or (given.exists() and not given.is_file()):
            with given.open("ab") as file:
                yield file
        else:
            with _replacing(target) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror or error}") from error


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    partial = target.with_name(f".gpuwatch-{secrets.token_hex(4)}.partial")
    # A cancelled CI job gets SIGTERM, which would otherwise skip the clean-up.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        signal.signal(signal.SIGTERM, earlier)
        partial.unlink(missing_ok=True)
