"""Chooses the few steps that are looked into, and gives each to one observer.

Each observer gets some soon after warm-up, so that a short job has them. After that its steps are
so rare that the time which they add stays within its share, and their gaps are uneven, so that they
do not fall in time with periodic work. An observer may instead ask for its early steps itself.
"""

import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import sub
from typing import Any, ClassVar, Final, Protocol

from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded
from gpuwatch.probes.torch.sampled_step import PROBE, SampledStep, Spoiled
from gpuwatch.session.session import Session

_WARM_UP_STEPS: Final = 3
_EARLY_TURNS: Final = 5
_EARLY_SHARE: Final = 0.02  # of the job's time, for each observer
_LATER_SHARE: Final = 0.0004
_SHORTEST_GAP_NS: Final = 2_000_000_000
_GAP_AS_SHARE_OF_AGE: Final = 0.1
_LONGEST_CHOSEN_GAP_NS: Final = 300_000_000_000
_MOST_STEPS_SKIPPED: Final = 4
# Multiples of this, less their whole part, spread evenly and never repeat.
_GOLDEN_RATIO: Final = 0.6180339887498949
# Our work also cools the caches, so a longer step is put down to us up to this many times over.
_MOST_HIDDEN_COST: Final = 3
# A step to which we add more than both of these is booked as `profiling`, all of it.
_DISTORTING_SHARE: Final = 0.1
_DISTORTING_NS: Final = 2_000_000


class Observer(Protocol):
    """Takes part in sampled steps of its own. All is called on the training thread, or on
    autograd's, behind a guard that turns off `probe` alone."""

    probe: str
    needs_times: bool  # of modules; without them, only a step's `follower` hears of its calls

    def began(self, step: SampledStep) -> None: ...

    def ended(self, step: SampledStep, spoiled: Spoiled | None) -> None:
        """Follows each `began`, also in a child that was forked during the step."""

    def measured(self, step: SampledStep) -> None:
        """The times of a step that was not spoiled are known. On a device that is steps later."""


@dataclass
class _Turns:
    observer: Observer
    taken: int = 0
    due_ns: int = 0


