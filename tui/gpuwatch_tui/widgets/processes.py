"""The table of the GPUs' processes."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from gpuwatch.records.structs import GpuProcess
from gpuwatch_tui import units
from gpuwatch_tui.model.machine import Owner
from gpuwatch_tui.widgets.scene import Scene
from gpuwatch_tui.widgets.text import FAINT, GPU_COLOUR, STRONG, Line, clickable, fitted

_HEADINGS: Final = {
    "GPU": "{:<4}",
    "pid": "{:>8}  ",
    "user": "{:10}",
    "memory": "{:>9}",
    "busy": "{:>6}  ",
    "command": "{}",
}
COLUMNS: Final = tuple(_HEADINGS)
_RECORDED: Final = Owner(None, "not recorded")


class Row(NamedTuple):
    gpu: int
    process: GpuProcess
    owner: Owner
    job: str | None

    @property
    def key(self) -> str:
        return f"{self.gpu}/{self.process.pid}"


def rows(scene: Scene) -> list[Row]:
    """A pid in a recording, or on another node, says nothing of the process that has it here."""
    return [
        Row(
            track.sample.index,
            process,
            scene.machine.owners.get(process.pid, _RECORDED)
            if track.is_here and scene.is_now
            else _RECORDED,
            scene.job_pids.get(process.pid),
        )
        for track in scene.gpus
        for process in track.sample.processes
    ]


def heading(order: str | None = None, arrow: str = "") -> Line:
    line: Line = []
    for column, form in _HEADINGS.items():
        text = form.format(column + arrow * (column == order))
        line += clickable([(text, FAINT)], f"column:{column}")
    return line


def row_line(row: Row) -> Line:
    process, owner = row.process, row.owner
    line = [
        (f"{row.gpu:>3} {process.pid:>8}  ", ""),
        *fitted([(owner.user or units.DASH, "")], 10),
        (f"{units.size(process.memory_bytes):>9}", ""),
        (f"{units.with_unit(process.utilization_pct, '%'):>6}  ", ""),
        (f"● {row.job}  " if row.job else "", f"{STRONG} {GPU_COLOUR}"),
        (owner.command, "" if owner.user else FAINT),
    ]
    return clickable(line, f"pid:{row.key}")


def table(found: Sequence[Row], height: int) -> list[Line]:
    """At most `height` lines."""
    if not found or height < 2:
        return []
    if len(found) < height:
        return [heading(), *map(row_line, found)]
    shown = found[: height - 2]
    more = clickable([(f"… {len(found) - len(shown):,} more processes: press 6", FAINT)], "6")
    return [heading(), *map(row_line, shown), more]
