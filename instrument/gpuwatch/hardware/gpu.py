"""Reads one GPU. Every call can hang, so `GpuMonitor` makes them on threads of its own."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Final, TypeVar

import pynvml

from gpuwatch.hardware import gpm, nvml
from gpuwatch.hardware.host import system_memory
from gpuwatch.records.structs import GpuProcess, GpuSample, GpuState, MigSlice

T = TypeVar("T")

_INTEGRATED: Final = re.compile(r"GB10|Tegra|Orin|Thor|Xavier|nvgpu", re.IGNORECASE)
_LOST: Final = (nvml.GPU_IS_LOST, nvml.RESET_REQUIRED, nvml.UNKNOWN)
_XID_EVENT: Final = 0x8
_NVLINK_KIB_OUT_AND_IN: Final = ((138, 0xFFFFFFFF), (139, 0xFFFFFFFF))
_KEPT_XIDS: Final = 8
_MIB: Final = 1 << 20
# Process lists hold a driver-wide lock for milliseconds, which the job's own calls wait for.
_PROCESSES_PERIOD_S: Final = 2.0
_SLOW_PERIOD_S: Final = 10.0


class Gpu:
    def __init__(self, index: int, *, every_process: bool, counters: bool) -> None:
        self.index = index
        self.uuid: str | None = None
        self.name: str | None = None
        self._every_process = every_process
        self._wants_counters = counters
        self._calls = nvml.Calls()
        self._handle: Any = None
        self._counters: dict[str | None, gpm.Counters] = {}
        self._events: Any = None
        self._xids: list[int] = []
        self._cache: dict[str, tuple[float, Any]] = {}
        self._energy_j = 0.0
        self._last_energy: tuple[float, int | None] | None = None
        self._last_nvlink: tuple[float, list[int]] | None = None

    def connect(self) -> bool:
        read = self._calls.read
        if self._handle is None:
            self._handle = read("GPU", lambda: pynvml.nvmlDeviceGetHandleByIndex(self.index))
        if self._handle is not None and self.uuid is None:
            self.uuid = read("UUID", lambda: pynvml.nvmlDeviceGetUUID(self._handle))
            self.name = read("name", lambda: pynvml.nvmlDeviceGetName(self._handle))
        return self._handle is not None

    def uuids(self) -> list[str]:
        """The card's own, and those of its MIG slices."""
        slices = self._cached("slice uuids", _SLOW_PERIOD_S, self._slice_handles)
        return [uuid for uuid in (self.uuid, *(uuid for uuid, _ in slices)) if uuid]

    def pids(self) -> set[int]:
        handles = [self._handle, *(handle for _, handle in self._slice_handles())]
        return {p.pid for handle in handles for p in self._calls.processes(handle, ("Compute",))}

    def is_idle(self) -> bool:
        rates = self._calls.probe(
            "idle", lambda: pynvml.nvmlDeviceGetUtilizationRates(self._handle)
        )
        return rates is not None and rates.gpu == 0

    def read(self, t_ns: int) -> GpuSample:
        if not self.connect():
            return self.unread(t_ns, self._failure("GPU") or "lost")
        handle, read = self._handle, self._calls.read
        rates = read("utilisation", lambda: pynvml.nvmlDeviceGetUtilizationRates(handle))
        used, total = self._calls.memory("memory", handle)
        power_mw = read("power", lambda: pynvml.nvmlDeviceGetPowerUsage(handle))
        if failure := self._failure("utilisation", "memory", "power"):
            self._collect_xids()
            return self.unread(t_ns, failure)
        shared = total is None and _INTEGRATED.search(self.name or "") is not None
        if shared:
            used, total = system_memory()
        power_w = None if power_mw is None else power_mw / 1000
        energy_j, energy_estimated = self._energy(power_w)
        activity = self._activity(None, handle)
        pcie_out, pcie_in = activity.get(gpm.PCIE_OUT), activity.get(gpm.PCIE_IN)
        slices = self._seldom_there("slices", _PROCESSES_PERIOD_S, self._slices)
        processes = self._cached("processes", _PROCESSES_PERIOD_S, self._processes)
        self._collect_xids()
        return GpuSample(
            t_ns,
            self.index,
            self.uuid,
            self.name,
            "ok",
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
            xids=self._xids,
            sm_active_pct=activity.get(gpm.SM_ACTIVE),
            tensor_active_pct=activity.get(gpm.TENSOR_ACTIVE),
            dram_active_pct=activity.get(gpm.DRAM_ACTIVE),
            pcie_bytes_per_s=(
                None if pcie_out is None or pcie_in is None else (pcie_out * _MIB, pcie_in * _MIB)
            ),
            nvlink_bytes_per_s=self._nvlink_rates(),
            processes=processes or [process for part in slices for process in part.processes],
            slices=slices,
            **self._cached("slow", _SLOW_PERIOD_S, self._slow_readings),
            missing=dict(self._calls.missing),
        )

    def unread(self, t_ns: int, state: GpuState) -> GpuSample:
        return GpuSample(t_ns, self.index, self.uuid, self.name, state, xids=self._xids)

    def _failure(self, *readings: str) -> GpuState | None:
        codes = [self._calls.missing.get(reading) for reading in readings]
        if nvml.GPU_IS_LOST in codes or all(code in _LOST for code in codes):
            return "lost"
        return "denied" if all(code == nvml.NO_PERMISSION for code in codes) else None

    def _cached(self, key: str, period_s: float, read: Callable[[], T]) -> T:
        now = time.monotonic()
        if key not in self._cache or now - self._cache[key][0] >= period_s:
            self._cache[key] = (now, read())
        value: T = self._cache[key][1]
        return value

    def _seldom_there(self, key: str, period_s: float, read: Callable[[], T]) -> T:
        """What most cards do not have is asked for rarely, until there is some."""
        has_some = key in self._cache and self._cache[key][1]
        return self._cached(key, period_s if has_some else _SLOW_PERIOD_S, read)

    def _slow_readings(self) -> dict[str, Any]:
        handle, read = self._handle, self._calls.read
        return {
            "power_limit_w": read(
                "power limit", lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000
            ),
            "sm_clock_max_mhz": read(
                "top clock", lambda: pynvml.nvmlDeviceGetMaxClockInfo(handle, 1)
            ),
            # Uncorrected, since the driver loaded.
            "ecc_errors": read("ECC", lambda: pynvml.nvmlDeviceGetTotalEccErrors(handle, 1, 0)),
            "pcie_link": read(
                "PCIe link",
                lambda: (
                    pynvml.nvmlDeviceGetCurrPcieLinkGeneration(handle),
                    pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle),
                ),
            ),
            "pcie_link_max": self._calls.probe(
                "top PCIe link",
                lambda: (
                    pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle),
                    pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle),
                ),
            ),
        }

    def _activity(self, slice_uuid: str | None, handle: Any) -> dict[int, float]:
        if slice_uuid not in self._counters:
            calls = nvml.Calls() if slice_uuid else self._calls
            self._counters[slice_uuid] = gpm.Counters(calls, handle, self._wants_counters)
        return self._counters[slice_uuid].read()

    def _energy(self, power_w: float | None) -> tuple[float | None, bool]:
        now = time.monotonic()
        counter_mj = self._calls.probe(
            "energy", lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)
        )
        then, earlier_mj = self._last_energy or (now, counter_mj)
        self._last_energy = (now, counter_mj)
        # The counter starts again when the driver is reloaded.
        if counter_mj is not None and earlier_mj is not None and counter_mj >= earlier_mj:
            self._energy_j += (counter_mj - earlier_mj) / 1000
        elif power_w is not None:
            self._energy_j += power_w * (now - then)
        else:
            return None, False
        return self._energy_j, counter_mj is None

    def _nvlink_rates(self) -> tuple[float, float] | None:
        def totals_kib() -> list[int]:
            fields = pynvml.nvmlDeviceGetFieldValues(self._handle, _NVLINK_KIB_OUT_AND_IN)
            for field in fields:
                if field.nvmlReturn:
                    raise pynvml.NVMLError(field.nvmlReturn)
            return [f.value.uiVal if f.valueType == 1 else f.value.ullVal for f in fields]

        totals = self._seldom_there("NVLink", 0, partial(self._calls.read, "NVLink", totals_kib))
        now = time.monotonic()
        earlier, self._last_nvlink = self._last_nvlink, totals and (now, totals)
        if totals is None or earlier is None:
            return None
        out, into = ((new - old) * 1024 for new, old in zip(totals, earlier[1], strict=True))
        elapsed = now - earlier[0]
        return (out / elapsed, into / elapsed) if min(out, into) >= 0 else None

    def _processes(self) -> list[GpuProcess]:
        listed = partial(self._calls.processes, self._handle)
        if not self._every_process:
            return listed(("Compute",))
        others = self._seldom_there("others", 0, lambda: listed(("Graphics", "MPSCompute")))
        processes = {process.pid: process for process in listed(("Compute",))}
        for process in others:
            processes.setdefault(process.pid, process)
        if not processes:
            return []
        since_us = int((time.time() - _PROCESSES_PERIOD_S) * 1e6)
        loads = self._calls.probe(
            "process load", lambda: pynvml.nvmlDeviceGetProcessUtilization(self._handle, since_us)
        )
        newest = {load.pid: load.smUtil for load in sorted(loads or (), key=lambda s: s.timeStamp)}
        return [GpuProcess(p.pid, p.memory_bytes, newest.get(p.pid)) for p in processes.values()]

    def _slice_handles(self) -> list[tuple[str | None, Any]]:
        handle, probe = self._handle, self._calls.probe
        if not probe("MIG", lambda: pynvml.nvmlDeviceGetMigMode(handle)[0]):
            return []
        found = []
        for slot in range(probe("MIG", lambda: pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)) or 0):
            part = probe("MIG", partial(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot))
            if part is not None:
                found.append((probe("MIG", partial(pynvml.nvmlDeviceGetUUID, part)), part))
        return found

    def _slices(self) -> list[MigSlice]:
        slices = []
        for uuid, handle in self._slice_handles():
            calls = nvml.Calls()
            slices.append(
                MigSlice(
                    uuid,
                    calls.read("name", partial(pynvml.nvmlDeviceGetName, handle)),
                    *calls.memory("memory", handle),
                    self._activity(uuid, handle).get(gpm.SM_ACTIVE) if uuid else None,
                    calls.processes(handle, ("Compute",)),
                )
            )
        return slices

    def _collect_xids(self) -> None:
        def subscribe() -> Any:
            if not pynvml.nvmlDeviceGetSupportedEventTypes(self._handle) & _XID_EVENT:
                raise pynvml.NVMLError(nvml.NOT_SUPPORTED)
            events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(self._handle, _XID_EVENT, events)
            return events

        if self._events is None and "Xid" not in self._calls.missing:
            self._events = self._calls.read("Xid", subscribe)
        for _ in range(0 if self._events is None else _KEPT_XIDS):
            event = self._calls.probe("event", lambda: pynvml.nvmlEventSetWait_v2(self._events, 0))
            if event is None:
                break
            self._xids = [*self._xids, event.eventData][-_KEPT_XIDS:]
