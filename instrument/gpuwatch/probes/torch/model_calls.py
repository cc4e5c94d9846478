"""Describes each awaited call of a model to the timeline, and tells one model from another."""

import sys
import weakref
from typing import Any, Final, NamedTuple

from gpuwatch.probes.guard import Arguments, Options
from gpuwatch.probes.torch import setup, torch_state
from gpuwatch.probes.torch.arithmetic import observer as arithmetic
from gpuwatch.probes.torch.known_models import Known, weights_of
from gpuwatch.session import identity
from gpuwatch.session.session import Session
from gpuwatch.timeline.states import (
    INFERRING,
    TRAINING,
    Call,
    Input,
)

_MOST_KEPT: Final = 64


class _Trained(NamedTuple):
    model: "weakref.ref[Any]"
    steps_before: int


class _Models:
    """Holds weak references alone. A weight gets none, since torch refuses to swap one that has."""

    def __init__(self) -> None:
        self.trained: dict[int, _Trained] = {}
        self.last_inferred: weakref.ref[Any] | None = None


def called(
    session: Session, module: Any, with_grad: bool, args: Arguments, kwargs: Options
) -> bool:
    """Returns True if the timeline must hear when the call ends."""
    detector, phases, models = session.detector, session.phases, session.state(_Models)
    if with_grad and ((seen := models.trained.get(id(module))) is None or seen.model() is None):
        _keep(models.trained, id(module), _Trained(weakref.ref(module), session.counter.steps))
    if with_grad and module.training:
        if phases.stage.has_batch or not phases.rollouts.wants_shapes(session.counter.steps):
            detector.calls.forward_called(id(module))
            return False
    elif phases.life is not TRAINING and detector.sees_calls():
        if models.last_inferred is not None and models.last_inferred() is None:
            detector.inferred.came_round()  # The script loads its model anew for each batch.
        models.last_inferred = weakref.ref(module)
    # A batch from a loader is no observation, so its shape does not matter.
    given = () if phases.stage.has_batch else _describe(args or tuple(kwargs.values()))
    is_inference = detector.calls.model_called(Call(id(module), module.training, with_grad, *given))
    # A helper that runs a model for another process, as an actor does, is no job of its own.
    is_a_helper = session.dormant and identity.is_multiprocessing_child()
    if is_inference and phases.life is INFERRING and not is_a_helper:
        torch_state.inference_begins(session, module)
    return is_inference


def _describe(given: Arguments) -> tuple[int | None, Input]:
    """Returns the rows of the first argument, and what kind of input that is."""
    torch = sys.modules["torch"]
    if not given or type(first := given[0]) is not torch.Tensor:
        return None, Input.OTHER
    with torch._C.DisableTorchFunction():  # The script's modes must see nothing of ours.
        if first.is_nested:
            return None, Input.OTHER
        shape, dtype = first.shape, first.dtype
    rows = shape[0] if len(shape) > 1 else 1
    if type(rows) is not int:  # It is being traced.
        return None, Input.OTHER
    if len(shape) > 1 and dtype in (torch.int64, torch.int32):
        return rows, Input.TOKENS
    return rows, Input.ONE_ARRAY if len(given) == 1 else Input.OTHER


def first_update(session: Session, optimizer: Any) -> None:
    """Tells the timeline whether a new optimizer trains any of the weights trained so far."""
    models, known, steps = session.state(_Models), session.state(Known), session.counter.steps
    has_other_weights = False
    if steps and session.phases.life is TRAINING:
        torch = sys.modules["torch"]
        updated = session.detector.trials.trial_of
        others = [each for each in known.optimizers() if id(each) in updated]
        earlier = {id(weight) for each in others for weight in weights_of(each)}
        for trained in list(models.trained.values()):
            if trained.steps_before < steps and (model := trained.model()) is not None:
                earlier.update(map(id, torch.nn.Module.parameters(model)))
        with torch._C.DisableTorchFunction():
            own = [id(weight) for weight in weights_of(optimizer) if weight.requires_grad]
        has_other_weights = bool(own) and earlier.isdisjoint(own)
    known.add_optimizer(optimizer)
    setup.note_optimizer(session, optimizer)
    arithmetic.optimizer_began(session)
    session.detector.trials.first_update(id(optimizer), has_other_weights)


def _keep(latest: dict[int, Any], key: int, value: object) -> None:
    if len(latest) >= _MOST_KEPT:
        latest.pop(next(iter(latest)), None)
    latest[key] = value
