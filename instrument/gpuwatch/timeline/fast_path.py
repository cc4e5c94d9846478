"""A short cut for quick steps of the usual shape: a fetch and a backward pass, once or several
times, and then one update.

Between torch's calls our code runs with cold caches, at about 40 ns a bytecode, so the detector
adds some 60 µs to a step. While steps keep that shape, the wrappers here only note the time, and a
step is booked in one go, at a third of that cost. Any other event first replays the noted ones
through the detector. A property test holds the two ways equal.
"""

from collections.abc import Callable
from enum import Enum, auto
from threading import get_ident
from typing import TYPE_CHECKING, Any, Final

from gpuwatch.timeline.batch_accounting import Pass, Size
from gpuwatch.timeline.ledger import (
    BACKWARD,
    DATA,
    FETCH,
    FIRST_PHASE,
    FORWARD,
    GAP,
    OPTIMIZER,
    OTHER,
    Ledger,
)
from gpuwatch.timeline.states import ModelCall
from gpuwatch.timeline.step_counter import StepCounter

if TYPE_CHECKING:
    from gpuwatch.timeline.detector import Detector

# A heartbeat does not see the phases of a batch until it is booked, so only short steps will do.
_SHORT_STEP_NS: Final = 50_000_000
# Then one step goes the long way, on which the probes look at settings, devices and other threads.
_LONGEST_STAY_NS: Final = 250_000_000

# A loop that leaves the path before it has booked a step, as one with spans does, waits this long.
_BACK_OFF_NS: Final = 250_000_000

_SEQUENCES: Final = (list, tuple)

Call = Callable[..., Any]
# The probe's own handler for the end of a call. It gets a token, the result and any exception.
Ended = Callable[[Any, Any, BaseException | None], object]


class Noted(Enum):
    """How much of the present batch has been noted."""

    OFF = auto()
    BEFORE_FETCH = auto()
    IN_FETCH = auto()
    HAS_BATCH = auto()
    IN_FORWARD = auto()
    IN_BACKWARD = auto()
    BEFORE_UPDATE = auto()
    IN_UPDATE = auto()


# A global is read several times as quickly as a member of an enum.
(
    _OFF,
    _BEFORE_FETCH,
    _IN_FETCH,
    _HAS_BATCH,
    _IN_FORWARD,
    _IN_BACKWARD,
    _BEFORE_UPDATE,
    _IN_UPDATE,
) = Noted
_SLOTS: Final = {
    _IN_FETCH: FETCH,
    _HAS_BATCH: FORWARD,
    _IN_FORWARD: FORWARD,
    _IN_BACKWARD: BACKWARD,
    _IN_UPDATE: OPTIMIZER,
}


def _no_iterator() -> None:
    return None


def hide_this_frame(error: BaseException) -> None:
    """Leaves the frame that caught it out of the traceback, which is then as without gpuwatch."""
    BaseException.with_traceback(error, getattr(error.__traceback__, "tb_next", None))


