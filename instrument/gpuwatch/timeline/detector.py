"""Takes the probes' events, keeps those of the training thread, and finds the steps in them."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Final, Protocol

from gpuwatch.records.goals import GRAPH, IDLE
from gpuwatch.records.structs import RECOUNT
from gpuwatch.timeline.batch_accounting import BatchAccounting, Pass, Size
from gpuwatch.timeline.calls import Calls
from gpuwatch.timeline.fast_path import FastPath
from gpuwatch.timeline.inferred_batches import InferredBatches
from gpuwatch.timeline.ledger import (
    COMPILE,
    DATA,
    EVAL,
    FIRST_PHASE,
    FORWARD,
    GAP,
    OTHER,
    PROFILING,
    ROLLOUT,
    Ledger,
)
from gpuwatch.timeline.phases import Phases
from gpuwatch.timeline.spans import Spans
from gpuwatch.timeline.states import (
    INFERRING,
    STARTING,
    TRAINING,
    Purpose,
)
from gpuwatch.timeline.step_counter import StepCounter
from gpuwatch.timeline.trials import Trials

_MOST_WARM_UP_PASSES: Final = 20


class StepListener(Protocol):
    """Something that must act between steps, on the training thread."""

    def step_ending(self) -> None:
        """Is called just before the step's row is closed."""

    def step_ended(self) -> None: ...

    def working(self) -> None:
        """Is called now and then within a step."""

    def job_ended(self) -> None: ...


