"""Says why an allocator refused a request, from what the job recorded at that moment."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from gpuwatch.records.memory import Card, OutOfMemory, shape_text, size_of
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding, where
from gpuwatch_tui.diagnosis.memory import fit, holders
from gpuwatch_tui.model.process import Process

# Each of these is a share of the memory. A cause that is any smaller was only the last straw.
_MAIN_CAUSE: Final = 0.25
_LESSER_CAUSE: Final = 0.1
_WORTH_NAMING: Final = 0.03
_UNUSUAL_RATIO: Final = 1.2
_OWN_CONTEXT_BYTES: Final = 2 << 30  # the most that CUDA, NCCL and cuDNN are taken to hold
_DOING: Final = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's update",
    "eval": "in validation",
    "data": "while loading a batch",
    "startup": "before training began",
}
_CARD: Final = "Of the card's {}, {} was in torch's cache, {} was outside torch, and {} was free."
_LESS_MODEL: Final = (
    "Shard the model with FSDP, train fewer of its weights, or use an optimizer with less state."
)


def explain(death: OutOfMemory, process: Process) -> Finding:
    found = (
        _kept(death, _MAIN_CAUSE)
        or _other_process(death, process)
        or _large_batch(death)
        or _fragmentation(death)
        or _kept(death, _WORTH_NAMING)
        or _too_large(death)
    )
    title = "Out of GPU memory" if death.pool == "gpu" else "Out of memory"
    return replace(
        found,
        summary=f"{title}{found.summary}",
        evidence=[*found.evidence, *_evidence(death, found)],
        place=found.place or death.asked_at,
        phase=death.phase if death.phase in _DOING else None,
        module=death.module,
    )


def _kept(death: OutOfMemory, share: float) -> Finding | None:
    # Without a first call of the model, as in an old recording, all of it may have grown.
    is_old = death.kinds is None
    grown = death.allocated_bytes if is_old else death.grown_bytes or 0
    if grown < max(share, _MAIN_CAUSE * is_old) * death.allocated_bytes:
        return None
    if (holder := holders.that_grew(death.holders, grown)) is not None:
        advice = holders.advice(holder, death.pool == "gpu", death.phase == "eval")
        return Finding(f": {holders.holding(holder)}", advice, place=holder.added_at)
    # With no holder to name, the rest of an unfinished pass could be taken for growth.
    is_usual = _has_fitted(death) and death.phase not in ("eval", "optimizer")
    if is_old or share < _MAIN_CAUSE or not is_usual:
        return None
    summary = f": {units.size(grown)} more is held between steps than at the start"
    return Finding(
        summary, "Look for tensors kept from step to step, in a list, a cache or a hook."
    )


def _has_fitted(death: OutOfMemory) -> bool:
    """Says whether the job has got through a batch as large as this one."""
    return death.shapes is not None and size_of(death.shape) <= size_of(death.shapes.largest)


def _other_process(death: OutOfMemory, process: Process) -> Finding | None:
    if (card := death.card) is None:
        return None
    others, listed = _others_on_the_card(card, process)
    lacking = (death.requested_bytes or 0) - card.free_bytes
    if card.is_capped or others < max(lacking, _LESSER_CAUSE * card.total_bytes):
        return None
    if death.need is not None and fit.least_bytes(death.need) > card.limit_bytes + others:
        return None
    who = f"process {listed[0]} holds" if len(listed) == 1 else "other processes hold"
    summary = f": {who} {units.size(others)} of the card's {units.size(card.total_bytes)}"
    return Finding(
        summary, "Use a GPU that is free, with CUDA_VISIBLE_DEVICES, or wait for this one."
    )


def _others_on_the_card(card: Card, process: Process) -> tuple[int, list[int]]:
    """Returns the bytes and pids of other processes. In a container the driver lists the job under
    another pid, and then only the amount tells them from the job's own context."""
    pid = process.start.process.pid if process.start else None
    for series in process.gpus.values():
        for sample in reversed(series.items[-3:]):
            if any(each.pid == pid for each in sample.processes):
                others = [
                    each for each in sample.processes if each.pid != pid and each.memory_bytes
                ]
                if listed := sum(each.memory_bytes or 0 for each in others):
                    return min(listed, card.outside_bytes), [each.pid for each in others]
    own_bytes = min(_OWN_CONTEXT_BYTES, card.total_bytes // 8)
    return card.outside_bytes if card.outside_bytes > 2 * own_bytes else 0, []


def _large_batch(death: OutOfMemory) -> Finding | None:
    shapes, size = death.shapes, size_of(death.shape)
    if (
        shapes is None
        or size <= size_of(shapes.largest)
        or size < _UNUSUAL_RATIO * size_of(shapes.usual)
    ):
        return None
    summary = (
        f": this batch is {shape_text(death.shape)}, and the usual one {shape_text(shapes.usual)}"
    )
    fitted = f"The largest that fitted was {shape_text(shapes.largest)}."
    if death.phase == "eval":
        return Finding(summary, f"Validate on smaller batches, under torch.no_grad(). {fitted}")
    advice = "Cut or drop the longest samples, or fill each batch up to a number of tokens."
    return Finding(summary, f"{advice} {fitted}")


def _fragmentation(death: OutOfMemory) -> Finding | None:
    """torch gives this advice every time. It applies only if the unused part could have done."""
    if (card := death.card) is None or death.requested_bytes is None:
        return None
    unused = card.reserved_bytes - death.allocated_bytes
    if unused < max(death.requested_bytes, _LESSER_CAUSE * card.limit_bytes):
        return None
    need = death.need
    if need is not None and not _has_fitted(death) and fit.is_far_too_large(need, card.limit_bytes):
        return None
    summary = (
        f": it is fragmented, with {units.size(unused)} reserved and unused,"
        f" and no gap of {units.size(death.requested_bytes)}"
    )
    return Finding(summary, "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")


def _too_large(death: OutOfMemory) -> Finding:
    need, at = death.need, f", at {where(death.asked_at)}" if death.asked_at else ""
    limit = death.card.limit_bytes if death.card else death.allocated_bytes
    size = fit.batch_size(need, limit) if need is not None else None
    if need is not None and size == 0 and death.pool == "gpu":
        least = f"{units.size(fit.least_bytes(need))} of {units.size(limit)}"
        if fit.least_bytes(need) > limit:
            return Finding(
                f": the model is too large, and takes {least} with no batch", _LESS_MODEL
            )
        advice = f"Checkpoint activations, or use shorter samples. With no batch it takes {least}."
        if (need.batch_size or 0) > 1:  # The estimate errs on the high side.
            advice = f"Try a batch of 1, though even that may not fit. {advice}"
            return Finding(f": a batch of {need.batch_size:,} is too large", advice, estimated=True)
        return Finding(": the model leaves too little room for a batch", advice, estimated=True)
    if need is not None and size and death.pool == "gpu":
        then = "" if death.phase == "eval" else ", and accumulate gradients to make up the rest"
        advice = f"Use a batch of {size:,}, which should fit{then}."
        return Finding(f": a batch of {need.batch_size:,} is too large", advice, estimated=True)
    if death.phase in ("forward", "backward", "eval", None):
        return Finding(
            at, "Use a smaller batch, with gradient accumulation; or checkpoint activations."
        )
    if death.phase == "optimizer" or (death.phase == "startup" and death.pool == "gpu"):
        return Finding(f": the model or its data is too large{at}", _LESS_MODEL)
    asked = (
        f": {units.size(death.requested_bytes)} more was asked for" if death.requested_bytes else ""
    )
    return Finding(f"{asked}{at}", "Make what that line builds smaller, or build it in parts.")


def _evidence(death: OutOfMemory, found: Finding) -> Iterator[str]:
    yield _request(death)
    yield _what_was_held(death)
    if (card := death.card) is not None:
        cache, outside = card.reserved_bytes - death.allocated_bytes, card.outside_bytes
        sizes = map(units.size, (card.total_bytes, cache, outside, card.free_bytes))
        yield _CARD.format(*sizes)
        if card.is_capped:
            yield f"The script has limited torch to {units.size(card.limit_bytes)}."
    for holder in death.holders:
        is_large = holder.size_bytes >= _WORTH_NAMING * death.allocated_bytes
        if is_large and holders.holding(holder) not in found.summary:
            yield f"{holders.holding(holder)}."
    largest = death.activations_by_module
    if sum(largest.values()) >= _WORTH_NAMING * death.allocated_bytes:
        listed = ", ".join(f"`{name}` {units.size(size)}" for name, size in largest.items())
        yield f"The most activations were saved at or just after: {listed}."
    if death.shape and shape_text(death.shape) not in found.summary:
        usual = f", and the usual one {shape_text(death.shapes.usual)}" if death.shapes else ""
        is_usual = death.shapes is not None and death.shapes.usual == death.shape
        yield f"The batch was {shape_text(death.shape)}{', as usual' if is_usual else usual}."


def _request(death: OutOfMemory) -> str:
    size = f" for {units.size(death.requested_bytes)}" if death.requested_bytes else ""
    places = [
        _DOING.get(death.phase or ""),
        f"in module `{death.module}`" if death.module else None,
        f"at {where(death.asked_at)}" if death.asked_at else None,
    ]
    return f"A request{size} failed {', '.join(filter(None, places))}".rstrip() + "."


def _what_was_held(death: OutOfMemory) -> str:
    holder = "Tensors" if death.pool == "gpu" else "The process"
    total = f"{holder} held {units.size(death.allocated_bytes)}"
    if (kinds := death.kinds) is None:
        return f"{total}."
    sizes = {
        "parameters": kinds.parameters,
        "gradients": kinds.gradients,
        "optimizer state": kinds.optimizer,
        "activations": kinds.activations,
        "other": kinds.other,
    }
    parts = [f"{name} {units.size(size)}" for name, size in sizes.items() if size]
    return f"{total}: {', '.join(parts)}."
