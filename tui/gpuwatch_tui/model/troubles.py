"""What one process has recorded of its memory, its numbers and its checkpoints."""

from collections import deque
from typing import Final

from gpuwatch.records.incidents import Checkpoint, Incident
from gpuwatch.records.memory import MemoryUse
from gpuwatch.records.numerics import Divergence, NonFinite
from gpuwatch_tui.model.series import Series

_MOST_KEPT: Final = 256

TroubleRecord = MemoryUse | NonFinite | Divergence | Incident | Checkpoint


class Troubles:
    def __init__(self) -> None:
        self.memory: Series[MemoryUse] = Series(limit=32)
        self.incidents: deque[Incident] = deque(maxlen=_MOST_KEPT)
        self.checkpoints: list[Checkpoint] = []  # the latest, one for each step
        self._non_finite: Series[NonFinite] = Series(limit=32)
        self._divergence: Series[Divergence] = Series(limit=32)
        self._attempt_began_ns = 0

    def add(self, record: TroubleRecord) -> None:
        match record:
            case MemoryUse():
                self.memory.add(record)
            case NonFinite():
                self._non_finite.add(record)
            case Divergence():
                self._divergence.add(record)
            case Incident():
                self.incidents.append(record)
            case Checkpoint():
                earlier = [each for each in self.checkpoints if each.step < record.step]
                self.checkpoints = [*earlier[1 - _MOST_KEPT :], record]

    def restarted(self, t_ns: int) -> None:
        """A new attempt starts from a checkpoint, and leaves the bad numbers behind."""
        self._attempt_began_ns = t_ns

    def non_finite(self, t_ns: int) -> NonFinite | None:
        found = self._non_finite.at(t_ns)
        return found if found is not None and self._stands(found, t_ns) else None

    def divergence(self, t_ns: int) -> Divergence | None:
        found = self._divergence.at(t_ns)
        return found if found is not None and self._stands(found, t_ns) else None

    def _stands(self, found: NonFinite | Divergence, t_ns: int) -> bool:
        return not found.is_over and not found.t_ns <= self._attempt_began_ns < t_ns
