"""The machine on show: every GPU, its processes, and the host."""

from collections import defaultdict
from typing import Final, NamedTuple

from gpuwatch.records.structs import GpuSample, HostSample, ProcessId
from gpuwatch_tui.model.series import Series

# (bit, name, whether it is a fault); the other bits mean idleness or a setting.
_CLOCK_REASONS: Final = (
    (0x4, "power cap", False),
    (0x8, "hardware slowdown", True),
    (0x20, "too hot", True),
    (0x40, "too hot", True),
    (0x80, "power brake", True),
)


class Owner(NamedTuple):
    """Who a GPU's process is. With no user, `command` says why it is unknown."""

    user: str | None
    command: str
    own: ProcessId | None = None  # only for a process of this user, where the viewer runs


class Usage(NamedTuple):
    """What one process takes of the host."""

    cores_busy: float | None
    memory_bytes: int | None
    running_s: float | None


class Machine:
    """Times are on the machine's monotonic clock."""

    def __init__(self, name: str, boot: str) -> None:
        self.name = name
        self.boot = boot
        self.behind_s = 0.0  # how old all that comes from it is, when it is across a link
        self.gpu_error: str | None = None
        self.gpus: defaultdict[int, Series[GpuSample]] = defaultdict(Series)
        self.host: Series[HostSample] = Series()
        self.owners: dict[int, Owner] = {}
        self.wants_usage = False  # it is read only while it is on show
        self.usage: dict[int, Usage] = {}
        self.chosen: frozenset[int] | None = None  # the GPUs to show, if not all

    def shows(self, index: int) -> bool:
        return self.chosen is None or index in self.chosen

    def latest_gpus(self) -> list[GpuSample]:
        shown = (series for index, series in sorted(self.gpus.items()) if self.shows(index))
        return [series.items[-1] for series in shown if series.items]

    @property
    def no_gpu_reason(self) -> str | None:
        if self.gpus and not any(map(self.shows, self.gpus)):
            return f"--gpus names no GPU that is here: the last is {max(self.gpus)}"
        return self.gpu_error


def throttle_reasons(sample: GpuSample, faults_only: bool = False) -> list[str]:
    if not (bits := sample.clock_reasons):
        return []
    names = [
        name for bit, name, fault in _CLOCK_REASONS if bits & bit and (fault or not faults_only)
    ]
    return list(dict.fromkeys(names))


def faults(sample: GpuSample) -> list[str]:
    found: list[str] = [] if sample.state == "ok" else [sample.state]
    found += [f"Xid {xid}" for xid in dict.fromkeys(sample.xids)]
    return [*found, f"{sample.ecc_errors} ECC"] if sample.ecc_errors else found
