"""What a job's memory is made of, and what held it when it ran out."""

import math
from typing import Literal

from gpuwatch.records.base import Part, Record
from gpuwatch.records.places import Place

Shape = tuple[int, ...]


class MemoryKinds(Part, frozen=True):
    """Bytes on the device that the job trains on."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int | None
    other: int | None  # Only a GPU's allocator can tell.

    @property
    def of_the_model(self) -> int:
        """The bytes that do not depend on the batch."""
        return self.parameters + self.gradients + self.optimizer


class Shapes(Part, frozen=True):
    """The shapes that the model's main input has had."""

    usual: Shape
    largest: Shape  # of those that the job has got through
    times_largest: int
    rows_are_steady: bool  # They are not where batches are filled up to a number of tokens.


class Holder(Part, frozen=True):
    """A variable that keeps tensors alive."""

    name: str
    size_bytes: int
    tensors: int
    added_at: Place | None
    graph_bytes: int = 0  # the part of its size that is activations of earlier forward passes


class MemoryUse(Record, tag=30, frozen=True):
    """One measured step. Each replaces the last."""

    t_ns: int
    step: int
    kinds: MemoryKinds
    shape: Shape  # of this step's batch
    shapes: Shapes | None
    holders: list[Holder] = []  # They are looked for only once memory has grown.
    grown_bytes: int = 0  # by when they were looked for
    # The rest is known on a GPU alone. A phase's peak is a lower bound, but for `peak_phase`.
    phase_peak_bytes: dict[str, int] = {}
    peak_phase: str | None = None
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    limit_bytes: int | None = None  # the most that torch could reserve
    outside_bytes: int | None = None  # in use on the card, and not by torch's allocator

    @property
    def headroom_bytes(self) -> int | None:
        if self.limit_bytes is None or self.peak_bytes is None:
            return None
        return max(0, self.limit_bytes - self.peak_bytes)


class Card(Part, frozen=True):
    """A GPU's memory at one moment."""

    reserved_bytes: int
    free_bytes: int
    total_bytes: int
    limit_bytes: int  # the most that torch could reserve

    @property
    def outside_bytes(self) -> int:
        return max(0, self.total_bytes - self.free_bytes - self.reserved_bytes)

    @property
    def is_capped(self) -> bool:
        """Whether the script has allowed torch less than the card has room for."""
        return self.limit_bytes < self.reserved_bytes + self.free_bytes


class Need(Part, frozen=True):
    """An estimate of what a whole step would have taken."""

    fixed_bytes: int  # at any batch size, with the gradients and the state still to come
    update_bytes: int  # what the optimizer takes on top of that for a moment
    batch_bytes: int | None  # what grows with the batch
    batch_size: int | None


class OutOfMemory(Part, frozen=True):
    """Taken at the moment of failure. An old recording has only the first three fields."""

    allocated_bytes: int  # by torch on a GPU, and the resident size on the host
    asked_at: Place | None
    holders: list[Holder]  # largest first
    pool: Literal["gpu", "host"] = "gpu"
    requested_bytes: int | None = None
    phase: str | None = None
    module: str | None = None
    kinds: MemoryKinds | None = None
    activations_by_module: dict[str, int] = {}  # the largest few
    shape: Shape = ()
    shapes: Shapes | None = None
    grown_bytes: int | None = None  # since the model's first call, apart from the model and batch
    card: Card | None = None
    need: Need | None = None


def size_of(shape: Shape) -> int:
    return math.prod(shape) if shape else 0


def shape_text(shape: Shape) -> str:
    return "×".join(f"{length:,}" for length in shape)
