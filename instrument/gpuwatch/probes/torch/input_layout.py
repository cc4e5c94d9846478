"""Works out which dimension of a model's input counts samples, from the layers that it reaches.

It reads shapes and types alone, and keeps no tensor or module.
"""

import sys
from collections import Counter
from enum import Enum, auto
from typing import Any, Final, NamedTuple

from gpuwatch.probes.guard import Arguments, Options
from gpuwatch.records.counting import GRAPH_NODES, UNCLEAR_SHAPE
from gpuwatch.timeline.batch_size import leaves

Shape = tuple[int, ...]

_MOST_ARGUMENTS: Final = 32
# A smaller square beside the input may be a hidden state that is as wide as the batch is long.
_FEWEST_NODES: Final = 1025
_MARKS_OF_PADDING: Final = ("mask", "length")
_NORMS_OF_TRANSFORMERS: Final = ("LayerNorm", "RMSNorm")


class Kind(Enum):
    EMBEDDING = auto()
    TIME_FIRST = auto()  # a recurrent or attention layer
    BATCH_FIRST = auto()  # the same
    UNBATCHED = auto()  # a convolution of one sample
    OTHER = auto()


class Layer(NamedTuple):
    """One call of a layer."""

    module: int
    kind: Kind
    shape: Shape


class GivenInput(NamedTuple):
    """What an outermost call was given, and what its model is made of."""

    shape: Shape  # of its main tensor, and empty if it has none
    is_integer: bool
    is_derived: bool  # It takes gradients.
    follows_a_model: bool  # Any of the call's tensors does.
    is_named_as_tokens: bool
    may_be_padded: bool
    is_graph: bool
    has_time_first_layers: bool
    is_built_for_text: bool


class Layout(NamedTuple):
    # The dimensions that count samples. There are none if the input is one sample, and two while
    # they have been of one length, so that nothing has told them apart.
    axes: tuple[int, ...]
    has_tokens: bool
    follows_a_model: bool


def main_tensor(arguments: Arguments, options: Options) -> Any:
    """Returns the token ids, or else the first tensor with a dimension, or None."""
    tensor_class = sys.modules["torch"].Tensor
    if arguments and type(arguments[0]) is tensor_class and arguments[0].ndim:
        return arguments[0]
    if isinstance(ids := options.get("input_ids"), tensor_class):
        return ids
    found = {name: value for name, value in reversed(tensors_of(arguments, options)) if value.ndim}
    if "input_ids" in found:
        return found["input_ids"]
    return next((value for _, value in tensors_of(arguments, options) if value.ndim), None)


def tensors_of(arguments: Arguments, options: Options) -> list[tuple[str, Any]]:
    tensor_class = sys.modules["torch"].Tensor
    found = leaves((*arguments, options), _MOST_ARGUMENTS)
    return [(name, value) for name, value in found if issubclass(type(value), tensor_class)]


def shape_of(tensor: Any) -> Shape:
    # To compare the lengths of a tensor that is being traced would constrain its graph.
    has_none = tensor is None or tensor.is_nested or tensor._has_symbolic_sizes_strides
    return () if has_none else tuple(tensor.shape)


def unwrapped(model: Any) -> Any:
    """Returns the model that `torch.compile` was given, or else the model itself."""
    return dict(vars(model)["_modules"].items()).get("_orig_mod", model)


def layer_of(module: Any, arguments: Arguments, options: Options) -> Layer | None:
    """Describes the call, if the module does work of its own."""
    nn, parts = sys.modules["torch"].nn, vars(module)
    is_sequential = _takes_sequences(module)
    if not is_sequential and (parts["_modules"] or not parts["_parameters"]):
        return None
    if arguments and isinstance(arguments[0], nn.utils.rnn.PackedSequence):
        return _packed(module, arguments[0])
    if not (shape := shape_of(main_tensor(arguments, options))):
        return None
    kind = Kind.OTHER
    if is_sequential:
        kind = Kind.BATCH_FIRST if parts.get("batch_first") else Kind.TIME_FIRST
    elif isinstance(module, nn.Embedding):
        kind = Kind.EMBEDDING
    elif isinstance(module, nn.modules.conv._ConvNd) and len(shape) == len(module.kernel_size) + 1:
        kind = Kind.UNBATCHED
    return Layer(id(module), kind, shape)


