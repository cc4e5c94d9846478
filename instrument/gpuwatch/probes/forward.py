"""Sees the first call of a model after each backward pass, and calls made without training.

That tells a fetch from the forward pass where there is no loader, and finds validation. Forward
hooks would do the same, but they break compiled graphs, `jit.script` and `torch.save(model)`.
"""

import functools
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded, uncompiled
from gpuwatch.stacks.capture import stack_of

PROBE: Final = "the model probe"
_LOCATE_EVERY_STEPS: Final = 256


@guarded(PROBE)
def install(torch: Any) -> None:
    module_class = torch.nn.Module
    original = module_class.__call__
    is_being_traced, grad_enabled = guard.is_being_traced, torch.is_grad_enabled
    # Doing the two lines of torch's own wrapper here adds no frame to each level of a traceback.
    is_stock = original.__code__.co_names == ("_compiled_call_impl", "_call_impl")

    @functools.wraps(original)
    @uncompiled
    def call(module: Any, /, *arguments: Any, **options: Any) -> Any:
        awaited = not is_being_traced() and guard.session.phases.awaits_forward
        if awaited and _called(module, grad_enabled()):
            try:
                return original(module, *arguments, **options)
            finally:
                _inference_ended()
        if is_stock and module._compiled_call_impl is None:
            return module._call_impl(*arguments, **options)
        return original(module, *arguments, **options)

    module_class.__call__ = call


@guarded(PROBE)
def _called(module: Any, with_grad: bool) -> bool:
    # A loss, a transform or a metric says nothing of what the loop is doing.
    if not getattr(module, "_parameters", None) and not getattr(module, "_modules", None):
        return False
    session = guard.session
    is_inference = session.detector.model_called(id(module), module.training, with_grad)
    phases = session.phases
    is_due = not phases.fed and with_grad and phases.steps % _LOCATE_EVERY_STEPS < 2
    if is_due and not phases.awaits_forward and session.publisher is not None:
        session.publisher.profile.forward_call = stack_of(session.detector.thread)
    return is_inference


@guarded(PROBE)
def _inference_ended() -> None:
    guard.session.phases.inference_ended()
