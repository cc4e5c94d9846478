"""Every process on the GPUs, to sort, filter and signal."""

import signal
from collections.abc import Callable
from typing import Any, Final

from gpuwatch_tui.screens.filter import Filter
from gpuwatch_tui.sources import local
from gpuwatch_tui.widgets import processes
from gpuwatch_tui.widgets.processes import COLUMNS, Row
from gpuwatch_tui.widgets.scene import Scene
from gpuwatch_tui.widgets.text import (
    FAINT,
    WARNING,
    Line,
    fitted,
    flowed,
    key_hint,
    paragraph,
)

SIGNAL_KEYS: Final = {"I": signal.SIGINT, "T": signal.SIGTERM, "K": signal.SIGKILL}
_ORDERS: Final[dict[str, Callable[[Row], Any]]] = {
    "GPU": lambda row: row.gpu,
    "pid": lambda row: row.process.pid,
    "user": lambda row: (row.owner.user is None, row.owner.user or ""),
    "memory": lambda row: -(row.process.memory_bytes or 0),
    "busy": lambda row: -(row.process.utilization_pct or 0),
    "command": lambda row: row.owner.command.lower(),
}
_LARGEST_FIRST: Final = ("memory", "busy")
_COMMAND_LINES: Final = 2


class ProcessesPage:
    def __init__(self) -> None:
        self._filter = Filter()
        self._order = COLUMNS[0]
        self._is_reversed = False
        self._rows: list[Row] = []  # as last drawn, so that a key acts on what the user saw
        self._chosen: str | None = None  # a process and not a place, since rows move
        self._question: tuple[Row, signal.Signals] | None = None
        self._answer = ""

    @property
    def wants_every_key(self) -> bool:
        return self._filter.is_typing or self._question is not None

    @property
    def _at(self) -> int | None:
        return next((at for at, row in enumerate(self._rows) if row.key == self._chosen), None)

    def press(self, key: str) -> None:
        self._answer = ""
        if key == "s":
            self._sort_by(COLUMNS[(COLUMNS.index(self._order) + 1) % len(COLUMNS)])
        elif key == "r":
            self._sort_by(self._order)
        elif key == "/":
            self._filter.is_typing = True
        elif key in SIGNAL_KEYS:
            self._ask(SIGNAL_KEYS[key])

    def type(self, key: str, character: str | None) -> None:
        if self._question is None:
            self._filter.type(key, character)
            return
        (row, number), self._question = self._question, None
        if key == "y" and row.owner.own is not None:
            self._answer = local.send_signal(row.owner.own, number)
        else:
            self._answer = "Nothing was sent."

    def move(self, by: int) -> None:
        if self._rows and self._question is None:
            at = by + (-1 if self._at is None else self._at)
            self._chosen, self._answer = self._rows[max(0, min(at, len(self._rows) - 1))].key, ""

    def click(self, kind: str, which: str) -> None:
        self._question, self._answer = None, ""
        if kind == "column":
            self._sort_by(which)
        else:
            self._chosen = which

    def _sort_by(self, column: str) -> None:
        self._is_reversed = column == self._order and not self._is_reversed
        self._order = column

    def _ask(self, number: signal.Signals) -> None:
        if self._at is None:
            self._answer = "First choose a process, with ↑ ↓ or a click."
        elif (row := self._rows[self._at]).owner.own is None:
            self._answer = "Only your own processes, running on this machine, can be signalled."
        else:
            self._question = row, number

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        everyone = processes.rows(scene)
        self._rows = sorted(
            (row for row in everyone if self._filter.passes(_words(row))),
            key=_ORDERS[self._order],
            reverse=self._is_reversed,
        )
        at, bottom = self._at, self._bottom(width)
        if at is not None and height > 12:
            command = paragraph(self._rows[at].owner.command, width, FAINT)
            bottom = [*command[:_COMMAND_LINES], *bottom]
        arrow = "↓" if (self._order in _LARGEST_FIRST) != self._is_reversed else "↑"
        lines = [*[[]] * (height > 12), processes.heading(self._order, arrow)]
        room = max(1, height - len(lines) - len(bottom) - 1)
        first = max(0, (at or 0) - room + 1)
        for row in self._rows[first : first + room]:
            line = processes.row_line(row)
            if row.key == self._chosen:
                line = [(text, "reverse") for text, _ in fitted(line, width)]
            lines.append(line)
        if not self._rows:
            none = "No process is listed on a GPU" if scene.gpus else scene.no_gpu_reason
            lines += paragraph("Nothing matches the filter." if everyone else none, width)
        elif (below := len(self._rows) - first - room) > 0:
            lines.append([(f"↓ {below:,} more", FAINT)])
        return [*[*lines, *[[]] * height][: max(0, height - len(bottom))], *bottom]

    def _bottom(self, width: int) -> list[Line]:
        if self._question is not None:
            row, number = self._question
            asked = f"Send {number.name} to {row.process.pid}? "
            choices = [key_hint("y", "send"), key_hint("esc", "or any other key: do not")]
            return [[(asked, WARNING), (row.owner.command, "")], *flowed(choices, width)]
        if self._filter.is_typing:
            return [self._filter.prompt(width)]
        hints = [key_hint("↑↓", "choose"), key_hint("s", "sort"), key_hint("r", "reverse")]
        hints += [self._filter.hint(), key_hint("I", "interrupt"), key_hint("T", "terminate")]
        hints.append(key_hint("K", "kill"))
        return [*paragraph(self._answer, width, WARNING), *flowed(hints, width, gap=2)]


def _words(row: Row) -> str:
    return f"{row.process.pid} {row.owner.user or ''} {row.job or ''} {row.owner.command}"
