"""The models and optimizers that a job has used, and the names of their modules.

It holds weak references alone. A weight gets none, since torch refuses to swap one that has.
"""

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Final

_MOST_KEPT: Final = 64


class Known:
    def __init__(self) -> None:
        self._models: dict[int, weakref.ref[Any]] = {}
        self._optimizers: dict[int, weakref.ref[Any]] = {}

    def add_model(self, model: Any) -> None:
        _keep(self._models, model)

    def add_optimizer(self, optimizer: Any) -> None:
        _keep(self._optimizers, optimizer)

    def models(self, others: Iterable[Any] = ()) -> list[Any]:
        """Returns the live models, and those among `others`, with the largest first."""
        base = sys.modules["torch"].nn.Module
        found = {
            id(each): each
            for each in (*_alive(self._models), *others)
            if issubclass(type(each), base) and "_modules" in vars(each)
        }
        return sorted(found.values(), key=lambda model: -sum(1 for _ in base.modules(model)))

    def optimizers(self) -> list[Any]:
        return _alive(self._optimizers)


def _keep(latest: dict[int, "weakref.ref[Any]"], value: Any) -> None:
    if (known := latest.get(id(value))) is None or known() is None:
        if len(latest) >= _MOST_KEPT:
            latest.pop(next(iter(latest)), None)
        latest[id(value)] = weakref.ref(value)


def _alive(references: dict[int, "weakref.ref[Any]"]) -> list[Any]:
    return [value for reference in list(references.values()) if (value := reference()) is not None]


def named_modules(models: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yields each module once, in order, by its name in the first model that has it."""
    base, seen = sys.modules["torch"].nn.Module, set[Any]()
    for model in models:
        yield from base.named_modules(model, memo=seen)


def named_weights(models: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yields each weight once, in order, with the name of the module that it belongs to."""
    seen = set()
    for name, module in named_modules(models):
        for _, weight in vars(module)["_parameters"].items():
            if weight is not None and id(weight) not in seen:
                seen.add(id(weight))
                yield name, weight


def weights_of(optimizer: Any) -> list[Any]:
    groups = getattr(optimizer, "param_groups", ())
    return [weight for group in groups for weight in group["params"]]


@contextlib.contextmanager
def unseen_by_modes() -> Iterator[None]:
    """Keeps our look at tensors from the script's function and dispatch modes, and its graph."""
    torch = sys.modules["torch"]
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        yield
