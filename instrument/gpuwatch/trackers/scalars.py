"""Records the numbers that the script gives to its loggers, once these have read them."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from threading import get_ident
from typing import Any, Final

from gpuwatch.notices import say
from gpuwatch.probes.guard import Arguments, Options, is_the_scripts, timed
from gpuwatch.session.session import Session
from gpuwatch.timeline.scalars import MAX_NAMES, Source

_ROUNDING: Final = 1e-6  # TensorBoard stores 32 bits.
_LARGEST_STEP: Final = 1 << 63


class _Relayed(dict[int, Mapping[Any, Any]]):
    """By thread, the values that a framework is now handing on to its loggers."""


def record(
    session: Session, source: Source, values: Iterable[tuple[Any, Any]], logged_step: Any = None
) -> None:
    """Records those of the named values that are plain numbers."""
    relayed = session.state(_Relayed).get(get_ident())
    is_whole = isinstance(logged_step, numbers.Integral) and abs(int(logged_step)) < _LARGEST_STEP
    step = int(logged_step) if is_whole else None
    for name, value in values:
        if not isinstance(name, str) or not isinstance(value, (float, int, numbers.Real)):
            continue
        try:
            if not (relayed and _is_echo(name, float(value), relayed)):
                session.scalars.put(name, float(value), source, step)
        except (ValueError, OverflowError) as error:
            if is_the_scripts(error):
                raise
            if isinstance(error, ValueError):
                say(f"only the first {MAX_NAMES:,} names of metrics are recorded")


def _is_echo(name: str, value: float, relayed: Mapping[Any, Any]) -> bool:
    """A framework's loggers get its values under names such as `train/loss` and `eval/loss`, for
    its own `loss` and `eval_loss`."""
    if name in relayed:
        return True
    plain = name.replace("/", "_")
    for its_name, its_value in relayed.items():
        if plain.endswith(str(its_name).replace("/", "_")):
            can_compare = isinstance(its_value, numbers.Real) and math.isfinite(value)
            if not can_compare or math.isclose(value, its_value, rel_tol=_ROUNDING):
                return True
    return False


def begin_relay(session: Session, values: Mapping[Any, Any]) -> None:
    """Says that this thread's loggers are about to get values which a framework's probe records."""
    session.state(_Relayed)[get_ident()] = values


def end_relay(session: Session) -> Mapping[Any, Any]:
    return session.state(_Relayed).pop(get_ident(), {})


def relaying(
    session: Session,
    probe: str,
    original: Callable[..., Any],
    handler: Callable[..., Mapping[Any, Any] | None],
) -> Callable[..., Any]:
    """Wraps the call by which a framework hands its metrics to its loggers. The handler gets the
    session and the call's arguments, and returns those metrics."""

    def began(session: Session, arguments: Arguments, options: Options) -> bool:
        begin_relay(session, dict(handler(session, *arguments, **options) or {}))
        return True

    return timed(session, probe, original, began, lambda session, *_: end_relay(session))
