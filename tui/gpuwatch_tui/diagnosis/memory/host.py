"""Explains the deaths for lack of host memory in which no allocator of this process was refused."""

from typing import Final

from gpuwatch.records import exhaustion
from gpuwatch.records.structs import HostSample
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.memory import holders
from gpuwatch_tui.diagnosis.rule import Case
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.updates import KILLED_FOR_MEMORY, KILLED_OUTRIGHT

_NEARLY_FULL: Final = 0.9
_LAST_READINGS: Final = 3
_GROWN_SHARE: Final = 0.25
_FEWER_WORKERS: Final = (
    "Use fewer workers or a lower prefetch_factor. Keep the dataset's index in arrays, since a"
    " forked worker copies each object that it reads."
)


def explain(case: Case) -> Finding | None:
    process, hosts = case.window.process, case.node.process.host.items[-_LAST_READINGS:]
    words = f"{process.last_words or ''}\n{process.error}"
    lacking = exhaustion.of(words)
    if lacking == "shm":
        return _shared_memory(process, hosts)
    if lacking == "gpu":
        return Finding("Out of GPU memory", "Use a smaller batch, or a GPU with more room.")
    if lacking == "host" and exhaustion.is_from_a_worker(words):
        return Finding("Out of memory, in a loader's worker", _FEWER_WORKERS, phase="data")
    if lacking == "host":
        return Finding("Out of memory", "Keep less in memory, or ask for more.")
    is_counted = process.error == KILLED_FOR_MEMORY or _has_counted_a_kill(case.node.process)
    if not is_counted and not any(map(_is_nearly_full, hosts)):
        return None
    grounds = "The kernel has counted such a kill." if is_counted else "Memory was nearly full."
    if exhaustion.is_of_a_killed_worker(words):
        summary = "Out of memory, most likely: the kernel killed a loader's worker"
        return Finding(summary, _FEWER_WORKERS, phase="data", evidence=[grounds], estimated=True)
    if process.error in (KILLED_FOR_MEMORY, KILLED_OUTRIGHT):
        return _killed(process, grounds)
    return None


def _has_counted_a_kill(node: Process) -> bool:
    counts = [
        each.oom_kills for each in node.host.items[-_LAST_READINGS:] if each.oom_kills is not None
    ]
    return bool(counts) and counts[-1] > counts[0]


def _is_nearly_full(host: HostSample) -> bool:
    used, total = host.memory_used_bytes, host.memory_total_bytes
    return used is not None and total is not None and used >= _NEARLY_FULL * total


def _killed(process: Process, grounds: str) -> Finding:
    title = "Out of memory, most likely"
    if holder := holders.seen_growing(process, process.t_ns, is_on_gpu=False):
        summary = f"{title}: {holders.holding(holder)}"
        advice = holders.advice(holder, is_on_gpu=False)
        evidence = [grounds, "That size is from the last time that the job looked."]
        return Finding(summary, advice, place=holder.added_at, evidence=evidence, estimated=True)
    job = process.job.latest
    is_the_workers = job is not None and (job.workers_memory_bytes or 0) > (job.memory_bytes or 0)
    advice = _FEWER_WORKERS if is_the_workers else "Keep less in memory, or ask for more."
    return Finding(
        f"{title}: the kernel killed the job", advice, evidence=[grounds], estimated=True
    )


def _shared_memory(process: Process, hosts: list[HostSample]) -> Finding:
    total = next((host.shm_total_bytes for host in hosts if host.shm_total_bytes), None)
    summary = "Out of shared memory" + (f": /dev/shm has only {units.size(total)}" if total else "")
    for holder in process.end.shared_by[:1] if process.end and total else ():
        if holder.tensors > 2 and holder.size_bytes >= _GROWN_SHARE * (total or 0):
            advice = (
                "Keep a .clone() of what a worker has loaded, so that its shared memory is freed."
            )
            return Finding(
                f"{summary}, and {holders.holding(holder)}", advice, place=holder.added_at
            )
    advice = (
        "Raise it, as with docker's --shm-size, or use fewer workers or a lower prefetch_factor."
    )
    return Finding(summary, advice, phase="data")
