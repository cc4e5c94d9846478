"""Counts the operators in autograd's graph, which knows the shape of each result.

It never unpacks a saved tensor. That would run the script's hooks, or compute a checkpoint again.
"""

import re
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Final

from gpuwatch.probes.torch.arithmetic.tally import Cost, Size, precision_of, sizes_of

Edge = tuple[Any, int]  # a node and the number of its result; the node is None with no gradient
NeedsGradient = Callable[[Edge], bool]

# The place of the left operand among each product's inputs.
_PRODUCTS: Final = {
    "MmBackward0": 0,
    "BmmBackward0": 0,
    "AddmmBackward0": 1,
    "BaddbmmBackward0": 1,
}
_ATTENTION: Final = re.compile(r"ScaledDotProduct\w+Backward0|FlexAttentionAutogradOpBackward")
# These of torch's own do much arithmetic, and have no formula here.
_WITHOUT_FORMULA: Final = re.compile(
    r"(Addbmm|GroupedMm|ForeachMm|Sparse\w*[mM]m\w*|Trilinear|(Mkldnn)?Linear|LstmMps|\w*Rnn\w*"
    r"|\w*Conv(olution|Depthwise|Tbc|Transpose|Dilated|2D|3D)\w*|\w*Attention\w*)Backward\d"
    r"|(CompiledFunction|Graphed|\S*DifferentiableGraph)Backward|GeneratedBackwardFor_\w+"
)
_MOST_STEPS_TO_A_WEIGHT: Final = 4  # such as a cast and a transpose


def name_of(node: Any) -> str:
    kind = type(node).__name__
    return str(node.name()) if kind == "CppFunction" else kind


def cost_of(node: Any, needs_gradient: NeedsGradient) -> Cost | None:
    """Returns None for an operator that has no formula, or whose shapes cannot be read."""
    name = type(node).__name__
    if name in _PRODUCTS:
        return _product(node, _PRODUCTS[name], needs_gradient)
    if name == "ConvolutionBackward0":
        return _convolution(node, needs_gradient)
    return _attention(node) if _ATTENTION.fullmatch(name) else None


def may_hide_arithmetic(node: Any) -> bool:
    """Says whether a node that has no cost may do products, as any custom function may."""
    name = name_of(node)
    if name in _PRODUCTS or _ATTENTION.fullmatch(name) or _WITHOUT_FORMULA.fullmatch(name):
        return True
    function = getattr(type(node), "_forward_cls", None)
    is_custom = function is not None and not function.__module__.startswith("torch.")
    return is_custom or "CppNode" in name


def _product(node: Any, left_at: int, needs_gradient: NeedsGradient) -> Cost | None:
    operands = left, right = node.next_functions[left_at : left_at + 2]
    if (result := _shape((node, 0))) is None:
        return None
    if shape := _shape(left):
        inner = shape[-1]
    elif shape := _shape(right):
        inner = shape[-2]
    else:
        return None
    forward = 2 * prod(result) * inner // _shards_of_weight(right)
    return Cost(forward, forward * sum(map(needs_gradient, operands)), _precision(node))


def _convolution(node: Any, needs_gradient: NeedsGradient) -> Cost | None:
    operands = node.next_functions[:2]
    weight = _shape(operands[1]) or _saved_shape(node, "weight")
    if node._saved_transposed:
        places = _shape(operands[0]) or _saved_shape(node, "input")
    else:
        places = _shape((node, 0))
    if weight is None or places is None:
        return None
    forward = 2 * places[0] * prod(places[2:]) * prod(weight)
    precision = _precision(node, is_convolution=True)
    return Cost(forward, forward * sum(map(needs_gradient, operands)), precision)


def _attention(node: Any) -> Cost | None:
    edges, result = node.next_functions, _shape((node, 0))
    key = _shape(edges[1]) or _saved_shape(node, "key")
    if result is None or key is None:
        return None
    forward = attention_flops(result, key)
    return Cost(forward, 2 * forward, _precision(node))


def attention_flops(result: Sequence[Size], key: Sequence[Size]) -> Size:
    """Counts both products in full, whatever a mask leaves out."""
    return 2 * prod(result[:-1]) * key[-2] * (key[-1] + result[-1])


def _shape(edge: Edge) -> list[Size] | None:
    node, number = edge
    if node is None or (result := node._input_metadata[number]).is_nested_tensor:
        return None
    return sizes_of(result.shape)


def _saved_shape(node: Any, name: str) -> list[Size] | None:
    """Reads the shape of an operand that has no gradient, unless a hook has packed it."""
    saved = getattr(node, f"_raw_saved_{name}", None)
    if getattr(saved, "unpack_hook", True) is not None:
        return None
    tensor = getattr(saved, "data", None)
    return None if tensor is None else sizes_of(tensor.shape)


def _precision(node: Any, is_convolution: bool = False) -> str:
    result = node._input_metadata[0]
    is_cuda = str(getattr(result, "device", "")).startswith("cuda")
    return precision_of(result.dtype, is_cuda, is_convolution)


def _shards_of_weight(edge: Edge) -> int:
    """Under tensor parallelism a shape is that of all ranks together, and each does its part."""
    node = edge[0]
    for _ in range(_MOST_STEPS_TO_A_WEIGHT):
        if node is None or len(inputs := node.next_functions) > 1:
            break
        if not inputs:
            return shards_of(getattr(node, "variable", None))
        node = inputs[0][0]
    return 1


def shards_of(weight: Any) -> int:
    return int(weight._spec.num_shards) if type(weight).__name__ == "DTensor" else 1
