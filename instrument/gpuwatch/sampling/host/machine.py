"""CPU, memory, disk and network of the machine, against the cgroup's limits where it has any."""

import functools
import os
import re

from gpuwatch.records.structs import HostSample, clean_text
from gpuwatch.sampling.host import kernel
from gpuwatch.sampling.host.cgroup import CgroupReader, oom_kills
from gpuwatch.sampling.host.rates import Rates, optional
from gpuwatch.system import ticks_per_s

# Their traffic is counted again on the device beneath, or never leaves the machine.
_VIRTUAL_DISKS = re.compile(r"loop|z?ram|dm-|md\d")
_VIRTUAL_NETWORKS = re.compile(r"lo$|veth|docker|br-|virbr|cni|flannel|cali|bond|.*\.\d+$")


class HostReader:
    def __init__(self, cgroup: CgroupReader | None = None) -> None:
        self.cgroup = cgroup or CgroupReader()
        self._rates = Rates()
        self._cores = os.cpu_count() or 1
        blocks = optional(lambda: os.listdir("/sys/block")) or []
        self._disks = {name.encode() for name in blocks if not _VIRTUAL_DISKS.match(name)}

    def read(self, t_ns: int) -> HostSample:
        rate = functools.partial(self._rates.per_second, t_ns=t_ns)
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

        used, total = system_memory()
        limited = self.cgroup.memory()
        memory_limited = limited is not None and (total is None or limited[1] < total)
        if limited is not None and memory_limited:
            used, total = limited

        shm = optional(lambda: os.statvfs("/dev/shm"))
        oom_file = self.cgroup.oom_file
        moved = optional(_network_bytes)
        net_rates = {name: rate(f"net {name}", size) or 0 for name, size in (moved or {}).items()}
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
            net_interface=max(net_rates, key=net_rates.__getitem__, default=None),
        )

    def _disk_bytes(self) -> int | None:
        rows = (row.split(None, 10) for row in kernel.table("/proc/diskstats"))
        sectors = [int(row[5]) + int(row[9]) for row in rows if row[2] in self._disks]
        return 512 * sum(sectors) if sectors else None


def system_memory() -> tuple[int | None, int | None]:
    """Returns used and total bytes."""
    text = kernel.head_or_empty("/proc/meminfo")
    total, available = kernel.counter(text, b"MemTotal:"), kernel.counter(text, b"MemAvailable:")
    if total is None or available is None or available > total:  # as LXC can have it
        return None, total and 1024 * total
    return 1024 * (total - available), 1024 * total


def _busy_cpu_s() -> float:
    _, user, nice, system, _, _, irq, softirq, _ = kernel.head("/proc/stat").split(None, 8)
    # Guest time is part of user time already, and stolen time is no work of this machine's.
    return sum(map(int, (user, nice, system, irq, softirq))) / ticks_per_s()


def _network_bytes() -> dict[str, int]:
    moved = {}
    for row in kernel.table("/proc/net/dev")[2:]:
        name, _, columns = row.rpartition(b":")
        if (interface := _physical_interface(name)) is not None:
            counts = columns.split(None, 9)
            moved[interface] = int(counts[0]) + int(counts[8])
    return moved


@functools.lru_cache(maxsize=1024)
def _physical_interface(padded: bytes) -> str | None:
    name = padded.strip().decode(errors="replace")
    return None if _VIRTUAL_NETWORKS.match(name) else clean_text(name, 32)
