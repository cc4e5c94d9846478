"""The latest value of each logged scalar, read without waiting for a device."""

import sys
from typing import Any, Final

from gpuwatch.records.structs import clean_text

MAX_NAMES: Final = 64


class ScalarBoard:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._ready: dict[str, float] = {}
        self._copies: dict[str, tuple[Any, Any]] = {}  # a host tensor, and the event that fills it
        self._arrays: dict[str, Any] = {}

    def put(self, name: str, value: Any) -> None:
        """Raises TypeError or ValueError for a value that cannot be shown."""
        if name not in self._names:
            if len(self._names) >= MAX_NAMES:
                raise ValueError(f"only {MAX_NAMES} names are kept")
            self._names.add(name)
        if getattr(value, "is_cuda", False):
            self._copy_from_cuda(name, value)
        elif hasattr(value, "is_ready"):  # JAX
            earlier = self._arrays.setdefault(name, value)
            if earlier.is_ready():
                self._ready[name] = float(earlier)
                self._arrays[name] = value
        elif hasattr(value, "detach"):
            if not value.is_cpu or value.numel() != 1:
                raise TypeError("it is not a single number on a CPU or CUDA device")
            self._ready[name] = float(value.detach())
        else:
            self._ready[name] = float(value)

    def _copy_from_cuda(self, name: str, value: Any) -> None:
        cuda = sys.modules["torch"].cuda
        if value.numel() != 1:
            raise TypeError("it is not a single number")
        if cuda.is_current_stream_capturing():
            return
        if name in self._copies:
            copy, filled = self._copies[name]
            if not filled.query():
                return
            self._ready[name] = float(copy)
            del self._copies[name]
        elif name not in self._ready:  # one copy for each value published, not one for each step
            copy, filled = value.detach().to("cpu", non_blocking=True), cuda.Event()
            filled.record(cuda.current_stream(value.device))
            self._copies[name] = (copy, filled)

    def take(self) -> dict[str, float]:
        """Called on the publisher's thread."""
        return {clean_text(name, 64): self._ready.pop(name) for name in list(self._ready)}
