"""The learning rate of each update, which is that of the optimizer's first group."""

from collections.abc import Callable
from typing import Any, Final

from gpuwatch.probes.guard import guarded, uncompiled
from gpuwatch.session.session import Session
from gpuwatch.timeline.scalars import OBSERVED, Source

_NAME: Final = "lr"
_HAS_NO_RATE: Final = (AttributeError, LookupError, TypeError)


class _Latest:
    """The rate that was noted last."""

    source = Source(None, OBSERVED)
    step = 0
    rate = 0.0


@guarded("the learning rate probe", is_timing=False)
def note(session: Session, optimizer: Any) -> None:
    """Is called as an update begins. A rate that is a tensor is left unread."""
    try:
        rate = optimizer.param_groups[0]["lr"]
    except _HAS_NO_RATE:
        return
    if not isinstance(rate, (float, int)):
        return
    latest, step = session.state(_Latest), session.counter.steps + 1
    if latest.source.name != id(optimizer):
        latest.source = Source(id(optimizer), OBSERVED)
    elif step > latest.step + 1 and rate != latest.rate:  # The earlier rate held until now.
        session.scalars.observe(_NAME, latest.rate, step - 1, latest.source)
    latest.step, latest.rate = step, float(rate)
    session.scalars.observe(_NAME, latest.rate, step, latest.source)


def noting_changes(session: Session) -> Callable[[Any], None]:
    """Returns what the fast path calls in place of `note`. A steady rate costs it little."""
    seen: object = None

    @uncompiled
    def updating(optimizer: Any) -> None:
        nonlocal seen
        try:  # This repeats `note`, to save each step a call.
            rate = optimizer.param_groups[0]["lr"]
        except _HAS_NO_RATE:
            return
        if rate is not seen:
            seen = rate
            note(session, optimizer)

    return updating
