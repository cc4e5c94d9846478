"""Measures the memory of a job's first steps, and then of one step now and then.

On a GPU it reads the allocator between phases. On a CPU it adds up what the graph has saved.
"""

from enum import Enum, auto
from typing import Any, Final

from msgspec.structs import replace

from gpuwatch.probes.guard import guarded
from gpuwatch.probes.torch import frame_locals
from gpuwatch.probes.torch.known_models import Known, named_weights, unseen_by_modes
from gpuwatch.probes.torch.memory import allocator
from gpuwatch.probes.torch.memory.census import Census
from gpuwatch.probes.torch.memory.holders import Search
from gpuwatch.probes.torch.memory.last_call import LastCall
from gpuwatch.probes.torch.memory.peaks import Peaks
from gpuwatch.probes.torch.memory.schedule import Schedule
from gpuwatch.probes.torch.saved_tensors import (
    can_read_saved,
    has_memory,
    nodes_under,
    saved_by,
)
from gpuwatch.probes.torch.torch_state import TorchState
from gpuwatch.records.memory import Holder, MemoryKinds, MemoryUse
from gpuwatch.sampling.host.job import resident_bytes
from gpuwatch.session.session import Session

PROBE: Final = "the memory probe"
_FIRST_GROWTH_BYTES: Final = 128 << 20  # Holders are looked for then, and each time it doubles.
_SEARCH_PATIENCE_S: Final = 0.02


class Stage(Enum):
    """Where the step that is being measured has got to."""

    IDLE = auto()
    FORWARD = auto()
    BACKWARD = auto()
    AFTER_BACKWARD = auto()
    VALIDATING = auto()


class Other:
    """The memory that is in use as the model is called, apart from the model's own."""

    def __init__(self) -> None:
        self.first_bytes: int | None = None  # at the first call; on a CPU, the second
        self.latest_bytes = 0
        self.searched_growth_bytes = 0  # its growth when `holders` were looked for
        self.holders: list[Holder] = []

    def has_doubled(self, now_bytes: int) -> bool:
        """Says whether the growth has doubled since its holders were last looked for."""
        grown = 0 if self.first_bytes is None else now_bytes - self.first_bytes
        return grown > max(_FIRST_GROWTH_BYTES, 2 * self.searched_growth_bytes)


class Gauge:
    def __init__(self) -> None:
        self.stage = Stage.IDLE
        self.device: Any = None  # that of the model's weights, once it has been called
        self.is_on_gpu = False
        self.call, self.schedule = LastCall(), Schedule()
        self.peaks, self.other = Peaks(), Other()
        self.model_bytes = 0  # as the last measured call began
        self.activation_bytes: int | None = None
        self.cost_ns = 0  # of measuring this step, so far
        self.latest: MemoryUse | None = None

    def is_due(self, now_ns: int, is_largest: bool) -> bool:
        schedule = self.schedule
        if not self.call.is_training:
            return now_ns >= schedule.validation_ns
        if now_ns >= (schedule.largest_step_ns if is_largest else schedule.step_ns):
            return True
        if now_ns < schedule.growth_ns or self.latest is None:
            return False
        schedule.has_looked_for_growth(now_ns)
        self.read()
        return self.other.has_doubled(self.in_use_bytes() - self.model_bytes)

    def read(self, ended_phase: str | None = None) -> None:
        if self.is_on_gpu:
            self.peaks.add(allocator.allocated(self.device.index), ended_phase)

    def in_use_bytes(self) -> int:
        return self.peaks.latest.now_bytes if self.is_on_gpu else resident_bytes() or 0

    def measured_activations(self) -> int:
        """Returns what a forward pass of the latest shape has been seen to take, or else 0."""
        is_this_pass = self.stage in (Stage.BACKWARD, Stage.AFTER_BACKWARD)
        is_alike = self.latest is not None and self.latest.shape == self.call.shapes.latest
        return (self.activation_bytes or 0) if is_this_pass or is_alike else 0


def _census(session: Session, device: Any) -> Census:
    known = session.state(Known)
    return Census(known.models(), known.optimizers(), device)


def _may_read(session: Session) -> bool:
    return not session.state(TorchState).capturing


@guarded(PROBE, is_timing=False)
def model_called(session: Session, model: Any, is_largest: bool) -> None:
    """Follows `LastCall.note`, off the fast path, and begins to measure if that is due."""
    gauge, now_ns = session.state(Gauge), session.detector.now_ns()
    is_training = gauge.call.is_training
    session.state(Known).add_model(model)
    if not _may_read(session):
        return
    if gauge.stage is Stage.VALIDATING:
        gauge.stage = Stage.IDLE
        if not is_training:  # A whole batch of validation lies between the two calls.
            gauge.read("eval")
    if gauge.stage is not Stage.IDLE or not gauge.is_due(now_ns, is_largest):
        return
    with unseen_by_modes():
        weight = next((weight for _, weight in named_weights([model])), None)
        if weight is None or not has_memory(weight):
            gauge.schedule.put_off(now_ns)
            return
        gauge.device, gauge.is_on_gpu = weight.device, weight.is_cuda
        gauge.read()
        if is_training or gauge.other.first_bytes is None:
            _note_other(session, gauge)
    if is_training:
        gauge.stage, gauge.cost_ns = Stage.FORWARD, session.detector.now_ns() - now_ns
    else:
        gauge.stage = Stage.VALIDATING
        gauge.schedule.has_measured_validation(now_ns)