class FastPath:
    """Each `around_…` gives a wrapper. It calls `original` if the event is the one expected, and
    otherwise `plain`, which is the probe's usual wrapper of the same call."""

    def __init__(self) -> None:
        self.model_call = ModelCall()

    def attach(self, detector: "Detector") -> None:
        """The wrappers hold this object, so it outlives the detector that a forked child drops."""
        self._detector, self._counter, self._ledger = detector, detector.counter, detector.ledger
        self._phases, self._clock_ns = detector.phases, detector.clock_ns
        self.before_backward: Callable[[Any], object] = len  # It is given the pass's roots.
        self.is_on_gpu = False  # The probes then want to see each step's call of the model.
        self._enter(Pass(), optimizer=0)
        self._noted, self._not_before_ns = _OFF, 0

    def _enter(self, source: Pass, optimizer: int) -> None:
        self._pass, self._iterator = source, source.watcher or _no_iterator
        self._steps_at_entry = self._counter.steps
        self._array_class: Any = source.array_class
        self._thread, self._optimizer = self._detector.thread, optimizer
        self._until_ns = self._phases.moved_ns + _LONGEST_STAY_NS
        self._model = self._samples = 0
        self._tokens: int | None = None
        self._micro_batches = self._earlier_samples = self._earlier_tokens = 0  # already booked
        self._fetch_ns = self._arrival_ns = self._backward_ns = self._gradients_ns = 0
        self._update_ns = 0
        self._noted = _BEFORE_FETCH

    def enter_if_usual(self, optimizer: int, row: list[int]) -> None:
        """Is called after each update that went the long way, with the row that it was in."""
        if not self._phases.sees_fetches or self._phases.moved_ns < self._not_before_ns:
            return
        detector, counter = self._detector, self._counter
        if counter.is_by_hand or get_ident() != detector.thread:
            return
        step_ns = sum(row[FIRST_PHASE:])
        # With peers, each backward pass ends in a wait, which has no short cut.
        if step_ns > _SHORT_STEP_NS or detector.has_peers or not self._phases.clock.books_at_once:
            return
        if detector.listener is not None:  # A step that is looked into needs the probes' wrappers.
            return
        if self._phases.rollouts.were_seen:  # Any gap may then hold a step of the environment.
            return
        if detector.spans.open or counter.has_new_batch or detector.fetching:
            return
        if counter.updates.repeats(optimizer) and (source := detector.batches.sole_pass()):
            self._enter(source, optimizer)

    def position(self) -> tuple[int, int] | None:
        """Returns the slot and the time of the last event, while the path is in use."""
        if (noted := self._noted) is _OFF:
            return None
        return _SLOTS.get(noted, GAP), max(*self._stamps(), self._ledger.last_ns)

    @property
    def is_in_backward(self) -> bool:
        return self._noted is _IN_BACKWARD

    def pass_in_use(self) -> Pass | None:
        """Returns the pass whose batch has been noted, and is not yet among its fetches."""
        return None if self._noted in (_OFF, _BEFORE_FETCH) else self._pass

    def _stamps(self) -> tuple[int, ...]:
        return (
            self._fetch_ns,
            self._arrival_ns,
            self._backward_ns,
            self._gradients_ns,
            self._update_ns,
        )

    def around_fetch(self, original: Call, plain: Call, ended: Ended) -> Call:
        def call(iterator: Any) -> Any:
            source = None
            try:
                if self._iterator() is not iterator or get_ident() != self._thread:
                    return plain(iterator)
                if self._noted is not _BEFORE_FETCH and not self._book_micro_batch():
                    return plain(iterator)
                source, model_call, clock_ns = self._pass, self.model_call, self._clock_ns
                self._fetch_ns, self._noted, model_call.is_awaited = clock_ns(), _IN_FETCH, False
                batch = original(iterator)
                first: Any = batch[0] if type(batch) in _SEQUENCES and batch else batch
                if self._array_class is type(first) and self._noted is _IN_FETCH:
                    try:
                        self._samples, self._tokens = first.shape[0], None
                    except (IndexError, RuntimeError):  # It has no dimension, or is ragged.
                        pass
                    else:
                        self._arrival_ns, self._noted = clock_ns(), _HAS_BATCH
                        model_call.is_awaited = True
                        return batch
                ended(source, batch, None)
                return batch
            except BaseException as error:
                if source is not None:
                    ended(source, None, error)
                hide_this_frame(error)
                raise

        return call

    def takes_batch(self, source: Pass, size: Size) -> bool:
        """Notes the arrival of a batch whose size took more work to find."""
        samples, tokens = size
        if self._noted is not _IN_FETCH or source is not self._pass or samples is None:
            return False
        if tokens is not None and not self._detector.batches.saw_tokens:
            return False
        self._samples, self._tokens = samples, tokens
        self._arrival_ns, self._noted = self._clock_ns(), _HAS_BATCH
        self.model_call.is_awaited = True
        return True

    def takes_forward(self, model: int) -> bool:
        """Notes the call of a model in training mode, with gradients."""
        if self._noted is not _HAS_BATCH or get_ident() != self._thread:
            return False
        self._phases.trained_at[model] = self._counter.steps
        self._model, self._noted, self.model_call.is_awaited = model, _IN_FORWARD, False
        return True

    def around_backward(self, original: Call, plain: Call, ended: Ended) -> Call:
        def call(*arguments: Any, **options: Any) -> Any:
            model_call = None
            try:
                if self._noted is not _IN_FORWARD and self._noted is not _HAS_BATCH:
                    return plain(*arguments, **options)
                # Without that option, this is `autograd.grad`.
                if get_ident() != self._thread or not options.get("accumulate_grad"):
                    return plain(*arguments, **options)
                self.before_backward(arguments[0])
                model_call, clock_ns = self.model_call, self._clock_ns
                self._backward_ns, self._noted = clock_ns(), _IN_BACKWARD
                model_call.is_awaited = False
                gradients = original(*arguments, **options)
                if self._noted is _IN_BACKWARD:
                    self._gradients_ns, self._noted = clock_ns(), _BEFORE_UPDATE
                    model_call.is_awaited = True
                else:
                    ended(None, gradients, None)
                return gradients
            except BaseException as error:
                if model_call is not None:
                    ended(None, None, error)
                hide_this_frame(error)
                raise

        return call

    def around_update(
        self,
        original: Call,
        plain: Call,
        ended: Ended,
        is_being_traced: Callable[[], bool],
        updating: Callable[[Any], None],
    ) -> Call:
        def call(*arguments: Any, **options: Any) -> Any:
            optimizer = None
            try:
                if is_being_traced() or self._noted is not _BEFORE_UPDATE:
                    return plain(*arguments, **options)
                if get_ident() != self._thread:
                    return plain(*arguments, **options)
                updating(arguments[0])
                optimizer, clock_ns = id(arguments[0]), self._clock_ns
                self._update_ns, self._noted = clock_ns(), _IN_UPDATE
                loss = original(*arguments, **options)
                # A device's clock and a listener run more code, which needs the probe's guard.
                has_no_listener = self._detector.listener is None
                needs_no_guard = has_no_listener and self._phases.clock is self._ledger
                if not needs_no_guard or not self.takes_step(optimizer, needs_no_guard):
                    ended(optimizer, loss, None)
                return loss
            except BaseException as error:
                if optimizer is not None:
                    ended(optimizer, None, error)
                hide_this_frame(error)
                raise

        return call

    def _book_micro_batch(self) -> bool:
        if self._noted is not _BEFORE_UPDATE or self._phases.collections:
            return False
        row = self._ledger.open
        row[OTHER] += self._fetch_ns - self._ledger.last_ns
        row[DATA] += self._arrival_ns - self._fetch_ns
        row[FORWARD] += self._backward_ns - self._arrival_ns
        row[BACKWARD] += self._gradients_ns - self._backward_ns
        self._ledger.last_ns = self._gradients_ns
        self._micro_batches += 1
        self._pass.fetches += 1
        self._earlier_samples += self._samples
        self._earlier_tokens += self._tokens or 0
        return True

    def takes_step(self, optimizer: int, needs_no_guard: bool = False) -> bool:
        """Books the step that this update ends."""
        if (
            self._noted is not _IN_UPDATE
            or optimizer != self._optimizer
            or self._phases.collections
        ):
            return False
        ledger, clock_ns = self._ledger, self._clock_ns
        row, began_ns, ended_ns = ledger.open, ledger.last_ns, clock_ns()
        row[OTHER] += self._fetch_ns - began_ns + self._update_ns - self._gradients_ns
        row[DATA] += self._arrival_ns - self._fetch_ns
        row[FORWARD] += self._backward_ns - self._arrival_ns
        row[BACKWARD] += self._gradients_ns - self._backward_ns
        row[OPTIMIZER] += ended_ns - self._update_ns
        ledger.last_ns, self._noted = ended_ns, _BEFORE_FETCH
        samples, tokens = self._samples, self._tokens or 0
        self._pass.fetches += 1
        if self._micro_batches:
            samples, tokens = samples + self._earlier_samples, tokens + self._earlier_tokens
            self._micro_batches = self._earlier_samples = self._earlier_tokens = 0
        if needs_no_guard:
            self._counter.add(1, samples, tokens)
            ledger.close(1, samples, tokens)
        else:
            self._detector.end_step(samples, tokens)
        is_over = ended_ns - began_ns > _SHORT_STEP_NS or ended_ns > self._until_ns
        if self._noted is not _OFF and (
            is_over or not (needs_no_guard or self._phases.clock.books_at_once)
        ):
            self._phases.moved_ns, self._noted = ended_ns, _OFF
        return True

    def leave(self) -> None:
        """Replays the events that were only noted, each at its own time."""
        if self._noted is _OFF or not self._detector.claim_training_thread():
            return
        detector, phases = self._detector, self._phases
        if self._counter.steps == self._steps_at_entry and detector.listener is None:
            self._not_before_ns = phases.moved_ns + _BACK_OFF_NS
        source, size = self._pass, (self._samples, self._tokens)
        phases.moved_ns = max(phases.moved_ns, self._ledger.last_ns)
        noted, self._noted, self.model_call.is_awaited = self._noted, _OFF, True
        if self._micro_batches:
            self._counter.has_new_batch = True
            earlier = self._micro_batches, self._earlier_samples, self._earlier_tokens
            detector.batches.fetched_and_taken(source, *earlier)
        events: dict[Noted, Callable[[], object]] = {
            _IN_FETCH: lambda: detector.fetch_began(source),
            _HAS_BATCH: lambda: detector.fetch_ended(source, size),
            _IN_BACKWARD: detector.backward_began,
            _BEFORE_UPDATE: lambda: detector.backward_ended(succeeded=True),
            _IN_UPDATE: detector.update_began,
        }
        try:
            for (stage, event), at_ns in zip(events.items(), self._stamps(), strict=True):
                if stage.value <= noted.value:
                    phases.now_ns = at_ns.__int__  # This is a clock that has stopped at that time.
                    event()
        finally:
            phases.now_ns = self._clock_ns
        if noted is _IN_FORWARD:
            phases.forward_began(self._model)

    def is_in_a_step(self) -> bool | None:
        """Returns None while it is off."""
        return None if self._noted is _OFF else self._noted is not _BEFORE_FETCH

    def abandon(self) -> None:
        self._noted = _OFF


# The wrappers call these with no guard, so the compiler must be told to pass over them.
UNGUARDED: Final = (
    _no_iterator,
    hide_this_frame,
    FastPath.takes_forward,
    FastPath._book_micro_batch,
    FastPath.takes_step,
    StepCounter.add,
    Ledger.close,
)
