"""Words the tensors of a call, as the Flight Recorder lists them."""

import math
from collections.abc import Sequence
from typing import Final

# The name in Python and the bytes of an element, by the name in C++.
_TYPES: Final = {
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
}


def describe(types: Sequence[str], shapes: Sequence[Sequence[int]]) -> tuple[str, int]:
    """Returns a text such as "float32[32, 10] and 2 more", and the bytes of them all."""
    known = [_TYPES.get(name, (name.lower(), 1)) for name in types]  # The rest are bool and float8.
    if not known:
        return "", 0
    more = f" and {len(known) - 1} more" if len(known) > 1 else ""
    sizes = (size * math.prod(shape) for (_, size), shape in zip(known, shapes, strict=True))
    return f"{known[0][0]}{list(shapes[0])}{more}", sum(sizes)
