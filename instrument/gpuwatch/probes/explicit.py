"""What `step`, `phase` and `log` do once the script is watched."""

import operator
import sys
from threading import get_ident
from typing import Any

from gpuwatch.notices import say
from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded
from gpuwatch.records.structs import clean_text
from gpuwatch.timeline.scalars import is_at_hand

_MAX_COUNT = 1 << 40
_refused_a_scalar = False


@guarded("gpuwatch.step")
def step(samples: Any, tokens: Any) -> None:
    guard.wake()
    guard.session.detector.step_by_hand(_count("samples", samples), _count("tokens", tokens))


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not is_at_hand(value):
        say(f"step({name}=...) is ignored: reading it would wait for a device or another rank")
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
            if getattr(value, "is_cuda", False) and not _acts_for_training_thread():
                raise ValueError("a tensor on a device is read only on the training thread")
            guard.session.scalars.put(name, value)
        except (TypeError, ValueError, OverflowError) as error:
            if not _refused_a_scalar:  # once, since the names and values may never repeat
                _refused_a_scalar = True
                say(f"log({name}=...) is ignored: {error}")


def _acts_for_training_thread() -> bool:
    """A query from another thread can spoil a CUDA graph. Autograd's runs the script's hooks."""
    if get_ident() == guard.session.detector.thread:
        return True
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)
