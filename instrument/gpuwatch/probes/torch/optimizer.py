"""Times `step` of every optimizer class.

Not with torch's global hooks: an exception skips the second of them, and under `torch.compile` they
either go silent or break the graph anew.
"""

import builtins
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from threading import get_ident
from types import FunctionType, SimpleNamespace
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import Arguments, Options, guarded, opaque, timed, uncompiled
from gpuwatch.probes.torch import graphs, learning_rate, model_calls
from gpuwatch.probes.torch.known_models import Known
from gpuwatch.probes.torch.memory import gauge
from gpuwatch.probes.torch.numerics import probe as numerics
from gpuwatch.sampling.stacks.capture import stack_of
from gpuwatch.sampling.stacks.sites import UNCOUNTED
from gpuwatch.session.session import Session
from gpuwatch.timeline.states import (
    TRAINING,
)

PROBE: Final = "the optimizer probe"

_timed_steps: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


@guarded(PROBE)
def install(session: Session, torch: Any) -> None:
    base = torch.optim.Optimizer
    original_patch = base._patch_step_function

    # torch calls this for each new optimizer, and wraps its class's `step` the first time.
    @functools.wraps(original_patch)
    @uncompiled
    def patch_step_function(self: Any) -> None:
        original_patch(self)
        if not guard.is_being_traced():
            _made(session, self)

    base._patch_step_function = patch_step_function
    for kind in _subclasses(base):
        if getattr(vars(kind).get("step"), "hooked", False):
            _wrap_step(session, kind)
            session.counter.has_optimizer = True
            _wrap_scheduled_steps(session, kind)


def _wrap_scheduled_steps(session: Session, kind: type) -> None:
    """A scheduler made before watch() gave its optimizer a `step` that bypasses the class's."""
    for optimizer in gc.get_referrers(kind, *_subclasses(kind)):
        if issubclass(type(optimizer), kind) and "step" in vars(optimizer):
            optimizer.step = _portable(session, optimizer.step, key=id(optimizer))


def _subclasses(base: Any) -> Iterator[Any]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


@guarded(PROBE)
def _made(session: Session, optimizer: Any) -> None:
    _wrap_step(session, type(optimizer))
    # One that already has its weights is being unpickled, maybe only to check a checkpoint.
    if not vars(optimizer).get("param_groups"):
        guard.wake(session)
    session.detector.optimizer_made(id(optimizer))
    session.state(Known).add_optimizer(optimizer)
    numerics.optimizer_made(session, id(optimizer))


def _wrap_step(session: Session, kind: Any) -> None:
    step = kind.step
    if step in _timed_steps:
        return
    if kind.__module__.startswith("torch.optim."):  # its `step` breaks a compiled graph anyway
        kind.step = opaque(timed_update(session, step))
    else:
        has_been_pickled = getattr(step, "__code__", None) == _HANDING_ON
        kind.step = _portable(session, step.__wrapped__ if has_been_pickled else step)
    _timed_steps.add(kind.step)


class _StepTarget:
    """What a portable `step` calls. In a pickle, that is the `step` that it replaced."""

    def __init__(self, original: Callable[..., Any], call: Callable[..., Any]) -> None:
        self.call = call
        self._original = original

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {"call": self._original}


def _handing_on_to(target: _StepTarget | None) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return target.call(*args, **kwargs)  # type: ignore[union-attr]
        except BaseException as error:  # the script's traceback is the same as without this frame
            BaseException.with_traceback(error, getattr(error.__traceback__, "tb_next", None))
            raise

    return wrapper


_HANDING_ON: Final = _handing_on_to(None).__code__.replace(co_filename=f"<{UNCOUNTED}>")


def _portable(
    session: Session, original: Callable[..., Any], key: int | None = None
) -> Callable[..., Any]:
    """cloudpickle and dill send a class of the script's own with each method's code, globals and
    closure. This function has no globals of ours, and its pickle holds nothing of gpuwatch."""
    closure = _handing_on_to(
        _StepTarget(original, timed_update(session, original, key))
    ).__closure__
    names = {"__name__": original.__module__, "__builtins__": builtins}
    step = FunctionType(_HANDING_ON, names, closure=closure)
    return functools.wraps(original)(uncompiled(step))


@guarded(PROBE)
def _compiled_into_a_graph(session: Session) -> None:
    """Notes that no probe sees this update from now on. A break in the graph would be slow."""
    session.detector.updates_are_hidden()
    session.turn_off(
        "seeing updates",
        "the optimizer is compiled whole, so each backward pass counts as a step;"
        " with accumulation, call gpuwatch.step()",
    )


def timed_update(
    session: Session, original: Callable[..., Any], key: int | None = None
) -> Callable[..., Any]:
    """Wraps a `step`. One that is not given its optimizer as an argument needs that one's `key`."""

    def began(session: Session, arguments: Arguments, options: Options) -> int | None:
        guard.wake(session)
        if session.phases.life is not TRAINING and _only_fills_its_state():
            return None
        optimizer = key or id(arguments[0])
        if session.detector.update_began():
            if not key and optimizer not in session.detector.trials.trial_of:
                model_calls.first_update(session, arguments[0])
            gauge.update_begins(session)
            if not key:
                learning_rate.note(session, arguments[0])
            return optimizer
        if (graph := graphs.being_captured(session)) is not None:
            graph.note_update(optimizer)
        return None

    @uncompiled
    def traced() -> None:
        _compiled_into_a_graph(session)

    # The compiler calls such a function once, as it traces, and leaves it out of the graph.
    traced._dynamo_marked_constant = True  # type: ignore[attr-defined]
    plain = timed(session, PROBE, original, began, _ended, traced)
    if key:
        return plain
    ended = functools.partial(guarded(PROBE)(_ended), session)
    updating = learning_rate.noting_changes(session)
    call = session.fast_path.around_update(original, plain, ended, guard.is_being_traced, updating)
    return guard.in_place_of(original)(call)


def _only_fills_its_state() -> bool:
    """Before it loads a checkpoint, `torch.distributed.checkpoint` steps with no gradients."""
    return any(code.co_name == "_init_optim_state" for code, _ in stack_of(get_ident()))


def _ended(session: Session, optimizer: int, loss: Any, raised: BaseException | None) -> None:
    steps = session.counter.steps
    session.detector.update_ended(optimizer, raised is None)
    if raised is None:
        numerics.update_ended(session, optimizer, session.counter.steps > steps)
        gauge.update_ended(session)
