"""The table of the GPUs' processes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Final, NamedTuple

from rich.cells import cell_len

from gpuwatch.records.structs import GpuProcess
from gpuwatch_tui import units
from gpuwatch_tui.model.machine import Owner, Usage
from gpuwatch_tui.view.components import colours
from gpuwatch_tui.view.components.scene import GpuTrack, Scene
from gpuwatch_tui.view.render.table import Column, FigureColumn, cells, heading, width_taken
from gpuwatch_tui.view.render.text import FAINT, STRONG, Line, clickable

NONE_LISTED: Final = "No process is listed on a GPU"
_RECORDED: Final = Owner(None, "not recorded")
_UNKNOWN: Final = Usage(None, None, None)
_LONGEST_USER: Final = 12
_USAGE_FROM: Final = 72  # cells across
_NAMES_FROM: Final = 30  # cells, for a job's name and its command


class ProcessRow(NamedTuple):
    gpu: int
    process: GpuProcess
    owner: Owner
    usage: Usage
    job: str | None

    @property
    def key(self) -> str:
        return f"{self.gpu}/{self.process.pid}"


def _figures(title: str, width: int, field: str, text: Callable[[Any], str]) -> Column[ProcessRow]:
    value = attrgetter(field)
    return FigureColumn(title, width, lambda row: text(value(row)), sort_key=value, descends=True)


_GPU: Final = Column[ProcessRow]("GPU", 4, lambda row: f"{row.gpu:>3}", sort_key=attrgetter("gpu"))
_PID: Final = replace(_figures("pid", 8, "process.pid", str), descends=False)
_OF_THE_GPU: Final = (
    _figures("memory", 9, "process.memory_bytes", units.size),
    _figures("busy", 6, "process.utilization_pct", lambda share: units.with_unit(share, "%")),
)
_OF_THE_HOST: Final = (
    _figures("CPU", 7, "usage.cores_busy", units.percent),
    _figures("RAM", 9, "usage.memory_bytes", units.size),
    _figures("time", 8, "usage.running_s", lambda s: units.DASH if s is None else units.elapsed(s)),
)
_COMMAND: Final = Column[ProcessRow](
    "command", None, lambda row: "", gap=2, sort_key=lambda row: row.owner.command.lower()
)


def rows(scene: Scene, first: GpuTrack | None = None) -> list[ProcessRow]:
    watcher, machine, found = scene.watcher, scene.machine, []
    pinned = watcher.folder if watcher.is_pinned else None
    jobs = [job for job in watcher.entries if job.state == "running" or job.folder == pinned]
    names = {pid: job.name for job in jobs for pid in job.pids}
    for track in sorted(scene.gpus, key=lambda track: track is not first):
        for process in track.sample.processes:
            owner, usage = _RECORDED, _UNKNOWN
            # A pid in a recording, or on another node, says nothing of the one that has it here.
            if track.is_here and scene.is_now:
                owner = machine.owners.get(process.pid, owner)
                usage = machine.usage.get(process.pid, usage)
            job = names.get(process.pid)
            found.append(ProcessRow(track.sample.index, process, owner, usage, job))
    return found


class ProcessTable:
    """Chooses columns that suit these rows, and draws them."""

    def __init__(self, found: Sequence[ProcessRow], width: int, with_usage: bool = False) -> None:
        longest = max(map(cell_len, {row.owner.user or "" for row in found}), default=0)
        user_width = min(_LONGEST_USER, max(cell_len("user↑"), longest))
        user = Column("user", user_width, _user, gap=2, sort_key=_by_user)
        usage = _OF_THE_HOST if with_usage and width >= _USAGE_FROM else ()
        self.columns = [_GPU, _PID, user, *_OF_THE_GPU, *usage, _COMMAND]
        room = width - width_taken(self.columns)
        texts = {(f"● {row.job}  " if row.job else "") + row.owner.command for row in found}
        self.cuts_commands = any(cell_len(text) > room for text in texts)
        self._names_jobs = room >= _NAMES_FROM or not self.cuts_commands

    def lines(self, row: ProcessRow, takes_two: bool = False) -> list[Line]:
        job = f"● {row.job}  " if self._names_jobs or takes_two else "● "
        line = [*cells(self.columns, row), (job if row.job else "", f"{STRONG} {colours.GPU}")]
        command = (row.owner.command, "" if row.owner.user else FAINT)
        lines = [line, [(" " * 14, ""), command]] if takes_two else [[*line, command]]
        return [clickable(each, f"pid:{row.key}") for each in lines]


def _user(row: ProcessRow) -> str:
    return row.owner.user or units.DASH


def _by_user(row: ProcessRow) -> tuple[bool, str]:
    return row.owner.user is None, row.owner.user or ""


def brief(found: Sequence[ProcessRow], width: int, height: int) -> list[Line]:
    """Lists the first processes, in at most `height` lines."""
    shown = found if len(found) < height else found[: max(0, height - 2)]
    table = ProcessTable(shown, width)
    lines = [table.lines(row)[0] for row in shown]
    if shown:
        lines.insert(0, heading(table.columns, "column"))
    if (left := len(found) - len(shown)) and height > 0:
        more = f"{left:,} more processes" if shown else f"Processes on the GPUs: {left:,}"
        lines.append(clickable([(f"{more}. Press 6 for all", FAINT)], "6"))
    elif len(lines) < height and any(row.owner.own and not row.job for row in shown):
        hint = "To see where a process spends its time, press 6, choose it and press enter"
        lines.append(clickable([(hint, FAINT)], "6"))
    return lines
