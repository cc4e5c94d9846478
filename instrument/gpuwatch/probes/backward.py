"""Times backward passes, at the one call that `backward` and `autograd.grad` both go through."""

import functools
from typing import Any, Final

from gpuwatch.probes import guard, torch_state
from gpuwatch.probes.guard import guarded, uncompiled

PROBE: Final = "the backward probe"


@guarded(PROBE)
def install(torch: Any) -> None:
    original = torch.autograd._engine_run_backward

    @functools.wraps(original)
    @uncompiled
    def run_backward(roots: Any, *arguments: Any, **options: Any) -> Any:
        if guard.is_being_traced() or not _began(roots, arguments, options):
            return original(roots, *arguments, **options)
        succeeded = False
        try:
            gradients = original(roots, *arguments, **options)
            succeeded = True
        finally:
            _ended(succeeded)
        return gradients

    torch.autograd._engine_run_backward = run_backward


@guarded(PROBE)
def _began(roots: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    # `autograd.grad(create_graph=True)` computes a term of the loss, such as a gradient penalty.
    if not options.get("accumulate_grad") and arguments[2]:
        return False
    if not guard.session.detector.backward_began():
        return False
    guard.wake()
    torch_state.look(roots)
    return True


@guarded(PROBE)
def _ended(succeeded: bool) -> None:
    guard.session.detector.backward_ended(succeeded)
