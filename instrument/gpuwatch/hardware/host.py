"""CPU, memory, disk and network of the machine, against the cgroup's limits where it has any."""

import os
import re
from pathlib import Path

import psutil

from gpuwatch.hardware.cgroup import Cgroup, oom_kills
from gpuwatch.hardware.rates import Rates, optional
from gpuwatch.records.structs import HostSample, clean_text

# Their traffic is counted again on the device beneath, or never leaves the machine.
_VIRTUAL_DISKS = re.compile(r"loop|z?ram|dm-|md\d")
_VIRTUAL_NETWORKS = re.compile(r"lo$|veth|docker|br-|virbr|cni|flannel|cali|bond|.*\.\d+$")


class HostReader:
    def __init__(self, cgroup: Cgroup | None = None) -> None:
        self.cgroup = cgroup or Cgroup()
        self._rates = Rates()
        self._cores = os.cpu_count() or 1
        blocks = optional(lambda: os.listdir("/sys/block")) or []
        self._disks = {name.encode() for name in blocks if not _VIRTUAL_DISKS.match(name)}

    def read(self, t_ns: int) -> HostSample:
        def rate(name: str, total: float | None) -> float | None:
            return self._rates.per_second(name, total, t_ns)

        cpu = self.cgroup.cpu()
        throttled_share = None
        if cpu is not None and cpu.cores < self._cores:
            cores, busy = cpu.cores, rate("cgroup cpu", cpu.used_s)
            periods = rate("periods", cpu.periods)
            throttled = rate("throttled", cpu.throttled_periods)
            if periods and throttled is not None:
                throttled_share = min(1.0, throttled / periods)
        else:
            cores, busy = self._cores, rate("cpu", optional(_busy_cpu_s))

        system = optional(psutil.virtual_memory)
        used, total = (system.total - system.available, system.total) if system else (None, None)
        limited = self.cgroup.memory()
        memory_limited = limited is not None and (total is None or limited[1] < total)
        if limited is not None and memory_limited:
            used, total = limited

        shm = optional(lambda: os.statvfs("/dev/shm"))
        oom_file = self.cgroup.oom_file
        moved = optional(_network_bytes)
        by_interface = {
            name: rate(f"net {name}", total) or 0 for name, total in (moved or {}).items()
        }
        return HostSample(
            t_ns,
            cores,
            None if busy is None else min(busy, cores),
            used,
            total,
            disk_bytes_per_s=rate("disk", optional(self._disk_bytes)),
            net_bytes_per_s=rate("net", None if moved is None else sum(moved.values())),
            shm_used_bytes=(shm.f_blocks - shm.f_bfree) * shm.f_frsize if shm else None,
            shm_total_bytes=shm.f_blocks * shm.f_frsize if shm else None,
            cpu_limited=cores < self._cores,
            memory_limited=memory_limited,
            throttled_share=throttled_share,
            oom_kills=oom_kills(oom_file) if oom_file else None,
            net_interface=max(by_interface, key=by_interface.__getitem__, default=None),
        )

    def _disk_bytes(self) -> int | None:
        # psutil's total looks up every device in /sys on each call, at ten times the cost.
        rows = (line.split() for line in Path("/proc/diskstats").read_bytes().splitlines())
        sectors = [int(row[5]) + int(row[9]) for row in rows if row[2] in self._disks]
        return 512 * sum(sectors) if sectors else None


def _busy_cpu_s() -> float:
    times = psutil.cpu_times()
    # Guest time is part of user time already, and stolen time is no work of this machine's.
    return times.user + times.nice + times.system + times.irq + times.softirq


def _network_bytes() -> dict[str, int]:
    return {
        clean_text(name, 32): counters.bytes_sent + counters.bytes_recv
        for name, counters in psutil.net_io_counters(pernic=True, nowrap=False).items()
        if not _VIRTUAL_NETWORKS.match(name)
    }
