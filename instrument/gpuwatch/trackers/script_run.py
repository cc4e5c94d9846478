"""What a tracker has to provide in a job. It is called on a thread of ours, so it may block."""

# ruff: noqa: B027 - The optional methods do nothing.

from abc import ABC, abstractmethod
from collections.abc import Mapping

from gpuwatch.records.figures import Figures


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
