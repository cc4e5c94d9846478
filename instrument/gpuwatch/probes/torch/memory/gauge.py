"""Measures the memory of a job's first steps, and then of one step now and then.

On a GPU it reads the allocator between phases. On a CPU it adds up what the graph has saved.
"""

import sys
from enum import Enum, auto
from typing import Any, Final

from gpuwatch.probes.guard import Arguments, Options, guarded
from gpuwatch.probes.torch import frame_locals
from gpuwatch.probes.torch.input_layout import main_tensor, shape_of
from gpuwatch.probes.torch.known_models import Known, named_weights, unseen_by_modes
from gpuwatch.probes.torch.memory import allocator
from gpuwatch.probes.torch.memory.census import Census
from gpuwatch.probes.torch.memory.holders import Search
from gpuwatch.probes.torch.memory.shapes import ShapeHistory
from gpuwatch.probes.torch.saved_tensors import can_read_saved, nodes_under, saved_by
from gpuwatch.probes.torch.torch_state import TorchState
from gpuwatch.records.memory import Holder, MemoryKinds, MemoryUse
from gpuwatch.sampling.host.job import resident_bytes
from gpuwatch.session.session import Session

PROBE: Final = "the memory probe"
_FIRST_STEPS: Final = 2  # The second has the optimizer's state.
_FIRST_SHAPES: Final = 8
_SHARE: Final = 0.0004  # of the job's time
_SHARE_FOR_NEW_SHAPES: Final = 0.005
_SHORTEST_GAP_NS: Final = 2_000_000_000
_GAP_AS_SHARE_OF_AGE: Final = 0.1
_LONGEST_CHOSEN_GAP_NS: Final = 30_000_000_000
_FIRST_GROWTH_BYTES: Final = 128 << 20  # Holders are looked for then, and each time it doubles.
_GROWTH_GAP_NS: Final = 1_000_000_000
_SEARCH_PATIENCE_S: Final = 0.02


class Stage(Enum):
    IDLE = auto()
    FORWARD = auto()
    BACKWARD = auto()
    AFTER_BACKWARD = auto()
    VALIDATING = auto()


class Gauge:
    def __init__(self) -> None:
        self.stage = Stage.IDLE
        self.device: Any = None  # that of the model's weights, once it has been called
        self.shapes = ShapeHistory()
        self.is_training = True  # the model, in its last call
        self.called_at_step = -1
        self.awaits_backward = False
        self.first_node = 0  # the number of the first node of the last call's graph
        self.first_other_bytes: int | None = None  # as the first call began; on a CPU, the second
        self.other_bytes = self.model_bytes = 0  # as the last measured call began
        self.latest: MemoryUse | None = None
        self.measured_steps = 0
        self.due_ns = self.new_shape_due_ns = self.validation_due_ns = self.growth_due_ns = 0
        self.cost_ns = 0
        self.activation_bytes: int | None = None
        self.holders: list[Holder] = []
        self.searched_growth_bytes = 0
        self.phase_peaks: dict[str, int] = {}
        self.peak_phase: str | None = None
        self.peak_bytes = 0
        self.last_reading = allocator.Allocated()

    @property
    def is_on_gpu(self) -> bool:
        return self.device is not None and bool(self.device.type == "cuda")

    def is_due(self, now_ns: int, is_largest: bool) -> bool:
        if not self.is_training:
            return now_ns >= self.validation_due_ns
        if now_ns >= (self.new_shape_due_ns if is_largest else self.due_ns):
            return True
        if now_ns < self.growth_due_ns or self.latest is None or self.first_other_bytes is None:
            return False
        self.growth_due_ns = now_ns + _GROWTH_GAP_NS
        self.read()
        return self.has_doubled(self.in_use_bytes() - self.model_bytes)

    def in_use_bytes(self) -> int:
        return self.last_reading.now_bytes if self.is_on_gpu else resident_bytes() or 0

    def has_doubled(self, other_bytes: int) -> bool:
        """Says whether the growth has doubled since its holders were last looked for."""
        grown = other_bytes - (self.first_other_bytes or 0)
        return grown > max(_FIRST_GROWTH_BYTES, 2 * self.searched_growth_bytes)

    def measured_activations(self) -> int:
        """Returns what a forward pass of the latest shape has been seen to take, or else 0."""
        is_this_pass = self.stage in (Stage.BACKWARD, Stage.AFTER_BACKWARD)
        is_alike = self.latest is not None and self.latest.shape == self.shapes.latest
        return (self.activation_bytes or 0) if is_this_pass or is_alike else 0

    def read(self, ended_phase: str | None = None) -> None:
        """Reads the allocator. If the peak has risen since last time, that phase holds it."""
        if not self.is_on_gpu:
            return
        before, now = self.last_reading, allocator.allocated(self.device.index)
        self.last_reading = now
        has_risen = now.peak_bytes != before.peak_bytes  # It falls if the script resets it.
        if ended_phase is not None:
            reached = now.peak_bytes if has_risen else max(before.now_bytes, now.now_bytes)
            self.phase_peaks[ended_phase] = max(self.phase_peaks.get(ended_phase, 0), reached)
        if now.peak_bytes > self.peak_bytes:
            self.peak_bytes, self.peak_phase = now.peak_bytes, ended_phase


