"""Reads one card. A read can hang, so `GpuMonitor` makes them on threads of its own."""

import os
import re
from pathlib import Path
from typing import Any, Final

from msgspec.structs import replace

from gpuwatch.records.structs import GpuProcess, GpuSample, GpuState
from gpuwatch.sampling.gpu import missing
from gpuwatch.sampling.gpu.amd.compute import Compute
from gpuwatch.sampling.gpu.amd.files import CardFiles, percentage, text_of, whole_number
from gpuwatch.sampling.gpu.amd.identity import Identity
from gpuwatch.sampling.gpu.amd.sensors import Sensors
from gpuwatch.sampling.gpu.backend import Card
from gpuwatch.sampling.gpu.keeping import SLOW_PERIOD_S, Cache, EnergyMeter, ErrorCount

_PCIE_GENERATIONS: Final = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}  # by GT/s
_NVIDIAS_OWN: Final = dict.fromkeys(("SM and tensor", "Xid", "NVLink"), missing.NOT_SUPPORTED)
_SENSED: Final = ("utilisation", "power", "temperature", "clock")


class AmdCard(Card):
    def __init__(self, root: Path, device: Path, identity: Identity) -> None:
        self._identity = identity
        self._files = CardFiles(device)
        self._sensors = Sensors(self._files)
        self._compute = Compute(root, identity.address)
        self._cache = Cache()
        self._energy = EnergyMeter()
        self._ecc = ErrorCount()

    def ids(self) -> set[str]:
        return self._identity.ids()

    def pids(self) -> set[int]:
        return {process.pid for process in self._compute.processes()}

    def is_local_pid(self, pid: int) -> bool:
        return self._compute.is_local_pid(pid)

    def is_idle(self) -> bool:
        """An idle card is offered to a job that has none, so it must be one to train on."""
        if self._identity.is_integrated or not self._compute.is_usable():
            return False
        return self._is_asleep() or self._files.probe(percentage, "gpu_busy_percent") == 0

    def unread(self, t_ns: int, state: GpuState) -> GpuSample:
        return GpuSample(t_ns, self.index, self._identity.uuid, self._identity.name, state)

    def read(self, t_ns: int) -> GpuSample:
        files = self._files
        if not os.path.exists(files.folder / "uevent"):
            return self.unread(t_ns, "lost")
        used, total = self._memory()
        # Under older kernels, asking a sleeping card for a sensor would wake it.
        readings = self._while_asleep() if self._is_asleep() else self._while_awake()
        energy_j, is_estimated = self._energy.add(readings.get("power_w"))
        processes = self._processes()
        codes = {files.missing.get(reading) for reading in _SENSED}
        if missing.GPU_IS_LOST in codes:
            return self.unread(t_ns, "lost")
        if codes == {missing.NO_PERMISSION} and used is None:
            return self.unread(t_ns, "denied")
        return replace(
            self.unread(t_ns, "ok"),
            memory_used_bytes=used,
            memory_total_bytes=total,
            memory_shared=self._identity.is_integrated,
            energy_j=energy_j,
            energy_estimated=is_estimated,
            processes=processes,
            missing=files.missing | _NVIDIAS_OWN,
            new_ecc_errors=self._ecc.new,
            **readings,
        )

    def _is_asleep(self) -> bool:
        return text_of(self._files.folder / "power/runtime_status") == "suspended"

    def _while_asleep(self) -> dict[str, Any]:
        self._files.missing |= dict.fromkeys(_SENSED, missing.ASLEEP)
        return {}

    def _while_awake(self) -> dict[str, Any]:
        files = self._files
        readings = {
            "utilization_pct": files.read("utilisation", percentage, "gpu_busy_percent"),
            "dram_active_pct": files.read("DRAM", percentage, "mem_busy_percent"),
            **self._sensors.read()._asdict(),
            **self._cache.get("slow", SLOW_PERIOD_S, self._slow_readings),
        }
        if readings["clock_reasons"] is None:
            files.missing["throttling"] = missing.NO_LIMITS
        else:
            files.missing.pop("throttling", None)
        # Some cards boost past the top of their table, which is then no limit.
        if (readings["sm_clock_mhz"] or 0) > (readings["sm_clock_max_mhz"] or 0):
            readings["sm_clock_max_mhz"] = None
        return readings

    def _memory(self) -> tuple[int | None, int | None]:
        """An integrated chip has a little memory set aside, and takes the rest from the system."""
        pools = ("vram", "gtt") if self._identity.is_integrated else ("vram",)
        sizes = {"used": 0, "total": 0}
        for pool in pools:
            for part in sizes:
                size = self._files.read("memory", whole_number, f"mem_info_{pool}_{part}")
                if size is None:
                    return None, None
                sizes[part] += size
        return sizes["used"], sizes["total"]

    def _processes(self) -> list[GpuProcess]:
        if self._compute.is_listed:
            return self._compute.processes()
        self._files.missing["processes"] = missing.NOT_OPEN_TO_ROCM
        return []

    def _slow_readings(self) -> dict[str, Any]:
        files = self._files
        errors = files.read("ECC", _uncorrected_errors, "ras/umc_err_count")
        return {
            "sm_clock_max_mhz": files.read("top clock", _top_clock_mhz, "pp_dpm_sclk"),
            "ecc_errors": self._ecc.note(errors),
            "pcie_link": self._link(),
            "pcie_link_max": files.probe(_top_link, "pp_dpm_pcie"),
        }

    def _link(self) -> tuple[int, int] | None:
        """Prefers the driver's table. Newer cards hold a bridge of their own, and the other files
        then tell of the link to that."""
        files = self._files
        if self._identity.is_integrated:
            files.missing["PCIe link"] = missing.NOT_SUPPORTED
            return None
        if link := files.probe(_chosen_link, "pp_dpm_pcie"):
            files.missing.pop("PCIe link", None)
            return link
        generation = files.read("PCIe link", _generation, "current_link_speed")
        lanes = generation and files.read("PCIe link", whole_number, "current_link_width")
        return (generation, lanes) if generation and lanes else None


def _uncorrected_errors(text: str) -> int:
    """Reads "ue: 2", which is followed by the count of corrected ones."""
    return whole_number(text.partition("ue:")[2].partition("\n")[0])


def _top_clock_mhz(table: str) -> int:
    """Reads rows such as "1: 2660Mhz *"."""
    return max(map(whole_number, re.findall(r"(\d+) ?mhz", table, re.IGNORECASE)))


def _generation(speed: str) -> int:
    """Reads "16.0 GT/s PCIe"."""
    if (generation := _PCIE_GENERATIONS.get(float(speed.partition("GT/s")[0]))) is None:
        raise ValueError(f"{speed} is the speed of no generation")
    return generation


def _top_link(table: str) -> tuple[int, int]:
    """Reads rows such as "1: 16.0GT/s, x16 619Mhz *"."""
    rows = re.findall(r"([\d.]+GT/s), x(\d{1,2})", table)
    return max((_generation(speed), int(lanes)) for speed, lanes in rows)


def _chosen_link(table: str) -> tuple[int, int]:
    return _top_link("\n".join(row for row in table.splitlines() if "*" in row))
