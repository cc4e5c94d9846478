"""Follows one sampled step through its modules, forward and backward.

Autograd numbers each node as it is made, so the numbers at a module's entry and exit say which
nodes are that module's. It runs the nodes from the highest number down, so a hook on the first node
of each such range is enough to time the backward pass. No module or tensor gets a hook.
"""

import contextlib
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from threading import get_ident
from typing import Any, Final, NamedTuple, Protocol

from gpuwatch.probes.guard import Arguments, guarded
from gpuwatch.probes.torch.cuda_device import CudaDevice
from gpuwatch.probes.torch.module_tree import ModuleTree, NamedModule, is_model, is_the_compilers
from gpuwatch.probes.torch.peers import is_in_backward_pass
from gpuwatch.probes.torch.stamps import DeviceStamps, HostStamps
from gpuwatch.probes.torch.torch_state import DEVICE_TIMING, TorchState
from gpuwatch.records.modules import Limit, Unseen
from gpuwatch.session.session import Session
from gpuwatch.timeline.ledger import COMPILE, EVAL, ROLLOUT

PROBE: Final = "sampling steps"
_MOST_STAMPS: Final = 100_000
_MOST_NODES: Final = 200_000
_MOST_IGNORED_CALLS: Final = 64
# A stamp also costs this much outside the clock's two readings: the guard, and autograd's call.
_UNMEASURED_NS: Final = 1500
# One such node stands for all the modules of a compiled function or a graph.
_HIDING_NODES: Final[dict[str, Unseen]] = {
    "CompiledFunctionBackward": "compiled",
    "GraphedBackward": "graph",
}
_LEAF: Final = 2**64 - 1  # the number of a node that adds a gradient to a parameter


class Spoiled(Enum):
    """Why a step's times cannot be used."""

    INTERRUPTED = auto()  # by validation, a compiler, a profiler or the job's end
    TOO_LARGE = auto()


class _Work(NamedTuple):
    """What a stretch of time is spent on."""

    module: NamedModule | None = None
    is_backward: bool = False


_NOTHING: Final = _Work()
_IGNORED: Final = _Work()  # No call under it counts. It is told from the other by identity.


@dataclass
class _Ranges:
    """The module that made each range of nodes. Each thread numbers its own."""

    starts: list[int] = field(default_factory=list)
    modules: list[NamedModule | None] = field(default_factory=list)

    def begin(self, number: int, module: NamedModule | None) -> None:
        if self.starts and self.starts[-1] == number:
            self.modules[-1] = module
        else:
            self.starts.append(number)
            self.modules.append(module)

    def holds(self, number: int) -> bool:
        return bool(self.starts) and self.starts[0] <= number < self.starts[-1]


class TimedPass(NamedTuple):
    depth: int
    hooks: list[Any]

    def unhook(self) -> None:
        for hook in self.hooks:
            hook.remove()


class Follower(Protocol):
    """Hears of the calls and backward passes of a step that is not timed. It guards itself."""

    def module_called(
        self, step: "SampledStep", module: Any, arguments: Arguments
    ) -> Callable[[], object] | None:
        """Returns what to call once the call has ended, if anything."""

    def backward_begins(self, step: "SampledStep", arguments: Arguments) -> None: ...


