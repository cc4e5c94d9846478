"""CPU, memory and disk of this process together with its workers."""

import os
import time
from functools import partial
from pathlib import Path

import psutil

from gpuwatch.hardware.processes import child_pids, queued_ns
from gpuwatch.hardware.rates import Rates, optional
from gpuwatch.records.structs import JobSample

# Adding up a worker's private pages takes milliseconds, so it gets this share of a core at most.
_PAGE_WALK_DUTY = 0.0025


class JobReader:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._workers: dict[int, psutil.Process] = {}
        self._rates = Rates()
        self._workers_bytes: int | None = None
        self._workers_read_ns: int | None = None
        self._next_page_walk = 0.0

    def read(self, t_ns: int, training_thread_id: int) -> JobSample:
        self._find_workers()
        own = os.times()
        # A worker's time and disk traffic pass to its parent when it is reaped.
        cpu_s = own.user + own.system + own.children_user + own.children_system
        disk_bytes = optional(lambda: _disk_bytes(self._process))
        for worker in self._workers.values():
            cpu_s += sum((optional(worker.cpu_times) or ())[:2])
            if disk_bytes is not None:
                disk_bytes += optional(partial(_disk_bytes, worker)) or 0
        return JobSample(
            t_ns,
            optional(lambda: len(os.sched_getaffinity(training_thread_id))) or os.cpu_count() or 1,
            self._rates.per_second("cpu", cpu_s, t_ns),
            optional(lambda: self._process.memory_info().rss),
            len(self._workers),
            self._workers_memory(t_ns),
            self._rates.per_second("disk", disk_bytes, t_ns),
            queued_ns(training_thread_id),
            self._workers_read_ns,
        )

    def _find_workers(self) -> None:
        found = {
            pid: self._workers.get(pid) or optional(partial(psutil.Process, pid))
            for pid in child_pids()
        }
        self._workers = {pid: process for pid, process in found.items() if process is not None}

    def _workers_memory(self, t_ns: int) -> int | None:
        if not self._workers:
            return 0
        if time.monotonic() >= self._next_page_walk:
            began, self._workers_read_ns = time.thread_time(), t_ns
            sizes = [optional(partial(_private_bytes, pid)) for pid in self._workers]
            self._workers_bytes = sum(filter(None, sizes)) or None
            self._next_page_walk = time.monotonic() + (time.thread_time() - began) / _PAGE_WALK_DUTY
        return self._workers_bytes


def _disk_bytes(process: psutil.Process) -> int:
    counters = process.io_counters()
    return counters.read_bytes + counters.write_bytes


def _private_bytes(pid: int) -> int:
    """A forked worker's RSS counts its parent's pages, and hides the copies that it makes."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_bytes().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(b"Private_"))
