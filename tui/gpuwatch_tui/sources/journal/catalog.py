"""Lists the runs in a folder, and finds the one that the user means."""

import heapq
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final, NamedTuple

from gpuwatch.records import paths
from gpuwatch.records.frames import Frame, NewerFormatError
from gpuwatch.records.journal import first_and_last_frames
from gpuwatch.records.structs import End, Progress, RunState, Start, Steps
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.updates import RankNews
from gpuwatch_tui.sources.journal import folders, newest
from gpuwatch_tui.sources.journal.sampling import Depth
from gpuwatch_tui.sources.live.follower import load
from gpuwatch_tui.sources.live.job_socket import runs_with_sockets
from gpuwatch_tui.sources.live.liveness import check_liveness

_RANKS_SAMPLED: Final = 8
_FEW_RUNS: Final = 16  # Reading this many delays no first frame.
_LONG_OVER_S: Final = 3600.0
_RECHECK_S: Final = 30.0
_MOST_JUST_ENDED: Final = 100  # a sweep may end thousands within the hour


class Entry(NamedTuple):
    folder: Path
    id: str
    name: str
    state: RunState
    steps: int
    started_unix_s: float
    wall_s: float
    pids: dict[int, int]  # rank by pid
    aliases: tuple[str, ...] = ()  # ids that were printed earlier, and lead here


class _Mark(NamedTuple):
    """Changes if a run must be read again."""

    changed_ns: int
    journal_bytes: int = 0


class _KnownRun(NamedTuple):
    entry: Entry
    journals: folders.Journals
    mark: _Mark | None  # when it was read