class SampledStep:
    def __init__(self, session: Session, is_timed: bool, spoil: Callable[[Spoiled], None]) -> None:
        self.tree = ModuleTree()
        self.own_ns = 0  # the time that measuring has added to the step
        self.set_aside_ns = 0  # the part of that which is already booked as `profiling`
        self.length_ns = 0  # on the host, once it has ended
        self.work: tuple[int, int, int] | None = None  # its steps, samples and tokens, by then
        self.follower: Follower | None = None
        self.thread = get_ident()
        self.limits: set[Limit] = set()
        self.calls: Counter[NamedModule] = Counter()
        # Self times, once `read` has been called. None stands for work outside any module.
        self.forward_ns: Counter[NamedModule | None] = Counter()
        self.backward_ns: Counter[NamedModule | None] = Counter()
        self._session, self._detector, self._spoil = session, session.detector, spoil
        self._torch = torch = sys.modules["torch"]
        self._clock_ns = session.detector.clock_ns
        self._next_node: Callable[[], int] = torch._C._autograd._get_sequence_nr
        self.device = device = _timed_device(session)
        self._stamps: DeviceStamps | HostStamps = (
            DeviceStamps(self._clock_ns, torch, device) if device else HostStamps(self._clock_ns)
        )
        self._works: list[_Work] = []  # what follows each stamp
        self._open: list[_Work] = [_NOTHING]  # outermost first
        self._ranges: dict[int, _Ranges] = {}
        self._ignored_calls = 0
        self.is_timed = is_timed
        self._is_over = False
        self._begin_range()

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Books a longer piece of our work as `profiling`, and not as the script's."""
        began_ns = self._clock_ns()
        is_counted = self._detector.span_began("profiling")
        try:
            yield
        finally:
            if is_counted:
                self._detector.span_ended()
                self.set_aside_ns += self._clock_ns() - began_ns

    def enter(self, module: Any, arguments: Arguments) -> Callable[[], object] | None:
        """Notes a module's call. Returns what to call once that has ended, if anything."""
        if self.follower is not None:
            return self.follower.module_called(self, module, arguments)
        entered_ns, outer = self._clock_ns(), self._open[-1]
        self.own_ns += _UNMEASURED_NS
        if outer is _IGNORED or not self._is_training_work():
            return None
        if outer is _NOTHING and self._is_outside_training():
            self._open.append(_IGNORED)
            return self._open.pop
        if (entry := self.tree.find(module)) is None:
            if is_the_compilers(module):
                self._note_unseen(outer.module, "compiled")
                return None
            # One with no name, such as an activation made on the spot, is part of its caller.
            if outer.module is not None and not is_model(module):
                return None
            if self.tree.is_full or self._is_being_exported():
                self._spoil(Spoiled.TOO_LARGE if self.tree.is_full else Spoiled.INTERRUPTED)
                return None
            self._stamp(_NOTHING, entered_ns)
            entered_ns = self._clock_ns()
            with self.own_work():
                entry = self.tree.add_model_of(module)
        if not outer.is_backward:  # In a backward pass, a checkpoint is being computed again.
            self.calls[entry] += 1
        self._open.append(work := _Work(entry, outer.is_backward))
        self._begin_range()
        self._stamp(work, entered_ns)
        return partial(_left, self._session, self)

    def leave(self) -> None:
        entered_ns = self._clock_ns()
        if len(self._open) > 1:
            self._open.pop()
            self._begin_range()
            self._stamp(self._open[-1], entered_ns)

    def _is_training_work(self) -> bool:
        if get_ident() != self.thread:  # On a GPU, autograd has a thread of its own.
            return self._open[-1].is_backward and is_in_backward_pass()
        if self._detector.phases.span == COMPILE:
            self._spoil(Spoiled.INTERRUPTED)
            return False
        self._detector.fast_path.leave()
        return self.thread not in self._detector.fetching

    def _is_outside_training(self) -> bool:
        """Says whether the call validates or acts. A long run of those is not worth following."""
        phases = self._detector.phases
        if (phases.span or phases.likely_phase(phases.slot)) not in (EVAL, ROLLOUT):
            return False
        self._ignored_calls += 1
        if self._ignored_calls > _MOST_IGNORED_CALLS:
            self._spoil(Spoiled.INTERRUPTED)
        return True

    def _is_being_exported(self) -> bool:
        return bool(self._torch._C._get_tracing_state() or self._torch.compiler.is_compiling())

    def _own_ranges(self) -> _Ranges:
        return self._ranges.get(get_ident()) or self._ranges.setdefault(get_ident(), _Ranges())

    def _begin_range(self) -> None:
        self._own_ranges().begin(self._next_node(), self._open[-1].module)

    def _stamp(self, work: _Work, entered_ns: int) -> None:
        if self._is_over:
            return
        if len(self._works) >= _MOST_STAMPS:
            self._spoil(Spoiled.TOO_LARGE)
        elif not self._stamps.can_stamp():
            self._spoil(Spoiled.INTERRUPTED)
        else:
            self._works.append(work)
            self.own_ns += self._stamps.add(entered_ns) + _UNMEASURED_NS

    def backward_begins(self, roots: Iterable[Any], runs_every_node: bool) -> TimedPass | None:
        """Hooks the graph. With `inputs`, autograd passes over nodes, so then each gets a hook."""
        entered_ns = self._clock_ns()
        if self._open[-1] is _IGNORED or not self._is_training_work() or self._is_over:
            return None
        timed = TimedPass(len(self._open), [])
        self._begin_range()
        self._stamp(_NOTHING, entered_ns)
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")
        if getattr(compiler, "compiled_autograd_enabled", False):  # It would trace the hooks.
            self.limits.add("compiled_backward")
            self._open.append(_IGNORED)  # It runs the pass as a module of its own.
            return timed
        entered_ns = self._clock_ns()
        with self.own_work(), self._torch._C.DisableTorchFunction():
            if (nodes := nodes_under(roots)) is None:
                self._spoil(Spoiled.TOO_LARGE)
            else:
                self._hook(nodes, runs_every_node, timed)
        self._open.append(work := _Work(None, True))
        self._stamp(work, entered_ns)
        return timed

    def _hook(self, nodes: list[tuple[int, Any]], runs_every_node: bool, timed: TimedPass) -> None:
        own = self._own_ranges()
        # Nodes from another thread, such as a gradient penalty's on a GPU, run in another order.
        is_in_order = runs_every_node and all(own.holds(number) for number, _ in nodes)
        previous = None
        for number, node in nodes:
            work = _Work(self._maker_of(number, own), True)
            if (unseen := _HIDING_NODES.get(type(node).__name__)) is not None:
                self._note_unseen(work.module, unseen)
            if work != previous or not is_in_order:
                hook = partial(_node_begins, self._session, self, timed.depth, work, not previous)
                timed.hooks.append(node.register_prehook(hook))
            previous = work

    def _maker_of(self, number: int, own: _Ranges) -> NamedModule | None:
        """A node does not tell its thread, but two threads' numbers seldom overlap."""
        for ranges in (own, *self._ranges.values()):
            if ranges.holds(number):
                return ranges.modules[bisect_right(ranges.starts, number) - 1]
        return None

    def _note_unseen(self, module: NamedModule | None, why: Unseen) -> None:
        if module is None:
            self.limits.add("compiled" if why == "compiled" else "graph")
        else:
            module.unseen = module.unseen or why

    def switch(self, depth: int, work: _Work) -> None:
        """From now on, the backward pass at this depth does that work."""
        entered_ns = self._clock_ns()
        if depth < len(self._open) and self._open[depth] != work:
            self._open[depth] = work
            self._begin_range()  # With `create_graph`, a backward pass makes nodes too.
            self._stamp(work, entered_ns)

    def backward_ended(self, timed: TimedPass) -> None:
        entered_ns = self._clock_ns()
        del self._open[timed.depth :]
        self._begin_range()
        self._stamp(self._open[-1], entered_ns)

    def end(self) -> None:
        if self._open[-1] is not _NOTHING:  # An update inside a module or a pass ends the step.
            self._stamp(_NOTHING, self._clock_ns())
        self.stop()

    def stop(self) -> None:
        self._is_over = True

    def is_readable(self) -> bool:
        """Says whether the device has got to the step's end."""
        return self._stamps.are_reached()

    def read(self) -> None:
        for work, length_ns in zip(self._works, self._stamps.lengths_ns(), strict=False):
            if work.is_backward:
                self.backward_ns[work.module] += length_ns
            elif work.module is not None:
                self.forward_ns[work.module] += length_ns


