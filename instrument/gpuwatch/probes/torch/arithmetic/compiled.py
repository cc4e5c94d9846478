"""Counts a graph as the compiler is given it. It stays compiled, with any backend.

The compiler has run the graph on fake tensors, and so autograd has a graph of it too. That is read
once. Sizes that may vary stay symbols, and are filled in from the arguments of each counted call.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, Final, NamedTuple

from gpuwatch.probes.guard import Arguments
from gpuwatch.probes.torch.arithmetic import nodes
from gpuwatch.probes.torch.arithmetic.tally import Cost, Size, Tally, precision_of, sizes_of
from gpuwatch.probes.torch.sampled_step import nodes_under

_CONVOLUTIONS: Final = ("conv1d", "conv2d", "conv3d")
_TRANSPOSED: Final = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_LEFT_OPERANDS: Final = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_ATTENTION: Final = ("scaled_dot_product_attention", "flex_attention")
_WITHOUT_FORMULA: Final = ("einsum", "multi_head_attention_forward", "_scaled_mm")


class _Source(NamedTuple):
    """Where a call's arguments give a symbol's value."""

    argument: int
    dimension: int | None  # None if the argument is itself the size


class CompiledGraph:
    """It holds formulas alone, and none of the compiler's objects."""

    def __init__(self, torch: Any, graph_module: Any) -> None:
        self._forward, self._backward = Tally(), Tally()
        self._sources = dict(_sources(torch, graph_module))
        traced = [
            node
            for part in graph_module.modules()
            if isinstance(part, torch.fx.GraphModule)
            for node in part.graph.nodes
            if node.op != "placeholder"
        ]
        results = {node: _tensors(torch, node.meta.get("example_value")) for node in traced}
        self._add_differentiated([tensor for tensors in results.values() for tensor in tensors])
        for node, tensors in results.items():
            if tensors and tensors[0].grad_fn is None:
                self._add_without_gradient(torch, node, tensors[0])

    def _add_differentiated(self, results: list[Any]) -> None:
        if (numbered := nodes_under(results)) is None:
            self._forward.uncounted.add("a very large compiled graph")
        for _, node in numbered or ():
            if (cost := nodes.cost_of(node, lambda edge: edge[0] is not None)) is not None:
                self._add(cost)
            elif nodes.may_hide_arithmetic(node):
                self._forward.uncounted.add(nodes.name_of(node))

    def _add_without_gradient(self, torch: Any, node: Any, result: Any) -> None:
        name = getattr(node.target, "__name__", node.target)
        if name in _WITHOUT_FORMULA:
            self._forward.uncounted.add(f"{name} without gradients")
        operands = [
            sizes_of(tensor.shape)
            for given in (*node.args, *node.kwargs.values())
            if isinstance(given, torch.fx.Node)
            for tensor in _tensors(torch, given.meta.get("example_value"))
        ]
        if len(operands) > 1 and (flops := _forward_flops(name, operands, sizes_of(result.shape))):
            is_convolution = name in (*_CONVOLUTIONS, *_TRANSPOSED)
            self._add(Cost(flops, 0, precision_of(result.dtype, result.is_cuda, is_convolution)))

    def _add(self, cost: Cost) -> None:
        self._forward.flops[cost.precision] += cost.forward
        self._backward.flops[cost.precision] += cost.backward

    def tallies(self, arguments: Arguments) -> tuple[Tally, Tally]:
        """Returns what a call does in the forward pass, and what it would in a backward pass."""
        sizes = {
            symbol: arguments[at] if dimension is None else arguments[at].shape[dimension]
            for symbol, (at, dimension) in self._sources.items()
        }
        return _filled_in(self._forward, sizes), _filled_in(self._backward, sizes)


def _forward_flops(name: str, operands: list[list[Size]], result: list[Size]) -> Size | None:
    if name in _LEFT_OPERANDS:
        return 2 * prod(result) * operands[_LEFT_OPERANDS[name]][-1]
    if name in _CONVOLUTIONS:
        return 2 * prod(result) * prod(operands[1][1:])
    if name in _TRANSPOSED:
        return 2 * prod(operands[0]) * prod(operands[1][1:])
    return nodes.attention_flops(result, operands[1]) if name in _ATTENTION else None


def _tensors(torch: Any, value: Any) -> list[Any]:
    values = value if isinstance(value, (list, tuple)) else [value]
    return [each for each in values if isinstance(each, torch.Tensor) and not each.is_nested]


def _sources(torch: Any, graph_module: Any) -> Iterator[tuple[Size, _Source]]:
    inputs = (node for node in graph_module.graph.nodes if node.op == "placeholder")
    for at, node in enumerate(inputs):
        value = node.meta.get("example_value")
        sizes: dict[int | None, Size] = {}
        if isinstance(value, torch.SymInt):
            sizes = {None: value.node.expr}
        elif isinstance(value, torch.Tensor) and not value.is_nested:
            sizes = dict(enumerate(sizes_of(value.shape)))
        for dimension, size in sizes.items():
            if getattr(size, "is_Symbol", False):
                yield size, _Source(at, dimension)


def _filled_in(formulas: Tally, sizes: dict[Size, int]) -> Tally:
    tally = Tally(uncounted=set(formulas.uncounted))
    for precision, formula in formulas.flops.items():
        flops = formula.xreplace(sizes) if hasattr(formula, "xreplace") else formula
        if getattr(flops, "free_symbols", None):
            tally.uncounted.add("compiled code whose sizes depend on values")
        else:
            tally.flops[precision] = int(flops)
    return tally
