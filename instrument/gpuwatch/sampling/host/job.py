"""CPU, memory and disk of this process together with its workers."""

import os
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

from gpuwatch.records.structs import JobSample
from gpuwatch.sampling.host import kernel
from gpuwatch.sampling.host.cgroup import most_tasks
from gpuwatch.sampling.host.processes import child_pids, queued_ns
from gpuwatch.sampling.host.rates import Rates, optional

_PAGE_BYTES: Final = os.sysconf("SC_PAGESIZE")
_TICKS_PER_S: Final = os.sysconf("SC_CLK_TCK")
_WORKERS_IN_A_WAKE: Final = 4
_CPUS_IN_A_WAKE: Final = 16
_CPUS: Final = "/sys/devices/system/cpu"
# Adding up a worker's private pages takes milliseconds, so it gets this share of a core at most.
_PAGE_WALK_DUTY: Final = 0.0025
_LONGEST_REST_NS: Final = 30_000_000_000
_STEADY_SHARE: Final = 0.01
_STEADY_BYTES: Final = 16 << 20  # batches come and go


class JobReader:
    """Samples the job. It calls `pause` within a long reading, to keep each wake short."""

    def __init__(self, pause: Callable[[], object] = lambda: None) -> None:
        self._pause = pause
        self._rates = Rates()
        self._private = PrivateMemory(pause)
        self._siblings: dict[int, bytes | None] = {}  # for each CPU, those that share its core
        limits = _limit(resource.RLIMIT_NPROC), most_tasks()
        self._most_threads = min(filter(None, limits), default=None)

    def read(self, t_ns: int, training_thread_id: int) -> JobSample:
        own = os.times()
        # A worker's time and disk traffic pass to its parent when it is reaped.
        cpu_s = own.user + own.system + own.children_user + own.children_system
        disk = _disk_bytes("self")
        resident: dict[int, int] = {}
        for number, pid in enumerate(child_pids(), 1):
            if (use := optional(partial(_cpu_s_and_resident_bytes, pid))) is not None:
                cpu_s += use[0]
                resident[pid] = use[1]
                if disk is not None and (child := _disk_bytes(pid)) is not None:
                    disk = _DiskBytes(disk.read + child.read, disk.written + child.written)
            if number % _WORKERS_IN_A_WAKE == 0:
                self._pause()
        self._private.update(t_ns, resident)
        allowed = optional(lambda: frozenset(os.sched_getaffinity(training_thread_id)))
        return JobSample(
            t_ns,
            len(allowed or ()) or os.cpu_count() or 1,
            self._rates.per_second("cpu", cpu_s, t_ns),
            resident_bytes(),
            len(resident),
            self._private.total_bytes if resident else 0,
            self._rates.per_second("disk", disk and disk.read + disk.written, t_ns),
            queued_ns(training_thread_id),
            self._private.read_ns,
            read_bytes_per_s=self._rates.per_second("read", disk and disk.read, t_ns),
            physical_cores=self._physical_cores(allowed) if allowed else None,
            descriptors=optional(_count_descriptors),
            most_descriptors=_limit(resource.RLIMIT_NOFILE),
            threads=optional(lambda: os.stat("/proc/self/task").st_nlink - 2),
            most_threads=self._most_threads,
        )

    def _physical_cores(self, allowed: frozenset[int]) -> int | None:
        """Counts the cores that these CPUs are on, where two hyperthreads of one count once."""
        for number, cpu in enumerate(allowed - self._siblings.keys(), 1):
            path = f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list"
            self._siblings[cpu] = optional(partial(kernel.head, path))
            if number % _CPUS_IN_A_WAKE == 0:
                self._pause()
        cores = {self._siblings[cpu] for cpu in allowed}
        return None if None in cores else len(cores)


def resident_bytes() -> int | None:
    return optional(lambda: int(kernel.head("/proc/self/statm").split()[1]) * _PAGE_BYTES)


def _count_descriptors() -> int:
    """From Linux 6.2 on the folder's size is the count, and that needs no descriptor."""
    return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))


def _limit(kind: int) -> int | None:
    limit = resource.getrlimit(kind)[0]
    return None if limit == resource.RLIM_INFINITY else limit


class _DiskBytes(NamedTuple):
    read: int
    written: int


class PrivateMemory:
    """Measures what the workers share with nobody. A forked worker's resident size counts its
    parent's pages and hides the copies that it makes, so only a walk of its pages can tell. Walks
    get rarer while their answer and the resident sizes hold steady."""

    def __init__(self, pause: Callable[[], object]) -> None:
        self.total_bytes: int | None = None
        self.read_ns: int | None = None
        self._pause = pause
        self._resident: dict[int, int] = {}  # by pid, at the last walk
        self._changed_ns = 0
        self._affordable_ns = 0
        self._due_ns = 0

    def update(self, t_ns: int, resident: dict[int, int]) -> None:
        if not resident or t_ns < self._affordable_ns:
            return
        has_moved = resident.keys() != self._resident.keys() or _differ(
            sum(resident.values()), sum(self._resident.values())
        )
        if t_ns < self._due_ns and not has_moved:
            return
        began_ns, total = time.thread_time_ns(), 0
        for pid in resident:
            self._pause()
            total += optional(partial(_private_bytes, pid)) or 0
        self._affordable_ns = t_ns + int((time.thread_time_ns() - began_ns) / _PAGE_WALK_DUTY)
        if has_moved or _differ(total, self.total_bytes or 0):
            self._changed_ns = t_ns
        self._due_ns = t_ns + min(_LONGEST_REST_NS, t_ns - self._changed_ns)
        self.total_bytes, self.read_ns, self._resident = total or None, t_ns, resident


def _differ(size: int, earlier: int) -> bool:
    return abs(size - earlier) > max(_STEADY_BYTES, _STEADY_SHARE * earlier)


def _cpu_s_and_resident_bytes(pid: int) -> tuple[float, int]:
    fields = kernel.stat_fields(pid)
    return (int(fields[11]) + int(fields[12])) / _TICKS_PER_S, int(fields[21]) * _PAGE_BYTES


def _disk_bytes(pid: int | str) -> _DiskBytes | None:
    text = kernel.head_or_empty(f"/proc/{pid}/io")
    read, written = kernel.counter(text, b"read_bytes:"), kernel.counter(text, b"write_bytes:")
    return None if read is None or written is None else _DiskBytes(read, written)


def _private_bytes(pid: int) -> int:
    lines = kernel.head(f"/proc/{pid}/smaps_rollup").splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(b"Private_"))