def _timed_device(session: Session) -> CudaDevice | None:
    return None if DEVICE_TIMING in session.off else session.state(TorchState).device


def nodes_under(roots: Iterable[Any]) -> list[tuple[int, Any]] | None:
    """Returns the graph's nodes and their numbers in autograd's order, or None for too many."""
    firsts = (getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots)
    seen = {node for node in firsts if node is not None}
    waiting = list(seen)
    while waiting:
        if len(seen) > _MOST_NODES:
            return None
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    numbered = [(number, node) for node in seen if (number := node._sequence_nr()) != _LEAF]
    return sorted(numbered, key=lambda pair: pair[0], reverse=True)


@guarded(PROBE)
def _left(session: Session, step: SampledStep) -> None:
    step.leave()


@guarded(PROBE)
def _node_begins(
    session: Session, step: SampledStep, depth: int, work: _Work, is_first: bool, gradients: Any
) -> None:
    if is_first:  # This callback then runs before the one in which DDP waits for other ranks.
        engine = sys.modules["torch"].autograd.Variable._execution_engine
        engine.queue_callback(partial(_nodes_ended, session, step, depth))
    step.switch(depth, work)


@guarded(PROBE)
def _nodes_ended(session: Session, step: SampledStep, depth: int) -> None:
    step.switch(depth, _Work(None, True))
