"""Works out how many steps a pass over the training loader takes, and where this one ends."""

import math
from collections import deque
from typing import Any, Final, NamedTuple

from gpuwatch.timeline.batch_accounting import Pass

_MOST_PASSES: Final = 16
FEWEST_STEPS: Final = 4  # It takes this many to tell accumulation from fetching ahead.
# The lengths of these packages' samplers are plain arithmetic. A script's own may draw its batches.
_SAFE_TO_MEASURE: Final = ("torch.utils.data.", "accelerate.", "lightning.", "pytorch_lightning.")


class Epoch(NamedTuple):
    steps: int
    last_step: int
    loops: int  # that the pass was begun inside


class _Begun(NamedTuple):
    source: Pass
    steps_before: int
    batches: int | None
    loops: int


class Epochs:
    def __init__(self) -> None:
        self._begun: deque[_Begun] = deque(maxlen=_MOST_PASSES)

    def pass_began(self, source: Pass, loader: Any, steps: int, loops: int) -> None:
        if self._begun and self._begun[-1].source.purpose.is_evaluation:
            self._begun.pop()  # Many of those must not push out the pass that trains.
        self._begun.append(_Begun(source, steps, _batches_of(loader), loops))

    def present(self, steps: int) -> Epoch | None:
        # A pass that has just begun has not yet been trained on, though its loader has.
        loaders = {each.source.loader_id for each in self._begun if each.source.purpose.is_training}
        trained = [
            each
            for each in self._begun
            if each.source.loader_id in loaders and each.steps_before <= steps
            if not each.source.purpose.is_evaluation
        ]
        if not trained or len({each.source.loader_id for each in trained if _is_open(each)}) > 1:
            return None
        latest = trained[-1]
        length = _measured(trained) or _foreseen(latest, steps)
        if length is None or length < 2 or steps > latest.steps_before + length:
            return None
        return Epoch(length, latest.steps_before + length, latest.loops)


def _is_open(begun: _Begun) -> bool:
    return begun.source.is_open


def _batches_of(loader: Any) -> int | None:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    inner = getattr(sampler, "batch_sampler", sampler)
    for each in (sampler, inner, getattr(inner, "sampler", inner)):
        if not type(each).__module__.startswith(_SAFE_TO_MEASURE):
            return None
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):  # An iterable dataset has no length to go by.
        return None


def _measured(trained: list[_Begun]) -> int | None:
    """Returns the steps of the pass before, if it was alike. A script may cut each one short."""
    if len(trained) < 2:
        return None
    earlier, latest = trained[-2:]
    is_alike = (earlier.source.loader, earlier.batches) == (latest.source.loader, latest.batches)
    return latest.steps_before - earlier.steps_before if is_alike else None


def _foreseen(begun: _Begun, steps: int) -> int | None:
    made, fetched = steps - begun.steps_before, begun.source.fetches
    if begun.source.finished and not begun.source.batches:
        return made
    if begun.batches is None or made < FEWEST_STEPS or not fetched:
        return None
    if made > 1.5 * fetched:  # The script takes several steps on each batch.
        return begun.batches * round(made / fetched)
    return math.ceil(begun.batches / max(1, round(fetched / (made + 0.5))))
