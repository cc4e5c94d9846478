"""Samples the machine that the viewer runs on."""

import contextlib
import os
import signal
import socket
import threading
import time

import psutil

from gpuwatch import settings, system
from gpuwatch.records import redaction
from gpuwatch.records.structs import ProcessId
from gpuwatch.sampling.gpu.monitor import GpuMonitor
from gpuwatch.sampling.host import processes
from gpuwatch.sampling.host.machine import HostReader
from gpuwatch_tui.model.machine import Machine, Owner, Usage

_RATES_NEED_S = 0.3
_OWNER_PERIOD_S = 10.0
_MOST_ARGUMENTS = 64


def this_machine() -> Machine:
    return Machine(socket.gethostname(), processes.boot_id())


class LocalSampler:
    def __init__(
        self,
        lock: "threading.Lock | None" = None,
        machine: Machine | None = None,
        period_s: float = 1.0,
    ) -> None:
        self.machine = machine or this_machine()
        self._lock = lock or threading.Lock()
        self.gpus = GpuMonitor(
            time.monotonic_ns, counters=settings.is_on("GPUWATCH_GPM"), period_s=period_s
        )
        self._host = HostReader()
        self._owners_read = 0.0
        self._cpu_times: dict[ProcessId, tuple[float, float]] = {}  # when, and the seconds so far

    @property
    def settled(self) -> bool:
        return self.gpus.settled()

    def sample_host(self) -> None:
        sample = self._host.read(time.monotonic_ns())
        with self._lock:
            self.machine.host.add(sample)

    def sample_gpus(self) -> None:
        samples, machine = self.gpus.samples(), self.machine
        with self._lock:
            machine.gpu_error = self.gpus.error
            for sample in samples:
                if machine.gpus[sample.index].latest is not sample:
                    machine.gpus[sample.index].add(sample)
        known = machine.owners
        if time.monotonic() - self._owners_read > _OWNER_PERIOD_S:
            known, self._owners_read = {}, time.monotonic()
        cards = {process.pid: sample.index for sample in samples for process in sample.processes}
        machine.owners = {
            pid: known.get(pid) or _owner(pid, self.gpus.is_local_pid(index, pid))
            for pid, index in cards.items()
        }
        visible = [pid for pid, owner in machine.owners.items() if owner.user is not None]
        machine.usage = self._usage(visible if machine.wants_usage else [])

    def _usage(self, pids: list[int]) -> dict[int, Usage]:
        earlier, self._cpu_times, usage = self._cpu_times, {}, {}
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError):
                identity, process = processes.identify(pid), psutil.Process(pid)
                now, spent_s = time.monotonic(), sum(process.cpu_times()[:2])
                self._cpu_times[identity] = now, spent_s
                then, before_s = earlier.get(identity, (now, 0.0))
                cores = (spent_s - before_s) / (now - then) if now - then >= _RATES_NEED_S else None
                usage[pid] = Usage(cores, process.memory_info().rss, processes.running_s(identity))
        return usage

    def snapshot(self) -> Machine:
        """Waits for each GPU to answer or be given up on, and long enough to have rates."""
        self.sample_host()
        while not self.settled:
            time.sleep(0.02)
        time.sleep(_RATES_NEED_S)
        self.sample_host()
        self.sample_gpus()
        return self.machine

    def close(self) -> None:
        self.gpus.stop()


def send_signal(target: ProcessId, number: signal.Signals) -> str:
    """Sends it, and says what came of that. A later process with the same pid is left alone."""
    try:
        process = psutil.Process(target.pid)  # which checks for reuse again as it sends
        if processes.status(target) not in ("alive", "stopped"):
            raise psutil.NoSuchProcess(target.pid)
        process.send_signal(number)
    except psutil.NoSuchProcess:
        return f"Process {target.pid} has ended, so nothing was sent."
    except psutil.AccessDenied:
        return f"You have no permission to signal process {target.pid}."
    return f"Sent {number.name} to {target.pid}."


def _owner(pid: int, is_local: bool) -> Owner:
    elsewhere = Owner(None, "not visible here: it has ended, or is outside this container")
    if not is_local:
        return elsewhere
    try:
        identity = processes.identify(pid)  # first, so that it is never newer than the command
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return Owner(process.username(), "ended, and not yet reaped")
        command = redaction.redact_command(process.cmdline()[:_MOST_ARGUMENTS])
        command[:1] = map(os.path.basename, command[:1])
        own = identity if system.IS_LINUX and process.uids().real == os.getuid() else None
        return Owner(process.username(), " ".join(command) or process.name(), own)
    except psutil.AccessDenied:
        return Owner(None, "no permission to look at it")
    except (psutil.Error, OSError, ValueError, OverflowError):
        return elsewhere
