"""A run's journals as a tracker's rows. A row's number is the second at which it begins, so every
reading of a recording numbers them alike, and a later upload can carry on from an earlier one."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Final, NamedTuple

from gpuwatch.records.counting import Counting
from gpuwatch.records.figures import (
    PREFIX,
    TOTAL,
    Counts,
    Figures,
    Work,
    counted,
    readings,
    scope,
    under,
)
from gpuwatch.records.frames import Frame
from gpuwatch.records.journal import JournalReader
from gpuwatch.records.metrics import Metrics
from gpuwatch.records.structs import AnyRecord, ProcessId, Progress, Scalars, Steps
from gpuwatch_tui.model.attempts import JobStreams, RankStream
from gpuwatch_tui.model.sharing import sharing
from gpuwatch_tui.sources.journal import folders

# A tracker that numbers rows by the step gets this too, to tell a later upload where to carry on.
ROW_NUMBER: Final = f"{PREFIX}elapsed_s"

_SHORTEST_VALIDITY_S: Final = 3.0
_PIECE_BYTES: Final = 1 << 14
_EVERY_SECOND_UNTIL_S: Final = 3 * 3600


class LoggedPoint(NamedTuple):
    name: str
    value: float
    step: int
    unix_s: float


def row_number(second: int) -> int:
    """Returns the row that holds this second. A row covers a second at first, and twice as long
    each time that the run's age doubles, so it takes 30 years to reach W&B's advised 100,000."""
    length_s = 1 << (max(0, second) // _EVERY_SECOND_UNTIL_S).bit_length()
    return second - second % length_s


class _ReadAhead:
    """Holds a journal's next frames up to a heartbeat, so that journals can be merged by time."""

    def __init__(self, path: Path) -> None:
        self.reader = JournalReader(path, _PIECE_BYTES)  # a thousand may be read side by side
        self.stream = RankStream()
        self.frames: list[Frame] = []
        self.unix_s: float | None = None  # of the heartbeat, once `frames` has reached one
        self._unread: Iterator[Frame] = iter(())

    def peek(self) -> bool:
        while self.unix_s is None:
            if (frame := next(self._unread, None)) is None:
                self._unread = self.reader.new_frames()
                if (frame := next(self._unread, None)) is None:
                    return False
            self.frames.append(frame)
            for record in self.stream.records(frame):
                if isinstance(record, Progress) and self.stream.start is not None:
                    self.unix_s = self.stream.start.unix_s + record.t_ns / 1e9
        return True


class _RankFigures:
    def __init__(self) -> None:
        self.work = self._sent = Work(Counter())
        self.counts: Counts = (0, None, None)
        self.counting = Counting()
        self.rates: Figures = {}
        self.valid_until_s = 0.0
        self.readings: Figures = {}
        self.points: dict[tuple[str, bool], list[LoggedPoint]] = {}  # by name and being observed

    def add(self, record: AnyRecord, began_unix_s: float) -> None:
        if isinstance(record, Steps):
            self.work = self.work.plus(record)
        elif isinstance(record, Progress) and record.steps:
            self.counts = (record.steps, record.samples, record.tokens)
            self.counting = record.counting
        elif isinstance(record, Scalars):
            for name, value in record.values.items():
                point = LoggedPoint(name, value, record.step, began_unix_s + record.t_ns / 1e9)
                self.points.setdefault((name, False), []).append(point)
        elif type(record) is Metrics:
            for points in record.series:
                self.points.setdefault((points.name, points.is_observed), []).extend(
                    LoggedPoint(points.name, value, step, began_unix_s + t_ms / 1e3)
                    for step, t_ms, value, _ in record.each_of(points)
                )
        else:
            self.readings |= readings(record)

    def take_rates(self, unix_s: float) -> Figures:
        work, self._sent = self.work.since(self._sent), self.work
        if rates := work.figures(self.counts):
            self.rates = rates
            self.valid_until_s = unix_s + max(_SHORTEST_VALIDITY_S, 2 * work.time_ns.total() / 1e9)
        return rates


