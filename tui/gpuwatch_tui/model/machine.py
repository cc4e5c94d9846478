"""The machine on show: every GPU, its processes, and the host."""

from collections import defaultdict
from typing import Final, NamedTuple

from msgspec.structs import replace

from gpuwatch.records.structs import CLEAN_UP_XID, GpuSample, HostSample, ProcessId
from gpuwatch_tui.model.series import Series

POWER_CAP: Final = "power cap"
_POWER_CAP_BIT: Final = 0x4
# The other bits of `clock_reasons` mean idleness or a setting. 0x8 comes with 0x40 and 0x80 too.
_CLOCK_FAULTS: Final = (
    (0x20 | 0x40, "too hot"),
    (0x80, "power brake"),
    (0x8, "hardware slowdown"),
)
_SMALLEST_RAISE_W: Final = 1.0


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
    """One machine's readings. Times are on its monotonic clock."""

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


def is_amd(sample: GpuSample) -> bool:
    return (sample.uuid or "").startswith("AMD-")


def is_at_power_limit(sample: GpuSample) -> bool:
    return bool((sample.clock_reasons or 0) & _POWER_CAP_BIT)


def power_headroom(sample: GpuSample) -> float | None:
    """How many times its power limit can be raised: 1 where it cannot, and None if unknown."""
    limit_w, highest_w = sample.power_limit_w, sample.power_limit_max_w
    if not limit_w or not highest_w:
        return None
    return highest_w / limit_w if highest_w - limit_w >= _SMALLEST_RAISE_W else 1.0


def clock_faults(sample: GpuSample) -> list[str]:
    """What holds the clock down, and never does on a healthy card. The most telling is first."""
    reasons = sample.clock_reasons
    return [name for bits, name in _CLOCK_FAULTS if reasons & bits] if reasons else []


def throttle_reasons(sample: GpuSample) -> list[str]:
    """Lists what slows the card. One at its own highest power limit works as it was built to."""
    is_capped = is_at_power_limit(sample) and (power_headroom(sample) or 1) > 1
    return [POWER_CAP, *clock_faults(sample)] if is_capped else clock_faults(sample)


def is_throttled(sample: GpuSample) -> bool | None:
    if throttle_reasons(sample):
        return True
    may_be_capped = is_at_power_limit(sample) and power_headroom(sample) is None
    return None if sample.clock_reasons is None or may_be_capped else False


def fault_xids(sample: GpuSample) -> list[int]:
    return [xid for xid in sample.xids if xid != CLEAN_UP_XID]


def first_ecc_count(history: list[GpuSample], sample: GpuSample) -> int:
    """How many ECC errors the card of `sample` had when it was first seen."""
    if not sample.ecc_errors:
        return 0
    card = sample.card_uuid or sample.uuid  # a restart may put another card at this index
    readings = (seen for seen in history if (seen.card_uuid or seen.uuid) == card)
    first = next((seen for seen in readings if seen.ecc_errors is not None), sample)
    return max(0, (first.ecc_errors or 0) - first.new_ecc_errors)


def with_ecc_since(sample: GpuSample, first_count: int) -> GpuSample:
    """Counts new errors from `first_count`. A sampler counts from its own start, which misses those
    before a restart or before the view opened, and older journals have no such count."""
    risen = (sample.ecc_errors or 0) - first_count
    return replace(sample, new_ecc_errors=risen) if risen > sample.new_ecc_errors else sample


def old_ecc_errors(sample: GpuSample) -> int:
    return max(0, (sample.ecc_errors or 0) - sample.new_ecc_errors)


def faults(sample: GpuSample) -> list[str]:
    found: list[str] = [] if sample.state == "ok" else [sample.state]
    found += [f"Xid {xid}" for xid in dict.fromkeys(fault_xids(sample))]
    return [*found, f"{sample.new_ecc_errors} ECC"] if sample.new_ecc_errors else found


def troubles(sample: GpuSample) -> list[str]:
    """What a GPU's row is marked with, in the view and in print."""
    return faults(sample) + clock_faults(sample)


def memory_bytes(sample: GpuSample) -> tuple[int | None, int | None]:
    """Returns the memory used and in all. In a container, only a card's slices may be readable."""
    if sample.memory_used_bytes is not None or not sample.slices:
        return sample.memory_used_bytes, sample.memory_total_bytes
    parts = {p.uuid if p.instance is None else p.instance: p for p in sample.slices}.values()
    if any(None in (part.memory_used_bytes, part.memory_total_bytes) for part in parts):
        return None, None
    return (
        sum(part.memory_used_bytes or 0 for part in parts),
        sum(part.memory_total_bytes or 0 for part in parts),
    )
