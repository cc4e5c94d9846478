"""Adds up a job's parameters, gradients and optimizer state. Each storage counts once."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, Final

from gpuwatch.probes.torch.known_models import named_weights, weights_of
from gpuwatch.probes.torch.saved_tensors import storage_of

_MOST_DEPTH: Final = 3


class Census:
    """It counts what is on `device`, and keeps no tensor."""

    def __init__(self, models: list[Any], optimizers: list[Any], device: Any) -> None:
        self.storages: set[int] = set()  # the addresses of all that has been counted
        self._device = device
        trained = [weight for optimizer in optimizers for weight in weights_of(optimizer)]
        weights = [weight for _, weight in named_weights(models)] + trained
        self.parameters = self.add(weights)
        self.gradients = self.add(weight.grad for weight in weights if weight.is_leaf)
        self.optimizer = self.add(
            tensor for each in optimizers for tensor in _tensors_in(vars(each).get("state"))
        )

    @property
    def of_the_model(self) -> int:
        return self.parameters + self.gradients + self.optimizer

    def add(self, tensors: Iterable[Any]) -> int:
        """Returns the bytes of those that had not been counted."""
        total = 0
        for tensor in tensors:
            if tensor is not None and tensor.device == self._device:
                address, size = storage_of(tensor)
                if address not in self.storages:
                    self.storages.add(address)
                    total += size
        return total

    def add_array(self, array: Any) -> int:
        """Does the same for one of NumPy's."""
        owner = array.base if type(array.base) is type(array) else array
        address = owner.__array_interface__["data"][0]
        if self._device.type != "cpu" or address in self.storages:
            return 0
        self.storages.add(address)
        return int(owner.nbytes)


def _tensors_in(state: Any, depth: int = _MOST_DEPTH) -> Iterator[Any]:
    kind = type(state)
    if issubclass(kind, sys.modules["torch"].Tensor):
        yield state
    elif depth and issubclass(kind, (dict, list, tuple)):
        for item in list(dict.values(state) if issubclass(kind, dict) else state):
            yield from _tensors_in(item, depth - 1)
