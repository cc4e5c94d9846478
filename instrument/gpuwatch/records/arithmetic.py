"""The floating-point operations of the few steps that are counted."""

from gpuwatch.records.base import Record


class Arithmetic(Record, tag=50, frozen=True):
    """One step of one process. A multiplication with its addition is two operations."""

    t_ns: int
    samples: int  # 0 where they are unknown, and the same for tokens
    tokens: int
    flops: dict[str, float]  # by precision, such as "bfloat16"
    uncounted: list[str] = []  # what may have done more, so that the count is a lower bound
    cards: dict[str, str] = {}  # the name of each GPU that holds the process's tensors, by UUID
    only_infers: bool = False  # If the job goes on to train, this was start-up and no step.