def _note_other(session: Session, gauge: Gauge) -> None:
    """Notes what lives on from step to step, apart from the model, and its holders if it grows."""
    census, other = _census(session, gauge.device), gauge.other
    gauge.model_bytes = census.of_the_model
    other.latest_bytes = max(0, gauge.in_use_bytes() - gauge.model_bytes)
    if other.first_bytes is None:
        # A process's resident size keeps what the first step's passes have taken.
        if gauge.is_on_gpu or gauge.latest is not None:
            other.first_bytes = other.latest_bytes
    elif other.has_doubled(other.latest_bytes):
        other.searched_growth_bytes = other.latest_bytes - other.first_bytes
        search = Search(census, gauge.call.first_node, _SEARCH_PATIENCE_S)
        other.holders = search.among(frame_locals.callers())


# Most steps are not measured. These four tell that at once, and spare such a step the guard's cost.


def backward_begins(session: Session, roots: Any) -> None:
    gauge = session.state(Gauge)
    gauge.call.awaits_backward = False
    if gauge.stage is Stage.FORWARD and _may_read(session):
        _after_forward(session, gauge, roots)


def backward_ended(session: Session) -> None:
    if (gauge := session.state(Gauge)).stage is Stage.BACKWARD and _may_read(session):
        _after_backward(session, gauge)


def update_begins(session: Session) -> None:
    if (gauge := session.state(Gauge)).stage is Stage.AFTER_BACKWARD and _may_read(session):
        _before_update(session, gauge)


def update_ended(session: Session) -> None:
    if (gauge := session.state(Gauge)).stage is Stage.AFTER_BACKWARD and _may_read(session):
        _after_update(session, gauge)


@guarded(PROBE, is_timing=False)
def _after_forward(session: Session, gauge: Gauge, roots: Any) -> None:
    began_ns = session.detector.now_ns()
    with unseen_by_modes():
        gauge.read("forward")
        census = _census(session, gauge.device)
        if gauge.is_on_gpu:
            in_use = gauge.in_use_bytes() - census.of_the_model
            gauge.activation_bytes = max(0, in_use - gauge.other.latest_bytes)
        elif can_read_saved():
            saved = (tensor for _, node in nodes_under(roots) for tensor in saved_by(node))
            # The batch is no activation, and may be a view of the whole dataset.
            gauge.activation_bytes = census.add(
                each for each in saved if each._base is None or each.requires_grad
            )
    gauge.stage = Stage.BACKWARD
    gauge.cost_ns += session.detector.now_ns() - began_ns


@guarded(PROBE, is_timing=False)
def _after_backward(session: Session, gauge: Gauge) -> None:
    gauge.read("backward")
    gauge.stage = Stage.AFTER_BACKWARD
    if not session.counter.has_optimizer:
        _finish_step(session, gauge)


@guarded(PROBE, is_timing=False)
def _before_update(session: Session, gauge: Gauge) -> None:
    gauge.read()  # More micro-batches may have come since.


@guarded(PROBE, is_timing=False)
def _after_update(session: Session, gauge: Gauge) -> None:
    gauge.read("optimizer")
    _finish_step(session, gauge)


def _finish_step(session: Session, gauge: Gauge) -> None:
    began_ns = session.detector.now_ns()
    with unseen_by_modes():
        census = _census(session, gauge.device)
    gauge.latest = _record(gauge, census, began_ns, session.counter.steps)
    session.emit(gauge.latest)
    now_ns = session.detector.now_ns()
    gauge.stage = Stage.IDLE
    gauge.schedule.has_measured_step(now_ns, gauge.cost_ns + now_ns - began_ns)


def _record(gauge: Gauge, census: Census, t_ns: int, step: int) -> MemoryUse:
    shapes, other, peaks = gauge.call.shapes, gauge.other, gauge.peaks
    other_bytes = other.latest_bytes if gauge.is_on_gpu else None
    kinds = MemoryKinds(
        census.parameters, census.gradients, census.optimizer, gauge.activation_bytes, other_bytes
    )
    growth = other.holders, other.searched_growth_bytes
    use = MemoryUse(t_ns, step, kinds, shapes.latest, shapes.summary(), *growth)
    if not gauge.is_on_gpu:
        return use
    card = allocator.card(gauge.device.index, peaks.latest.reserved_bytes)
    return replace(
        use,
        phase_peak_bytes=dict(peaks.by_phase),
        peak_phase=peaks.highest_phase,
        peak_bytes=peaks.highest_bytes,
        reserved_bytes=card.reserved_bytes,
        limit_bytes=card.limit_bytes,
        outside_bytes=card.outside_bytes,
    )
