"""The few ways in which a framework's methods are watched."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from gpuwatch import settings
from gpuwatch.probes import guard
from gpuwatch.probes.guard import Arguments, Options, timed
from gpuwatch.records.goals import Goal
from gpuwatch.session.session import Session


def as_pause(session: Session, probe: str, kind: Any, method: str, phase: str) -> None:
    """Gives the whole time of each call to that phase."""
    _wrap(
        kind, method, lambda call: timed(session, probe, call, guard.pause(phase), guard.end_span)
    )


def before(
    session: Session, probe: str, kind: Any, method: str, handler: Callable[..., object]
) -> None:
    """Calls the handler before the method, with the session and the method's own arguments."""

    def began(session: Session, arguments: Arguments, options: Options) -> None:
        handler(session, *arguments, **options)

    _wrap(kind, method, lambda call: timed(session, probe, call, began))


def _wrap(kind: Any, method: str, wrapper_of: Callable[[Any], Any]) -> None:
    """Replaces a method with its wrapper. A static method or a class method stays one."""
    original = inspect.getattr_static(kind, method)
    if isinstance(original, (staticmethod, classmethod)):
        setattr(kind, method, type(original)(wrapper_of(original.__func__)))
    else:
        setattr(kind, method, wrapper_of(getattr(kind, method)))


def set_goal(
    session: Session,
    total_steps: Any,
    steps_done: int,
    epoch: int | None = None,
    epochs: Any = None,
) -> None:
    """Takes both counts from the framework. An unknown total is None, infinite or under 1."""
    total = _known(total_steps)
    last_step = None if total is None else session.counter.steps + max(0, total - steps_done)
    if total is None and (told := settings.total_steps(session.choices.total_steps)):
        total = last_step = told
    session.set_goal(Goal(0, total, last_step, epoch, _known(epochs)))


def _known(count: Any) -> int | None:
    # Trainer gives the largest integer as the epochs of a stream.
    return (
        int(count) if count is not None and math.isfinite(count) and 0 < count < 1 << 53 else None
    )
