"""What the view and the printing commands need of this machine, or of the hosts behind ssh."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from gpuwatch.records.requests import Request
from gpuwatch_tui import units
from gpuwatch_tui.model.brief import Brief, Describe
from gpuwatch_tui.model.machine import Machine
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.sources.journal.catalog import Entry


class Delay(NamedTuple):
    state: str
    age_s: float
    cause: str = ""

    def __str__(self) -> str:
        return f"{self.state}, {units.elapsed(self.age_s)} old"


class Following(Protocol):
    """Keeps one run up to date: a `Follower` on this machine, or a `Mirror` of another."""

    folder: Path
    run: Run
    is_whole: bool  # all its ranks are read up to one moment, so it can be judged
    is_outline: bool  # there is more detail to be had
    is_wanted: bool  # another thread clears this, to cut a long read short
    loaded: float  # the share of its history that has come

    @property
    def is_loading(self) -> bool: ...
    @property
    def reachable(self) -> list[int]: ...
    def ask(self, request: Request) -> None: ...
    def poll(self) -> None: ...
    def carry_on_in(self, run: Run) -> None: ...
    def close(self) -> None: ...


class Host(Protocol):
    name: str
    machine: Machine
    on_news: Callable[[], object]

    @property
    def has_answered(self) -> bool: ...
    def now_ns(self) -> int: ...
    def delay(self) -> Delay | None: ...


class Source(ABC):
    """Hosts and their runs. Whoever reads a machine or a run holds `lock` meanwhile."""

    lock: threading.Lock
    hosts: Sequence[Host]
    is_remote = False  # then other threads bring its news, and not only `poll`
    machine_turns: Sequence[Path] = ()  # among several hosts, a path stands for each machine

    @abstractmethod
    def entries(self) -> list[Entry]:
        """Lists the runs, newest first."""

    def first_entries(self, with_ended: bool) -> list[Entry]:
        """Lists at least the runs that a view could open on, without waiting for the rest."""
        return self.entries()

    @property
    @abstractmethod
    def is_list_partial(self) -> bool:
        """Whether the last list held only the first entries."""

    @abstractmethod
    def brief(self, entry: Entry, describe: Describe) -> Brief | None:
        """Reads a run and has it described, on the host that keeps it, and without `lock`.
        Returns None if that host does not answer."""

    @abstractmethod
    def find(self, wanted: str) -> Path:
        """Returns the folder of the run that the user means, or raises a UsageError."""

    @abstractmethod
    def host_of(self, folder: Path | None) -> Host: ...

    @abstractmethod
    def follow(self, folder: Path, onward: bool = False, outline: bool = False) -> Following: ...

    @abstractmethod
    def open(self, folder: Path, on_fetched: Callable[[float], None]) -> Run:
        """Returns a run as it stands, once all its history has come."""

    @abstractmethod
    def read_machines(self) -> None:
        """Brings the machines up to date. The first call waits for their readings."""

    def choose_gpus(self, indices: frozenset[int] | None) -> None:
        with self.lock:
            for host in self.hosts:
                host.machine.chosen = indices

    def wait_for(self, following: Following, on_fetched: Callable[[float], None]) -> None:
        """Waits until a run's history has come. `on_fetched` hears how much has crossed a link."""
        following.poll()

    def badges(self, following: Following | None, host: Host) -> dict[str, tuple[str, bool]]:
        """Returns texts for the view's header, each with whether it is trouble."""
        return {}

    def check(self) -> None:  # noqa: B027 - this machine has no threads that could fail
        """Raises the error that has ended one of its threads, if any has."""

    def close(self) -> None:  # noqa: B027 - this machine has no links
        """Ends its links to the hosts."""
