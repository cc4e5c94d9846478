"""Sees the first call of a model after each backward pass, and calls made without training.

That tells a fetch from the forward pass where there is no loader, and finds validation. In a
sampled step it sees every call. Forward hooks would do the same, but they break compiled graphs,
`jit.script` and `torch.save(model)`.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import Arguments, Options, guarded, uncompiled
from gpuwatch.probes.torch import inputs, model_calls, model_inputs, sampled_step
from gpuwatch.probes.torch.module_times import ModuleTimes
from gpuwatch.probes.torch.sampled_step import SampledStep
from gpuwatch.probes.torch.step_sampler import StepSampler
from gpuwatch.sampling.stacks.capture import stack_of
from gpuwatch.sampling.stacks.sites import note_loop
from gpuwatch.session.session import Session
from gpuwatch.timeline.ledger import ROLLOUT
from gpuwatch.timeline.states import (
    INFERRING,
    ModelCall,
)

PROBE: Final = "the model probe"
_LOCATE_EVERY_STEPS: Final = 256
_TRACE_INSTEAD: Final = "_torchdynamo_inline"

# It is given the module and its arguments. It returns what to call at the end, if anything.
_Began = Callable[[Any, Arguments, Options], Callable[[], object] | None]


class _NotCopied(dict[str, Any]):
    """A function's attributes, of which `functools.wraps` does not see `_TRACE_INSTEAD`. Or the
    compiler would pass over someone else's wrapper around ours too."""

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if name != _TRACE_INSTEAD)

    def keys(self) -> Any:
        return list(self.__iter__())


@guarded(PROBE)
def install(session: Session, torch: Any) -> None:
    original = torch.nn.Module.__call__
    model_call = session.fast_path.model_call
    router = _Router(model_call)
    began = _handler(session, torch, router)
    if original.__code__.co_names == ("_compiled_call_impl", "_call_impl"):
        call = _like_torchs(model_call, began)
    else:
        call = _around(model_call, began, original)
    router.attach(call)
    StepSampler.route_calls = router.route
    inputs.Inputs.follow = router.follow
    StepSampler.observers.append(ModuleTimes)
    call = functools.wraps(original)(uncompiled(call))
    # If the compiler read our flag, it would compile again whenever that changed.
    call.__dict__ = _NotCopied(vars(call), **{_TRACE_INSTEAD: original})
    call.__qualname__ = "Module.__call__"  # Pickle will look for it there.
    torch.nn.Module.__call__ = call


class _Router:
    """Has the wrapper report every call during a sampled step, or while a pass's inputs are
    followed. It swaps the flag that the wrapper closes over, so a usual call checks no more."""

    def __init__(self, model_call: ModelCall) -> None:
        self.step: SampledStep | None = None
        self._usual_flag = model_call
        self._raised_flag = ModelCall()  # The timeline does not know of it, so never lowers it.
        self._flag = CellType()
        self._follows_inputs = False

    def attach(self, call: Any) -> None:
        self._flag = call.__closure__[call.__code__.co_freevars.index("model_call")]

    def route(self, step: SampledStep | None) -> None:
        self.step = step
        self.follow(self._follows_inputs)

    def follow(self, follows_inputs: bool) -> None:
        self._follows_inputs = follows_inputs
        is_usual = self.step is None and not follows_inputs
        self._flag.cell_contents = self._usual_flag if is_usual else self._raised_flag


@guarded(sampled_step.PROBE)
def _entered(
    session: Session, step: SampledStep, module: Any, args: Arguments
) -> Callable[[], object] | None:
    return step.enter(module, args)


@uncompiled
def _both(first: Callable[[], object], second: Callable[[], object] | None) -> Callable[[], object]:
    return first if second is None else functools.partial(_call_both, first, second)


@uncompiled
def _call_both(first: Callable[[], object], second: Callable[[], object]) -> None:
    try:
        first()
    finally:
        second()


