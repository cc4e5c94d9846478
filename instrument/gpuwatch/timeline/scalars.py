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
        self._on_device: dict[str, Any] = {}  # the newest of each, until its copy can start
        self._arrays: dict[str, Any] = {}

    def put(self, name: str, value: Any) -> None:
        """Raises TypeError or ValueError for a value that cannot be shown."""
        if name not in self._names and len(self._names) >= MAX_NAMES:
            raise ValueError(f"only {MAX_NAMES} names are kept")
        if getattr(value, "is_cuda", False):
            if value.numel() != 1:
                raise TypeError("it is not a single number")
            self._on_device[name] = value.detach()
            self.poll()
        elif hasattr(value, "is_ready"):  # JAX
            self.poll()
            self._arrays.setdefault(name, value)
            self.poll()
        elif hasattr(value, "detach"):
            if not value.is_cpu or value.numel() != 1:
                raise TypeError("it is not a single number on a CPU or CUDA device")
            self._ready[name] = float(value.detach())
        else:
            self._ready[name] = float(value)
        self._names.add(name)

    def poll(self) -> None:
        """On the training thread: reads the values that have arrived, and sends for newer ones."""
        for name, array in list(self._arrays.items()):
            if array.is_ready():
                self._ready[name] = float(self._arrays.pop(name))
        if not self._copies and not self._on_device:
            return
        cuda = sys.modules["torch"].cuda
        if cuda.is_current_stream_capturing():
            return
        for name, (copy, filled) in list(self._copies.items()):
            if filled.query():
                self._ready[name] = float(copy)
                del self._copies[name]
        for name in self._on_device.keys() - self._copies.keys():
            value = self._on_device.pop(name)
            copy, filled = value.to("cpu", non_blocking=True), cuda.Event()
            filled.record(cuda.current_stream(value.device))
            self._copies[name] = (copy, filled)

    def take(self) -> dict[str, float]:
        """Called on the publisher's thread."""
        return {clean_text(name, 64): self._ready.pop(name) for name in list(self._ready)}