class StepSampler:
    """It listens to the timeline only from when a turn is due until that step has been read."""

    # Each makes an observer. They are added as the probes are installed.
    observers: ClassVar[list[Callable[[Session], Observer]]] = []
    # The forward probe sets this. It is given the step that needs every module's call, or None.
    route_calls: ClassVar[Callable[[SampledStep | None], None] | None] = None

    def __init__(self) -> None:
        self.step: SampledStep | None = None
        self.has_started = False
        self._turns: list[_Turns] = []
        self._unread: deque[tuple[SampledStep, _Turns]] = deque()
        self._hastened: set[Observer] = set()
        self._totals_before = (0, 0, 0)
        self._steps_to_skip = 0
        self._draws = 0
        self._step_began_ns = self._usual_step_ns = self._cpu_before_ns = 0

    def start(self, session: Session) -> None:
        """Starts once the process is a run. It may be called again."""
        if self.has_started or session.publisher is None:
            return
        self.has_started = True
        self._session, self._detector = session, session.detector
        self._turns = [_Turns(make(session)) for make in self.observers]
        self._steps_to_skip = _WARM_UP_STEPS - 1
        session.publisher.listeners.append(lambda _: self._listen_if_due())
        self._listen_if_due()

    def hasten(self, observer: Observer) -> None:
        """Gives it the next step, even during warm-up. It is safe on any thread."""
        self._hastened.add(observer)
        self._listen_if_due()

    def _listen_if_due(self) -> None:
        is_wanted = PROBE not in self._session.off and (self._unread or self._due() is not None)
        if is_wanted and self._detector.listener is None:  # A profiler's capture comes first.
            self._detector.listener = self

    def _due(self) -> _Turns | None:
        now_ns, off = self._detector.now_ns(), self._session.off
        working = [each for each in self._turns if each.observer.probe not in off]
        for each in working:
            if each.observer in self._hastened and each.due_ns != sys.maxsize:
                return each
        due = [each for each in working if each.due_ns <= now_ns]
        return min(due, key=lambda each: each.due_ns, default=None)

    def _uneven(self) -> float:
        """Returns a number from 0 to 1, without drawing on the script's random state."""
        self._draws += 1
        return self._draws * _GOLDEN_RATIO % 1

    def step_ending(self) -> None:
        self._safely(self._end_step)

    def step_ended(self) -> None:
        self._safely(self._between_steps)

    def working(self) -> None:
        if PROBE in self._session.off:
            self._safely(self._between_steps)

    def job_ended(self) -> None:
        self.spoil(Spoiled.INTERRUPTED)
        self._safely(self._read)

    def _safely(self, action: Callable[[], None]) -> None:
        """Other probes call the listener, and must not be turned off in this one's place."""
        _act(self._session, action)
        if PROBE in self._session.off:
            self.spoil(Spoiled.INTERRUPTED)
            self._unread.clear()
            self._stop_listening()

    def _stop_listening(self) -> None:
        if self._detector.listener is self:
            self._detector.listener = None

    def _between_steps(self) -> None:
        self._end_step()
        if self._unread and (last := self._unread[-1][0]).work is None:
            steps, samples, tokens = map(sub, self._totals(), self._totals_before)
            last.work = steps, samples, tokens
        now_ns = self._detector.now_ns()
        if self._step_began_ns:
            self._usual_step_ns = now_ns - self._step_began_ns
        self._read()
        self._step_began_ns = self._detector.now_ns()
        if (turns := self._due()) is None:
            if not self._unread:
                self._step_began_ns = 0
                self._stop_listening()
        elif turns.observer in self._hastened:
            self._hastened.remove(turns.observer)
            self._steps_to_skip = max(0, self._steps_to_skip - 1)
            turns.taken = max(turns.taken, _EARLY_TURNS)
            self._begin_step(turns)
        elif self._steps_to_skip:
            self._steps_to_skip -= 1
        else:
            self._steps_to_skip = int(self._uneven() * _MOST_STEPS_SKIPPED)
            self._begin_step(turns)

    def _totals(self) -> tuple[int, int, int]:
        counter = self._detector.counter
        return counter.steps, counter.samples, counter.tokens

    def _begin_step(self, turns: _Turns) -> None:
        if sys.modules["torch"].autograd._profiler_enabled():  # Our work would be in its trace.
            turns.due_ns = self._detector.now_ns() + _SHORTEST_GAP_NS
            return
        self._detector.fast_path.leave()
        self._cpu_before_ns, self._totals_before = time.thread_time_ns(), self._totals()
        self.step, self._current = (
            SampledStep(self._session, turns.observer.needs_times, self.spoil),
            turns,
        )
        turns.due_ns = sys.maxsize  # until this step's cost is known
        step = self.step
        self._tell(turns, turns.observer.began, step)
        if step.is_timed or step.follower is not None:
            self._route(step)

    def _end_step(self) -> None:
        if self.step is not None:
            self.step.end()
        if (step := self._close(None)) is not None:
            self._unread.append((step, self._current))
            # On a busy machine, our own time holds other programs' turns, which are not our doing.
            added_ns = step.own_ns - step.set_aside_ns
            if step.device is None:  # On a device, autograd's thread does part of our work.
                added_ns = min(added_ns, time.thread_time_ns() - self._cpu_before_ns)
            if added_ns > max(_DISTORTING_NS, _DISTORTING_SHARE * step.length_ns):
                self._detector.is_profiled = True

    def spoil(self, why: Spoiled) -> None:
        """Gives up the step that is being sampled, if there is one."""
        if (step := self._close(why)) is not None:
            self._spoiled = step  # A forked child must not destroy its parent's CUDA events.
            self._plan(self._current, step.own_ns)

    def _close(self, spoiled: Spoiled | None) -> SampledStep | None:
        step, self.step = self.step, None
        if step is not None:
            step.stop()
            step.length_ns = self._detector.now_ns() - self._step_began_ns
            self._route(None)
            self._tell(self._current, self._current.observer.ended, step, spoiled)
        return step

    def _read(self) -> None:
        while self._unread and self._unread[0][0].is_readable():
            step, turns = self._unread.popleft()
            longer_ns = step.length_ns - self._usual_step_ns
            cost_ns = max(step.own_ns, min(longer_ns, _MOST_HIDDEN_COST * step.own_ns))
            began_ns = self._detector.now_ns()
            with step.own_work():
                step.read()
                self._tell(turns, turns.observer.measured, step)
            self._plan(turns, cost_ns + self._detector.now_ns() - began_ns)

    def _plan(self, turns: _Turns, cost_ns: int) -> None:
        turns.taken += 1
        now_ns = self._detector.now_ns()
        gap_ns = cost_ns / _EARLY_SHARE
        if turns.taken >= _EARLY_TURNS:
            chosen_ns = min(_GAP_AS_SHARE_OF_AGE * now_ns, _LONGEST_CHOSEN_GAP_NS)
            gap_ns = max(cost_ns / _LATER_SHARE, chosen_ns, _SHORTEST_GAP_NS)
        turns.due_ns = now_ns + int(gap_ns * (1 + self._uneven() / 2))

    def _route(self, step: SampledStep | None) -> None:
        if StepSampler.route_calls is not None:
            StepSampler.route_calls(step)

    def _tell(self, turns: _Turns, method: Callable[..., None], *arguments: Any) -> None:
        try:
            method(*arguments)
        except Exception as error:  # noqa: BLE001 - the edge
            guard.turn_off(self._session, turns.observer.probe, error)


@guarded(PROBE)
def _act(session: Session, action: Callable[[], None]) -> None:
    action()