def _like_torchs(model_call: ModelCall, began: _Began) -> Callable[..., Any]:
    """Does the two lines of torch's own `__call__` itself, and so adds no frame. A call that is not
    awaited then costs nothing more, and a warning's `stacklevel` finds the same line."""

    # torch's profiler reads the local named `self` from this frame, and crashes if there is none.
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if model_call.is_awaited and (ended := began(self, args, kwargs)):
            try:
                if self._compiled_call_impl is not None:
                    return self._compiled_call_impl(*args, **kwargs)
                return self._call_impl(*args, **kwargs)
            finally:
                ended()
        if self._compiled_call_impl is not None:
            return self._compiled_call_impl(*args, **kwargs)
        if kwargs:
            return self._call_impl(*args, **kwargs)
        return self._call_impl(*args)  # This saves what the first check costs.

    return call


def _around(
    model_call: ModelCall, began: _Began, original: Callable[..., Any]
) -> Callable[..., Any]:
    """Wraps the `__call__` that another library has put in place of torch's."""

    @guard.uncounted
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:  # The profiler needs `self` here too.
        ended = began(self, args, kwargs) if model_call.is_awaited else None
        try:
            return original(self, *args, **kwargs)
        finally:
            if ended is not None:
                ended()

    return call


def _handler(session: Session, torch: Any, router: _Router) -> _Began:
    # Under `torch.jit.trace`, a shape that we read would become part of the graph.
    grad_enabled, is_jit_tracing = torch.is_grad_enabled, torch._C._is_tracing
    takes_forward, is_being_traced = session.fast_path.takes_forward, guard.is_being_traced
    fast_path, model_call = session.fast_path, session.fast_path.model_call
    inference_ended = functools.partial(_inference_ended, session)

    @uncompiled
    def began(module: Any, args: Arguments, kwargs: Options) -> Callable[[], object] | None:
        if is_being_traced():
            return None
        ended: Callable[[], object] | None = None
        parts = module.__dict__
        # A loss, a transform or a metric says nothing of what the loop is doing.
        is_model = parts.get("_modules") or parts.get("_parameters")
        if model_call.is_awaited and is_model:
            with_grad = grad_enabled()
            if with_grad and parts.get("training") and takes_forward(id(module)):
                if fast_path.is_on_gpu:
                    model_inputs.called(session, module, True, args, kwargs, is_quick=True)
                return None  # On the fast path a loader counts the batch, and no step is sampled.
            if not is_jit_tracing() and _called(session, module, with_grad, args, kwargs):
                ended = inference_ended
        # These come last, since in a job that only infers that call may have begun a step.
        if is_model and session.detector.batches.inputs.is_wanted and not is_jit_tracing():
            left = inputs.called(session, module, args, kwargs, sys._getframe(1))
            ended = _both(left, ended) if left else ended
        if router.step is None or (left := _entered(session, router.step, module, args)) is None:
            return ended
        return _both(left, ended)

    return began


@guarded(PROBE)
def _called(
    session: Session, module: Any, with_grad: bool, args: Arguments, kwargs: Options
) -> bool:
    phases = session.phases
    if session.counter.steps < _LOCATE_EVERY_STEPS:  # A job may never run a backward pass.
        session.state(StepSampler).start(session)
    is_inference = model_calls.called(session, module, with_grad, args, kwargs)
    if session.publisher is not None and session.detector.sees_calls():
        trains = with_grad and module.training
        model_inputs.called(session, module, trains, args, kwargs, is_quick=False)
    only_infers = phases.life is INFERRING
    is_due = session.counter.steps % _LOCATE_EVERY_STEPS < 2 and (
        only_infers or not phases.sees_fetches
    )
    is_the_steps = (with_grad or only_infers) and phases.slot != ROLLOUT
    if is_due and is_the_steps and not phases.model_call.is_awaited and session.publisher:
        stack = stack_of(session.detector.thread)
        session.publisher.profile.note_model_call(stack)
        if only_infers:  # No backward pass will show which functions are the loop.
            note_loop(stack)
    return is_inference


@guarded(PROBE)
def _inference_ended(session: Session) -> None:
    session.phases.inference_ended()
