"""Estimates the memory that a whole step would have taken, from the part that ran before it failed.

It errs on the high side, since the batch size that is advised from it has to fit.
"""

import sys
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

from gpuwatch.probes.torch.known_models import weights_of
from gpuwatch.probes.torch.saved_tensors import storage_of
from gpuwatch.records.memory import Shape, size_of

# A backward pass holds the gradients of its largest activation and of the one before, and a loss
# makes a copy or two of the model's output.
_COPIES_OF_THE_LARGEST: Final = 3
# The first few layers alone do not show what is made between layers.
_FEWEST_LAYERS: Final = 4
_UNSEEN_RATIO: Final = 3


class ToCome(NamedTuple):
    gradients: int
    optimizer: int
    update: int


def to_come(optimizers: list[Any], models_weights: Iterable[Any], device: Any) -> ToCome:
    """Returns the bytes that the first backward pass and update have yet to allocate."""
    gradients = optimizer_bytes = update = 0
    counted = set()
    for optimizer in optimizers:
        states, trained = _states_of(optimizer), 0
        for weight in weights_of(optimizer):
            if weight.requires_grad and weight.device == device:
                trained += (size := _bytes_of(weight))
                optimizer_bytes += (
                    0 if vars(optimizer).get("state", {}).get(weight) else states * size
                )
        # Unless it is fused, an update works on a copy of all the weights at once.
        is_fused = vars(optimizer).get("defaults", {}).get("fused")
        update = max(update, 0 if is_fused or states < 2 else trained)
    for weight in (*models_weights, *(w for each in optimizers for w in weights_of(each))):
        is_awaited = weight.requires_grad and weight.is_leaf and weight.grad is None
        if is_awaited and weight.device == device and id(weight) not in counted:
            counted.add(id(weight))
            gradients += _bytes_of(weight)
    return ToCome(gradients, optimizer_bytes, update)


def _bytes_of(weight: Any) -> int:
    local = vars(weight).get("_local_tensor", weight)
    return int(local.numel() * local.element_size())


def _states_of(optimizer: Any) -> int:
    """Returns how many tensors it keeps for each weight. An unknown kind counts as Adam."""
    settings = vars(optimizer).get("defaults", {})
    if isinstance(optimizer, sys.modules["torch"].optim.SGD):
        return int(bool(settings.get("momentum")))
    return 2 + bool(settings.get("amsgrad"))


def of_the_batch(
    used_bytes: int, largest_bytes: int, layers: list[Any], reached: set[int] | None, shape: Shape
) -> int:
    """Scales up what the forward pass has taken so far, by the widths of the layers still to run.
    `reached` has the storages of the weights that it has used, and is None once it is over."""
    widths = _widths(layers)
    done = [True] * len(layers) if reached is None else _have_run(layers, reached)
    done_width = sum(width for width, is_done in zip(widths, done, strict=True) if is_done)
    left = [width for width, is_done in zip(widths, done, strict=True) if not is_done]
    if not left:
        return used_bytes + _COPIES_OF_THE_LARGEST * largest_bytes
    per_width = used_bytes / (done_width or left[0])
    whole = used_bytes + per_width * sum(left)
    if sum(done) < _FEWEST_LAYERS < len(layers):
        whole *= _UNSEEN_RATIO
    largest = max(largest_bytes, per_width * max(left) / 2)
    # Checkpointed layers keep little, so what they took says nothing of the size of the output.
    if not done[-1] and (logits := _logits_bytes(layers, shape)) > largest:
        whole, largest = max(whole, used_bytes + logits), logits
    return int(whole + _COPIES_OF_THE_LARGEST * largest)


def _logits_bytes(layers: list[Any], shape: Shape) -> int:
    """Returns the size of a language model's output as 32-bit floats, and 0 for any other model."""
    first, last = layers[0], layers[-1]
    if not isinstance(first, sys.modules["torch"].nn.Embedding):
        return 0
    words = int(_weight(first).shape[0])
    return 4 * words * size_of(shape) if _weight(last).shape[0] == words else 0


def _have_run(layers: list[Any], reached: set[int]) -> list[bool]:
    seen = [
        storage_of(_weight(layer))[0] in reached and not is_tied
        for layer, is_tied in zip(layers, _tied(layers), strict=True)
    ]
    # A frozen weight may leave no trace in the graph, so it goes by the layers that follow it.
    last = max((at for at, is_seen in enumerate(seen) if is_seen), default=0)
    return [
        seen[at] or (at < last and not _weight(layer).requires_grad)
        for at, layer in enumerate(layers)
    ]


def layers_among(modules: Iterable[Any], device: Any) -> list[Any]:
    """Returns the modules that multiply by a matrix on that device, or look one up."""
    layers = (module for module in modules if _weight(module) is not None)
    return [layer for layer in layers if _weight(layer).device == device]


def _weight(module: Any) -> Any:
    weights = (weight for _, weight in vars(module)["_parameters"].items() if weight is not None)
    return next((weight for weight in weights if weight.ndim > 1), None)


def _widths(layers: list[Any]) -> list[int]:
    """A convolutional network's images shrink as its layers widen, so those count alike."""
    convolutions = sum(_weight(layer).ndim > 2 for layer in layers)
    return [1 if 2 * convolutions > len(layers) else _width(layer) for layer in layers]


def _width(layer: Any) -> int:
    rows, columns, *_ = _weight(layer).shape
    return int(columns if isinstance(layer, sys.modules["torch"].nn.Embedding) else rows + columns)


def _tied(layers: list[Any]) -> list[bool]:
    """A language model's last layer often has the weight of its first."""
    ids = [id(_weight(layer)) for layer in layers]
    first = {key: at for at, key in reversed(list(enumerate(ids)))}
    return [first[key] != at for at, key in enumerate(ids)]
