"""Once a second, as a backward pass begins: the loop, torch's settings and the device."""

import sys
from threading import get_ident
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded
from gpuwatch.records.structs import AllocatorSample, TorchSettings
from gpuwatch.session.session import Session
from gpuwatch.stacks.capture import stack_of
from gpuwatch.stacks.sites import note_loop
from gpuwatch.timeline.device_clock import DeviceClock

_PERIOD_NS: Final = 1_000_000_000
DEVICE_TIMING: Final = "device timing"


class CudaDevice:
    """The device of the loss. Asking torch for the current one could create a context on it."""

    def __init__(self, cuda: Any, index: int, session: Session) -> None:
        self.index = index
        self._cuda = cuda
        self._detector = session.detector
        self.note_stream()

    def note_stream(self) -> None:
        """The current one, as a backward pass begins, is the one that the model runs on."""
        self.stream = self._cuda.current_stream(self.index)
        self._is_default = getattr(self.stream, "cuda_stream", None) == 0

    def usable(self) -> bool:
        # A query from another thread, or any during a capture, can spoil a CUDA graph.
        # During a backward pass, autograd's thread acts for the training thread, which waits.
        on_training_thread = get_ident() == self._detector.thread or self._detector.in_backward
        return on_training_thread and not self._cuda.is_current_stream_capturing()

    def new_event(self) -> Any:
        return self._cuda.Event(enable_timing=True)

    def record(self, event: Any) -> None:
        # A prefetcher fetches under an idle stream of its own, which would show hidden fetches as
        # waits. But a side stream is often only for warming up, so that is never held on to.
        event.record(self.stream if self._is_default else self._cuda.current_stream(self.index))

    def completed(self, event: Any) -> bool:
        return bool(event.query())

    def elapsed_ns(self, earlier: Any, later: Any) -> int:
        return int(earlier.elapsed_time(later) * 1e6)


class _Seen:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.settings: TorchSettings | None = None
        self.device: CudaDevice | None = None


_seen: _Seen | None = None
next_look_ns = 0


def _device() -> CudaDevice | None:
    return _seen.device if _seen is not None and _seen.session is guard.session else None


def device_index() -> int | None:
    """Of the CUDA device that the job trains on, once a backward pass has shown it."""
    return None if (device := _device()) is None else device.index


def is_on_training_stream() -> bool:
    """An event on another stream would say nothing of when the model's work got there."""
    device = _device()
    return device is None or bool(
        sys.modules["torch"].cuda.current_stream(device.index) == device.stream
    )


@guarded("the settings probe")
def look(roots: Any) -> None:
    global _seen, next_look_ns
    guard.wake()
    session = guard.session
    next_look_ns = session.phases.moved_ns + _PERIOD_NS
    if _seen is None or _seen.session is not session:
        _seen = _Seen(session)
        session.describe_environment()  # again, now that the script has imported what it uses
    note_loop(stack_of(get_ident()))
    _look_at_settings(_seen)
    _look_at_device(_seen, roots[0] if roots else None)
    _poll_scalars(session)


@guarded("gpuwatch.log")
def _poll_scalars(session: Session) -> None:
    session.scalars.poll()


def _look_at_settings(seen: _Seen) -> None:
    torch = sys.modules["torch"]
    settings = TorchSettings(
        torch.get_num_threads(), torch.is_anomaly_enabled(), bool(torch.backends.cudnn.benchmark)
    )
    if settings != seen.settings:
        seen.settings = settings
        seen.session.emit(settings)


@guarded(DEVICE_TIMING)
def _look_at_device(seen: _Seen, loss: Any) -> None:
    session, cuda = seen.session, sys.modules["torch"].cuda
    if seen.device is None and getattr(loss, "is_cuda", False) and cuda.is_initialized():
        seen.device = CudaDevice(cuda, loss.device.index, session)
        uuid = getattr(cuda.get_device_properties(seen.device.index), "uuid", None)
        if uuid is not None and session.claim is not None:
            session.claim.uuids = {str(uuid).lower()}
        session.detector.break_stride()
        session.phases.clock = DeviceClock(
            session.detector.ledger,
            seen.device,
            session.detector.clock_ns,
            on_failure=lambda error: guard.turn_off(DEVICE_TIMING, error),
        )
    if seen.device is not None and seen.device.usable():
        seen.device.note_stream()
        _look_at_allocator(session, cuda, seen.device.index)


@guarded("the allocator probe")
def _look_at_allocator(session: Session, cuda: Any, index: int) -> None:
    if stats := cuda.memory_stats_as_nested_dict(index):
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        t_ns = session.detector.now_ns()
        session.emit(
            AllocatorSample(t_ns, allocated["current"], reserved["current"], allocated["peak"])
        )
