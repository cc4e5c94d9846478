"""What a card of any make keeps from one reading to the next."""

import time
from collections.abc import Callable
from typing import Any, Final, TypeVar

T = TypeVar("T")

SLOW_PERIOD_S: Final = 10.0  # for readings that seldom change


class Cache:
    def __init__(self) -> None:
        self._kept: dict[str, tuple[float, Any]] = {}

    def get(self, key: str, period_s: float, read: Callable[[], T]) -> T:
        now = time.monotonic()
        if key not in self._kept or now - self._kept[key][0] >= period_s:
            self._kept[key] = (now, read())
        value: T = self._kept[key][1]
        return value

    def seldom_there(self, key: str, period_s: float, read: Callable[[], T]) -> T:
        """Keeps what most cards do not have, and asks for it rarely until there is some."""
        has_some = key in self._kept and self._kept[key][1]
        return self.get(key, period_s if has_some else SLOW_PERIOD_S, read)

    def forget(self, key: str) -> None:
        self._kept.pop(key, None)


class EnergyMeter:
    def __init__(self) -> None:
        self._energy_j = 0.0
        self._last: tuple[float, int | None] | None = None

    def add(
        self, power_w: float | None, counter_mj: int | None = None
    ) -> tuple[float | None, bool]:
        """Returns the joules since the first reading, and whether they are estimated from power."""
        now = time.monotonic()
        then, earlier_mj = self._last or (now, counter_mj)
        self._last = (now, counter_mj)
        # The counter starts again when the driver is reloaded.
        if counter_mj is not None and earlier_mj is not None and counter_mj >= earlier_mj:
            self._energy_j += (counter_mj - earlier_mj) / 1000
        elif power_w is not None:
            self._energy_j += power_w * (now - then)
        else:
            return None, False
        return self._energy_j, counter_mj is None


class ErrorCount:
    """Follows a driver's count of errors. `new` is how many have come since the first reading."""

    def __init__(self) -> None:
        self.new = 0
        self._last: int | None = None

    def note(self, count: int | None) -> int | None:
        """Returns the count that it was given."""
        if count is not None:
            if self._last is not None:
                # A count that fell has started again from 0, after a reset.
                self.new += count - self._last if count >= self._last else count
            self._last = count
        return count
