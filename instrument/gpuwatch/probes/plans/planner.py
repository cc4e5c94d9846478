"""Chooses among what a script has declared, and records it. All runs on the training thread."""

import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, Final

from msgspec.structs import replace

from gpuwatch.probes.guard import guarded
from gpuwatch.probes.plans import loops
from gpuwatch.probes.plans.countdown import Countdown, Reach
from gpuwatch.probes.plans.epochs import FEWEST_STEPS, Epoch, Epochs
from gpuwatch.records.goals import BAR, Plan
from gpuwatch.session.session import Session
from gpuwatch.timeline.batch_accounting import Pass

PROBE: Final = "finding the run's length"
_MOST_COUNTDOWNS: Final = 32
_MOST_EPOCHS_ASSUMED: Final = 1000
_EAGER_MOVES: Final = 16
_EAGER_PLANS: Final = 32
_LATER_GAP_NS: Final = 10_000_000_000


class Declared:
    """A bar or a scheduler, which is held weakly."""

    def __init__(self, owner: Any, countdown: Countdown, read: Callable[[Any], float]) -> None:
        self.owner = weakref.ref(owner)
        self.countdown = countdown
        self.read = read  # It gives how far the owner has got.
        self.moves_each_turn = False  # It drives a loop itself, as a bar around a range does.


class Planner:
    def __init__(self) -> None:
        self.epochs = Epochs()
        self._declared: dict[int, Declared] = {}
        self._sent: Plan | None = None
        self._plans = self._not_before_ns = 0

    def find(self, owner: Any) -> Declared | None:
        found = self._declared.get(id(owner))
        return found if found is not None and found.owner() is owner else None

    def add(self, owner: Any, declared: Declared) -> None:
        if len(self._declared) >= _MOST_COUNTDOWNS:
            oldest_part = min(self._declared, key=self._worth_keeping)
            del self._declared[oldest_part]
        self._declared[id(owner)] = declared

    def _worth_keeping(self, key: int) -> tuple[bool, bool]:
        countdown = self._declared[key].countdown
        return countdown.closed_at is None, countdown.is_whole

    def forget(self, owner: Any) -> None:
        self._declared.pop(id(owner), None)

    def moved(self, session: Session, countdown: Countdown, before: float, after: float) -> None:
        is_news = countdown.move(session.counter.steps, before, after)
        if is_news and countdown.moves <= _EAGER_MOVES and self._plans < _EAGER_PLANS:
            self.update(session)

    def update(self, session: Session) -> None:
        now_ns, steps = session.detector.now_ns(), session.counter.steps
        if session.publisher is None or not steps or now_ns < self._not_before_ns:
            return
        plan = self._plan(steps)
        if not _says_the_same(plan, self._sent or Plan(0)):
            self._sent, self._plans = plan, self._plans + 1
            self._not_before_ns = now_ns + _LATER_GAP_NS if self._plans >= _EAGER_PLANS else 0
            session.emit(replace(plan, t_ns=now_ns))

    def _plan(self, steps: int) -> Plan:
        epoch = self.epochs.present(steps)
        plan = Plan(0, epoch.steps, epoch.last_step) if epoch else Plan(0)
        wholes: list[tuple[Countdown, Reach]] = []
        for declared in list(self._declared.values()):
            countdown = declared.countdown
            if (reach := _reach_of(declared, steps, epoch)) is None:
                continue
            if countdown.is_whole and not _is_the_epochs(countdown, reach, epoch):
                wholes.append((countdown, reach))
            elif epoch is None and countdown.source == BAR:
                plan = Plan(0, reach.last_step - countdown.origin.steps, reach.last_step)
        if not wholes:
            return plan
        # A bar says where the loop ends. A scheduler says only where its schedule does.
        countdown, reach = max(wholes, key=lambda each: (each[0].source == BAR, each[1].last_step))
        counts_epochs = epoch is not None and reach.steps_a_unit == epoch.steps
        return replace(
            plan,
            source=countdown.source,
            total_steps=reach.total_steps,
            last_step=reach.last_step,
            epochs=round(countdown.total) if counts_epochs else None,
        )


def _reach_of(declared: Declared, steps: int, epoch: Epoch | None) -> Reach | None:
    countdown, owner = declared.countdown, declared.owner()
    is_over = owner is None or countdown.closed_at is not None
    if is_over and countdown.closed_at != steps:
        return None
    if steps - countdown.origin.steps < FEWEST_STEPS and not declared.moves_each_turn:
        return None  # Until the epoch is known, it cannot be told from one that covers only that.
    reach = None
    if countdown.has_moved:
        reach = countdown.reach(epoch.steps if epoch else None)
    elif not is_over and epoch is not None and _counts_epochs(declared, epoch):
        reach = countdown.reach_at(epoch.steps, declared.read(owner))
    return reach if reach is not None and steps <= reach.last_step else None


def _counts_epochs(declared: Declared, epoch: Epoch) -> bool:
    """Says whether one that has not moved yet will do so after each pass. The first pass must be
    under way, in a single loop. A total that could as well be of steps is left until it moves."""
    countdown = declared.countdown
    is_first_pass = epoch.last_step - epoch.steps == countdown.origin.steps
    is_small = countdown.total <= min(epoch.steps / 2, _MOST_EPOCHS_ASSUMED)
    return is_first_pass and epoch.loops == 1 and (declared.moves_each_turn or is_small)


def _is_the_epochs(countdown: Countdown, reach: Reach, epoch: Epoch | None) -> bool:
    """Says whether it ends with a pass that is in a loop, as a bar that is used again does."""
    if epoch is None or not epoch.loops or countdown.origin.steps < epoch.last_step - epoch.steps:
        return False
    return abs(reach.last_step - epoch.last_step) <= 1 and reach.steps_a_unit != epoch.steps


def _says_the_same(plan: Plan, sent: Plan) -> bool:
    """The viewer takes each epoch to be like the last, so the next one is no news."""
    if plan.epoch_steps and plan.epoch_last_step and sent.epoch_last_step:
        is_in_time = (plan.epoch_last_step - sent.epoch_last_step) % plan.epoch_steps == 0
        return is_in_time and replace(plan, epoch_last_step=sent.epoch_last_step) == sent
    return plan == sent


def is_training_thread(session: Session) -> bool:
    """Before the first step, any thread may turn out to be it."""
    return get_ident() == session.detector.thread or not session.counter.steps


@guarded(PROBE, is_timing=False)
def look(session: Session) -> None:
    session.state(Planner).update(session)


@guarded(PROBE, is_timing=False)
def pass_began(session: Session, source: Pass, loader: Any) -> None:
    if is_training_thread(session):
        planner = session.state(Planner)
        planner.epochs.pass_began(source, loader, session.counter.steps, loops.depth())
        planner.update(session)
