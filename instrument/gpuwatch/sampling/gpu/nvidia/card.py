"""Reads one GPU. Every call can hang, so `GpuMonitor` makes them on threads of its own."""

import re
import time
from functools import partial
from typing import Any, Final

from msgspec.structs import replace

from gpuwatch.records.structs import GpuProcess, GpuSample, GpuState, MigSlice
from gpuwatch.sampling.gpu import missing
from gpuwatch.sampling.gpu.backend import Card, CardOptions
from gpuwatch.sampling.gpu.keeping import SLOW_PERIOD_S, Cache, EnergyMeter
from gpuwatch.sampling.gpu.nvidia import gpm, mig, nvml
from gpuwatch.sampling.gpu.nvidia.errors import Errors
from gpuwatch.sampling.gpu.nvidia.nvml import pynvml
from gpuwatch.sampling.host.machine import system_memory
from gpuwatch.sampling.host.rates import Rates

_INTEGRATED: Final = re.compile(r"GB10|Tegra|Orin|Thor|Xavier|nvgpu", re.IGNORECASE)
_LOST: Final = (missing.GPU_IS_LOST, missing.RESET_REQUIRED, missing.UNKNOWN)
_NVLINK_KIB_OUT_AND_IN: Final = ((138, 0xFFFFFFFF), (139, 0xFFFFFFFF))
_MIB: Final = 1 << 20
# Process lists hold a driver-wide lock for milliseconds, which the job's own calls wait for.
_PROCESSES_PERIOD_S: Final = 2.0


