"""Adds up one step's operations: those in its backward graphs, and the calls that those lack.

Autograd numbers its nodes, so the numbers at a call's two ends say which nodes are that call's.
"""

import re
import sys
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Final

from gpuwatch.probes.guard import Arguments
from gpuwatch.probes.torch.arithmetic import layers, nodes
from gpuwatch.probes.torch.arithmetic.compiled import CompiledGraph
from gpuwatch.probes.torch.arithmetic.tally import Tally
from gpuwatch.probes.torch.peers import is_in_backward_pass
from gpuwatch.probes.torch.sampled_step import nodes_under

_MOST_CALLS: Final = 100_000
_LEFT_FOR_LATER: Final = "a backward pass with create_graph"
_ATTENDS: Final = re.compile(r"Attention|Attn|TransformerEncoderLayer")


@dataclass(slots=True)
class _Call:
    """A call of a layer or a compiled graph, with what it does by its own formula."""

    first_node: int
    forward: Tally
    backward: Tally
    is_compiled: bool
    end_node: int = sys.maxsize
    passes: int = 0  # the backward passes that went through it
    is_counted_by_nodes: bool = False


class StepCount:
    def __init__(self) -> None:
        self.is_whole = True
        self._torch = sys.modules["torch"]
        self._next_node: Callable[[], int] = self._torch._C._autograd._get_sequence_nr
        self._first_node = self._next_node()
        self._tally = Tally()
        self._earlier = Tally()  # forward work in this step's graphs that came before the step
        self._calls: list[_Call] = []
        self._is_in_call = False
        self._counted_nodes: set[int] = set()  # Two passes may share a forward pass.

    def layer_began(self, module: Any, arguments: Arguments) -> bool:
        """Returns whether `call_ended` must follow."""
        if not self._takes_calls():
            return False
        if not self._torch.is_grad_enabled() and _ATTENDS.search(type(module).__name__):
            self._tally.uncounted.add("attention without gradients")
        if not arguments or (cost := layers.cost_of(self._torch, module, arguments[0])) is None:
            return False
        forward, backward = Tally(), Tally()
        forward.flops[cost.precision], backward.flops[cost.precision] = cost.forward, cost.backward
        return self._begin(_Call(self._next_node(), forward, backward, is_compiled=False))

    def graph_began(self, graph: CompiledGraph, arguments: Arguments) -> bool:
        """Returns whether `call_ended` must follow."""
        if not self._takes_calls():
            return False
        return self._begin(_Call(self._next_node(), *graph.tallies(arguments), is_compiled=True))

    def _takes_calls(self) -> bool:
        # Forward gradients are off inside a custom function. If that is a reentrant checkpoint,
        # its calls are made again in the backward pass, and their graph is counted then.
        torch = self._torch
        self.is_whole &= torch._C._functorch.peek_interpreter_stack() is None  # It hides sizes.
        is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        return not (self._is_in_call or is_in_function or is_in_backward_pass())

    def _begin(self, call: _Call) -> bool:
        self.is_whole &= len(self._calls) < _MOST_CALLS
        if self.is_whole:
            self._calls.append(call)
            self._is_in_call = True
        return self.is_whole

    def call_ended(self) -> None:
        self._calls[-1].end_node, self._is_in_call = self._next_node(), False

    def backward_begins(self, roots: Any, wanted: Any, makes_a_graph: bool) -> None:
        """`wanted` holds the tensors whose gradients were asked for. Empty, it means all."""
        # What a pass with `create_graph` computes is in the graph of a later one, and counts there.
        if makes_a_graph:
            self._tally.uncounted.add(_LEFT_FOR_LATER)
            return
        self._tally.uncounted.discard(_LEFT_FOR_LATER)
        if (numbered := nodes_under(roots)) is None:
            self.is_whole = False
            return
        needs_gradient = _needing_gradients(numbered, wanted)
        # An inner pass has a graph of its own, whose numbers may be another thread's.
        is_inner = is_in_backward_pass()
        reached: dict[int, _Call] = {}
        for number, node in numbered:
            call = None if is_inner else self._call_that_made(number)
            is_compiled = call is not None and call.is_compiled
            cost = None if is_compiled else nodes.cost_of(node, needs_gradient)
            is_run = needs_gradient((node, 0))
            if cost is not None:
                self._tally.flops[cost.precision] += cost.backward if is_run else 0
                if is_inner or number not in self._counted_nodes:
                    is_earlier = not is_inner and number < self._first_node
                    tally = self._earlier if is_earlier else self._tally
                    tally.flops[cost.precision] += cost.forward
                if call is not None:
                    call.is_counted_by_nodes = True
            elif is_compiled or nodes.may_hide_arithmetic(node):
                if call is None:
                    self._tally.uncounted.add(nodes.name_of(node))
                elif is_run:
                    reached[id(call)] = call
        for call in reached.values():
            call.passes += 1
        if not is_inner:
            self._counted_nodes.update(number for number, _ in numbered)

    def _call_that_made(self, number: int) -> _Call | None:
        at = bisect_right(self._calls, number, key=attrgetter("first_node"))
        return self._calls[at - 1] if at and number < self._calls[at - 1].end_node else None

    def total(self) -> Tally:
        total, not_reached = Tally(), Tally()
        for call in self._calls:
            if not call.is_counted_by_nodes:
                for part in (call.forward, *[call.backward] * call.passes):
                    (total if call.passes else not_reached).add(part)
        # In a GAN, a step may end between a forward pass and its backward pass. This step's call
        # and the last step's graph are then the same work.
        not_reached.flops |= self._earlier.flops
        total.add(not_reached)
        total.add(self._tally)
        return total


def _needing_gradients(numbered: list[tuple[int, Any]], wanted: Any) -> nodes.NeedsGradient:
    """Autograd follows only the edges that lead to a wanted tensor."""
    if not wanted:
        return lambda edge: edge[0] is not None
    leading = {getattr(each, "grad_fn", None) or getattr(each, "node", None) for each in wanted}
    leading.discard(None)
    leaves = set(map(id, wanted))

    def needs_gradient(edge: nodes.Edge) -> bool:
        return edge[0] in leading or id(getattr(edge[0], "variable", None)) in leaves

    for _, node in reversed(numbered):
        if any(map(needs_gradient, node.next_functions)):
            leading.add(node)
    return needs_gradient
