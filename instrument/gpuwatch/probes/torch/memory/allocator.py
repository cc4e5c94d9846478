"""Reads torch's allocator on one GPU. The peak is the script's to reset, so we never do."""

import sys
from typing import NamedTuple

from gpuwatch.records.memory import Card


class Allocated(NamedTuple):
    now_bytes: int = 0
    peak_bytes: int = 0
    reserved_bytes: int = 0
    retries: int = 0  # how often it emptied its cache to make room


def allocated(index: int) -> Allocated:
    if not (stats := sys.modules["torch"].cuda.memory_stats_as_nested_dict(index)):
        return Allocated()
    tensors, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    retries = stats.get("num_alloc_retries", 0)
    return Allocated(tensors["current"], tensors["peak"], reserved["current"], retries)


def card(index: int, reserved_bytes: int) -> Card:
    """The GPU must have a context already, or this would make one."""
    cuda = sys.modules["torch"].cuda
    free, total = cuda.mem_get_info(index)
    limit = reserved_bytes + free
    if hasattr(cuda, "get_per_process_memory_fraction"):  # from torch 2.6 on
        limit = min(limit, int(cuda.get_per_process_memory_fraction(index) * total) or limit)
    return Card(reserved_bytes, free, total, limit)
