"""What has gone wrong with a job's numbers. Each record replaces the last of its kind."""

from typing import Literal

from gpuwatch.records.base import Part, Record

# Where values first stopped being finite. "loss" is the forward pass, with the loss's function.
# "weights" is for those that were so before any update.
Origin = Literal["weights", "batch", "loss", "gradients"]


class BatchIndices(Part, frozen=True):
    dataset: str
    first: list[int]
    count: int


class Clue(Part, frozen=True):
    """What a look at the tensors has shown."""

    module: str | None = None  # the first that was affected, as in `named_modules()`
    after_module: str | None = None  # the last before it, whose input was still finite
    variable: str | None = None  # the script's name for the tensor at fault
    bad: int = 0  # values of that tensor, or else tensors of weights or gradients
    among: int = 0


class NonFinite(Record, tag=31, frozen=True):
    t_ns: int
    step: int  # the first, from 1
    # One if it is known. If "gradients" is among several, they would be those of the step before.
    origins: tuple[Origin, ...]
    is_nan: bool = True  # or else infinite
    clue: Clue = Clue()
    batch: BatchIndices | None = None
    skipped_updates: int = 0  # by a scaler
    scales: tuple[float, float] | None = None  # the scaler's, before the trouble and now
    is_over: bool = False  # The numbers have become finite again.


class Divergence(Record, tag=32, frozen=True):
    t_ns: int
    step: int  # where the loss left its trend
    trend: float
    level: float
    is_over: bool = False
