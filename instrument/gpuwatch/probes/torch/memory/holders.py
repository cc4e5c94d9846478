"""Finds the variables that keep tensors alive, and the lines that add to them.

It reads only plain containers and `__dict__`, so that none of the script's code runs.
"""

import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Final

from msgspec.structs import replace

from gpuwatch.probes.torch import frame_locals
from gpuwatch.probes.torch.memory.adding_lines import where_added
from gpuwatch.probes.torch.memory.census import Census
from gpuwatch.probes.torch.saved_tensors import node_of, nodes_under, saved_by
from gpuwatch.records.memory import Holder
from gpuwatch.records.structs import clean_text
from gpuwatch.sampling.stacks.origins import is_library

_CONTAINERS: Final = (dict, list, tuple, deque, set)
_MOST_DEPTH: Final = 5
_MOST_HOLDERS: Final = 4
_MOST_ITEMS: Final = 20_000  # of one container
_NODES_A_SECOND: Final = 300_000
_MOST_OBJECTS: Final = 16  # in one container, whose attributes are searched too

Owners = list[type]  # the classes of the objects that lead to a variable, innermost first


class Search:
    """What `census` has counted has no holder. Nor has the graph from `first_node` on, which is
    that of the pass in progress. Only the tensors that pass `is_wanted` count."""

    def __init__(
        self,
        census: Census,
        first_node: int,
        patience_s: float,
        is_wanted: Callable[[Any], bool] = lambda _: True,
    ) -> None:
        self.of_this_pass: list[Any] = []  # the tensors that it came across
        self._torch, self._numpy = sys.modules["torch"], sys.modules.get("numpy")
        self._census = census
        self._first_node = first_node
        self._is_wanted = is_wanted
        self._deadline = time.thread_time() + patience_s
        self._most_nodes = int(patience_s * _NODES_A_SECOND)
        self._visited: set[int] = set()
        self._nodes: set[Any] = set()

    def among(self, frames: list[FrameType]) -> list[Holder]:
        """Returns the largest holders. The script's frames go first, so that its names are used."""
        own = [frame for frame in frames if not is_library(frame.f_code.co_filename)]
        found = self._holders(frame_locals.of_frames(own))
        found += self._holders(frame_locals.of_frames([each for each in frames if each not in own]))
        largest = sorted(found, key=lambda pair: -pair[0].size_bytes)[:_MOST_HOLDERS]
        running = [frame.f_code for frame in own]
        return [
            replace(holder, added_at=where_added(holder.name, [*_methods_of(owners), *running]))
            for holder, owners in largest
            if holder.size_bytes
        ]

    def _holders(self, variables: list[tuple[str, Any]]) -> list[tuple[Holder, Owners]]:
        """Containers go first, since a variable such as `output` is often the last item of one."""
        found: list[tuple[Holder, Owners]] = []
        single: list[tuple[str, Any, Owners]] = []
        waiting = deque((name, value, list[type](), 0) for name, value in variables)
        while waiting and time.thread_time() < self._deadline:
            name, value, owners, depth = waiting.popleft()
            kind, inner = type(value), []
            if id(value) in self._visited or issubclass(kind, (type, ModuleType, FunctionType)):
                continue
            self._visited.add(id(value))
            if issubclass(kind, self._torch.Tensor):
                single += [(name, value, owners)] if self._is_wanted(value) else []
            elif issubclass(kind, _CONTAINERS):
                found.append((self._weigh(name, self._arrays_in(value, _MOST_DEPTH)), owners))
                inner = [
                    (_item_name(name, key), item) for key, item in _items(value, _MOST_OBJECTS)
                ]
            elif not issubclass(kind, self._torch.optim.Optimizer):
                owners = [kind, *owners]
                inner = [(f"{name}.{key}", item) for key, item in _attributes(value)]
            if depth < _MOST_DEPTH:
                waiting.extend((*each, owners, depth + 1) for each in inner)
        return found + [(self._weigh(name, iter([each])), owners) for name, each, owners in single]

    def _weigh(self, name: str, arrays: Iterator[Any]) -> Holder:
        size_bytes = graph_bytes = count = 0
        for array in arrays:
            if not issubclass(type(array), self._torch.Tensor):
                own = self._census.add_array(array)
            elif (node := node_of(array)) is not None and node._sequence_nr() >= self._first_node:
                self.of_this_pass.append(array)
                own, graph_bytes = 0, graph_bytes + self._earlier_graphs(array)
            else:
                own = self._census.add([array])
                graph_bytes += self._earlier_graphs(array) if node is not None else 0
            size_bytes, count = size_bytes + own, count + bool(own)
        return Holder(clean_text(name, 80), size_bytes + graph_bytes, count, None, graph_bytes)

    def _earlier_graphs(self, tensor: Any) -> int:
        nodes = nodes_under([tensor], self._nodes, self._most_nodes)
        earlier = (node for number, node in nodes if number < self._first_node)
        return self._census.add(saved for node in earlier for saved in saved_by(node))

    def _arrays_in(self, container: Any, depth: int) -> Iterator[Any]:
        for _, item in _items(container, _MOST_ITEMS):
            if time.thread_time() > self._deadline:
                return
            kind = type(item)
            if issubclass(kind, self._torch.Tensor) or (
                self._numpy and kind is self._numpy.ndarray
            ):
                if self._is_wanted(item):
                    yield item
            elif depth and issubclass(kind, _CONTAINERS):
                yield from self._arrays_in(item, depth - 1)


def _items(container: Any, most: int) -> list[tuple[Any, Any]]:
    if issubclass(type(container), dict):
        return list(itertools.islice(dict.items(container), most))
    base: Any = next(kind for kind in _CONTAINERS if issubclass(type(container), kind))
    return list(enumerate(itertools.islice(base.__iter__(container), most)))


def _item_name(name: str, key: object) -> str:
    """A module's children are in a dict, and the script calls them by their keys."""
    if name.endswith("._modules") and type(key) is str:
        return f"{name.removesuffix('._modules')}.{key}"
    return f"{name}[…]"


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """A proxy makes `__dict__` a property, which would run its code."""
    if any(type(vars(base).get("__dict__")) is property for base in type(value).__mro__):
        return []
    try:
        return list(dict.items(object.__getattribute__(value, "__dict__")))
    except (AttributeError, TypeError):
        return []


def _methods_of(owners: Owners) -> list[CodeType]:
    members = (each for kind in owners for base in kind.__mro__ for each in vars(base).values())
    return [each.__code__ for each in members if type(each) is FunctionType]
