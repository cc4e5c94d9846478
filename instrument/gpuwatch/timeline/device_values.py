"""Reads numbers that may lie on a device, each once, and without waiting for it."""

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Final, NamedTuple

_DLPACK_HOSTS: Final = (1, 3)  # plain and pinned memory
_MOST_WAITING: Final = 8192

Deliver = Callable[[float], None]


def is_at_hand(value: Any) -> bool:
    """Whether reading it needs neither a device nor another rank."""
    if hasattr(value, "is_cpu"):
        return bool(value.is_cpu) and not _wraps_others(value)
    if not hasattr(value, "__dlpack_device__"):
        return True
    try:
        return value.__dlpack_device__()[0] in _DLPACK_HOSTS
    except (BufferError, ValueError) as error:
        if not error.args:  # another of the script's threads has sent it
            raise
        return False  # it is on several devices, or on one of no known kind


def _wraps_others(tensor: Any) -> bool:
    """Whether it holds other tensors, as a distributed one or a collective's result does."""
    return hasattr(tensor, "__tensor_flatten__")


class _Waiting(NamedTuple):
    name: str
    value: Any
    has_arrived: Callable[[], bool]
    deliver: Deliver


class _Queue:
    """Delivers values in the order in which they came."""

    def __init__(self) -> None:
        self.names: Counter[str] = Counter()
        self._waiting: deque[_Waiting] = deque()
        self._delivering = threading.Lock()  # No thread waits for it.

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, waiting: _Waiting) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            raise ValueError(f"{_MOST_WAITING:,} earlier values have yet to come from the device")
        self.names[waiting.name] += 1
        self._waiting.append(waiting)

    def deliver(self) -> None:
        if not self._waiting or not self._delivering.acquire(blocking=False):
            return
        try:
            while self._waiting and self._waiting[0].has_arrived():
                arrived = self._waiting.popleft()
                self.names[arrived.name] -= 1
                arrived.deliver(float(arrived.value))
        finally:
            self._delivering.release()


class DeviceValues:
    def __init__(self) -> None:
        self._copies = _Queue()  # from CUDA, whose events only the training thread may query
        self._arrays = _Queue()  # JAX's

    def is_awaited(self, name: str) -> bool:
        return bool(self._copies.names.get(name) or self._arrays.names.get(name))

    def read(self, name: str, value: Any, deliver: Deliver) -> None:
        """Delivers the number, now or at a later call. It raises TypeError or ValueError for a
        value that cannot be read."""
        if hasattr(value, "is_cuda"):
            self._read_tensor(name, value.detach(), deliver)
        elif hasattr(value, "is_ready"):
            if value.size != 1:
                raise TypeError("it is not a single number")
            array = value.reshape(()) if value.ndim else value
            self._arrays.add(_Waiting(name, array, array.is_ready, deliver))
            self._arrays.deliver()
        elif is_at_hand(value):
            self._deliver_in_turn(name, float(value), deliver)
        else:
            raise TypeError("reading it would wait for its device")

    def _deliver_in_turn(self, name: str, number: float, deliver: Deliver) -> None:
        for queue in (self._copies, self._arrays):
            if queue.names.get(name):
                queue.add(_Waiting(name, number, lambda: True, deliver))
                return
        deliver(number)

    def _read_tensor(self, name: str, tensor: Any, deliver: Deliver) -> None:
        if hasattr(tensor, "placements") and all(way.is_replicate() for way in tensor.placements):
            tensor = tensor.to_local()
        if _wraps_others(tensor):
            raise TypeError("its value is spread over ranks")
        if tensor.numel() != 1 or tensor.is_complex() or not (tensor.is_cuda or tensor.is_cpu):
            raise TypeError("it is not a single number on a CPU or CUDA device")
        if not tensor.is_cuda:
            self._deliver_in_turn(name, float(tensor), deliver)
            return
        cuda = sys.modules["torch"].cuda
        if cuda.is_current_stream_capturing():  # so nothing has computed it
            return
        self._copies.deliver()
        copy, filled = tensor.to("cpu", non_blocking=True), cuda.Event()
        filled.record(cuda.current_stream(tensor.device))
        self._copies.add(_Waiting(name, copy, filled.query, deliver))

    def poll(self) -> None:
        """Delivers the values that have arrived. Call it on the training thread."""
        self._arrays.deliver()
        if self._copies and not sys.modules["torch"].cuda.is_current_stream_capturing():
            self._copies.deliver()
