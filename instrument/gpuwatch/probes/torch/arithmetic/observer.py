"""Has the second step counted, and another whenever the batch's shape or the pace changes."""

import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from threading import get_ident
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import Arguments, Options, guarded, timed
from gpuwatch.probes.torch import graphs, setup
from gpuwatch.probes.torch.arithmetic.compiled import CompiledGraph
from gpuwatch.probes.torch.arithmetic.step_count import StepCount
from gpuwatch.probes.torch.sampled_step import SampledStep, Spoiled
from gpuwatch.probes.torch.step_sampler import StepSampler
from gpuwatch.records.arithmetic import Arithmetic
from gpuwatch.records.structs import AnyRecord, Steps, clean_text
from gpuwatch.session.session import Session
from gpuwatch.timeline.ledger import COMPILE, EVAL, ROLLOUT
from gpuwatch.timeline.states import INFERRING

PROBE: Final = "counting FLOPs"
_EARLY_COUNTS: Final = 16
_EARLY_SHARE: Final = 0.005  # of the job's time
_LATER_SHARE: Final = 0.0004
_LATER_GAP_NS: Final = 10_000_000_000
_OTHER_PACE: Final = 1.3
_MOST_NAMED: Final = 8
_UNMEASURED_NS: Final = 1500  # what the guard adds to each call that is followed


@guarded(PROBE)
def install(session: Session, torch: Any) -> None:
    StepSampler.observers.append(ArithmeticObserver)


class _Counting:
    observer: "ArithmeticObserver | None" = None
    graph: CompiledGraph | None = None  # the one that a compiler's backend was last given


@guarded(PROBE, is_timing=False)
def optimizer_began(session: Session) -> None:
    if (observer := session.state(_Counting).observer) is not None:
        observer.optimizer_began()


class ArithmeticObserver:
    probe = PROBE
    needs_times = False

    def __init__(self, session: Session) -> None:
        self._session, self._torch = session, sys.modules["torch"]
        self._replays = self._turns = self._not_before_ns = 0
        self._shapes: set[tuple[int, int]] = set()  # the samples and tokens of counted steps
        self._latest: Arithmetic | None = None
        self._is_confirmed = False  # The last two counts agree.
        self._pace_ns: float | None = None  # the step time after the last count
        session.state(_Counting).observer = self
        session.state(StepSampler).hasten(self)
        if session.publisher is not None:
            session.publisher.listeners.append(partial(_published, session, self))

    def began(self, step: SampledStep) -> None:
        self._replays = graphs.replays(self._session)
        step.follower = _Follower(self._session, step)

    def ended(self, step: SampledStep, spoiled: Spoiled | None) -> None:
        self._turns += 1
        self._pace_ns = None
        gap_ns = step.own_ns / _EARLY_SHARE
        if self._turns >= _EARLY_COUNTS:
            gap_ns = max(step.own_ns / _LATER_SHARE, _LATER_GAP_NS)
        self._not_before_ns = self._session.detector.now_ns() + int(gap_ns)
        if graphs.replays(self._session) != self._replays:  # An earlier count stands.
            step.follower, self._is_confirmed = None, True

    def measured(self, step: SampledStep) -> None:
        follower = step.follower
        if not isinstance(follower, _Follower) or not follower.count.is_whole:
            return
        setup.note_autocast(self._session, follower.autocast)
        steps, samples, tokens = step.work or (0, 0, 0)
        total = follower.count.total()
        is_graphed = "GraphedBackward" in total.uncounted and self._latest is not None
        is_taken_back = follower.only_infers and self._session.phases.life is not INFERRING
        if steps != 1 or is_graphed or is_taken_back:
            return
        record = Arithmetic(
            self._session.detector.now_ns(),
            samples,
            tokens,
            {precision: float(flops) for precision, flops in total.flops.items() if flops},
            [clean_text(name, 60) for name in sorted(total.uncounted)[:_MOST_NAMED]],
            _cards(self._torch.cuda) if step.device is not None else {},
            follower.only_infers,
        )
        self._is_confirmed = self._latest is not None and self._latest.flops == record.flops
        self._latest = record
        if self._turns < _EARLY_COUNTS:
            self._shapes.add((samples, tokens))
        self._session.emit(record)

    def optimizer_began(self) -> None:
        """Counts the first step of a new model, and the first that trains after inference."""
        has_trained = self._latest is not None and not self._latest.only_infers
        is_affordable = self._session.detector.now_ns() >= self._not_before_ns
        if is_affordable or (not has_trained and self._turns < _EARLY_COUNTS):
            self._session.state(StepSampler).hasten(self)

    def published(self, record: Steps) -> None:
        """Asks for another count if these steps are unlike those that were counted."""
        if not record.counts or record.counts[-1] != 1:
            return
        pace_ns = median(map(sum, zip(*record.time_ns.values(), strict=False)))
        self._pace_ns = self._pace_ns or pace_ns
        has_other_pace = not self._pace_ns / _OTHER_PACE <= pace_ns <= self._pace_ns * _OTHER_PACE
        is_new_shape = (record.samples[-1], record.tokens[-1]) not in self._shapes
        is_unsure = self._turns < _EARLY_COUNTS and (is_new_shape or not self._is_confirmed)
        is_affordable = self._session.detector.now_ns() >= self._not_before_ns
        if (has_other_pace or is_unsure) and is_affordable:
            self._session.state(StepSampler).hasten(self)