class NvidiaCard(Card):
    """Reads the whole card with every process. In a job under MIG, it reads the job's slice."""

    def __init__(self, number: int, options: CardOptions) -> None:
        self._number = number  # NVML's own index
        self._options = options
        self._is_for_job = options.job_ids is not None
        self.uuid: str | None = None
        self.name: str | None = None
        self._own_slice: mig.SliceHandle | None = None
        self._calls = nvml.NvmlCalls()
        self._handle: Any = None
        self._counters: dict[tuple[str | None, int | None] | None, gpm.Counters] = {}
        self._errors = Errors(self._calls)
        self._cache = Cache()
        self._energy = EnergyMeter()
        self._rates = Rates()

    def _connect(self) -> bool:
        read = self._calls.read
        if self._handle is None:
            self._handle = read("GPU", lambda: pynvml.nvmlDeviceGetHandleByIndex(self._number))
        if self._handle is not None and self.uuid is None:
            self.uuid = read("UUID", lambda: pynvml.nvmlDeviceGetUUID(self._handle))
            self.name = read("name", lambda: pynvml.nvmlDeviceGetName(self._handle))
        return self._handle is not None

    def ids(self) -> set[str]:
        if not self._connect():
            return set()
        slices = self._cache.get("slice uuids", SLOW_PERIOD_S, self._slices)
        uuids = (self.uuid, *(part.uuid for part in slices))
        return {nvml.bare_uuid(uuid) for uuid in uuids if uuid}

    def pids(self) -> set[int]:
        if not self._connect():
            return set()
        on_card = {process.pid for process in self._calls.processes(self._handle)}
        return on_card.union(*(part.pids() for part in self._slices()))

    def is_local_pid(self, pid: int) -> bool:
        return nvml.is_local_pid(pid)

    def is_idle(self) -> bool:
        get_rates = pynvml.nvmlDeviceGetUtilizationRates
        return (
            self._connect() and self._calls.probe("idle", lambda: get_rates(self._handle).gpu) == 0
        )

    def read(self, t_ns: int) -> GpuSample:
        if not self._connect():
            return self.unread(t_ns, self._failure("GPU") or "lost")
        handle, read = self._handle, self._calls.read
        rates = read("utilisation", lambda: pynvml.nvmlDeviceGetUtilizationRates(handle))
        slices = self._cache.seldom_there("slices", _PROCESSES_PERIOD_S, self._read_slices)
        own = self._own_slice
        # Until a job's slice is known, the card's figures would pass other jobs' off as its own.
        is_unplaced = bool(slices) and self._is_for_job
        used, total = self._calls.memory(own.handle if own else handle)
        power_mw = read("power", lambda: pynvml.nvmlDeviceGetPowerUsage(handle))
        self._errors.collect_xids(handle, own.instance if own else None)
        if failure := self._failure("utilisation", "memory", "power"):
            return self.unread(t_ns, failure)
        shared = total is None and _INTEGRATED.search(self.name or "") is not None
        if shared:
            used, total = system_memory()
        elif is_unplaced:
            used = total = None
        power_w = None if power_mw is None else power_mw / 1000
        energy_j, energy_estimated = self._energy.add(power_w, self._energy_counter_mj())
        activity = {} if is_unplaced else self._activity(own, self._calls)
        pcie_out, pcie_in = activity.get(gpm.PCIE_OUT), activity.get(gpm.PCIE_IN)
        processes = self._cache.get("processes", _PROCESSES_PERIOD_S, self._processes)
        processes = processes or [process for part in slices for process in part.processes]
        return replace(
            self.unread(t_ns, "ok"),
            utilization_pct=None if rates is None else rates.gpu,
            memory_used_bytes=used,
            memory_total_bytes=total,
            memory_shared=shared,
            power_w=power_w,
            energy_j=energy_j,
            energy_estimated=energy_estimated,
            temperature_c=read(
                "temperature",
                lambda: pynvml.nvmlDeviceGetTemperatureV(handle, 0),
                lambda: pynvml.nvmlDeviceGetTemperature(handle, 0),
            ),
            sm_clock_mhz=read("clock", lambda: pynvml.nvmlDeviceGetClockInfo(handle, 1)),
            clock_reasons=read(
                "throttling",
                lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
                lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
            ),
            sm_active_pct=activity.get(gpm.SM_ACTIVE),
            tensor_active_pct=activity.get(gpm.TENSOR_ACTIVE),
            dram_active_pct=activity.get(gpm.DRAM_ACTIVE),
            pcie_bytes_per_s=(
                None if pcie_out is None or pcie_in is None else (pcie_out * _MIB, pcie_in * _MIB)
            ),
            nvlink_bytes_per_s=self._nvlink_rates(),
            processes=[] if is_unplaced else processes,
            slices=slices,
            **self._cache.get("slow", SLOW_PERIOD_S, self._slow_readings),
            missing=dict(self._calls.missing),
            new_ecc_errors=self._errors.ecc.new,
        )

    def unread(self, t_ns: int, state: GpuState) -> GpuSample:
        own = self._own_slice
        uuid, name, card = (own.uuid, own.name, self.uuid) if own else (self.uuid, self.name, None)
        xids = self._errors.xids
        return GpuSample(t_ns, self.index, uuid, name, state, xids=xids, card_uuid=card)

    def _failure(self, *readings: str) -> GpuState | None:
        codes = [self._calls.missing.get(reading) for reading in readings]
        if missing.GPU_IS_LOST in codes or all(code in _LOST for code in codes):
            return "lost"
        return "denied" if all(code == missing.NO_PERMISSION for code in codes) else None

    def _slow_readings(self) -> dict[str, Any]:
        handle, read = self._handle, self._calls.read
        limit_w = read("power limit", lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000)
        return {
            "power_limit_w": limit_w,
            "power_limit_max_w": limit_w and self._highest_power_limit_w(limit_w),
            "sm_clock_max_mhz": read(
                "top clock", lambda: pynvml.nvmlDeviceGetMaxClockInfo(handle, 1)
            ),
            "ecc_errors": self._errors.count_ecc(handle),
            "pcie_link": read("PCIe link", lambda: _pcie_link(handle, "Curr")),
            "pcie_link_max": self._calls.probe("top PCIe link", lambda: _pcie_link(handle, "Max")),
        }

    def _highest_power_limit_w(self, enforced_w: float) -> float | None:
        probe, handle = self._calls.probe, self._handle
        set_mw = probe("set limit", lambda: pynvml.nvmlDeviceGetPowerManagementLimit(handle))
        if set_mw is not None and enforced_w < set_mw / 1000:
            return enforced_w  # The chassis holds it under the driver's limit, whatever that is.
        span_mw = probe(
            "limits", lambda: pynvml.nvmlDeviceGetPowerManagementLimitConstraints(handle)
        )
        return None if span_mw is None else span_mw[1] / 1000

    def _activity(self, part: mig.SliceHandle | None, calls: nvml.NvmlCalls) -> dict[int, float]:
        # A slice that is made again keeps its UUID, and may be another instance.
        key = None if part is None else (part.uuid, part.instance)
        if key not in self._counters:
            self._counters[key] = gpm.Counters(calls, self._handle, part, self._options.counters)
        return self._counters[key].read()

    def _energy_counter_mj(self) -> int | None:
        counter_mj: int | None = self._calls.probe(
            "energy", lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)
        )
        return counter_mj

    def _nvlink_rates(self) -> tuple[float, float] | None:
        def totals_kib() -> list[int]:
            fields = pynvml.nvmlDeviceGetFieldValues(self._handle, _NVLINK_KIB_OUT_AND_IN)
            for field in fields:
                if field.nvmlReturn:
                    raise pynvml.NVMLError(field.nvmlReturn)
            return [f.value.uiVal if f.valueType == 1 else f.value.ullVal for f in fields]

        totals = self._cache.seldom_there(
            "NVLink", 0, partial(self._calls.read, "NVLink", totals_kib)
        )
        out_kib, in_kib = totals or (None, None)
        out = self._rates.per_second("NVLink out", out_kib, time.monotonic_ns())
        into = self._rates.per_second("NVLink in", in_kib, time.monotonic_ns())
        return None if out is None or into is None else (1024 * out, 1024 * into)

    def _processes(self) -> list[GpuProcess]:
        own = self._own_slice
        listed = partial(self._calls.processes, own.handle if own else self._handle)
        if self._is_for_job:
            return listed()
        others = self._cache.seldom_there(
            "others", 0, lambda: listed("Graphics") + listed("MPSCompute")
        )
        processes = nvml.without_repeats(listed() + others)
        if not processes:
            return []
        since_us = int((time.time() - _PROCESSES_PERIOD_S) * 1e6)
        loads = self._calls.probe(
            "process load", lambda: pynvml.nvmlDeviceGetProcessUtilization(self._handle, since_us)
        )
        newest = {load.pid: load.smUtil for load in sorted(loads or (), key=lambda s: s.timeStamp)}
        return [GpuProcess(p.pid, p.memory_bytes, newest.get(p.pid)) for p in processes]

    def _slices(self) -> list[mig.SliceHandle]:
        return mig.slices_of(self._handle, self._calls)

    def _read_slices(self) -> list[MigSlice]:
        """Finds the job's own slice. Once that is known, the others are none of its business."""
        slices = [] if self._own_slice else self._slices()
        if slices and self._options.job_ids is not None:
            self._own_slice = mig.slice_of_this_job(slices, self._options.job_ids())
            self._cache.forget("processes")
        return [] if self._own_slice else list(map(self._read_slice, slices))

    def _read_slice(self, part: mig.SliceHandle) -> MigSlice:
        calls = nvml.NvmlCalls()
        return MigSlice(
            part.uuid,
            part.name,
            *calls.memory(part.handle),
            None if self._is_for_job else self._activity(part, calls).get(gpm.SM_ACTIVE),
            calls.processes(part.handle),
            part.instance,
        )


def _pcie_link(card: Any, which: str) -> tuple[int, int]:
    """Returns the generation and the width of the "Curr" link, or of the "Max" one."""
    generation = getattr(pynvml, f"nvmlDeviceGet{which}PcieLinkGeneration")(card)
    return generation, getattr(pynvml, f"nvmlDeviceGet{which}PcieLinkWidth")(card)
