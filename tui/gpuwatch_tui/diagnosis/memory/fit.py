"""Works out the batch size that would fit."""

from typing import Final

from gpuwatch.records.memory import Need

# The allocator rounds requests up and cannot use every gap, and libraries take workspaces.
_USABLE_SHARE: Final = 0.88
_ROUND_SIZE: Final = 8
_MOST_OVERESTIMATE: Final = 3


def least_bytes(need: Need) -> int:
    """Returns what a step takes with no batch at all."""
    return need.fixed_bytes + need.update_bytes


def is_far_too_large(need: Need, limit_bytes: int) -> bool:
    """Says whether a step could not fit, even though its estimate errs on the high side."""
    least_of_the_batch = (need.batch_bytes or 0) // _MOST_OVERESTIMATE
    return max(least_bytes(need), need.fixed_bytes + least_of_the_batch) > limit_bytes


def batch_size(need: Need, limit_bytes: int) -> int | None:
    """Returns 0 if not even one sample would fit, and None if that cannot be told."""
    if least_bytes(need) > limit_bytes:
        return 0
    if not need.batch_bytes or not need.batch_size:
        return None
    room_bytes = _USABLE_SHARE * (limit_bytes - need.fixed_bytes)
    size = min(int(need.batch_size * room_bytes / need.batch_bytes), 3 * need.batch_size // 4)
    return size - size % _ROUND_SIZE if size >= 2 * _ROUND_SIZE else size
