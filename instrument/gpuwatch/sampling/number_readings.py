"""What the NaN probe reads on the training thread, for `numerics` to judge on another."""

import operator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Final

from gpuwatch.records.numerics import BatchIndices, Clue

_MOST_INDICES: Final = 256


class Kind(Enum):
    """What a reading is of."""

    INPUT = auto()  # the sum of what the model was called with
    WEIGHTS = auto()  # the sum of some weights, before the forward pass
    LOOKED = auto()  # All of both have been checked. It has no value.
    LOSS = auto()
    NORM = auto()  # of the gradients, before they are clipped
    SCALE = auto()  # the scale that a scaler has just used
    JOINED = auto()  # The last losses belong to the step that had ended. It has no value.
    NEW_OPTIMIZER = auto()  # The model may be new too. It has no value.


LOSS: Final = Kind.LOSS


@dataclass(slots=True)
class Detail:
    clue: Clue | None = None
    dataset: str = ""
    indices: Any = None  # as the loader's sampler gave them

    def batch(self) -> BatchIndices | None:
        indices = [self.indices] if type(self.indices) is int else self.indices
        if type(indices) is not list or any(getattr(each, "is_cuda", False) for each in indices):
            return None
        try:
            first = list(map(operator.index, indices[:_MOST_INDICES]))
        except TypeError:  # A sampler may draw anything, such as names or arrays.
            return None
        return BatchIndices(self.dataset, first, len(indices)) if first else None


# Its kind, the steps that had ended, its value, and what else is known.
Reading = tuple[Kind, int, float, Detail | None]
