"""All that differs between Linux, macOS and Windows. No other module asks Python which this is.

Jobs are watched on Linux alone. The other two are viewers, of recordings and of hosts behind ssh.
So the viewer may import any of the shim's modules there, and finds no job, socket or /proc.
"""

import errno
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Final

IS_LINUX = sys.platform == "linux"
IS_WINDOWS = sys.platform == "win32"
NAME = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)

_FAULTS: Final = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")


def require_linux() -> None:
    """Raises what a missing file would, for code that reads what only Linux has."""
    if not IS_LINUX:
        raise FileNotFoundError(errno.ENOENT, f"only Linux has this, and this is {NAME}")


def ticks_per_s() -> int:
    """Returns the unit of the times in /proc."""
    require_linux()
    return os.sysconf("SC_CLK_TCK")


def read_at(fd: int, length: int, offset: int) -> bytes:
    """Does as `os.pread`, for a descriptor that no other thread uses."""
    if not IS_WINDOWS:
        return os.pread(fd, length, offset)
    os.lseek(fd, offset, os.SEEK_SET)
    return os.read(fd, length)


def unsleeping_ns() -> int:
    """Reads a monotonic clock that goes on while a laptop sleeps."""
    if IS_WINDOWS:
        return time.monotonic_ns()
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME if IS_LINUX else time.CLOCK_MONOTONIC)


def after_fork(in_child: Callable[[], object]) -> None:
    if not IS_WINDOWS:
        os.register_at_fork(after_in_child=in_child)


def block_signals() -> None:
    """Keeps from this thread every signal but those of its own faults."""
    if not IS_WINDOWS:
        faults = {signal.Signals[name] for name in _FAULTS}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)


def end_process(pid: int, with_group: bool, by_force: bool) -> None:
    """Windows has no groups to signal, and always uses force."""
    if IS_WINDOWS:
        os.kill(pid, signal.SIGTERM)
    else:
        (os.killpg if with_group else os.kill)(pid, signal.SIGKILL if by_force else signal.SIGTERM)
