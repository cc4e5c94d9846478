"""Every process on the GPUs, to sort, filter, signal and look into."""

import signal
from collections.abc import Sequence
from typing import ClassVar, Final

from gpuwatch_tui.sources.live import local
from gpuwatch_tui.sources.outside.sampler import OutsideSampler
from gpuwatch_tui.view.components import hardware, outside, panels, processes
from gpuwatch_tui.view.components.processes import ProcessRow, ProcessTable
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import ROOMY, Page, TablePage
from gpuwatch_tui.view.render.layout import blank_if, fitted, flowed, paragraph, to_height
from gpuwatch_tui.view.render.table import heading
from gpuwatch_tui.view.render.text import FAINT, WARNING, Line, key_hint

_SIGNAL_KEYS: Final = {"I": signal.SIGINT, "T": signal.SIGTERM, "K": signal.SIGKILL}
_COMMAND_LINES: Final = 2
_BOTTOM_LINES: Final = 4  # for the chosen command, a question and the keys


class ProcessesPage(TablePage):
    title = "Processes"
    key = "6"
    clicks = ("pid", "column")
    shows_usage = True
    key_help: ClassVar = {
        "I T K": "interrupt, terminate or kill the chosen process, if it is yours; y confirms",
        "6 enter": "see where the chosen process's time goes, by line. It needs py-spy, and no "
        "edit to the script. A line that waits for the GPU counts like any other",
    }

    order = "GPU"
    _rows: Sequence[ProcessRow] = ()  # These were last drawn, so a key acts on what the user saw.
    _chosen: str | None = None  # This names a process and not a position, since rows move.
    _question: tuple[ProcessRow, signal.Signals] | None = None
    _answer = ""
    _inside: tuple[ProcessRow, OutsideSampler] | None = None  # It takes the place of the table.

    @property
    def overridden_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        if self._inside is not None:
            return ("enter", "escape")
        return () if self._at is None else ("enter",)

    @property
    def wants_every_key(self) -> bool:
        return self.is_typing or self._question is not None

    @property
    def _at(self) -> int | None:
        if self._chosen is None:
            return None
        return next((at for at, row in enumerate(self._rows) if row.key == self._chosen), None)

    def is_listed(self, scene: Scene, shown: Page, width: int) -> bool:
        has_gpus = bool(scene.machine.gpus or (scene.run and scene.run.lead.gpus))
        return has_gpus and (scene.run is None or width >= ROOMY or shown.title == "GPUs")

    def open(self, key: str, shown: Page) -> bool:
        """Opens for its table's keys too, on the pages that list some of the processes."""
        if shown is not self or key == self.key:
            self._leave_process()
        if shown.title in ("Overview", "GPUs") and key in ("s", "/", *_SIGNAL_KEYS):
            if key not in _SIGNAL_KEYS:  # The user has yet to see which process is chosen.
                self.press(key)
            return True
        return key == self.key

    def press(self, key: str) -> None:
        self._answer = ""
        if self._inside is not None:  # The table is hidden, so its keys do nothing.
            if key in self.overridden_keys:
                self._leave_process()
        elif key == "enter" and self._at is not None:
            self._look_into(self._rows[self._at])
        elif key == "r":
            self.is_reversed = not self.is_reversed
        elif key not in _SIGNAL_KEYS:
            super().press(key)
        elif self._at is None:
            self._answer = "First choose a process, with ↑ ↓ or a click."
        elif (row := self._rows[self._at]).owner.own is None:
            self._answer = "Only your own processes, running on this machine, can be signalled."
        else:
            self._question = row, _SIGNAL_KEYS[key]

    def _look_into(self, row: ProcessRow) -> None:
        if row.owner.own is None:
            self._answer = (
                "Only your own processes, running on this machine, can be looked into. "
                "On another machine, use gpuwatch stacks PID there."
            )
        else:
            self._inside = row, OutsideSampler(row.owner.own, self.watcher.on_change)

    def _leave_process(self) -> None:
        if self._inside is not None:
            self._inside[1].stop()
        self._inside = None

    def type(self, key: str, character: str | None) -> None:
        if self._question is None:
            super().type(key, character)
            return
        (row, number), self._question = self._question, None
        if key == "y" and row.owner.own is not None:
            self._answer = local.send_signal(row.owner.own, number)
        else:
            self._answer = "Nothing was sent."

    def move(self, by: int) -> None:
        if self._rows and self._question is None and self._inside is None:
            at = by + (-1 if self._at is None else self._at)
            self._chosen, self._answer = self._rows[max(0, min(at, len(self._rows) - 1))].key, ""

    def cancel(self) -> None:
        # A question must not wait for a later `y` that was meant for something else.
        self._question, self._answer, self.is_typing = None, "", False
        self._leave_process()

    def click(self, kind: str, which: str) -> None:
        if kind == "column":
            self.order, self.is_reversed = which, which == self.order and not self.is_reversed
        else:
            self._chosen = which

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        if self._inside is not None:
            row, sampler = self._inside
            sampler.keep_on_for(self.watcher.interval_s)
            return outside.draw(scene, row, sampler.seen, width, height)
        everyone = processes.rows(scene)
        table = ProcessTable(everyone, width, with_usage=True)
        matching = [row for row in everyone if not self.wanted or self.passes_filter(_words(row))]
        self._rows = self.in_order(table.columns, matching)
        at, bottom = self._at, self._bottom(width)
        # The layout goes by all the rows, so that it stays put while a filter is typed.
        spare = height - 1 - max(1, len(everyone)) - _BOTTOM_LINES
        if takes_two := table.cuts_commands and spare >= len(everyone):
            spare -= len(everyone)
        lines = blank_if(height > 12 and (spare > 0 or not takes_two))
        if scene.gpus and spare >= len(scene.gpus) + 4:
            lines += [*hardware.gpu_table(scene, width), hardware.host_line(scene, width), []]
        if at is not None and height > 12:
            bottom[:0] = paragraph(self._rows[at].owner.command, width, FAINT, most=_COMMAND_LINES)
        if everyone:
            descends = any(each.descends for each in table.columns if each.title == self.order)
            arrow = "↓" if descends != self.is_reversed else "↑"
            lines.append(heading(table.columns, "column", {self.order: self.order + arrow}))
        lines += self._listed(table, takes_two, width, max(1, height - len(lines) - len(bottom)))
        if not self._rows:
            none = processes.NONE_LISTED if scene.gpus else scene.no_gpu_reason
            lines += paragraph("Nothing matches the filter." if everyone else none, width)
        lines += panels.machine_below(scene, width, height - len(lines) - _BOTTOM_LINES)
        return to_height(lines, height - len(bottom)) + bottom

    def _listed(self, table: ProcessTable, takes_two: bool, width: int, height: int) -> list[Line]:
        room = height // 2 if takes_two else height
        room = max(1, room - 1 if len(self._rows) > room else room)
        first = max(0, (self._at or 0) - room + 1)
        lines: list[Line] = []
        for row in self._rows[first : first + room]:
            drawn = table.lines(row, takes_two)
            if row.key == self._chosen:
                drawn = [[(text, "reverse") for text, _ in fitted(line, width)] for line in drawn]
            lines += drawn
        below = len(self._rows) - first - room
        return [*lines, [(f"↓ {below:,} more", FAINT)]] if below > 0 else lines

    def _bottom(self, width: int) -> list[Line]:
        if self._question is not None:
            row, number = self._question
            asked = f"Send {number.name} to {row.process.pid}? "
            choices = [key_hint("y", "send"), key_hint("esc", "or any other key: do not")]
            return [[(asked, WARNING), (row.owner.command, "")], *flowed(choices, width)]
        if self.is_typing:
            return [self.filter_prompt(width)]
        if not (self._rows or self.wanted or self._answer):
            return []
        hints = [key_hint("↑↓", "choose") if self._at is None else key_hint("enter", "look in")]
        hints += [key_hint("s", "sort"), key_hint("r", "reverse")]
        hints += [self.filter_hint(), key_hint("I", "interrupt"), key_hint("T", "terminate")]
        hints.append(key_hint("K", "kill"))
        return [*paragraph(self._answer, width, WARNING), *flowed(hints, width, gap=2)]


def _words(row: ProcessRow) -> str:
    return f"{row.process.pid} {row.owner.user or ''} {row.job or ''} {row.owner.command}"
