"""What a rank waited in, each time that it stood still."""

from typing import Final

from msgspec.structs import replace

from gpuwatch.records.collectives import Collectives
from gpuwatch_tui.model.series import Series

_MOST_KEPT: Final = 64


class Standstills(Series[Collectives]):
    """A standstill's records say the same with each heartbeat, so only the last is kept."""

    def __init__(self) -> None:
        super().__init__(limit=_MOST_KEPT)

    def add(self, item: Collectives) -> None:
        last = self.latest
        is_same = last is not None and _began_ns(last) == _began_ns(item)
        # A wait that has ended, as by its timeout, must stay on record.
        if last is not None and is_same and last.t_ns < item.t_ns and item.waits >= last.waits:
            self.items.pop()
        super().add(item)

    def during(self, t_ns: int) -> Collectives | None:
        """Returns the record as it stood at that time, if the rank was standing still."""
        found = self.after(t_ns)
        if found is None or _began_ns(found) > t_ns:
            return None
        return replace(found, t_ns=t_ns, still_ns=t_ns - _began_ns(found))


def _began_ns(record: Collectives) -> int:
    return record.t_ns - record.still_ns
