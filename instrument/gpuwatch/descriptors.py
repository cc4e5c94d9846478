"""The one way in which the shim keeps a file descriptor open.

The table of descriptors is the script's. It may close ours, and then get their numbers for files of
its own. So ours have high numbers, which a script seldom closes and is the last to be given, and
each is checked before it is used.
"""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from gpuwatch import system

if system.IS_LINUX:  # A viewer on another system imports this module, and holds no descriptor.
    import fcntl
    import resource
    from select import POLLIN, poll

    # Its calls keep the GIL, so the script does not run between a check and the use that follows.
    libc: Final = ctypes.PyDLL(None)

MOST_HELD: Final = 32
_HIGHEST: Final = 1024  # A higher number would enlarge the kernel's table, and slow each fork.
# An open file remembers the signal that it would send if it were asynchronous. None of ours is,
# so that setting is free to serve as a mark.
_MARK: Final = 61

_held: dict[int, "Descriptor"] = {}


class Closed(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EBADF, "the script has closed its descriptors")


class Descriptor:
    def __init__(self, fd: int) -> None:
        """Takes `fd` over, under a higher number if one is free."""
        lowest = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _HIGHEST) - MOST_HELD
        self._number: int = libc.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(3, lowest))
        if self._number < 0:
            self._number = fd
        else:
            libc.close(fd)
        libc.fcntl(self._number, fcntl.F_SETSIG, _MARK)
        _held[self._number] = self

    @classmethod
    def open(cls, path: Path | str, flags: int) -> "Descriptor":
        fd = os.open(path, flags, 0o600)
        # The script ran meanwhile, and this number may already be one of its files.
        if not os.path.samestat(os.stat(path), os.fstat(fd)):
            raise Closed
        return cls(fd)

    @classmethod
    def open_in_kernel(cls, path: Path | str) -> "Descriptor":
        """Opens a file of /proc or /sys. That never blocks, so the script can wait for it."""
        system.require_linux()
        fd = libc.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)
        return cls(fd) if fd >= 0 else cls.open(path, os.O_RDONLY)  # That raises the reason.

    @property
    def is_open(self) -> bool:
        number = self._number
        return _held.get(number) is self and libc.fcntl(number, fcntl.F_GETSIG) == _MARK

    def fileno(self) -> int:
        if not self.is_open:
            raise Closed
        return self._number

    def point_at(self, fd: int) -> None:
        """Keeps its number, and from now on leads to the same file as `fd`."""
        libc.fcntl(fd, fcntl.F_SETSIG, _MARK)
        libc.dup3(fd, self.fileno(), os.O_CLOEXEC)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            number = self.fileno()
            del _held[number]
            os.close(number)


class Waker:
    """Ends another thread's `wait_readable`."""

    def __init__(self) -> None:
        self.readable, self._writable = map(Descriptor, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            if self.readable.is_open:  # Otherwise the write would raise SIGPIPE.
                os.write(self._writable.fileno(), b".")

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            if not os.read(self.readable.fileno(), 4096):
                self.readable.close()  # With its other end closed, it is readable for good.


def wait_readable(descriptors: Iterable[Descriptor], timeout_s: float) -> list[Descriptor]:
    """Returns those that become readable. It passes over any that the script has closed."""
    waiting, poller = {each._number: each for each in descriptors if each.is_open}, poll()
    for number in waiting:
        poller.register(number, POLLIN)
    return [waiting[number] for number, _ in poller.poll(max(0.0, timeout_s) * 1000)]


def _close_all() -> None:
    for descriptor in list(_held.values()):
        descriptor.close()
    _held.clear()


system.after_fork(_close_all)
