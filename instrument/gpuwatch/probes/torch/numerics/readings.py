"""Reads single numbers out of tensors, in order, and never waits for a device.

A number on a GPU is copied to a ring of pinned memory. Its place there holds a mark until the copy
arrives, so the publishing thread can tell with no call to CUDA.
"""

import ctypes
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, Final

from gpuwatch.probes.torch.saved_tensors import storage_of
from gpuwatch.sampling.number_readings import Detail, Kind, Reading

_RING_LENGTH: Final = 8192
_MOST_WAITING: Final = 65_536
_NOT_ARRIVED: Final = 0x7FA5_5A5A  # a signalling NaN, which no arithmetic gives


def plain(tensor: Any) -> Any:
    """Returns a tensor whose memory holds this one's values, or None if there is none."""
    torch = sys.modules["torch"]
    if not issubclass(type(tensor), torch.Tensor):
        return None
    if type(tensor).__name__ == "DTensor":
        is_whole = all(placement.is_replicate() for placement in tensor.placements)
        return plain(tensor._local_tensor) if is_whole else None
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or tensor.is_nested:
        return None
    is_readable = (tensor.is_cpu or tensor.is_cuda) and tensor.layout is torch.strided
    if not is_readable or not tensor.is_floating_point():
        return None
    # FSDP frees a storage under its views, whose addresses are then not 0 and not valid either.
    address, size_bytes = storage_of(tensor)
    return tensor if address and size_bytes and tensor.numel() else None


class _Ring:
    def __init__(self) -> None:
        torch = sys.modules["torch"]
        self._tensor = torch.empty(_RING_LENGTH, dtype=torch.float32, device="cpu", pin_memory=True)
        # It is never freed. That would call CUDA at exit, which aborts a job whose GPU has failed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._tensor))
        self._bits = (ctypes.c_uint32 * _RING_LENGTH).from_address(self._tensor.data_ptr())
        self._values = (ctypes.c_float * _RING_LENGTH).from_address(self._tensor.data_ptr())
        self._sent = self._taken = 0

    def send_for(self, number: Any) -> int | None:
        """Returns a ticket, unless the ring is full."""
        if self._sent - self._taken >= _RING_LENGTH:
            return None
        ticket, place = self._sent, self._sent % _RING_LENGTH
        self._bits[place] = _NOT_ARRIVED
        self._tensor[place].copy_(number.detach().reshape(()), non_blocking=True)
        self._sent += 1
        return ticket

    def take(self, ticket: int) -> float | None:
        place = ticket % _RING_LENGTH
        if self._bits[place] == _NOT_ARRIVED:
            return None
        value: float = self._values[place]
        self._taken = ticket + 1
        return value


class Readings:
    """The caller keeps the script's function and dispatch modes out."""

    def __init__(self) -> None:
        # A whole number in the place of a value is a ticket for the ring.
        self.queue: deque[Reading] = deque(maxlen=_MOST_WAITING)
        self._ring: _Ring | None = None

    def send_for(self, kind: Kind, ended: int, number: Any, detail: Detail | None = None) -> None:
        """Queues a number that is on a GPU. No graph may be being captured."""
        ring = self._ring = self._ring or _Ring()
        if (ticket := ring.send_for(number)) is not None:
            self.queue.append((kind, ended, ticket, detail))

    def arrived(self) -> Iterator[Reading]:
        queue, ring = self.queue, self._ring
        for _ in range(len(queue)):
            reading = queue.popleft()
            if ring is not None and type(ticket := reading[2]) is int:
                if (value := ring.take(ticket)) is None:
                    queue.appendleft(reading)
                    return
                reading = reading[0], reading[1], value, reading[3]
            yield reading


def on_host(number: Any) -> float:
    """Reads the memory itself where it can, so that a profile shows no operator of ours."""
    torch = sys.modules["torch"]
    kind = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}.get(number.dtype)
    return float(number.item() if kind is None else kind.from_address(number.data_ptr()).value)
