"""Operations, added up by precision."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# An integer. In a graph that is compiled for any size, it is SymPy's expression of the sizes.
Size = Any


class Cost(NamedTuple):
    """What one operator or layer does."""

    forward: Size
    backward: Size
    precision: str


@dataclass
class Tally:
    flops: Counter[str] = field(default_factory=Counter)
    uncounted: set[str] = field(default_factory=set)

    def add(self, other: "Tally") -> None:
        self.flops.update(other.flops)
        self.uncounted |= other.uncounted


def sizes_of(shape: Any) -> list[Size]:
    """Unwraps symbolic sizes, since the compiler would make a guard of any use of those."""
    return [size if type(size) is int else size.node.expr for size in shape]


def precision_of(dtype: Any, is_cuda: bool, is_convolution: bool = False) -> str:
    name = str(dtype).removeprefix("torch.")
    return "tf32" if name == "float32" and is_cuda and allows_tf32(is_convolution) else name


def allows_tf32(for_convolutions: bool) -> bool:
    """Where torch has both, its older switches raise once a script has set the newer ones."""
    backends = sys.modules["torch"].backends
    older = backends.cudnn if for_convolutions else backends.cuda.matmul
    if not hasattr(backends, "fp32_precision"):
        return bool(older.allow_tf32)
    return bool((older.conv if for_convolutions else older).fp32_precision == "tf32")