class Detector:
    """Each `…_began` says whether the event counts; only then must its `…_ended` be called.

    An event reaches it only if the fast path did not take it, so each first leaves that path.
    """

    def __init__(
        self,
        collections: deque[int],
        clock_ns: Callable[[], int] = time.perf_counter_ns,
        fast_path: FastPath | None = None,
    ) -> None:
        self.clock_ns = clock_ns  # Records count their time from `began_ns` on this clock.
        self.began_ns = clock_ns()
        self.ledger = Ledger(self.began_ns)
        self.batches = BatchAccounting()
        self.counter = StepCounter(self.batches)
        self.fast_path = fast_path or FastPath()
        self.phases = Phases(
            self.ledger, clock_ns, collections, self.counter, self.fast_path.model_call
        )
        self.spans = Spans(self.ledger)
        self.inferred = InferredBatches(self)
        self.calls = Calls(self)
        self.trials = Trials(self.began_ns)
        self.has_peers = False
        self.in_backward = False
        self.fetching: dict[int, Pass] = {}  # by thread
        self.listener: StepListener | None = None
        self.is_profiled = False  # The step in progress then says nothing of the others' time.
        self._names_its_fetch = False
        self._is_resting = False
        self._first_to_train = threading.Lock()  # Of threads that start at once, only one gets it.
        self._adopt_thread()
        self.fast_path.attach(self)

    def now_ns(self) -> int:
        return self.clock_ns() - self.began_ns

    @property
    def totals(self) -> tuple[int, int | None, int | None]:
        return self.counter.totals

    def present_step(self) -> int:
        """Returns the number of the step under way, or else of the last. Any thread may ask."""
        counter, stage = self.counter, self.phases.stage
        if (is_under_way := self.fast_path.is_in_a_step()) is None:
            has_work = stage.in_forward or (counter.has_new_batch and not counter.has_run_backward)
            is_under_way = has_work or counter.steps_at_backward == counter.steps
        return counter.steps + is_under_way

    def position(self) -> tuple[int, int]:
        """Returns the training thread's slot, and when it last moved. It is safe on any thread."""
        return self.fast_path.position() or (self.phases.slot, self.phases.moved_ns)

    @property
    def is_in_backward(self) -> bool:
        """Unlike `in_backward`, it is true on the fast path too."""
        return self.in_backward or self.fast_path.is_in_backward

    def batch_in_use(self) -> tuple[Pass | None, int]:
        """Returns the pass that the last backward pass took from, and its batch's number from 0."""
        if (source := self.fast_path.pass_in_use()) is not None:
            return source, source.fetches
        return self.batches.last_taken()

    def _adopt_thread(self) -> None:
        self.thread = get_ident()
        self.native_thread = threading.get_native_id()
        self.thread_cpu_clock = time.pthread_getcpuclockid(self.thread)
        self._thread_object = threading.current_thread()

    def claim_training_thread(self) -> bool:
        """Says whether it is. The first thread to train takes over, as does any from a dead one."""
        if self.phases.life is not TRAINING and self._first_to_train.acquire(blocking=False):
            self._adopt_thread()
        elif get_ident() != self.thread:
            if self.in_backward or self._thread_object.is_alive():
                return False
            self._adopt_thread()
        return True

    def _trains(self) -> bool:
        """Whether a backward pass or an update that begins here and now is training."""
        is_usual = self.phases.life is TRAINING and get_ident() == self.thread
        if not (is_usual or self.claim_training_thread()):
            return False
        if self.in_backward or self.thread in self.fetching:
            return False
        if self._is_resting:
            self._stop_resting()
        return self.phases.span != COMPILE and EVAL not in self.spans.open

    def sees_calls(self) -> bool:
        """Whether a call of a model or an environment, here and now, is the loop's own."""
        self.fast_path.leave()
        if get_ident() != self.thread or self.in_backward or self.thread in self.fetching:
            return False
        if self.phases.span == COMPILE:
            return False
        if self._is_resting:
            self._stop_resting()
        return True

    def _current_span(self) -> int | None:
        return self.spans.current(has_trained=self.phases.life is TRAINING)

    def fetch_began(self, source: Pass, with_grad: bool = True) -> bool:
        self.fast_path.leave()
        thread = get_ident()
        if thread in self.fetching:
            return False  # This is a loader inside a dataset, or inside `batches()`.
        if self._is_resting and thread == self.thread:
            self._stop_resting()
        if self.listener is not None:
            self.listener.working()
        source.in_background = thread != self.thread or self.in_backward
        if not source.in_background:
            if self.phases.life is not TRAINING:
                self.inferred.fetch_began(source)
            if self.phases.span == EVAL and source.purpose is Purpose.UNKNOWN:
                source.purpose = Purpose.EVALUATION
            self.phases.fetch_began(source, with_grad)
        self.fetching[thread] = source
        return True

    def fetch_ended(self, source: Pass, size: Size | None, finished: bool = False) -> None:
        if size is not None and self.fast_path.takes_batch(source, size):
            return
        self.fast_path.leave()
        self.fetching.pop(get_ident(), None)
        source.finished = finished
        self.batches.inputs.is_wanted |= finished
        if size is not None:
            self.batches.add(source, size)
        if not source.in_background:
            self.phases.fetch_ended(source, size is not None)
            self.counter.has_new_batch |= size is not None and not source.purpose.is_evaluation

    def backward_began(self) -> bool:
        self.fast_path.leave()
        if not self._trains():
            return False
        if self.phases.rollouts.waiting:
            self.calls.look_for_rollout(next_call=None)
        if self.phases.life is not TRAINING:
            self.inferred.take_back()
        if (mistaken := self.phases.backward_began()) and not self.batches.in_mid_pass:
            mistaken.purpose = Purpose.UNKNOWN
        self.in_backward = self.counter.has_run_backward = True
        self.counter.steps_at_backward = self.counter.steps
        if self.batches.take():
            self.phases.sees_fetches = True
        elif self.batches.has_gone_quiet and not self._names_its_fetch:
            self.phases.sees_fetches = False
        return True

    def backward_ended(self, succeeded: bool, is_functional: bool = False) -> None:
        self.fast_path.leave()
        self.in_backward = False
        self.phases.backward_ended()
        if self.counter.backward_ends_step(succeeded, is_functional):
            self.end_step(*self.batches.end_step())

    def optimizer_made(self, optimizer: int) -> None:
        self.fast_path.leave()
        counter = self.counter
        is_first, counter.has_optimizer = not counter.has_optimizer, True
        self.trials.optimizer_made(optimizer)
        if get_ident() != self.thread:
            return
        counter.updates.optimizer_made(optimizer)
        if self.phases.life is INFERRING:
            return
        self.inferred.take_back()
        if is_first and not counter.is_by_hand and 0 < counter.steps <= _MOST_WARM_UP_PASSES:
            self._recount()  # Those backward passes only warmed up, and were no steps.
            self.batches.inputs.forget()
            self.phases.life, self._first_to_train = STARTING, threading.Lock()
        self.phases.end_startup(STARTING)
        self.phases.set_up_went_on()

    def _recount(self) -> None:
        self.counter.reset()
        self.phases.clock.close(RECOUNT, 0, 0)

    def update_began(self) -> bool:
        self.fast_path.leave()
        counter = self.counter
        if counter.counted_gradients_as_steps and get_ident() == self.thread:
            self.batches.give_back(counter.samples, counter.tokens)
            self._recount()
        counter.has_optimizer = counter.has_updated = True
        if self.in_backward:
            counter.updated_in_backward = True
            return False
        if self.phases.is_updating or not self._trains():
            return False
        if self.phases.life is not TRAINING:
            self.inferred.take_back()
        self.phases.update_began()
        return True

    def updates_are_hidden(self) -> None:
        """This update is the last that is seen, so each backward pass from now on is a step."""
        self.fast_path.leave()
        if self.counter.awaits_update and get_ident() == self.thread:
            self.end_step(*self.batches.end_step())
        self.counter.has_optimizer = False

    def update_ended(self, optimizer: int, succeeded: bool) -> None:
        if succeeded and self.fast_path.takes_step(optimizer):
            return
        self.fast_path.leave()
        row = self.ledger.open
        self.phases.update_ended()
        if succeeded:
            self._count_update(optimizer)
        self.fast_path.enter_if_usual(optimizer, row)

    def _count_update(self, optimizer: int, steps: int = 1) -> None:
        ended = self.counter.steps_ended_by(optimizer)
        is_a_step = ended > 0 or self.counter.is_by_hand
        if is_a_step and self.trials.begins_trial(optimizer, self.counter.steps):
            before = self.counter.steps, self.counter.samples
            self.phases.clock.close_set_up(0, partial(self.trials.announce, *before))
        if ended > 1:
            self.batches.inputs.optimizer_took_over()
        if ended:
            self.end_step(*self.batches.end_step(), steps + ended - 1)
        elif not self.counter.is_by_hand:
            self.counter.steps_at_backward = -1
            self.batches.inputs.another_optimizer_updated()

    def replay_began(self, holds_backward: bool) -> bool:
        """A graph is replayed that holds a backward pass, an update, or both."""
        self.fast_path.leave()
        if self.phases.is_updating or not self._trains():
            return False
        self.spans.open.append(self.spans.slot_of(GRAPH))
        self.phases.span = self._current_span()
        if holds_backward:
            self.backward_began()
            self.phases.clock.move(FORWARD, OTHER)  # The forward pass is in the graph too.
        else:
            self.update_began()
        return True

    def replay_ended(self, optimizer: int | None, steps: int) -> None:
        del self.spans.open[-1:]
        self.phases.span = self._current_span()
        if self.in_backward:
            self.backward_ended(succeeded=optimizer is None)
        else:
            self.phases.update_ended()
        if optimizer is not None:
            self._count_update(optimizer, steps)

    def step_by_hand(self, samples: int | None, tokens: int | None, count: int = 1) -> None:
        self.fast_path.leave()
        if not self.claim_training_thread():
            return
        self._stop_resting()
        self.inferred.take_back()
        phases, counter = self.phases, self.counter
        # If nothing has shown where the first step began, it goes untimed.
        if phases.life is not STARTING:
            phases.go(GAP)
        phases.begin_training()
        phases.sees_fetches |= phases.stage.has_batch  # There may be no backward pass to say so.
        phases.settle()
        if not counter.has_run_backward and not phases.saw_model:  # "Forward" would be a guess.
            phases.clock.move(FORWARD, OTHER)
        found = self.batches.end_step()
        if not counter.is_by_hand and counter.steps:
            # What was detected so far was all part of this first step.
            found = found[0] + counter.samples, found[1] + counter.tokens
            self._recount()
        counter.is_by_hand, counter.has_new_batch = True, False
        self.end_step(*counter.given_or_found(samples, tokens, found), count)

    def end_step(self, samples: int, tokens: int, count: int = 1) -> None:
        if self.listener is not None:
            self.listener.step_ending()
        self.counter.add(count, samples, tokens)
        if self.is_profiled:
            self.is_profiled = False
            for slot in range(FIRST_PHASE, len(self.ledger.open)):
                self.phases.clock.move(slot, PROFILING)
        self.phases.clock.close(count, samples, tokens)
        if self.listener is not None:
            self.listener.step_ended()

    def span_began(self, name: str, automatic: bool = False) -> bool:
        self.fast_path.leave()
        # The backward pass of a compiled model is compiled on autograd's thread.
        if get_ident() != self.thread and not (name == "compile" and self.in_backward):
            return False
        # A dataset that fills its cache with `torch.save` is still a wait for data.
        if automatic and self.thread in self.fetching:
            return False
        if self._is_resting:
            self._stop_resting()
        slot = self.spans.slots.get(name) or self.spans.slot_of(name)
        if self.phases.life is STARTING and slot in (DATA, FORWARD, ROLLOUT):
            self.phases.end_startup()
        if slot == DATA:
            self._names_its_fetch = True
            self.phases.named_fetch_began()
        return self._open_span(slot)

    def waiting_began(self, slot: int, in_backward_pass: bool) -> bool:
        """A wait for peers or for a copy begins. It ends as a span does."""
        self.fast_path.leave()
        # On a GPU, autograd has a thread of its own.
        if get_ident() != self.thread and not (in_backward_pass and self.in_backward):
            return False
        return self.phases.likely_phase(self.phases.slot) != EVAL and self._open_span(slot)

    def _open_span(self, slot: int) -> bool:
        is_alone = not self.spans.open and self.phases.life is TRAINING
        self.spans.open.append(slot)
        self.phases.enter_span(slot if is_alone else self._current_span())
        return True

    def span_ended(self) -> None:
        del self.spans.open[-1:]
        self.phases.enter_span(self._current_span() if self.spans.open else None)

    def rest(self) -> None:
        """Nothing trains from now until the next event, and that time belongs to no step."""
        if get_ident() == self.thread and not self._is_resting and not self.phases.is_starting:
            self.inferred.end_batch()
            self.spans.open.clear()
            self.span_began(IDLE)
            self.phases.settle(final=True)
            self._is_resting = True

    def _stop_resting(self) -> None:
        if self._is_resting:
            self._is_resting = False
            self.span_ended()
            self.phases.clock.close(0, 0, 0)

    def recover(self) -> None:
        """Forgets what has begun. A probe has failed, and will never report its end."""
        if get_ident() == self.thread:
            self.fast_path.abandon()
            self.fetching.pop(self.thread, None)
            self.in_backward = False
            self.spans.open.clear()
            self.phases.recover()

    def finish(self) -> None:
        self.fast_path.leave()
        self.inferred.job_ended()
        if self.listener is not None:
            self.listener.job_ended()
        self.phases.go(GAP)
        self.phases.settle(final=True)
        if not self.counter.is_by_hand:
            self.batches.settle_skips()
            self.batches.count_last_calls()
            self.counter.add(0, *self.batches.drain())  # No update followed these micro-batches.