def _census(session: Session, device: Any) -> Census:
    known = session.state(Known)
    return Census(known.models(), known.optimizers(), device)


def note_call(
    session: Session, is_training: bool, args: Arguments, kwargs: Options
) -> tuple[Any, bool]:
    """Returns the call's main tensor, and whether that is the largest so far."""
    gauge, torch = session.state(Gauge), sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        given = main_tensor(args, kwargs)
        is_largest = gauge.shapes.add(shape_of(given), gauge.is_training)
    gauge.is_training, gauge.called_at_step = is_training, session.counter.steps
    gauge.awaits_backward = is_training
    gauge.first_node = torch._C._autograd._get_sequence_nr()
    return given, is_largest


@guarded(PROBE, is_timing=False)
def model_called(session: Session, model: Any, is_largest: bool) -> None:
    """Follows `note_call`, off the fast path, and begins to measure if that is due."""
    gauge, now_ns = session.state(Gauge), session.detector.now_ns()
    session.state(Known).add_model(model)
    if not _may_read(session):
        return
    if gauge.stage is Stage.VALIDATING:
        gauge.stage = Stage.IDLE
        if not gauge.is_training:  # A whole batch of validation lies between the two calls.
            gauge.read("eval")
    if gauge.stage is not Stage.IDLE or not gauge.is_due(now_ns, is_largest):
        return
    with unseen_by_modes():
        weight = next((weight for _, weight in named_weights([model])), None)
        if weight is None or not (weight.is_cpu or weight.is_cuda):
            gauge.due_ns = gauge.validation_due_ns = now_ns + _SHORTEST_GAP_NS
            return
        gauge.device = weight.device
        gauge.read()
        if gauge.is_training or gauge.first_other_bytes is None:
            _note_other(session, gauge)
    if gauge.is_training:
        gauge.stage, gauge.cost_ns = Stage.FORWARD, session.detector.now_ns() - now_ns
    else:
        gauge.stage, gauge.validation_due_ns = Stage.VALIDATING, now_ns + _SHORTEST_GAP_NS


def _may_read(session: Session) -> bool:
    return not session.state(TorchState).capturing


def _note_other(session: Session, gauge: Gauge) -> None:
    """Notes what lives on from step to step, apart from the model, and its holders if it grows."""
    census = _census(session, gauge.device)
    gauge.model_bytes = census.of_the_model
    gauge.other_bytes = max(0, gauge.in_use_bytes() - gauge.model_bytes)
    if gauge.first_other_bytes is None:
        # A process's resident size keeps what the first step's passes have taken.
        if gauge.is_on_gpu or gauge.measured_steps:
            gauge.first_other_bytes = gauge.other_bytes
    elif gauge.has_doubled(gauge.other_bytes):
        gauge.searched_growth_bytes = gauge.other_bytes - gauge.first_other_bytes
        search = Search(census, gauge.first_node, _SEARCH_PATIENCE_S)
        gauge.holders = search.among(frame_locals.callers())


