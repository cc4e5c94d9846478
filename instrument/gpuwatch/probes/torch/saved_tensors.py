"""Reads what autograd's graph has saved for a backward pass, and runs no hook of the script's."""

import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Final

MOST_NODES: Final = 200_000
_LEAF: Final = 2**64 - 1  # the number of a node that adds a gradient to a parameter
_MOST_HOPS: Final = 3  # from a layer's node to its weight, through a cast and a transpose


def node_of(root: Any) -> Any:
    """Returns the node that made a tensor, or that an edge of the graph leads to, or None."""
    try:
        return getattr(root, "grad_fn", None) or getattr(root, "node", None)
    except RuntimeError:  # It is a view that cannot follow a change to its base, such as an update.
        return None


def nodes_under(
    roots: Iterable[Any], seen: set[Any] | None = None, most: int = MOST_NODES
) -> list[tuple[int, Any]]:
    """Returns the graph's nodes and their numbers in autograd's order, the latest first. It stops
    once it has seen `most`. It passes over those in `seen`, and adds the rest to that."""
    seen = set() if seen is None else seen
    found = list({node for node in map(node_of, roots) if node is not None and node not in seen})
    seen.update(found)
    for parent in found:  # The list grows meanwhile.
        if len(seen) >= most:
            break
        for node, _ in parent.next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                found.append(node)
    numbered = [(number, node) for node in found if (number := node._sequence_nr()) != _LEAF]
    return sorted(numbered, key=lambda pair: pair[0], reverse=True)


def whole_graph(roots: Iterable[Any]) -> list[tuple[int, Any]] | None:
    """As `nodes_under`, but returns None for a graph too large to be seen whole."""
    seen: set[Any] = set()
    nodes = nodes_under(roots, seen)
    return nodes if len(seen) < MOST_NODES else None


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def can_read_saved() -> bool:
    """Older versions give a saved tensor only by unpacking it, which may compute it again."""
    return hasattr(sys.modules["torch"]._C._autograd.SavedTensor, "data")


def saved_by(node: Any) -> Iterator[Any]:
    """Yields the tensors that are still saved, but not those that a hook has packed."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            found = getattr(node, name)
        except RuntimeError:  # The backward pass has freed them.
            continue
        for saved in found if type(found) is tuple else (found,):
            is_plain = getattr(saved, "unpack_hook", True) is None
            if is_plain and (tensor := saved.data) is not None:
                yield tensor


def weight_of(node: Any) -> Any:
    """Returns a weight that this node's operator takes together with some other tensor, or None."""
    if "CompiledFunction" in node.name():  # It is a whole graph of operators.
        return None
    if len(inputs := node.next_functions) < 2 and "Embedding" not in node.name():
        return None
    for inner, _ in inputs:
        for _ in range(_MOST_HOPS):
            if inner is None:
                break
            if issubclass(type(getattr(inner, "variable", None)), _parameter_class()):
                return inner.variable
            inner = inner.next_functions[0][0] if len(inner.next_functions) == 1 else None
    return None


def leaves_of(node: Any) -> list[Any]:
    """Returns the tensors, such as weights, to which this node hands gradients itself."""
    return [inner.variable for inner, _ in node.next_functions if hasattr(inner, "variable")]


def _parameter_class() -> Any:
    return sys.modules["torch"].nn.Parameter


def has_memory(tensor: Any) -> bool:
    """A fake tensor, as a tracer makes, says that it is on a device too."""
    return bool(tensor.is_cpu or tensor.is_cuda) and not hasattr(tensor, "fake_mode")


def storage_of(tensor: Any) -> tuple[int, int]:
    """Returns the address and size of its memory on this rank. Both are 0 where there is none."""
    try:
        storage = vars(tensor).get("_local_tensor", tensor).untyped_storage()
        # torch warns if a fake tensor is asked for its address.
        return (0, 0) if storage.device.type == "meta" else (storage.data_ptr(), storage.nbytes())
    except (RuntimeError, NotImplementedError):  # It is sparse, or it stands for other tensors.
        return 0, 0
