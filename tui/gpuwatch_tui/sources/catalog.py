"""Lists the runs in a folder, and finds the one that the user means."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from gpuwatch.records import places
from gpuwatch.records.frames import NewerFormatError
from gpuwatch.records.journal import first_and_last_frames
from gpuwatch.records.structs import RunState
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.sources.follower import journals, load
from gpuwatch_tui.sources.job_socket import live_sockets
from gpuwatch_tui.sources.pulse import take_pulse


class Entry(NamedTuple):
    folder: Path
    id: str
    name: str
    state: RunState
    steps: int
    started_unix_s: float
    wall_s: float
    pids: dict[int, int]  # rank by pid


class Catalog:
    def __init__(self, runs: Path | None = None) -> None:
        self.runs = runs or places.runs_folder()
        self.unreadable: dict[Path, str] = {}
        self._ended: dict[str, Entry] = {}

    def entries(self) -> list[Entry]:
        """Newest first."""
        sockets = live_sockets(self.runs)
        names = set(sockets)
        with contextlib.suppress(OSError):
            names.update(os.listdir(self.runs))
        entries = []
        for name in names:
            entry = self._ended.get(name) or self._read(self.runs / name, name in sockets)
            if entry is not None:
                entries.append(entry)
                if entry.state != "running" and name not in sockets:
                    self._ended[name] = entry
        return sorted(entries, key=lambda entry: -entry.started_unix_s)

    def summary(self, folder: Path) -> Entry | None:
        return self._read(folder, folder.name in live_sockets(folder.parent))

    def _read(self, folder: Path, has_socket: bool) -> Entry | None:
        try:
            run = _glance(folder)
            if not run.ranks and has_socket:
                run = load(folder)
        except (NewerFormatError, UsageError, OSError) as error:
            self.unreadable[folder] = str(error)
            return None
        if not run.ranks:
            return None
        pids = {p.start.process.pid: p.rank for p in run.ranks if p.start}
        run_id = run.lead.start.run_id if run.lead.start else run.id
        return Entry(
            folder,
            run_id,
            run.name,
            run.state,
            run.steps(),
            run.started_unix_s,
            run.t_ns / 1e9,
            pids,
        )

    def find(self, wanted: str | None) -> Path:
        """`wanted` is a name, the start of an id, or a folder. Left out, it is the newest run."""
        if wanted and os.sep in wanted and journals(folder := _as_folder(wanted)):
            return folder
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
        if journals(folder := _as_folder(wanted)):
            return folder
        matching = [entry.folder for entry in entries if entry.id.startswith(wanted)]
        matching += [folder for folder in self.unreadable if folder.name.startswith(wanted)]
        if len(matching) > 1:
            ids = ", ".join(folder.name for folder in matching[:5])
            raise UsageError(f"'{wanted}' is the start of {len(matching)} runs' ids: {ids}")
        if not matching:
            raise UsageError(f"no run is called '{wanted}'. `gpuwatch runs` lists them.")
        return matching[0]

    def find_running(self, wanted: str | None) -> Path:
        """Left out, it is the newest run that is still running, if there is one."""
        running = [] if wanted else [e.folder for e in self.entries() if e.state == "running"]
        return running[0] if running else self.find(wanted)

    def open(self, wanted: str | None) -> Run:
        folder = self.find(wanted)
        run = load(folder)
        if not run.ranks:
            raise UsageError(f"{folder} holds no whole record: its journal is empty or damaged")
        return run


def _as_folder(text: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(text)))
    return path.parent if path.suffix == places.JOURNAL_SUFFIX else path


def _glance(folder: Path) -> Run:
    run = Run(folder.name)
    for rank, path in journals(folder).items():
        process = run.process(rank)
        for _ in range(2):  # again if it has died, in case it said its last just before
            for frame in first_and_last_frames(path):
                process.apply(frame)
            if process.pulse.status == "dead":
                break
            process.pulse = take_pulse(process, path)
            if process.pulse.status != "dead":
                break
    return run
