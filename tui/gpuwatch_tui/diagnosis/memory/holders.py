"""Words what a variable keeps, and what to do about that."""

from gpuwatch.records.memory import Holder
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import where
from gpuwatch_tui.model.process import Process

_FEWEST_KEPT = 3


def keeps_graphs(holder: Holder) -> bool:
    return 2 * holder.graph_bytes > holder.size_bytes


def that_grew(holders: list[Holder], grown_bytes: int) -> Holder | None:
    """Returns the holder of most of the growth. One that is far larger was there from the start."""
    for holder in holders:
        is_a_heap = holder.tensors >= _FEWEST_KEPT or keeps_graphs(holder)
        if is_a_heap and grown_bytes / 4 <= holder.size_bytes <= 2 * grown_bytes:
            return holder
    return None


def seen_growing(process: Process, t_ns: int, is_on_gpu: bool) -> Holder | None:
    """Returns the holder that the running job last found for its growth."""
    for use in reversed(process.troubles.memory.between(-1, t_ns)):
        is_of_that_memory = is_on_gpu == (use.limit_bytes is not None)
        if is_of_that_memory and (holder := that_grew(use.holders, use.grown_bytes)):
            return holder
    return None


def holding(holder: Holder) -> str:
    added = f", added at {where(holder.added_at)}" if holder.added_at else ""
    what = units.count(holder.tensors, "tensor")
    if keeps_graphs(holder):
        what = "the graphs of earlier forward passes"
    return f"`{holder.name}` holds {units.size(holder.size_bytes)} in {what}{added}"


def advice(holder: Holder, is_on_gpu: bool, is_validation: bool = False) -> str:
    if keeps_graphs(holder) and is_validation:
        return "Validate under torch.no_grad(), and keep numbers with .item()."
    if keeps_graphs(holder):
        return "Call .item() or .detach() on each value before you keep it, to free its graph."
    if is_on_gpu:
        return "Store less in it, or move what you store off the GPU with .detach().cpu()."
    return "Store less in it, or only the last few items."
