"""Reads one journal record by record. The model is no use here, since it thins a long history."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from gpuwatch.records.frames import NewerFormatError
from gpuwatch.records.metrics import Metrics
from gpuwatch.records.structs import RECOUNT, AnyRecord, Progress, Start, Steps
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.attempts import RankStream
from gpuwatch_tui.sources.journal import folders
from gpuwatch_tui.sources.journal.sampling import ReadProgress, SamplingReader

RowKind = Literal["step", "profiled step", "profiler", "startup"]


class StepRow(NamedTuple):
    kind: RowKind
    step: int  # the last that it holds
    steps: int
    start_ns: int
    samples: int | None
    tokens: int | None
    time_ns: dict[str, int]


class Journal:
    """One attempt of one rank. A first pass learns what only the end can tell. Later passes stop
    where that one did, even if the job is still writing."""

    def __init__(self, path: Path, progress: ReadProgress) -> None:
        self.start: Start | None = None
        self.last: Progress | None = None
        self.phases: dict[str, None] = {}
        self.logged: set[str] = set()  # the names of the metrics that the script logged
        self.damaged = 0
        self.is_thinned = False
        self._path = path
        self._progress = progress
        self._length: int | None = None
        self._void_rows = 0
        length = rows = 0
        for record in self.records():
            length += 1
            if isinstance(record, Start):
                self.start = record
            elif isinstance(record, Progress):
                self.last = record
                self.is_thinned |= record.journal_period_ns > 0
            elif isinstance(record, Metrics):
                self.logged.update(each.name for each in record.series if not each.is_observed)
            elif isinstance(record, Steps):
                self.phases |= dict.fromkeys(record.time_ns)
                rows += len(record.counts)
                if RECOUNT in record.counts:
                    self._void_rows = rows - record.counts[::-1].index(RECOUNT)
        self._length = length

    def records(self) -> Iterator[AnyRecord]:
        reader = SamplingReader(self._path, None, self._progress)  # with no share, it reads all
        records = itertools.chain.from_iterable(map(RankStream().records, reader.new_frames()))
        try:
            yield from itertools.islice(records, self._length)
        except NewerFormatError as error:
            raise UsageError(f"cannot open {self._path.parent}: {error}") from error
        except OSError as error:
            raise UsageError(f"cannot read {self._path}: {error.strerror}") from error
        self.damaged = max(self.damaged, reader.damaged)

    def rows(self) -> Iterator[StepRow]:
        has_samples = self.last is not None and self.last.samples is not None
        has_tokens = self.last is not None and self.last.tokens is not None
        seen = 0
        for record in (each for each in self.records() if isinstance(each, Steps)):
            start_ns, step = record.start_ns, record.first_step - 1
            columns = (record.counts, record.samples, record.tokens, *record.time_ns.values())
            for count, samples, tokens, *times in zip(*columns, strict=False):
                seen += 1
                step = 0 if count == RECOUNT else step + count
                time_ns = {name: ns for name, ns in zip(record.time_ns, times, strict=True) if ns}
                if seen <= self._void_rows or count <= 0:
                    is_profiler = seen > self._void_rows and "profiling" in time_ns
                    kind: RowKind = "profiler" if is_profiler else "startup"
                    yield StepRow(kind, step, 0, start_ns, None, None, time_ns)
                else:
                    kind = "profiled step" if list(time_ns) == ["profiling"] else "step"
                    work = (samples if has_samples else None, tokens if has_tokens else None)
                    yield StepRow(kind, step, count, start_ns, *work, time_ns)
                start_ns += sum(times)


Started = list[tuple[Start, Journal]]


def read(
    folder: Path, on_progress: Callable[[float], None] = lambda _: None
) -> tuple[Started, list[str]]:
    """Returns the run's journals, and notes for a reader of their rows. `on_progress` hears how
    many times over they have been read, now and as their rows are."""
    paths = folders.journals_of(folder)
    progress = ReadProgress(paths, on_progress)
    every = [Journal(path, progress) for _, path in sorted(paths.items())]
    if not every:
        raise UsageError(f"{folder} holds no journal, and an export is made from those")
    started = [(journal.start, journal) for journal in every if journal.start is not None]
    if not started:
        raise folders.no_whole_record(folder)
    notes = []
    if len(started) < len(every) or any(journal.damaged for journal in every):
        notes.append("part of the journal is damaged, and its rows are missing")
    if any(journal.is_thinned for journal in every):
        notes.append("the journal was thinned to fit its budget, so later rows hold several steps")
    last, _ = started[-1]
    if (seen := sum(start.attempt == last.attempt for start, _ in started)) < last.world_size:
        notes.append(f"only {seen} of {last.world_size} ranks are seen here")
    if any(map(folders.is_copy, paths.values())):
        notes.append("ranks on other nodes go only as far as a viewer has fetched them")
    return started, notes