def _takes_sequences(module: Any) -> bool:
    nn = sys.modules["torch"].nn
    return isinstance(module, (nn.RNNBase, nn.MultiheadAttention))


def _packed(module: Any, sequences: Any) -> Layer | None:
    """Its order of sequences shows their number. If they came sorted, no shape does."""
    if sequences.sorted_indices is None:
        return Layer(id(module), Kind.TIME_FIRST, (len(sequences.batch_sizes), 0, 0))
    return Layer(id(module), Kind.BATCH_FIRST, (len(sequences.sorted_indices), 0, 0))


def input_of(model: Any, arguments: Arguments, options: Options) -> GivenInput:
    torch, main = sys.modules["torch"], main_tensor(arguments, options)
    shape, parts = shape_of(main), list(torch.nn.Module.modules(model))
    # Under `vmap` a tensor hides its batch, and a packed sequence has none to show.
    is_packed = bool(arguments) and isinstance(arguments[0], torch.nn.utils.rnn.PackedSequence)
    levels = torch._C._functorch.get_interpreter_stack() or ()
    if is_packed or any(level.key().name == "Vmap" for level in levels):
        shape = ()
    by_name = dict(zip(_parameter_names(model), arguments, strict=False)) | options
    named = tensors_of((), by_name) + tensors_of(arguments, {})
    names = {type(part).__name__ for part in parts}
    sequential = [part for part in parts if _takes_sequences(part)]
    is_for_sequences = bool(sequential) or any(n.endswith(_NORMS_OF_TRANSFORMERS) for n in names)
    return GivenInput(
        shape,
        is_integer=bool(shape) and main.dtype in (torch.int32, torch.int64),
        is_derived=bool(shape) and main.requires_grad,
        follows_a_model=any(value.requires_grad for _, value in named),
        is_named_as_tokens=any(name == "input_ids" for name, _ in named),
        may_be_padded=any(_marks_padding(name, shape_of(value), shape) for name, value in named),
        is_graph=_has_graph_classes([*parts, *arguments, *options.values()])
        or (bool(shape) and _has_edges(main, named + _held_tensors(parts))),
        has_time_first_layers=any(not vars(part).get("batch_first") for part in sequential),
        is_built_for_text=is_for_sequences and "Embedding" in names,
    )


def _marks_padding(name: str, shape: Shape, main_shape: Shape) -> bool:
    only_hides_the_future = len(shape) == 2 and shape[0] == shape[1] and shape != main_shape
    return any(mark in name for mark in _MARKS_OF_PADDING) and not only_hides_the_future


def _parameter_names(model: Any) -> tuple[str, ...]:
    model = unwrapped(model)
    if isinstance(model, sys.modules["torch"].nn.parallel.DistributedDataParallel):
        model = unwrapped(model.module)
    # A scripted module's class raises when it is asked for `forward`.
    forward = next(vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))
    code = getattr(forward, "__code__", None)
    return code.co_varnames[1 : code.co_argcount] if code else ()


def _held_tensors(modules: list[Any]) -> list[tuple[str, Any]]:
    tensor_class = sys.modules["torch"].Tensor
    held = (item for part in modules for item in (*vars(part).items(), *part._buffers.items()))
    lazy_class = sys.modules["torch"].nn.parameter.UninitializedTensorMixin
    return [
        (name, value)
        for name, value in held
        if issubclass(type(value), tensor_class) and not isinstance(value, lazy_class)
    ]


def _has_graph_classes(values: list[Any]) -> bool:
    """Whether any is a layer or a graph of PyTorch Geometric's or DGL's."""
    names = {base.__name__ for kind in set(map(type, values)) for base in kind.__mro__}
    return not names.isdisjoint(("MessagePassing", "BaseData", "DGLGraph"))