@guarded(PROBE, is_timing=False)
def backward_begins(session: Session, roots: Any) -> None:
    gauge, began_ns = session.state(Gauge), session.detector.now_ns()
    gauge.awaits_backward = False
    if gauge.stage is not Stage.FORWARD or not _may_read(session):
        return
    with unseen_by_modes():
        gauge.read("forward")
        census = _census(session, gauge.device)
        if gauge.is_on_gpu:
            in_use = gauge.last_reading.now_bytes - census.of_the_model
            gauge.activation_bytes = max(0, in_use - gauge.other_bytes)
        elif can_read_saved():
            saved = (tensor for _, node in nodes_under(roots) for tensor in saved_by(node))
            # The batch is no activation, and may be a view of the whole dataset.
            gauge.activation_bytes = census.add(
                each for each in saved if each._base is None or each.requires_grad
            )
    gauge.stage = Stage.BACKWARD
    gauge.cost_ns += session.detector.now_ns() - began_ns


@guarded(PROBE, is_timing=False)
def backward_ended(session: Session) -> None:
    gauge = session.state(Gauge)
    if gauge.stage is Stage.BACKWARD and _may_read(session):
        gauge.read("backward")
        gauge.stage = Stage.AFTER_BACKWARD
        if not session.counter.has_optimizer:
            _finish_step(session, gauge)


@guarded(PROBE, is_timing=False)
def update_begins(session: Session) -> None:
    gauge = session.state(Gauge)
    if gauge.stage is Stage.AFTER_BACKWARD and _may_read(session):
        gauge.read()  # More micro-batches may have come since.


@guarded(PROBE, is_timing=False)
def update_ended(session: Session) -> None:
    gauge = session.state(Gauge)
    if gauge.stage is Stage.AFTER_BACKWARD and _may_read(session):
        gauge.read("optimizer")
        _finish_step(session, gauge)


def _finish_step(session: Session, gauge: Gauge) -> None:
    began_ns = session.detector.now_ns()
    with unseen_by_modes():
        census = _census(session, gauge.device)
    other = gauge.other_bytes if gauge.is_on_gpu else None
    kinds = MemoryKinds(
        census.parameters, census.gradients, census.optimizer, gauge.activation_bytes, other
    )
    card = (
        allocator.card(gauge.device.index, gauge.last_reading.reserved_bytes)
        if gauge.is_on_gpu
        else None
    )
    gauge.latest = MemoryUse(
        began_ns,
        session.counter.steps,
        kinds,
        gauge.shapes.latest,
        gauge.shapes.summary(),
        gauge.holders,
        gauge.searched_growth_bytes,
        dict(gauge.phase_peaks),
        gauge.peak_phase,
        gauge.peak_bytes if card else None,
        card.reserved_bytes if card else None,
        card.limit_bytes if card else None,
        card.outside_bytes if card else None,
    )
    session.emit(gauge.latest)
    now_ns = session.detector.now_ns()
    cost_ns = gauge.cost_ns + now_ns - began_ns
    gauge.stage, gauge.measured_steps = Stage.IDLE, gauge.measured_steps + 1
    if gauge.measured_steps >= _FIRST_STEPS:
        chosen_ns = min(_GAP_AS_SHARE_OF_AGE * now_ns, _LONGEST_CHOSEN_GAP_NS)
        gauge.due_ns = now_ns + int(max(cost_ns / _SHARE, chosen_ns, _SHORTEST_GAP_NS))
    if gauge.measured_steps >= _FIRST_SHAPES:
        gauge.new_shape_due_ns = now_ns + int(cost_ns / _SHARE_FOR_NEW_SHAPES)
