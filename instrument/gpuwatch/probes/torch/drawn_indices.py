"""Remembers which dataset indices a loader drew for its last few batches."""

from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.records.structs import Loader
from gpuwatch.sampling.number_readings import Detail
from gpuwatch.session.session import Session
from gpuwatch.timeline.fast_path import hide_this_frame

# Beyond what workers hold, a trainer may fetch all the micro-batches of a step ahead.
_MOST_BATCHES_AHEAD: Final = 64
_FEWEST_BATCHES_AHEAD: Final = 3
_MOST_INDICES_AHEAD: Final = 1 << 16

# Each has the id of an iterator, the number of a batch in its pass from 0, and the indices.
_drawn: deque[tuple[int, int, Any]] = deque(maxlen=_FEWEST_BATCHES_AHEAD)


def install(module: Any) -> None:
    for kind, counter in (
        (module._SingleProcessDataLoaderIter, "_num_yielded"),
        (module._MultiProcessingDataLoaderIter, "_send_idx"),
    ):
        kind._next_index = _noting(kind._next_index, attrgetter(counter))


def _noting(original: Callable[[Any], Any], number_of: Callable[[Any], int]) -> Any:
    @guard.in_place_of(original)
    def next_index(iterator: Any) -> Any:
        try:
            indices = original(iterator)
            _drawn.append((id(iterator), number_of(iterator), indices))
            return indices
        except BaseException as error:
            hide_this_frame(error)
            raise

    return next_index


def make_room_for(loader: Loader) -> None:
    global _drawn
    ahead = min(_MOST_BATCHES_AHEAD, _MOST_INDICES_AHEAD // (loader.batch_size or 1))
    room = loader.num_workers * (loader.prefetch_factor or 0) + max(ahead, _FEWEST_BATCHES_AHEAD)
    if room > (_drawn.maxlen or 0):
        _drawn = deque(_drawn, maxlen=room)


def of_batch_in_use(session: Session, back: int = 0) -> Detail:
    """Describes the batch of the last backward pass, or the one that came so many before it."""
    source, number = session.detector.batch_in_use()
    if source is not None and source.loader is not None and source.iterator_id is not None:
        for iterator, drawn_as, indices in reversed(_drawn.copy()):
            if iterator == source.iterator_id and drawn_as == number - back:
                return Detail(None, source.loader.dataset, indices)
    return Detail()
