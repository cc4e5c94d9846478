"""What `step`, `phase` and `log` do once the script is watched."""

import operator
import sys
from threading import get_ident
from typing import Any

from gpuwatch.notices import say
from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded
from gpuwatch.probes.torch.peers import is_in_backward_pass
from gpuwatch.records.structs import clean_text
from gpuwatch.session.session import Session
from gpuwatch.timeline.device_values import is_at_hand
from gpuwatch.timeline.scalars import Source

_MAX_COUNT = 1 << 40
_LOG = Source("gpuwatch.log")


class _Refusals:
    has_refused_a_scalar = False


@guarded("gpuwatch.step")
def step(session: Session, samples: Any, tokens: Any) -> None:
    guard.wake(session)
    session.detector.step_by_hand(_count("samples", samples), _count("tokens", tokens))


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not is_at_hand(value):
        say(f"step({name}=...) is ignored: reading it would wait for a device or another rank")
        return None
    try:
        whole = isinstance(value, float) and value.is_integer()
        count = int(value) if whole else operator.index(value)
    except TypeError as error:
        if guard.is_the_scripts(error):
            raise
        count = -1
    if 0 <= count < _MAX_COUNT:
        return count
    say(f"step({name}=...) is ignored: it must be a whole number, 0 or more")
    return None


@guarded("gpuwatch.phase")
def phase_began(session: Session, name: object) -> bool:
    is_clean = type(name) is str and name in session.detector.spans.slots
    return session.detector.span_began(str(name) if is_clean else clean_text(name, 40))


@guarded("gpuwatch.phase")
def phase_ended(session: Session) -> None:
    session.detector.span_ended()


@guarded("gpuwatch.log", is_timing=False)
def log(session: Session, scalars: dict[str, Any], source: Source = _LOG) -> None:
    for name, value in scalars.items():
        try:
            _put(session, name, value, source)
        except (TypeError, ValueError, OverflowError) as error:
            if guard.is_the_scripts(error):
                raise
            refusals = session.state(_Refusals)
            # It is said once, since the names and values may never repeat.
            if source is _LOG and not refusals.has_refused_a_scalar:
                refusals.has_refused_a_scalar = True
                say(f"log({name}=...) is ignored: {error}")


def _put(session: Session, name: str, value: Any, source: Source) -> None:
    scalars, torch = session.scalars, sys.modules.get("torch")
    if torch is None or type(value) in (float, int):
        scalars.put(name, value, source)
    elif not isinstance(value, torch.Tensor):
        if not type(value).__module__.startswith("torch"):  # or it is a symbol, such as fx's proxy
            scalars.put(name, value, source)
    elif _has_a_value(torch, value):
        core = torch._C
        has_modes = core._len_torch_dispatch_stack() or core._is_torch_function_mode_enabled()
        if has_modes and type(value) in (torch.Tensor, torch.nn.Parameter):
            # They may count, record or replace each operator, and must not see ours.
            with core.DisableTorchFunction(), core._DisableTorchDispatch():
                _put_tensor(session, name, value, source)
        else:
            _put_tensor(session, name, value, source)


def _put_tensor(session: Session, name: str, tensor: Any, source: Source) -> None:
    if tensor.is_cuda and not _acts_for_training_thread(session):
        raise ValueError("a tensor on a device is read only on the training thread")
    session.scalars.put(name, tensor, source)


def _has_a_value(torch: Any, tensor: Any) -> bool:
    """Whether it can be read. While a model is traced or exported, that would add to the graph.
    Under `vmap` it stands for many values."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    transforms = torch._C._functorch
    while transforms.is_gradtrackingtensor(tensor):
        tensor = transforms.get_unwrapped(tensor)
    if transforms.is_functorch_wrapped_tensor(tensor):
        return False
    return not type(tensor).__module__.startswith("torch._subclasses.")  # fake or functional


def _acts_for_training_thread(session: Session) -> bool:
    """A query from another thread can spoil a CUDA graph. Autograd's runs the script's hooks."""
    if get_ident() == session.detector.thread:
        return True
    return is_in_backward_pass()
