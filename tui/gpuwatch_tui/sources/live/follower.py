"""Keeps a run up to date: the past from its journals, the present from its sockets."""

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Final

import msgspec

from gpuwatch.cluster import peers, state_files
from gpuwatch.records import paths
from gpuwatch.records.frames import NewerFormatError
from gpuwatch.records.profiles import Outcome
from gpuwatch.records.requests import Request
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.updates import Damaged, Loaded, RankLeft, RankNews, Update
from gpuwatch_tui.sources.journal import folders, sampling
from gpuwatch_tui.sources.journal.sampling import Depth, ReadProgress, SamplingReader
from gpuwatch_tui.sources.live.job_socket import new_sockets
from gpuwatch_tui.sources.live.rank_reader import RankReader
from gpuwatch_tui.sources.live.tcp_rank import TcpRank

# For a link, which may be slow. Rank 0 stands for the job, so the other ranks give way.
SLIM_OUTLINE: Final = sampling.OUTLINE._replace(others_bytes=64 << 10)
_SHORT_BYTES: Final = 1 << 20  # so quick to read that an outline first would only flicker
_FIRST_ANSWER_S: Final = 1.0
_CATCHING_UP_S: Final = 0.5  # of each later poll, while another node's history is coming
_MANY_JOURNALS: Final = 64
_SPARING_THRESHOLDS: Final = (700, 2, 1 << 30)  # Young collections are kept short too.
_RANKS_A_COLLECTION: Final = 64
_PORTS_OUTLIVE_S: Final = 300.0


