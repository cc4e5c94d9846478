"""Says when a job is close to running out of GPU memory, for the viewer and for alerts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Final, NamedTuple

from gpuwatch.records.memory import MemoryUse, Shape, size_of
from gpuwatch.records.structs import AllocatorSample

# cuDNN's search for algorithms makes a few retries in the first steps, and again for validation.
_FEWEST_SECONDS_WITH_RETRIES: Final = 3
_RECENT_SAMPLES: Final = 60
_TIMES_OF_A_CAP: Final = 3  # A largest shape that comes this often is the script's own limit.
_LIKELY_EXCESS: Final = 1.1


class TooLarge(NamedTuple):
    shape: Shape  # It would not fit.
    need_bytes: int


def recent_retries(samples: Sequence[AllocatorSample]) -> int:
    """Returns how often the allocator has lately emptied its cache, if it keeps doing so."""
    counts = [sample.retries or 0 for sample in samples[-_RECENT_SAMPLES:]]
    rises = [later - earlier for earlier, later in pairwise(counts) if later > earlier]
    return sum(rises) if len(rises) >= _FEWEST_SECONDS_WITH_RETRIES else 0


def shape_that_would_not_fit(use: MemoryUse | None) -> TooLarge | None:
    """Looks at a full batch that is a little longer than the longest so far, where lengths vary."""
    if use is None or use.shapes is None or use.limit_bytes is None or use.peak_bytes is None:
        return None
    usual, largest, times_largest, rows_are_steady = (
        use.shapes.usual,
        use.shapes.largest,
        use.shapes.times_largest,
        use.shapes.rows_are_steady,
    )
    if size_of(use.shape) > size_of(largest):
        largest, times_largest = use.shape, 1
    if len(usual) != len(largest) or usual[1:] == largest[1:] or not use.kinds.activations:
        return None
    if times_largest >= _TIMES_OF_A_CAP or not rows_are_steady:
        return None
    axis = max(range(1, len(usual)), key=lambda each: largest[each] / max(1, usual[each]))
    shape = [max(usual[0], largest[0]), *largest[1:]]
    shape[axis] = int(shape[axis] * _LIKELY_EXCESS) + 1
    per_value = use.kinds.activations / max(1, size_of(use.shape))
    need_bytes = int(use.peak_bytes + per_value * (size_of(tuple(shape)) - size_of(largest)))
    return TooLarge(tuple(shape), need_bytes) if need_bytes > use.limit_bytes else None
