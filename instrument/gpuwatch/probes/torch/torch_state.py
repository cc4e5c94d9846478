"""Once a second, as a backward pass begins: the loop, torch's settings and the device."""

import sys
from itertools import islice
from threading import get_ident
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded
from gpuwatch.probes.plans import planner
from gpuwatch.probes.torch import setup, transfers
from gpuwatch.probes.torch.cuda_device import CudaDevice
from gpuwatch.probes.torch.memory import allocator
from gpuwatch.records.structs import AllocatorSample, TorchSettings
from gpuwatch.sampling.stacks.capture import stack_of
from gpuwatch.sampling.stacks.sites import note_loop
from gpuwatch.session.session import Session
from gpuwatch.timeline.device_clock import DeviceClock

_PERIOD_NS: Final = 1_000_000_000
DEVICE_TIMING: Final = "device timing"


class TorchState:
    def __init__(self) -> None:
        self.next_look_ns = 0
        self.settings: TorchSettings | None = None
        self.device: CudaDevice | None = None  # A backward pass shows which one the job trains on.
        self.capturing: set[int] = set()  # the graphs that any thread is capturing


def work_begins(session: Session, where: Any) -> bool:
    """Returns whether it looked. `where` is a backward pass's roots, or a device's index."""
    state = session.state(TorchState)
    if state.device is not None:
        state.device.note_stream()
    if session.phases.moved_ns < state.next_look_ns:
        return False
    _look(session, state, where)
    return True


def inference_begins(session: Session, model: Any) -> None:
    """Does the same for a job that only infers, whose device is that of the model's weights."""
    is_due = session.phases.moved_ns >= session.state(TorchState).next_look_ns
    weights = sys.modules["torch"].nn.Module.parameters(model) if is_due else ()
    work_begins(session, islice(weights, 1))


@guarded("the settings probe", is_timing=False)
def _look(session: Session, state: TorchState, where: Any) -> None:
    guard.wake(session)
    if not state.next_look_ns:
        session.describe_environment()  # By now, the script has imported what it uses.
    state.next_look_ns = session.phases.moved_ns + _PERIOD_NS
    note_loop(stack_of(get_ident()))
    _look_at_settings(session, state)
    setup.look(session)
    planner.look(session)
    _look_at_device(session, state, where)
    _poll_scalars(session)


@guarded("gpuwatch.log", is_timing=False)
def _poll_scalars(session: Session) -> None:
    session.scalars.poll()


def _look_at_settings(session: Session, state: TorchState) -> None:
    torch = sys.modules["torch"]
    settings = TorchSettings(
        torch.get_num_threads(), torch.is_anomaly_enabled(), bool(torch.backends.cudnn.benchmark)
    )
    if settings != state.settings:
        state.settings = settings
        session.emit(settings)


@guarded(DEVICE_TIMING)
def _look_at_device(session: Session, state: TorchState, where: Any) -> None:
    torch = sys.modules["torch"]
    index = _index_of(where) if state.device is None else None
    if index is not None and torch.cuda.is_initialized():  # or the loss is a fake tensor
        state.device = _time_on_device(session, torch, index)
    if state.device is not None and state.device.usable():
        state.device.note_other_devices()
        if session.publisher is not None:
            session.publisher.profile.training_stack.note_bystanders()
        _look_at_allocator(session, state.device.index)


def _index_of(where: Any) -> int | None:
    if isinstance(where, int):
        return where
    return next((root.device.index for root in where if getattr(root, "is_cuda", False)), None)


def _time_on_device(session: Session, torch: Any, index: int) -> CudaDevice:
    detector = session.detector
    device = CudaDevice(torch, index, detector, session.state(TorchState).capturing)
    if session.claim is not None:
        session.claim.note_device(torch.cuda.get_device_properties(index))
    session.phases.clock = DeviceClock(
        detector.ledger,
        device,
        detector.clock_ns,
        on_failure=lambda error: guard.turn_off(session, DEVICE_TIMING, error),
    )
    transfers.install(session, torch)
    return device


@guarded("the allocator probe", is_timing=False)
def _look_at_allocator(session: Session, index: int) -> None:
    now = allocator.allocated(index)
    if now.reserved_bytes:
        sizes = now.now_bytes, now.reserved_bytes, now.peak_bytes
        session.emit(AllocatorSample(session.detector.now_ns(), *sizes, now.retries))