class Follower:
    """Tells `run` what each poll finds. Whoever reads `run` on another thread holds `lock`.

    A run can turn out to be part of another, as its ranks meet, and is then left with no ranks.
    With `onward`, `run` becomes that other one. With a `depth`, long journals are sampled.
    """

    is_whole = True  # after each poll, all its ranks are read up to the same moment
    is_loading = False  # the first poll returns with its history

    def __init__(
        self,
        folder: Path,
        lock: "threading.Lock | None" = None,
        onward: bool = False,
        depth: Depth | None = None,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        self.folder = folder
        self.is_wanted = True  # another thread clears this, to cut a long read short
        self.loaded = 0.0
        self._lock = lock or threading.Lock()
        self._onward = onward
        self._thresholds: tuple[int, int, int] | None = None  # the collector's, to put back
        self._first_depth = depth
        self._on_progress = on_progress
        self._begin(folder)

    def _begin(self, home: Path) -> None:
        self.run = Run(home.name)
        self.is_outline = False  # there is more detail to be had
        self._home = home
        self._readers: dict[int, RankReader] = {}
        self._names: list[str] | None = None
        self._journals: folders.Journals = {}
        self._copied: folders.Journals | None = None
        self._damaged_earlier = 0
        self._depth = self._first_depth
        self._progress = ReadProgress({}, self._note_progress)

    @property
    def reachable(self) -> list[int]:
        """The ranks that take requests."""
        linked = {rank for rank, reader in self._readers.items() if reader.socket or reader.tcp}
        return [p.rank for p in self.run.ranks if p.rank in linked and p.state == "running"]

    def ask(self, request: Request, ranks: Iterable[int] | None = None) -> None:
        for rank in self.reachable if ranks is None else ranks:
            self._readers[rank].ask(request)

    def carry_on_in(self, run: Run) -> None:
        self.run = run

    def poll(self) -> None:
        with contextlib.suppress(CancelledError):
            tried = {self._home}
            self._poll()
            while self._onward and (home := self._next_home()) is not None and home not in tried:
                tried.add(home)
                self.close()
                self._begin(home)
                self._poll()

    def _poll(self) -> None:
        is_first = self._names is None
        try:
            self._find_journals()
            is_new = not self._reaches_everyone() and self._find_sockets()
            for reader in self._readers.values():
                if not reader.is_over:
                    reader.read()
                # Dropping old history offsets the collector's count of new objects. They would
                # pile up, for one collection that holds up a key.
                if self._thresholds is not None and reader.rank % _RANKS_A_COLLECTION == 0:
                    gc.collect(1)
            is_new |= self._find_ports()
            self._wait(_FIRST_ANSWER_S if is_new else 0.0, is_first)
            for rank, reader in list(self._readers.items()):
                reader.look()
                if reader.has_moved:
                    self._forget(rank)
                elif reader.is_over:
                    reader.close()
                    self._read_late_summaries(reader)
        except NewerFormatError as error:
            raise UsageError(f"cannot open {self.folder}: {error}") from error
        journals = [each.journal_reader for each in self._readers.values() if each.journal_reader]
        self._apply(Damaged(self._damaged_earlier + sum(journal.damaged for journal in journals)))
        if self._depth in (sampling.OUTLINE, SLIM_OUTLINE):
            self._depth = sampling.DETAIL  # for journals that appear later
            self.is_outline = self.run.has_unread_parts or any(r.has_skipped for r in journals)
            self._apply(Loaded(0.0 if self.is_outline else 1.0))

    def _note_progress(self, share: float) -> None:
        if not self.is_wanted:
            raise CancelledError
        self.loaded = min(1.0, share)
        self._on_progress(self.loaded)

    def _apply(self, update: Update) -> None:
        """Holds the lock for one update, and so never while a disk or a socket is read."""
        with self._lock:
            self.run.apply(update)

    def _find_journals(self) -> None:
        names = folders.listing(self._home)
        if names == self._names:
            return
        self._names, found = names, folders.journals_in(self._home, names)
        if self._copied is None:
            self._copied = folders.from_other_nodes(self._home, found)
        earlier, self._journals = self._journals, folders.merge(found, self._copied)
        if not earlier:
            self._progress = ReadProgress(self._journals, self._note_progress)
        for attempt, rank in earlier.keys() - self._journals.keys():
            reader = self._readers.get(rank)
            if reader is not None and reader.attempt == attempt and _has_left(reader):
                self._forget(rank)
        if len(self._journals) > _MANY_JOURNALS and self._first_depth is not None:
            self._depth = sampling.MANY_RANKS
            # A full collection would stop the screen for a second, and history holds no cycles.
            self._thresholds = self._thresholds or gc.get_threshold()
            gc.set_threshold(*_SPARING_THRESHOLDS)
        if self._depth is sampling.OUTLINE and self._progress.total_bytes <= _SHORT_BYTES:
            self._depth = sampling.DETAIL
        shares = self._depth.shares(self._journals) if self._depth else {}
        # Attempts are read in turn, since each counts on from where all ranks left off.
        for attempt in sorted({attempt for attempt, _ in self._journals}):
            ranks = sorted(rank for number, rank in self._journals if number == attempt)
            self._finish_before(attempt)
            for rank in ranks:
                reader, path = self._reader_of(attempt, rank), self._journals[attempt, rank]
                if reader is not None and reader.journal != path:
                    reader.use_journal(SamplingReader(path, shares.get(rank), self._progress))

    def _finish_before(self, attempt: int) -> None:
        for reader in self._readers.values():
            if reader.attempt < attempt and not reader.is_over:
                reader.read()
                reader.look()

    def _reader_of(self, attempt: int, rank: int) -> RankReader | None:
        """Returns the reader of that attempt, or None if a later attempt has followed it."""
        reader = self._readers.get(rank)
        if reader is not None and reader.attempt >= attempt:
            return reader if reader.attempt == attempt else None
        if reader is not None:
            reader.read()
            reader.look()
            reader.close()
            self._damaged_earlier += reader.journal_reader.damaged if reader.journal_reader else 0
        with self._lock:
            self._readers[rank] = RankReader(self.run.process(rank), rank, attempt, self._apply)
        return self._readers[rank]

    def _forget(self, rank: int) -> None:
        self._readers.pop(rank).close()
        self._names = []  # so that any earlier attempts of it are read again
        self._apply(RankLeft(rank))

    def _reaches_everyone(self) -> bool:
        return 0 < len(self.reachable) == self.run.world_size

    def _find_sockets(self) -> bool:
        found = new_sockets(self._home, {reader.address for reader in self._readers.values()})
        for rank, address in found.items():
            attempt, _ = paths.attempt_and_rank(address.name) or (0, rank)
            if (reader := self._reader_of(attempt, rank)) is not None and not reader.is_over:
                reader.connect(address)
        return bool(found)

    def _find_ports(self) -> bool:
        """Connects to the ranks on other nodes, and says whether any was new. Only rank 0's node
        has their addresses: a run folder alone never leads to the network."""
        run = self.run
        if not run.ranks or self._reaches_everyone():
            return False
        near = [p for p in run.ranks if not p.liveness.is_copy]
        if all(time.time() - p.ending().unix_s > _PORTS_OUTLIVE_S and p.is_over for p in near):
            return False
        note = peers.note_name(self._home.parent, self._home.name)
        if (directory := state_files.read(note, peers.Directory)) is None:
            return False
        is_new = False
        for peer in directory.peers:
            reader = self._reader_of(directory.attempt, peer.rank)
            if reader is None or reader.tcp or reader.socket or reader.is_over:
                continue
            copy = None
            if reader.journal is None or folders.is_copy(reader.journal):
                path = paths.journal_path(Path(), run.id, peer.rank, directory.attempt)
                copy, is_new = self._home / path.with_suffix(paths.COPY_SUFFIX).name, True
                if reader.journal_reader is None:
                    reader.journal_reader = SamplingReader(copy, None, self._progress)
            reader.tcp = TcpRank(peer, directory, copy)
        return is_new

    def _wait(self, patience_s: float, to_the_end: bool) -> None:
        """Waits for first answers, and for history as long as it keeps coming."""
        deadline = time.monotonic() + patience_s
        limit = time.monotonic() + max(patience_s, _CATCHING_UP_S)
        while waiting := [reader for reader in self._readers.values() if reader.is_waiting]:
            fetched = _fetched_bytes(waiting)
            for reader in waiting:
                reader.read(0.01 if patience_s and reader is waiting[0] else 0.0)
            if _fetched_bytes(waiting) > fetched:
                patience_s, deadline = _FIRST_ANSWER_S, time.monotonic() + _FIRST_ANSWER_S
            if time.monotonic() >= (deadline if to_the_end else min(deadline, limit)):
                return

    def _next_home(self) -> Path | None:
        run = self.run
        has_spawned = any(name.endswith(paths.SPAWNED_SUFFIX) for name in self._names or ())
        if run.ranks and (run.steps() or not has_spawned):
            return None
        # A child that we followed may have joined its parent, or another of the children.
        return folders.successor(self._home) or (None if run.ranks else self.folder)

    def _read_late_summaries(self, reader: RankReader) -> None:
        process, folder = reader.process, reader.journal.parent if reader.journal else self._home
        for capture in list(process.captures.values()):
            if capture.state == "summarising" and capture.file:
                path = paths.outcome_path(folder / Path(capture.file).name)
                with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
                    outcome = msgspec.msgpack.decode(path.read_bytes(), type=Outcome)
                    self._apply(RankNews(reader.rank, outcome.of(capture)))

    def close(self) -> None:
        if self._thresholds is not None:
            gc.set_threshold(*self._thresholds)
        for reader in self._readers.values():
            reader.close()


def _fetched_bytes(readers: list[RankReader]) -> int:
    return sum(reader.tcp.fetched_bytes for reader in readers if reader.tcp)


def _has_left(reader: RankReader) -> bool:
    """Says whether a rank whose journal is gone has moved. If the user has deleted the journal,
    its socket remains, or it had ended."""
    now = reader.process.progress.latest
    if reader.address is not None and reader.address.exists():
        return False
    return not reader.is_over or now is None or not now.steps


def load(
    folder: Path, depth: Depth | None = None, on_progress: Callable[[float], None] = lambda _: None
) -> Run:
    follower = Follower(folder, depth=depth, on_progress=on_progress)
    with contextlib.closing(follower):
        follower.poll()
    return follower.run
