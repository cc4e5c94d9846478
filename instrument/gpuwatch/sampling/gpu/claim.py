"""Decides which GPUs are this process's. It never goes by index, since torch's numbers differ."""

import os
import time
from collections.abc import Callable
from typing import Any, Final

from gpuwatch.sampling.gpu.backend import Card

_LONGEST_SEARCH_PERIOD_S: Final = 60.0
_PCI_ADDRESS: Final = "{0.pci_domain_id:04x}:{0.pci_bus_id:02x}:{0.pci_device_id:02x}"


class GpuClaim:
    def __init__(self, is_alone: Callable[[], bool]) -> None:
        self.ids: set[str] = set()  # what torch calls the job's device
        self._is_unused: dict[int, bool] = {}
        self._is_alone = is_alone
        self._matched = False
        self._began = time.monotonic()
        self._next_search: dict[int, float] = {}

    def note_device(self, properties: Any) -> None:
        """Takes torch's properties of the job's device. Older versions lack its PCI address."""
        uuid = getattr(properties, "uuid", None)
        ids = set() if uuid is None else {str(uuid).lower()}
        if hasattr(properties, "pci_bus_id"):
            ids.add(_PCI_ADDRESS.format(properties))
        self.ids = ids

    def accepts(self, card: Card) -> bool:
        """Tells whether the job uses this card. It is called on that card's thread."""
        if self.ids and not self.ids.isdisjoint(card.ids()):
            self._matched = True
            return True
        # A rank often has a stray context on GPU 0, but a lone process may really use several.
        if not self._is_alone() and (self._matched or not self.ids):
            return False
        now = time.monotonic()
        if now < self._next_search.get(card.index, 0):
            return False
        self._next_search[card.index] = now + min(_LONGEST_SEARCH_PERIOD_S, (now - self._began) / 4)
        pids = card.pids()
        self._is_unused[card.index] = not pids and card.is_idle()
        return os.getpid() in pids and card.is_local_pid(os.getpid())

    def unused(self) -> list[int]:
        """Returns the indices of the cards that had no process and no load at the last search."""
        return sorted(index for index, is_unused in self._is_unused.copy().items() if is_unused)
