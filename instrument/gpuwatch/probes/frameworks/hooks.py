"""The few ways in which a framework's methods are watched."""

import math
from collections.abc import Callable
from typing import Any

from gpuwatch import settings
from gpuwatch.probes import explicit, guard
from gpuwatch.probes.guard import timed
from gpuwatch.records.goals import Goal
from gpuwatch.timeline.detector import Detector


def as_pause(probe: str, kind: Any, method: str, phase: str) -> None:
    def began(arguments: tuple[Any, ...], options: dict[str, Any]) -> Detector | None:
        detector = guard.session.detector
        return detector if detector.span_began(phase, automatic=True) else None

    def ended(detector: Detector, result: Any, raised: BaseException | None) -> None:
        detector.span_ended()

    setattr(kind, method, timed(probe, getattr(kind, method), began, ended))


def before(probe: str, kind: Any, method: str, handler: Callable[..., object]) -> None:
    """The handler gets the method's own arguments."""

    def began(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        handler(*arguments, **options)

    setattr(kind, method, timed(probe, getattr(kind, method), began, lambda *_: None))


def show_loss(loss: Any) -> None:
    if loss is not None:
        explicit.log({"loss": loss})


def aim(total_steps: Any, steps_done: int, epoch: int | None = None, epochs: Any = None) -> None:
    """Both counts are the framework's. An unknown total is None, infinite or under 1."""
    session = guard.session
    total = _known(total_steps)
    last_step = None if total is None else session.phases.steps + max(0, total - steps_done)
    if total is None and (told := settings.total_steps(session.choices.total_steps)):
        total = last_step = told
    session.aim(Goal(0, total, last_step, epoch, _known(epochs)))


def _known(count: Any) -> int | None:
    # Trainer gives the largest integer as the epochs of a stream.
    return (
        int(count) if count is not None and math.isfinite(count) and 0 < count < 1 << 53 else None
    )
