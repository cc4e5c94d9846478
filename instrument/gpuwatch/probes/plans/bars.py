"""Follows tqdm's bars. Every kind of them, a notebook's too, derives from the one class here."""

import math
from operator import attrgetter
from typing import Any

from gpuwatch.probes import guard
from gpuwatch.probes.frameworks.hooks import before
from gpuwatch.probes.guard import guarded, timed
from gpuwatch.probes.plans import loops
from gpuwatch.probes.plans.countdown import Countdown
from gpuwatch.probes.plans.planner import PROBE, Declared, Planner, is_training_thread
from gpuwatch.records.goals import BAR
from gpuwatch.session.session import Session


@guarded(PROBE)
def install(session: Session, module: Any) -> None:
    bar = module.tqdm
    bar.__init__ = timed(session, PROBE, bar.__init__, guard.first_argument, _made)
    before(session, PROBE, bar, "update", _updated)
    before(session, PROBE, bar, "reset", _reset)
    before(session, PROBE, bar, "close", _closed)


def _number(value: Any) -> float | None:
    """A tensor is none, since reading one could wait for a device."""
    is_number = type(value) in (int, float) or type(value).__module__ == "numpy"
    return float(value) if is_number and math.isfinite(value) else None


def _made(session: Session, bar: Any, result: None, raised: BaseException | None) -> None:
    if raised is None and not bar.disable and is_training_thread(session):
        _follow(session, bar, _number(bar.n), _number(bar.total))


def _follow(session: Session, bar: Any, done: float | None, total: float | None) -> None:
    if done is not None and total:
        countdown = Countdown(BAR, session.counter.steps, done, total, is_whole=not loops.depth())
        declared = Declared(bar, countdown, attrgetter("n"))
        declared.moves_each_turn = bar.iterable is not None
        session.state(Planner).add(bar, declared)


def _updated(session: Session, bar: Any, n: Any = 1) -> None:
    """A bar that drives its loop calls this too, whenever it is due to be drawn."""
    planner = session.state(Planner)
    if (declared := planner.find(bar)) is None or not is_training_thread(session):
        return
    done, more, total = _number(bar.n), _number(n), _number(bar.total)
    if done is None or more is None or not total:
        planner.forget(bar)
        return
    declared.countdown.total = total
    planner.moved(session, declared.countdown, done, done + more)


def _reset(session: Session, bar: Any, total: Any = None) -> None:
    session.state(Planner).forget(bar)
    if not bar.disable and is_training_thread(session):
        _follow(session, bar, 0, _number(bar.total if total is None else total))


def _closed(session: Session, bar: Any) -> None:
    planner = session.state(Planner)
    if (declared := planner.find(bar)) is not None and declared.countdown.closed_at is None:
        declared.countdown.closed_at = session.counter.steps