@guarded(PROBE, is_timing=False)
def _published(session: Session, observer: ArithmeticObserver, records: list[AnyRecord]) -> None:
    for record in records:
        if isinstance(record, Steps) and record.time_ns:
            observer.published(record)


def _cards(cuda: Any) -> dict[str, str]:
    used = [index for index in range(cuda.device_count()) if cuda.memory_allocated(index)]
    cards = {index: cuda.get_device_properties(index) for index in used}
    return {str(getattr(card, "uuid", index)): card.name for index, card in cards.items()}


class _Follower:
    """Passes a sampled step's training work on to its count."""

    def __init__(self, session: Session, step: SampledStep) -> None:
        self.count = StepCount()
        self.autocast = "off"
        self.only_infers = session.phases.life is INFERRING
        self._session, self._torch = session, sys.modules["torch"]
        self._thread = step.thread
        self._call_ended = partial(_call_ended, session, self.count)

    def module_called(
        self, step: SampledStep, module: Any, arguments: Arguments
    ) -> Callable[[], object] | None:
        began = _call_began(self._session, self, step, self.count.layer_began, module, arguments)
        return self._call_ended if began else None

    def graph_called(self, step: SampledStep, graph: CompiledGraph, arguments: Arguments) -> bool:
        return bool(
            _call_began(self._session, self, step, self.count.graph_began, graph, arguments)
        )

    def backward_begins(self, step: SampledStep, arguments: Arguments) -> None:
        _backward_begins(self._session, self.count, step, arguments)

    def is_training_work(self) -> bool:
        phases = self._session.phases
        if get_ident() != self._thread or self._thread in self._session.detector.fetching:
            return False
        return (phases.span or phases.likely_phase(phases.slot)) not in (EVAL, ROLLOUT, COMPILE)

    def note_autocast(self) -> None:
        for device in ("cuda", "cpu"):
            if self._torch.is_autocast_enabled(device):
                self.autocast = str(self._torch.get_autocast_dtype(device)).removeprefix("torch.")


@guarded(PROBE, is_timing=False)
def _call_began(
    session: Session,
    follower: _Follower,
    step: SampledStep,
    begin: Callable[[Any, Arguments], bool],
    called: object,
    arguments: Arguments,
) -> bool:
    if not follower.is_training_work():
        return False
    entered_ns = session.detector.clock_ns()
    follower.note_autocast()
    # The script's modes and tensor classes must not see us read a shape.
    with sys.modules["torch"]._C.DisableTorchFunction():
        has_begun = begin(called, arguments)
    step.own_ns += session.detector.clock_ns() - entered_ns + _UNMEASURED_NS
    return has_begun


@guarded(PROBE, is_timing=False)
def _call_ended(session: Session, count: StepCount, *_: object) -> None:
    count.call_ended()


@guarded(PROBE, is_timing=False)
def _backward_begins(
    session: Session, count: StepCount, step: SampledStep, arguments: Arguments
) -> None:
    roots, makes_a_graph, wanted = arguments[0], arguments[3], arguments[4]
    if session.phases.span in (EVAL, COMPILE):
        return
    entered_ns = session.detector.clock_ns()
    with step.own_work(), sys.modules["torch"]._C.DisableTorchFunction():
        count.backward_begins(roots, wanted, bool(makes_a_graph))
    step.own_ns += session.detector.clock_ns() - entered_ns


@guarded(PROBE)
def install_compiler(session: Session, module: Any) -> None:
    """The compiler hands a graph to its backend, and then puts the result among the globals."""
    output = module.OutputGraph
    output.call_user_compiler = timed(session, PROBE, output.call_user_compiler, _backend_called)
    install_global = output.install_global_unsafe

    @guard.in_place_of(install_global)
    def install_followed(self: Any, name: str, value: Any) -> Any:
        return install_global(self, name, _followed(session, name, value) or value)

    output.install_global_unsafe = install_followed


def _backend_called(session: Session, arguments: Arguments, options: Options) -> None:
    output, graph_module, torch = arguments[0], arguments[1], sys.modules["torch"]
    compiling = session.state(_Counting)
    compiling.graph = None
    if not output.export:
        setup.note_compiler(session, output.compiler_fn)
        with torch._C.DisableTorchFunction():
            compiling.graph = CompiledGraph(torch, graph_module)


@guarded(PROBE, is_timing=False)
def _followed(session: Session, name: str, compiled: Any) -> Callable[..., Any] | None:
    graph = session.state(_Counting).graph
    if graph is None or not name.startswith("__compiled_fn"):
        return None

    def began(session: Session, arguments: Arguments, options: Options) -> StepCount | None:
        step = session.state(StepSampler).step
        if step is None or not isinstance(follower := step.follower, _Follower):
            return None
        return follower.count if follower.graph_called(step, graph, arguments) else None

    return timed(session, PROBE, compiled, began, _call_ended)
