"""Looks at a CPU job's tensors as its loss or gradients first stop being finite.

On a GPU that news comes steps later, when the tensors are gone.
"""

import sys
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any, Final, NamedTuple

from gpuwatch.probes.torch import frame_locals
from gpuwatch.probes.torch.known_models import Known, named_weights, weights_of
from gpuwatch.probes.torch.numerics.readings import plain
from gpuwatch.probes.torch.saved_tensors import (
    leaves_of,
    nodes_under,
    saved_by,
    storage_of,
    weight_of,
)
from gpuwatch.records.numerics import Clue, Origin
from gpuwatch.records.structs import clean_text
from gpuwatch.timeline.batch_size import leaves

_MOST_FIELDS: Final = 32


class Found(NamedTuple):
    origin: Origin | None  # None if the batch could not be checked
    clue: Clue
    is_nan: bool = True


class _Layer(NamedTuple):
    """An operator with a weight, and the input that it has saved."""

    module: str | None
    given: Any
    is_first: bool  # No other layer lies between it and the batch.


def of_loss(known: Known, root: Any) -> Found:
    variables = frame_locals.of_frames(frame_locals.callers())
    weights = list(named_weights(known.models(value for _, value in variables)))
    updated = {id(weight) for each in known.optimizers() for weight in weights_of(each)}
    trained = [(name, each) for name, each in weights if id(each) in updated or not updated]
    if spoilt := _last_bad((name, weight) for name, weight in trained if weight.requires_grad):
        return spoilt
    layers, rows = _layers(root, weights)
    before = list(takewhile(lambda layer: not _count_bad(layer.given), layers))
    first_bad = layers[len(before)] if len(before) < len(layers) else None
    module = first_bad.module if first_bad else None
    in_the_pass = Found("loss", Clue(module, before[-1].module if before else None))
    if first_bad is not None and before and not first_bad.is_first:
        return in_the_pass
    batches = list(_batches_among(variables, rows))
    for name, tensor in batches:
        if (bad := _count_bad(tensor)) and not _is_a_mask(tensor):
            clue = Clue(module, None, clean_text(name, 80), bad, tensor.numel())
            return Found("batch", clue, bool(tensor.isnan().any()))
    if first_bad is not None and first_bad.is_first:
        return Found("batch", Clue(module), bool(first_bad.given.isnan().any()))
    return in_the_pass if layers or batches else Found(None, Clue())


def _is_a_mask(tensor: Any) -> bool:
    """Attention is masked by adding 0 or minus infinity."""
    return bool((tensor.isneginf() | (tensor == 0)).all())


def of_gradients(known: Known) -> Clue | None:
    models = known.models(value for _, value in frame_locals.of_frames(frame_locals.callers()))
    found = _last_bad((name, each.grad) for name, each in named_weights(models) if each.is_leaf)
    return found.clue if found else None


def _last_bad(named: Iterable[tuple[str, Any]]) -> Found | None:
    """A backward pass carries bad values from the last layer that has them to all before it."""
    present = [(name, tensor) for name, tensor in named if plain(tensor) is not None]
    bad = [(name, tensor) for name, tensor in present if _count_bad(tensor)]
    if not bad:
        return None
    name, tensor = bad[-1]
    clue = Clue(clean_text(name), bad=len(bad), among=len(present))
    return Found("gradients", clue, bool(plain(tensor).isnan().any()))


def _count_bad(tensor: Any) -> int:
    if (values := plain(tensor)) is None or not values.is_cpu or values.element_size() < 2:
        return 0
    # The sum is far quicker, and takes no memory. It can overflow where no value is bad.
    return 0 if values.sum().isfinite() else values.numel() - int(values.isfinite().sum())


def _layers(root: Any, weights: list[tuple[str, Any]]) -> tuple[list[_Layer], set[int]]:
    """Returns the layers in the order that they ran, and the leading lengths of the tensors.
    It leaves out those whose input cannot be read, as under checkpointing or the compiler."""
    names = {id(weight): clean_text(name) for name, weight in weights}
    of_weights = {storage_of(weight)[0] for _, weight in weights}
    layers, rows = [], set()
    from_layers: set[Any] = set()  # the nodes whose results have been through a layer
    for _, node in reversed(nodes_under([root])):
        saved = [each for each in saved_by(node) if storage_of(each)[0] not in of_weights]
        rows |= {each.shape[0] for each in saved if plain(each) is not None and each.ndim}
        is_first = from_layers.isdisjoint(inner for inner, _ in node.next_functions)
        weight = weight_of(node)
        # A node with one input may only cast or transpose a weight.
        takes_weights = len(node.next_functions) > 1 and leaves_of(node)
        if weight is not None or takes_weights or not is_first:
            from_layers.add(node)
            rows.update(_leading_lengths(node))
        # What it has saved may include its results, such as a norm's mean.
        given = max(saved, key=lambda each: each.numel(), default=None)
        if weight is not None and plain(given) is not None:
            layers.append(_Layer(names.get(id(weight)), given, is_first))
    return layers, rows


def _leading_lengths(node: Any) -> list[int]:
    """Returns those of its results, which a node knows even if it has saved nothing."""
    results = getattr(node, "_input_metadata", ())
    shapes = [each.shape for each in results if not each.is_nested_tensor]
    return [shape[0] for shape in shapes if shape and type(shape[0]) is int]


def _batches_among(variables: list[tuple[str, Any]], rows: set[int]) -> Iterable[tuple[str, Any]]:
    """Yields the tensors that take no gradient, and are as long as the batch."""
    tensor_class = sys.modules["torch"].Tensor
    for name, value in variables:
        is_batch = issubclass(type(value), (tensor_class, list, tuple, Mapping))
        for field, tensor in leaves(value, _MOST_FIELDS) if is_batch else ():
            is_given = plain(tensor) is not None and not tensor.requires_grad
            if is_given and tensor.ndim and tensor.shape[0] in rows:
                yield f"{name}[{field!r}]" if field else name, tensor
