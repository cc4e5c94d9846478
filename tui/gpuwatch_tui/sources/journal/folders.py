"""Finds a run's journals: in its folder, in copies from other nodes, or where it has moved to."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from gpuwatch.records import paths
from gpuwatch.records.frames import NewerFormatError
from gpuwatch.records.journal import opening_frame
from gpuwatch.records.structs import Start
from gpuwatch_tui.errors import UsageError

Journals = dict[tuple[int, int], Path]  # by attempt and rank

_DEEPEST: Final = 3
_MOST_FOLDERS: Final = 20_000


def listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def journals_in(folder: Path, names: list[str] | None = None) -> Journals:
    """Returns the folder's journals. A viewer's copy counts where the original is missing."""
    names = listing(folder) if names is None else names
    return {
        numbers: folder / name
        for suffix in (paths.COPY_SUFFIX, paths.JOURNAL_SUFFIX)
        for name in names
        if name.endswith(suffix) and name.startswith("rank-")
        if (numbers := paths.attempt_and_rank(name))
    }


def journals_of(folder: Path) -> Journals:
    """Returns all the run's journals, with those copied from other nodes."""
    own = journals_in(folder)
    return merge(own, from_other_nodes(folder, own))


def no_whole_record(folder: Path) -> UsageError:
    return UsageError(f"{folder} holds no whole record: its journal is empty or damaged")


def size_of(journal: Path) -> int:
    try:
        return journal.stat().st_size
    except OSError:
        return 0


def is_copy(journal: Path | None) -> bool:
    return journal is not None and journal.name.endswith(paths.COPY_SUFFIX)


def start_of(journals: Journals) -> Start | None:
    """Returns the `Start` of the latest attempt."""
    for numbers in sorted(journals, key=lambda numbers: (-numbers[0], numbers[1]))[:4]:
        with contextlib.suppress(OSError, NewerFormatError):
            for record in frame.records if (frame := opening_frame(journals[numbers])) else ():
                if isinstance(record, Start):
                    return record
    return None


def from_other_nodes(folder: Path, own: Journals) -> Journals:
    """Returns the rest of the run, from folders that were copied into this one or beside it. A
    folder with no journal of its own stands for the newest run beneath it."""
    start = start_of(own)
    originals = [numbers for numbers, path in own.items() if not is_copy(path)]
    if own and (start is None or len(originals) >= start.world_size * (start.attempt + 1)):
        return {}
    parts = list(_runs_in(_beneath(folder)))
    if start is not None:
        # Folders that gpuwatch has named are other runs, and there may be thousands.
        names = [n for n in listing(folder.parent) if n == start.run_id or not is_an_id(n)]
        parts += _runs_in(folder.parent / name for name in names)
    elif parts:
        start = max((found for found, _ in parts), key=lambda found: found.unix_s)
    merged: Journals = {}
    for found, journals in parts:
        if start is not None and found.run_id == start.run_id:
            merged = merge(merged, journals)
    return merged


def merge(first: Journals, second: Journals) -> Journals:
    """Keeps the longer of two files for one rank, and the rank's own before a viewer's copy."""

    def worth(path: Path) -> tuple[bool, int]:
        try:
            return not is_copy(path), path.stat().st_size
        except OSError:
            return False, -1

    merged = first | second
    for numbers in first.keys() & second.keys():
        merged[numbers] = max(first[numbers], second[numbers], key=worth)
    return merged


def successor(folder: Path) -> Path | None:
    """Returns the newest run that answers to this one's id, as its ranks have met or spawned."""
    runs = _runs_in(folder.parent / name for name in listing(folder.parent))
    found = [(start.unix_s, start.run_id) for start, _ in runs if folder.name in start.aliases]
    return folder.parent / max(found)[1] if found else None


def is_an_id(name: str) -> bool:
    return len(name) == 10 and not name.strip("0123456789abcdef")


def _runs_in(candidates: Iterator[Path]) -> Iterator[tuple[Start, Journals]]:
    for candidate in candidates:
        if (journals := journals_in(candidate)) and (start := start_of(journals)):
            yield start, journals


def _beneath(folder: Path) -> Iterator[Path]:
    level, room = [folder], _MOST_FOLDERS
    for _ in range(_DEEPEST):
        parents, level = level, []
        for parent in parents:
            with contextlib.suppress(OSError), os.scandir(parent) as entries:
                level += [Path(e.path) for e in entries if e.is_dir(follow_symlinks=False)]
            if len(level) > room:
                break
        yield from level[:room]
        room = max(0, room - len(level))
