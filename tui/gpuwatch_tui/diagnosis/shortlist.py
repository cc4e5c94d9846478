"""Picks, of many ranks, the few on which any rule could find its worst case."""

from collections.abc import Callable
from typing import Final

from gpuwatch.records.phases import PHASES
from gpuwatch.records.structs import GpuSample
from gpuwatch_tui.diagnosis.rule import COMPUTING
from gpuwatch_tui.model.machine import faults, first_ecc_count, throttle_reasons, with_ecc_since
from gpuwatch_tui.model.window import Window

_MOST_JUDGED_IN_FULL: Final = 16
# No rule about one rank blames these. The rank with most time in any other phase is judged.
_NEVER_BLAMED: Final = ("startup", "profiling", "communication", *COMPUTING)
_PHASES: Final = [phase for phase in PHASES if phase not in _NEVER_BLAMED]


def among(windows: list[Window], give_way: Callable[[], None] = lambda: None) -> list[Window]:
    if len(windows) <= _MOST_JUDGED_IN_FULL:
        return windows
    chosen = [windows[0]]
    for sign in (*map(_time_in, _PHASES), *_SIGNS):
        give_way()
        chosen.append(max(windows, key=sign))
    gpus = [
        (window, with_ecc_since(sample, first_ecc_count(series.items, sample)))
        for window in windows
        for series in window.process.gpus.values()
        if (sample := series.at(window.end_ns))
    ]
    if gpus:
        chosen += [max(gpus, key=lambda pair: sign(pair[1]))[0] for sign in _GPU_SIGNS]
    return list(dict.fromkeys(chosen))


def _time_in(phase: str) -> Callable[[Window], float]:
    return lambda window: window.time_s[phase]


def _earliness_of_death(window: Window) -> float:
    has_failed = window.process.end is not None and window.process.end.state == "failed"
    return 1 / (1 + window.process.ending().unix_s) if has_failed else 0


def _exposed_ns(window: Window) -> float:
    first, last = window.first.exposed_ns or {}, window.last.exposed_ns or {}
    return sum(last.values()) - sum(first.values())


def _queued_ns(window: Window) -> float:
    first, last = window.process.job.at(window.start_ns), window.process.job.at(window.end_ns)
    return ((last and last.queued_ns) or 0) - ((first and first.queued_ns) or 0)


def _memory_bytes(window: Window) -> float:
    job = window.process.job.latest
    return (job.memory_bytes or 0) + (job.workers_memory_bytes or 0) if job else 0


_SIGNS: Final[tuple[Callable[[Window], float], ...]] = (
    lambda window: window.process.overdue_s if window.process.state == "running" else 0,
    lambda window: window.last.quiet_ns if window.process.state == "running" else 0,
    lambda window: window.last.quiet_ns if window.last.activity != "communication" else 0,
    _earliness_of_death,
    lambda window: window.process.troubles.non_finite(window.end_ns) is not None,
    _exposed_ns,
    _queued_ns,
    _memory_bytes,
)
_GPU_SIGNS: Final[tuple[Callable[[GpuSample], float], ...]] = (
    lambda gpu: len(faults(gpu)),
    lambda gpu: 1 / (1 + (gpu.sm_clock_mhz or 0)) if throttle_reasons(gpu) else 0,
    lambda gpu: -(100 if gpu.utilization_pct is None else gpu.utilization_pct),
    lambda gpu: gpu.memory_used_bytes or 0,
)
