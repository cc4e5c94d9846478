"""Times backward passes, at the one call that `backward` and `autograd.grad` both go through."""

from typing import Any, Final

from gpuwatch.probes import guard, torch_state
from gpuwatch.probes.guard import guarded, timed
from gpuwatch.timeline.detector import Detector

PROBE: Final = "the backward probe"


@guarded(PROBE)
def install(torch: Any) -> None:
    autograd = torch.autograd
    autograd._engine_run_backward = timed(PROBE, autograd._engine_run_backward, _began, _ended)


def _began(arguments: tuple[Any, ...], options: dict[str, Any]) -> Detector | None:
    # `autograd.grad(create_graph=True)` computes a term of the loss, such as a gradient penalty.
    # On a model in eval mode, it is an attack or a saliency map.
    detector = guard.session.detector
    if not options.get("accumulate_grad") and (
        arguments[3] or (detector.has_optimizer and detector.phases.is_probing_model)
    ):
        return None
    if not detector.backward_began():
        return None
    if detector.phases.moved_ns >= torch_state.next_look_ns:
        torch_state.look(arguments[0])
    return detector


def _ended(detector: Detector, gradients: Any, raised: BaseException | None) -> None:
    detector.backward_ended(raised is None)