class Rows:
    def __init__(self, folder: Path, has_metrics: bool = True) -> None:
        self.points: list[LoggedPoint] = []  # of the row that was yielded last
        self.logged: set[str] = set()  # Observed metrics of these names are left out.
        self._has_metrics = has_metrics  # Each row then has the last point of each.
        self._rank_of: dict[tuple[str, bool], int] = {}  # Each metric comes from one rank.
        self._folder = folder
        self._journals: dict[tuple[int, int], _ReadAhead] = {}
        self._copied = folders.from_other_nodes(folder, folders.journals_in(folder))
        self._streams = JobStreams()
        self._attempt = 0
        self._ranks: dict[int, _RankFigures] = {}
        self._world_size = 1
        self._origin_s: float | None = None
        self._next = 0
        self._unix_s: float | None = None  # of the row being gathered

    def read(self, running: Collection[ProcessId] = ()) -> Iterator[tuple[int, Figures]]:
        """Yields the new rows, with their numbers, that no running process can add to."""
        for key, path in folders.merge(folders.journals_in(self._folder), self._copied).items():
            if key not in self._journals:
                self._journals[key] = _ReadAhead(path)
        journals = [journal for _, journal in sorted(self._journals.items())]
        while ahead := [journal for journal in journals if journal.peek()]:
            if self._origin_s is None:
                starts = [journal.stream.start for journal in ahead if journal.stream.start]
                self._origin_s = min(starts, key=lambda start: (start.attempt, start.rank)).unix_s
            due = [(self._second(journal), journal) for journal in ahead]
            second = min(second for second, _ in due)
            behind = (journal.stream.start for journal in journals if journal.unix_s is None)
            if any(start and start.process in running for start in behind):
                return
            if second > self._next and (row := self._take_row()):
                yield self._next, row
            self._next = second
            for journal in (journal for its_second, journal in due if its_second == second):
                self._add(journal)
        if not running and (row := self._take_row()):
            self._next += 1
            yield self._next - 1, row

    def share_read(self) -> float:
        readers = [journal.reader for journal in self._journals.values()]
        total_bytes = sum(folders.size_of(reader.path) for reader in readers)
        return min(1.0, sum(reader.offset for reader in readers) / max(1, total_bytes))

    def totals(self) -> Figures:
        """Returns the rates of the whole run, as far as it has been read."""
        rates = {number: rank.work.figures(rank.counts) for number, rank in self._ranks.items()}
        present = {number: rates[number] for number in rates if number < self._world_size}
        totals = under(PREFIX + TOTAL, self._of_the_job(present))
        for number, rank in self._ranks.items() if self._world_size > 1 else ():
            own = counted(rank.counts) | rates[number]
            totals |= under(scope(number, self._world_size) + TOTAL, own)
        return totals

    def _second(self, journal: _ReadAhead) -> int:
        return max(self._next, row_number(int((journal.unix_s or 0) - (self._origin_s or 0))))

    def _add(self, journal: _ReadAhead) -> None:
        start, frames, unix_s = journal.stream.start, journal.frames, journal.unix_s
        journal.frames, journal.unix_s = [], None
        if start is None or unix_s is None or start.attempt < self._attempt:
            return
        if start.attempt > self._attempt:
            self._attempt = start.attempt
            for rank in self._ranks.values():
                rank.valid_until_s = 0.0
        if start.rank not in self._ranks:
            self._ranks = dict(sorted({**self._ranks, start.rank: _RankFigures()}.items()))
        stream = self._streams.by_rank[start.rank]
        for frame in frames:
            for record in stream.records(frame):
                self._ranks[start.rank].add(record, (stream.start or start).unix_s)
        self._world_size = start.world_size
        self._unix_s = max(self._unix_s or 0.0, unix_s)

    def _steps(self) -> int:
        return max((rank.counts[0] for rank in self._ranks.values()), default=0)

    def _take_row(self) -> Figures:
        unix_s, self._unix_s = self._unix_s, None
        if unix_s is None:
            return {}
        self.points = list(self._take_points())
        row = {point.name: point.value for point in self.points if self._has_metrics}
        has_stepped = False
        for number, rank in reversed(self._ranks.items()):  # so the lowest rank's steps decide
            rates = rank.take_rates(unix_s)
            has_stepped = bool(rates)
            row |= under(scope(number, self._world_size), rates | rank.readings)
            rank.readings = {}
        if has_stepped:  # the other ranks' frames for the same steps may fall in the next second
            recent = {n: r.rates for n, r in self._ranks.items() if r.valid_until_s >= unix_s}
            row |= under(PREFIX, self._of_the_job(recent))
        return row | {PREFIX + "step": self._steps(), "_timestamp": unix_s}

    def _take_points(self) -> Iterator[LoggedPoint]:
        for rank in self._ranks.values():
            self.logged.update(name for name, is_observed in rank.points if not is_observed)
        for number, rank in self._ranks.items():
            taken, rank.points = rank.points, {}
            for (name, is_observed), points in taken.items():
                if not name or name.startswith(("_", PREFIX)):
                    continue
                first = self._rank_of.get((name, is_observed), number)
                if number <= first and not (is_observed and name in self.logged):
                    self._rank_of[name, is_observed] = number
                    yield from points

    def _of_the_job(self, rates: dict[int, Figures]) -> Figures:
        """Returns the lead's step time, and with every rank heard, summed rates and mean shares."""
        known = [figures for figures in rates.values() if figures]
        job = {"step_s": known[0]["step_s"]} if known else {}
        if len(known) < self._world_size:
            return job
        shared = sharing([self._ranks[rank].counting for rank in rates if rates[rank]])
        counted = {"samples_per_s": shared.samples_of, "tokens_per_s": shared.tokens_of}
        for key in {key: None for figures in known for key in figures if key != "step_s"}:
            if key in counted and shared.is_unknown:
                continue
            total = sum(known[at].get(key, 0) for at in counted.get(key, range(len(known))))
            if key.startswith("phase_pct/"):
                job[key] = total / len(known)
            elif all(key in figures for figures in known):
                job[key] = total
        return job