class Catalog:
    def __init__(self, runs: Path | None = None) -> None:
        self.runs = runs or paths.runs_folder()
        self.unreadable: dict[Path, str] = {}
        self.parents: list[Entry] = []  # left out of the entries, since they only spawned a run
        self.is_partial = False  # The last list held only the first entries.
        self._seen: dict[str, _KnownRun] = {}
        self._settled: dict[str, Entry] = {}  # not looked at until the next recheck
        self._rechecked = -math.inf

    def entries(self) -> list[Entry]:
        """Lists the runs, newest first."""
        sockets = runs_with_sockets(self.runs)
        names = sorted(sockets.union(folders.listing(self.runs)))
        # A view lists each second, and there may be thousands that are over.
        if is_recheck := time.monotonic() - self._rechecked >= _RECHECK_S:
            self._seen = {name: self._seen[name] for name in names if name in self._seen}
            self._settled = {}
        for name in sockets:
            self._settled.pop(name, None)
        entries, self.is_partial = self._entries_of(names, sockets), False
        if is_recheck:
            self._rechecked, self._settled = time.monotonic(), self._unlikely_to_change(sockets)
        return entries

    def first_entries(self, with_ended: bool = True) -> list[Entry]:
        """Lists the jobs that run on this machine or, if there are none, the newest runs."""
        names, sockets = folders.listing(self.runs), runs_with_sockets(self.runs)
        if len(names) <= _FEW_RUNS:
            return self.entries()
        entries, self.is_partial = self._entries_of(sorted(sockets), sockets), True
        if with_ended and all(entry.state != "running" for entry in entries):
            return self._entries_of(sorted(sockets | newest.among(self.runs, names)), sockets)
        return entries

    def _entries_of(self, names: list[str], sockets: set[str]) -> list[Entry]:
        by_id: dict[str, Entry] = {}
        for name in names:
            entry = self._settled.get(name) or self._entry(name, name in sockets)
            # Copies of one run from several nodes each read as the whole of it.
            if entry is not None and (entry.id not in by_id or name == entry.id):
                by_id[entry.id] = entry
        entries = sorted(by_id.values(), key=lambda entry: -entry.started_unix_s)
        replaced = {name for e in entries for name in e.aliases if e.steps or len(e.pids) > 1}
        self.parents = [entry for entry in entries if entry.id in replaced and not entry.steps]
        left_out = {entry.id for entry in self.parents}
        return [entry for entry in entries if entry.id not in left_out]

    def _unlikely_to_change(self, live: set[str]) -> dict[str, Entry]:
        """Returns the ended runs but the latest, which another machine may yet start again."""
        ended_unix_s = {
            name: max(mark.changed_ns / 1e9, entry.started_unix_s + entry.wall_s)
            for name, (entry, _, mark) in self._seen.items()
            if entry.state != "running" and mark is not None and name not in live
        }
        before_s = time.time() - _LONG_OVER_S
        for name in heapq.nlargest(_MOST_JUST_ENDED, ended_unix_s, key=ended_unix_s.__getitem__):
            if ended_unix_s[name] >= before_s:
                del ended_unix_s[name]
        return {name: self._seen[name].entry for name in ended_unix_s}

    def _entry(self, name: str, has_socket: bool) -> Entry | None:
        """Reads a run again if it may have changed. A folder changes when a rank joins or restarts.
        Until then, a few ranks can vouch that a large run is still running."""
        folder, seen = self.runs / name, self._seen.get(name)
        mark = _mark(folder, seen)
        if seen is None or mark is None or mark != seen.mark:
            journals = _journals(folder)
        elif seen.entry.state != "running":
            return seen.entry
        elif len(journals := seen.journals) > _RANKS_SAMPLED:
            ranks = sorted({rank for _, rank in journals})[:_RANKS_SAMPLED]
            few = {numbers: path for numbers, path in journals.items() if numbers[1] in ranks}
            if (now := self._read(folder, few, False)) is not None and now.state == "running":
                steps = max(now.steps, seen.entry.steps)
                return seen.entry._replace(name=now.name, steps=steps, wall_s=now.wall_s)
        if (entry := self._read(folder, journals, has_socket)) is not None:
            self._seen[name] = _KnownRun(entry, journals, mark)
        return entry

    def summary(self, folder: Path) -> Entry | None:
        has_socket = folder.name in runs_with_sockets(folder.parent)
        return self._read(folder, _journals(folder), has_socket)

    def _read(self, folder: Path, journals: folders.Journals, has_socket: bool) -> Entry | None:
        try:
            run = _read_ends(folder, journals)
            if not run.ranks and has_socket:
                run = load(folder)
        except FileNotFoundError:  # a rank has just moved out
            return None
        except (NewerFormatError, UsageError, OSError) as error:
            self.unreadable[folder] = str(error)
            return None
        starts = [process.start for process in run.ranks if process.start]
        if not starts:
            return None
        return Entry(
            folder,
            starts[0].run_id,
            run.name,
            run.state,
            run.steps(),
            run.started_unix_s,
            run.t_ns / 1e9,
            {start.process.pid: start.rank for start in starts},
            tuple({alias: None for start in starts for alias in start.aliases}),
        )

    def find(self, wanted: str | None) -> Path:
        """Finds a run by its name, the start of its id or its folder, or else the newest."""
        if wanted and os.sep in wanted and folders.journals_of(folder := _as_folder(wanted)):
            return folder
        # A whole id needs no search, unless it is that of a parent, which takes no steps.
        own = self.summary(self.runs / wanted) if wanted and folders.is_an_id(wanted) else None
        if own is not None and own.id == wanted and own.steps:
            return own.folder
        entries = self.entries()
        if not wanted:
            if entries:
                return entries[0].folder
            if self.unreadable:
                raise UsageError("cannot open {}: {}".format(*next(iter(self.unreadable.items()))))
            raise UsageError(
                f"there are no runs in {self.runs}. Add `import gpuwatch; gpuwatch.watch()` to a "
                "training script, or try `gpuwatch demo`."
            )
        if named := [entry for entry in entries if wanted in (entry.name, entry.id)]:
            return named[0].folder
        if folders.journals_of(folder := _as_folder(wanted)):
            return folder
        matching = [entry.folder for entry in entries if entry.id.startswith(wanted)]
        if not matching:  # a parent may have spawned several runs, and stands for the newest
            matching = [e.folder for e in entries if any(a.startswith(wanted) for a in e.aliases)]
            del matching[1:]
        matching += [folder for folder in self.unreadable if folder.name.startswith(wanted)]
        if len(matching) > 1:
            ids = ", ".join(folder.name for folder in matching[:5])
            raise UsageError(f"'{wanted}' is the start of {len(matching)} runs' ids: {ids}")
        if not matching:
            raise UsageError(f"no run is called '{wanted}'. `gpuwatch runs` lists them.")
        return matching[0]

    def open(
        self,
        wanted: str | None,
        depth: Depth | None = None,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> Run:
        folder = self.find(wanted)
        run = load(folder, depth, on_progress)
        if not run.ranks:
            raise folders.no_whole_record(folder)
        return run


def _mark(folder: Path, seen: _KnownRun | None) -> _Mark | None:
    try:
        changed_ns = folder.stat().st_mtime_ns
    except OSError:
        return None
    # Timestamps are coarse, so a folder that has just changed may change again unnoticed.
    if abs(time.time_ns() - changed_ns) <= 1e9:
        return None
    # A job on another machine that was given up for its silence may only have been suspended.
    if seen is not None and seen.entry.state == "killed" and seen.journals:
        return _Mark(changed_ns, folders.size_of(seen.journals[max(seen.journals)]))
    return _Mark(changed_ns)


def _as_folder(text: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(text)))
    return path.parent if path.suffix == paths.JOURNAL_SUFFIX else path


def _journals(folder: Path) -> folders.Journals:
    """Returns a run's journals. A folder that is no run is searched only if the user names it."""
    own = folders.journals_in(folder)
    return folders.merge(own, folders.from_other_nodes(folder, own)) if own else {}


def _read_ends(folder: Path, journals: folders.Journals) -> Run:
    """Reads a run from the first and last frames of its journals."""
    run = Run(folder.name)
    # The pace of its steps only serves to tell if another rank's copy stops short.
    kinds = (Start, Progress, End) if len(journals) == 1 else (Start, Progress, End, Steps)

    def read(rank: int, path: Path) -> None:
        for frame in first_and_last_frames(path):
            kept = [record for record in frame.records if isinstance(record, kinds)]
            run.apply(RankNews(rank, Frame(frame.first, frame.last, kept)))

    for (_, rank), path in sorted(journals.items()):
        read(rank, path)
        liveness = check_liveness(run.process(rank), path)
        run.apply(RankNews(rank, liveness))
        if liveness.status == "dead":  # it may have said its last just before
            read(rank, path)
    return run
