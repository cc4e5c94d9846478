"""Follows torch's learning-rate schedulers, of which some are told how long the run will be."""

import functools
from operator import attrgetter
from types import FunctionType
from typing import Any, Final

from gpuwatch.probes import guard, settings_log
from gpuwatch.probes.frameworks.hooks import before
from gpuwatch.probes.guard import guarded, timed
from gpuwatch.probes.plans import loops
from gpuwatch.probes.plans.countdown import Countdown
from gpuwatch.probes.plans.planner import PROBE, Declared, Planner, is_training_thread
from gpuwatch.records.goals import SCHEDULER
from gpuwatch.session.session import Session

_TOTALS: Final = {
    "OneCycleLR": "total_steps",
    "CosineAnnealingLR": "T_max",
    "PolynomialLR": "total_iters",
}
_TOTAL_IN_A_FUNCTION: Final = "num_training_steps"  # transformers and diffusers both call it this


@guarded(PROBE)
def install(session: Session, torch: Any) -> None:
    module = torch.optim.lr_scheduler
    base, sequence = module.LRScheduler, module.SequentialLR
    for kind in (base, sequence):
        kind.__init__ = timed(session, PROBE, kind.__init__, guard.first_argument, _made)
        before(session, PROBE, kind, "step", _stepped)


def _made(session: Session, scheduler: Any, result: None, raised: BaseException | None) -> None:
    if raised is not None or not is_training_thread(session):
        return
    planner, total = session.state(Planner), _total_of(scheduler)
    for part in vars(scheduler).get("_schedulers", ()):
        planner.forget(part)
    settings = {"scheduler": type(scheduler).__name__, "scheduler's length": total}
    settings_log.note(session, "optimizer", settings, at_once=False)
    if total is not None and type(done := scheduler.last_epoch) is int:
        countdown = Countdown(SCHEDULER, session.counter.steps, done, total, not loops.depth())
        planner.add(scheduler, Declared(scheduler, countdown, attrgetter("last_epoch")))


def _total_of(scheduler: Any) -> int | None:
    """Returns how often it means to be stepped. One that warms up or restarts does not say."""
    name, held = type(scheduler).__name__, vars(scheduler)
    if name == "SequentialLR":
        last = _total_of(held["_schedulers"][-1])
        return None if last is None else last + int(max(held["_milestones"], default=0))
    if name == "LambdaLR":
        total = _held_by(held["lr_lambdas"][0]).get(_TOTAL_IN_A_FUNCTION)
    elif name == "LinearLR":
        total = held["total_iters"] if held["end_factor"] < held["start_factor"] else None
    else:
        total = held.get(_TOTALS.get(name, ""))
    return int(total) if isinstance(total, (int, float)) and 0 < total < 1 << 53 else None


def _held_by(function: Any) -> dict[str, Any]:
    if type(function) is functools.partial:
        return function.keywords
    if type(function) is not FunctionType:
        return {}
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cell = cells.get(_TOTAL_IN_A_FUNCTION)
    return {} if cell is None else {_TOTAL_IN_A_FUNCTION: cell.cell_contents}


def _stepped(session: Session, scheduler: Any, epoch: Any = None) -> None:
    planner = session.state(Planner)
    if (declared := planner.find(scheduler)) is not None and is_training_thread(session):
        done = scheduler.last_epoch
        after = done + 1 if epoch is None else epoch
        if isinstance(after, (int, float)):
            planner.moved(session, declared.countdown, done, after)
