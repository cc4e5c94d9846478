"""What a job's memory is made of, for the GPUs page, the reports and the JSON."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from gpuwatch.records.memory import MemoryKinds, MemoryUse
from gpuwatch_tui import units
from gpuwatch_tui.comparison.resources import job_memory_bytes
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs.documents.blocks import Block, Facts, Heading, Remark

Labelled = list[tuple[str, str]]


def peak_bytes(process: Process) -> int | None:
    """Returns the most that torch allocated on a GPU, or else the job's most on the host."""
    on_gpu = [sample.peak_bytes for sample in process.allocator.items]
    on_gpu += [use.peak_bytes for use in process.troubles.memory.items if use.peak_bytes]
    death = process.end.out_of_memory if process.end else None
    if death is not None and death.pool == "gpu":
        on_gpu.append(death.allocated_bytes)
    on_host = filter(None, map(job_memory_bytes, process.job.items))
    return max(on_gpu or on_host, default=None)


def kinds_of(process: Process) -> MemoryKinds | None:
    """Returns those at the moment when it ran out, or else those of its last measured step."""
    death, use = process.end.out_of_memory if process.end else None, process.troubles.memory.latest
    return death.kinds if death is not None and death.kinds else use.kinds if use else None


def fullest(run: Run) -> Process:
    """Returns the rank that ran out of memory, or else the one with the highest peak."""

    def fullness(process: Process) -> tuple[bool, int]:
        use = process.troubles.memory.latest
        return bool(process.end and process.end.out_of_memory), (use.peak_bytes or 0) if use else -1

    return max(run.ranks, key=fullness)


def as_object(run: Run) -> dict[str, Any]:
    process = fullest(run)
    kinds = kinds_of(process)
    by_kind = asdict(kinds) if kinds else dict.fromkeys(MemoryKinds.__struct_fields__)
    return {"peak_bytes": peak_bytes(process), "by_kind_bytes": by_kind}


def by_kind(use: MemoryUse) -> Labelled:
    sizes = {
        "parameters": use.kinds.parameters,
        "gradients": use.kinds.gradients,
        "optimizer": use.kinds.optimizer,
        "activations": use.kinds.activations,
    }
    if use.reserved_bytes is not None and use.peak_bytes is not None:
        sizes["other tensors"] = use.kinds.other
        sizes["cache"] = max(0, use.reserved_bytes - use.peak_bytes)
        sizes["outside torch"] = use.outside_bytes
    return [(name, units.size(size)) for name, size in sizes.items()]


def by_phase(use: MemoryUse) -> Labelled:
    """torch keeps one peak, so the figure of every other phase is a lower bound."""
    return [
        (phase, ("" if phase == use.peak_phase else "≥") + units.size(size))
        for phase, size in use.phase_peak_bytes.items()
    ]


def headroom(process: Process, use: MemoryUse, t_ns: int) -> str:
    """The allocator's latest peak counts too, since it may have come in a step not measured."""
    sample = process.allocator.at(t_ns)
    peak = max(use.peak_bytes or 0, sample.peak_bytes if sample else 0)
    return units.size(None if use.limit_bytes is None else max(0, use.limit_bytes - peak))


def section(run: Run, verdict: Verdict) -> Iterator[Block]:
    process = fullest(run)
    if (use := process.troubles.memory.latest) is None:
        return
    yield Heading("Memory" if run.world_size == 1 else f"Memory of rank {process.rank}")
    peak = units.size(peak_bytes(process))
    facts = [("Peak", f"{peak} on the host"), (f"Step {use.step:,}", _joined(by_kind(use)))]
    if use.limit_bytes is not None:
        room = units.size(max(0, use.limit_bytes - (peak_bytes(process) or 0)))
        facts[0] = ("Peak", f"{peak} in tensors on the GPU, with {room} of headroom")
        facts.append(("By phase", _joined(by_phase(use))))
    yield Facts(facts)
    yield Remark("Each kind is at its largest in the step, and they are not all alive at once.")


def _joined(parts: Labelled) -> str:
    return ", ".join(f"{name} {size}" for name, size in parts)
