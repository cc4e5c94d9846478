"""What a tracker has to provide in a job. It is called on a thread of ours, so it may block."""

# ruff: noqa: B027 - The optional methods do nothing.

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Final

from gpuwatch.records.figures import PREFIX, TOTAL, Figures

ALERT: Final = f"{PREFIX}alert"
_LONGEST_ROW_PERIOD_S: Final = 10.0


class ScriptRun(ABC):
    """One of the script's own runs in a tracker. Most need only `title`, `log` and `summarise`."""

    title: str
    # Where a row of ours would renumber the script's, `log` is never called. The tracker adds
    # `Reporter.take_figures()` to the script's next row instead.
    merges_figures = False

    def log(self, figures: Figures, step: int) -> None:
        """Takes the figures of about the last second."""

    @abstractmethod
    def summarise(self, summary: Mapping[str, float | str | None]) -> None:
        """Takes totals, which replace earlier ones of the same names."""

    def alert(self, title: str, text: str) -> None:
        """Takes the news of a hang, a death or other trouble, once for each."""

    def wants_a_row(self) -> bool:
        """Tells whether `log` may be called now. If not, its next figures cover a longer time."""
        return True

    def declare(self, key: str) -> None:
        """Hears of each figure once, before a row has it."""

    def poll(self) -> None:
        """Looks at how the run is doing. It is called every two seconds, and at least once."""

    def is_wanted(self) -> bool:
        """Tells whether the user leaves this tracker on. Any thread may ask."""
        return True

    def is_ordinary_end(self, error: Exception) -> bool:
        """Tells whether an exception only means that the script has shut the tracker down."""
        return False


class SteppedRun(ScriptRun):
    """A run in a tracker that has no summary and no alerts, but only values at steps."""

    def __init__(self) -> None:
        self._step = 0
        self._began = self._next_row_at = time.monotonic()

    @abstractmethod
    def write(self, values: Mapping[str, object], step: int) -> None:
        """Takes numbers and texts. A value that is None is unknown."""

    def wants_a_row(self) -> bool:
        return time.monotonic() >= self._next_row_at

    def log(self, figures: Figures, step: int) -> None:
        # Such a tracker keeps every row, so they grow rarer as the run ages.
        self._step, now = step, time.monotonic()
        self._next_row_at = now + min(_LONGEST_ROW_PERIOD_S, (now - self._began) / 10)
        self.write(figures, step)

    def summarise(self, summary: Mapping[str, float | str | None]) -> None:
        self._step = int(summary.get(f"{PREFIX}{TOTAL}steps") or self._step)
        self.write(summary, self._step)

    def alert(self, title: str, text: str) -> None:
        self.write({ALERT: f"{title}. {text}"}, self._step)