def _has_edges(main: Any, named: list[tuple[str, Any]]) -> bool:
    """Whether a list of edges or an adjacency matrix goes with a table of nodes."""
    torch, rows = sys.modules["torch"], main.shape[0]
    if main.ndim != 2 or not main.is_floating_point():
        return False
    for name, value in named:
        if value is main or len(shape := shape_of(value)) < 2:
            continue
        if value.dtype == torch.int64 and len(shape) == 2 and shape[0] == 2 != rows:
            return True
        is_marked = value.layout != torch.strided or "adj" in name or rows >= _FEWEST_NODES
        if is_marked and shape[:2] == (rows, rows):
            return True
    return False


def layout_of(given: GivenInput, layers: list[Layer]) -> Layout | str:
    """Returns how to read such an input, or else the doubt that forbids it."""
    if given.is_graph:
        return GRAPH_NODES
    if not given.shape:
        return UNCLEAR_SHAPE
    axes = _axes_by_layers(given, layers) if layers else _axes_unseen(given)
    if axes is None:
        return UNCLEAR_SHAPE
    return Layout(axes, _has_tokens(given, layers, axes), given.follows_a_model)


def _axes_unseen(given: GivenInput) -> tuple[int, ...] | None:
    """A compiled or scripted model shows none of its layers' calls."""
    if given.has_time_first_layers or (len(given.shape) == 1 and not given.is_integer):
        return None
    return (0,)


def _axes_by_layers(given: GivenInput, layers: list[Layer]) -> tuple[int, ...] | None:
    shape, first = given.shape, layers[0]
    if (length_and_batch := _as_sequences(shape, layers)) is not None:
        length, batch = length_and_batch
        if batch == 1 and shape[0] == length and 1 not in shape[:2]:
            return ()
        if shape[:2] == (length, batch):
            return (0, 1) if length == batch else (1,)
        if not batch and len(shape) > 1:  # They are packed, and only the longest length shows.
            fitting = tuple(1 - axis for axis in (0, 1) if shape[axis] == length)
            return fitting or None
        if shape[0] == batch:
            return (0, 1) if shape[1:2] == (batch,) else (0,)
    if first.shape == (1, *shape) or (first.kind is Kind.UNBATCHED and first.shape == shape):
        return ()
    if len(shape) == 1 and not given.is_integer and first.shape == shape:
        return ()  # These are the features of one sample.
    if first.shape[1:] == shape:  # It was one of a list, which the model has stacked.
        return (0,) if first.shape[0] == shape[0] and len(shape) == 1 else None
    is_borne_out = any(
        shape[0] in layer.shape[:2] or (shape[0] and layer.shape[0] % shape[0] == 0)
        for layer in layers
    )
    return (0,) if is_borne_out else None


def _as_sequences(shape: Shape, layers: list[Layer]) -> tuple[int, int] | None:
    """Returns the length and the number of the sequences, if a layer treats the input as such."""
    for layer in layers:
        if layer.kind in (Kind.TIME_FIRST, Kind.BATCH_FIRST):
            if len(layer.shape) == 2:
                return layer.shape[0], 1
            first, second = layer.shape[:2]
            return (first, second) if layer.kind is Kind.TIME_FIRST else (second, first)
    # A cell is called once for each time step, with a row for each sequence.
    calls = Counter((layer.module, layer.shape[0]) for layer in layers if len(layer.shape) == 2)
    for (_, rows), count in calls.items():
        if count > 1 and sorted((count, rows)) == sorted(shape[:2]):
            return count, rows
    return None


def _has_tokens(given: GivenInput, layers: list[Layer], axes: tuple[int, ...]) -> bool:
    """Integers are tokens if they are embedded, and then pass through layers as sequences."""
    if not given.is_integer or given.may_be_padded or len(given.shape) != (2 if axes else 1):
        return False
    if given.is_named_as_tokens:
        return True
    if not layers:
        return given.is_built_for_text
    if not any(layer.kind is Kind.EMBEDDING for layer in layers):
        return False
    if (length_and_batch := _as_sequences(given.shape, layers)) is not None:
        return length_and_batch[1] > 0  # What is packed was padded.
    return any(len(layer.shape) == 3 and layer.shape[:2] == given.shape for layer in layers)
