"""What a tracker has to provide. It is made in the sending process, so any call may block."""

# ruff: noqa: B027 - The optional methods do nothing.

import importlib
import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuwatch.records import paths
from gpuwatch.records.figures import Figures
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.trackers import TRACKERS
from gpuwatch_tui.trackers.contents import Tables
from gpuwatch_tui.trackers.rows import LoggedPoint
from gpuwatch_tui.trackers.status import State, StatusWriter

if TYPE_CHECKING:
    from gpuwatch_tui.sources.checks import Check


@dataclass
class UploadRequest:
    tracker: str  # a key of `TRACKERS`
    folder: str  # the recording's
    project: str | None = None
    wants_traces: bool = False
    copy: int = 1  # This counts up while the tracker says that it has deleted the run.

    def traces(self) -> list[Path]:
        return sorted(Path(self.folder).glob(f"*{paths.TRACE_SUFFIX}")) if self.wants_traces else []


class OpenedRun(NamedTuple):
    url: str | None = None
    folder: str | None = None  # It has this instead, if it is saved on this machine.
    next_row: int = 0  # An earlier upload has sent the rows with lower numbers.


class Tracker(ABC):
    """Only `title`, `open`, `log` and `summarise` are required. Raise `UsageError` where trying
    again is no use."""

    title: str
    offline_advice = "It is in"  # The folder of a saved run follows these words.
    # If so, `log_points` gets every point of the job's metrics. If not, a row has the last of each.
    takes_points = False

    def __init__(self, request: UploadRequest, status: StatusWriter) -> None:
        self.request = request
        self.status = status

    @abstractmethod
    def open(self, run: Run) -> OpenedRun: ...

    @abstractmethod
    def log(self, number: int, row: Figures) -> None:
        """Takes a row. Its number is the second at which it begins, and `_timestamp` its time."""

    @abstractmethod
    def summarise(self, config: dict[str, Any], summary: dict[str, Any]) -> None:
        """Takes the job's settings and its totals so far, which replace earlier ones."""

    def log_points(self, points: list[LoggedPoint]) -> None:
        """Takes the points that belong to the next row."""

    def alert(self, run: Run, title: str, text: str) -> None:
        """Takes the news of a hang, once for each."""

    def send_tables(self, tables: Tables) -> None:
        """Takes the tables of a running job, every few minutes."""

    def job_ended(self) -> None:
        """Hears that the job has ended, before its last rows are sent."""

    def finish(self, tables: Tables, traces: list[Path], has_failed: bool) -> None:
        """Takes the last tables and the traces, and ends the run."""

    def explain(self, error: Exception, text: str) -> tuple[State, str]:
        """Returns the state and the reason for an exception from the other methods."""
        return "failed", f"Cannot send to {self.title} ({text or type(error).__name__})"

    @staticmethod
    def check_project(project: str | None) -> None:
        """Raises `UsageError` for a name that cannot be used, before anything is started."""

    @staticmethod
    def check_setup() -> "Check | None":
        """Returns this tracker's line in `gpuwatch doctor`."""
        return None


def import_extra(name: str) -> Any:
    """Imports a module of a package that gpuwatch does not need otherwise."""
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except ImportError as error:
        cause = "is not installed" if error.name == package else f"cannot be imported ({error})"
        raise UsageError(f"the {package} package {cause}: run `pip install {package}`") from error


def named(name: str) -> type[Tracker]:
    kind: type[Tracker] = pkgutil.resolve_name(TRACKERS[name])
    return kind
