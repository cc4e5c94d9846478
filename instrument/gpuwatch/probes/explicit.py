"""What `step`, `phase` and `log` do once the script is watched."""

import operator
from typing import Any

from gpuwatch.notices import say
from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded
from gpuwatch.records.structs import clean_text

_MAX_COUNT = 1 << 40
_refused_a_scalar = False


@guarded("gpuwatch.step")
def step(samples: Any, tokens: Any) -> None:
    guard.wake()
    guard.session.detector.step_by_hand(_count("samples", samples), _count("tokens", tokens))


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not getattr(value, "is_cpu", True):
        say(f"step({name}=...) is ignored: reading a tensor on a device would wait for the device")
        return None
    try:
        whole = isinstance(value, float) and value.is_integer()
        count = int(value) if whole else operator.index(value)
    except TypeError:
        count = -1
    if 0 <= count < _MAX_COUNT:
        return count
    say(f"step({name}=...) is ignored: it must be a whole number, 0 or more")
    return None


@guarded("gpuwatch.phase")
def phase_began(name: object) -> bool:
    return guard.session.detector.span_began(clean_text(name, 40))


@guarded("gpuwatch.phase")
def phase_ended() -> None:
    guard.session.detector.span_ended()


@guarded("gpuwatch.log")
def log(scalars: dict[str, Any]) -> None:
    global _refused_a_scalar
    for name, value in scalars.items():
        try:
            guard.session.scalars.put(name, value)
        except (TypeError, ValueError, OverflowError) as error:
            if not _refused_a_scalar:  # once, since the names and values may never repeat
                _refused_a_scalar = True
                say(f"log({name}=...) is ignored: {error}")
