"""Who a process is, and whether it still lives. It does without psutil, to be light enough for a
loader worker to import."""

import contextlib
import functools
import os
import sys
from typing import Literal

from gpuwatch import system
from gpuwatch.records.structs import ProcessId
from gpuwatch.sampling.host import kernel
from gpuwatch.sampling.host.rates import optional

_FIRST_PID_NAMESPACE = "pid:[4026531836]"


def identify(pid: int) -> ProcessId:
    stat = _stat(pid)
    return ProcessId(pid, stat[1] if stat else None, boot_id(), _pid_namespace())


def status(process: ProcessId) -> Literal["alive", "stopped", "dead", "unknown"]:
    """Tells whether a process lives. That is unknown on another machine, boot or container."""
    is_here = process.boot == boot_id() and process.pid_namespace == _pid_namespace()
    if process.start_ticks is None or not is_here:
        return "unknown"
    stat = _stat(process.pid)
    if stat is None or stat[1] != process.start_ticks or stat[0] in "ZX":
        return "dead"
    return "stopped" if stat[0] in "Tt" else "alive"


def running_s(process: ProcessId) -> float | None:
    """Returns the age of a process of this machine. No change of the clock moves it."""
    if process.start_ticks is None:
        return None
    return system.unsleeping_ns() / 1e9 - process.start_ticks / system.ticks_per_s()


def has_the_hosts_pids() -> bool:
    return _pid_namespace() == _FIRST_PID_NAMESPACE


def open_files(pid: int | str) -> set[str]:
    """Returns what a process's descriptors lead to, sockets included. psutil omits devices."""
    found = set()
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):  # It has just been closed.
                found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return found


def child_pids() -> list[int]:
    """Returns the children that multiprocessing started, which loader workers are.

    Its `active_children()` would reap them from our thread, and psutil's `children()` reads every
    process of the machine.
    """
    pids = []
    for child in list(getattr(sys.modules.get("multiprocessing.process"), "_children", ())):
        with contextlib.suppress(ValueError):  # it has been closed
            pids.append(child.pid)
    return [pid for pid in pids if pid]


def running_ns(thread_id: int) -> int | None:
    """Returns the CPU time of a thread of this process. The thread may have ended."""
    return _scheduled_ns(thread_id, column=0)


def queued_ns(thread_id: int) -> int | None:
    """Returns how long a thread of this process has waited for a CPU while ready to run."""
    return _scheduled_ns(thread_id, column=1)


def _scheduled_ns(thread_id: int, column: int) -> int | None:
    path = f"/proc/self/task/{thread_id}/schedstat"
    return optional(lambda: int(kernel.head(path).split()[column]))


@functools.cache
def boot_id() -> str:
    return kernel.head_or_empty("/proc/sys/kernel/random/boot_id").decode().strip()


@functools.cache
def _pid_namespace() -> str:
    return optional(lambda: os.readlink("/proc/self/ns/pid")) or ""


def _stat(pid: int) -> tuple[str, int] | None:
    """Returns the state letter, and the start in ticks since boot, which no clock change moves."""
    try:
        fields = kernel.stat_fields(pid)
        return fields[0].decode(), int(fields[19])
    except (OSError, IndexError):
        return None
