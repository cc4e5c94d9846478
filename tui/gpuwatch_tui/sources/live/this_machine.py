"""The machine that the viewer runs on, and the runs in its folder, as a source."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from gpuwatch_tui.model.brief import Brief, Describe
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.sources.briefs import read_brief
from gpuwatch_tui.sources.journal.catalog import Catalog, Entry
from gpuwatch_tui.sources.journal.sampling import DETAIL, OUTLINE
from gpuwatch_tui.sources.live.follower import Follower, load
from gpuwatch_tui.sources.live.local import LocalSampler, this_machine
from gpuwatch_tui.sources.source import Host, Source


class ThisMachine(Source):
    """A source that is its own one host."""

    has_answered = True

    def __init__(self, catalog: Catalog) -> None:
        self.lock, self.hosts, self.machine = threading.Lock(), [self], this_machine()
        self.name = self.machine.name
        self.on_news: Callable[[], object] = lambda: None
        self._catalog = catalog
        self._sampler: LocalSampler | None = None

    def entries(self) -> list[Entry]:
        return self._catalog.entries()

    def first_entries(self, with_ended: bool) -> list[Entry]:
        return self._catalog.first_entries(with_ended)

    @property
    def is_list_partial(self) -> bool:
        return self._catalog.is_partial

    def brief(self, entry: Entry, describe: Describe) -> Brief:
        return read_brief(entry.folder, entry.state == "running", describe)

    def find(self, wanted: str) -> Path:
        if self._catalog.summary(folder := self._catalog.find(wanted)) is None:
            self._catalog.open(str(folder), DETAIL)  # this raises, with the reason
        return folder

    def host_of(self, folder: Path | None) -> Host:
        return self

    def follow(self, folder: Path, onward: bool = False, outline: bool = False) -> Follower:
        return Follower(folder, self.lock, onward, OUTLINE if outline else DETAIL)

    def open(self, folder: Path, on_fetched: Callable[[float], None]) -> Run:
        return load(folder, DETAIL)

    def read_machines(self) -> None:
        if self._sampler is None:
            self._sampler = LocalSampler(self.lock, self.machine)
            self._sampler.snapshot()
        else:
            self._sampler.sample_host()
            self._sampler.sample_gpus()

    def now_ns(self) -> int:
        return time.monotonic_ns()

    def delay(self) -> None:
        return None
