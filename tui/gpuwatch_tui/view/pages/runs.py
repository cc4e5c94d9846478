"""The runs and the machines to choose from, with each run's state, pace and finding."""

import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Final, NamedTuple, cast

from rich.cells import cell_len

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.brief import Brief
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import brief
from gpuwatch_tui.sources.briefs import Briefs
from gpuwatch_tui.sources.journal.catalog import Entry
from gpuwatch_tui.sources.live.watcher import Watcher
from gpuwatch_tui.view.components.frame_cache import per_verdict
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import ROOMY, Page, TablePage
from gpuwatch_tui.view.render.layout import blank_if, fitted, paragraph, spaced, to_height
from gpuwatch_tui.view.render.table import Column, FigureColumn, cells, heading, width_taken
from gpuwatch_tui.view.render.text import (
    FAINT,
    GOOD,
    STRONG,
    TROUBLE,
    WARNING,
    Line,
    clickable,
    key_hint,
)

_STATE_STYLES: Final = {"running": GOOD, "finished": "", "machine": FAINT}
_TONE_STYLES: Final = {"healthy": GOOD, "neutral": FAINT, "advice": WARNING, "trouble": TROUBLE}
_NARROW: Final = 70  # Below this, the finding needs the room of the pace.
_WIDE: Final = 140
_DETAIL_LINES: Final = 3  # for the chosen run's id, and its finding in full


class _Row(NamedTuple):
    folder: Path | None  # as `Watcher.show` takes it
    host: str
    entry: Entry | None = None  # A machine has none.

    @property
    def name(self) -> str:
        return self.entry.name if self.entry else self.host

    @property
    def state(self) -> str:
        return self.entry.state if self.entry else "machine"


class RunsPage(TablePage):
    title = "Runs"
    key = "tab"
    clicks = ("run",)
    overridden_keys = ("enter",)
    key_help: ClassVar = {key: "list the runs and the machines; enter or a click shows one"}

    def __init__(self, watcher: Watcher, pages: Sequence[Page]) -> None:
        super().__init__(watcher, pages)
        self._briefs = Briefs(lambda entry: watcher.brief(entry, brief.of), self._tell_the_view)
        self._listed: tuple[list[Entry], list[_Row]] | None = None  # made anew for each listing
        self._in_sight: list[_Row] = []  # as last drawn, so a click acts on what the user saw
        self._chosen: Path | None = None  # This names a run and not a position, since rows move.
        self._top = 0

    def _tell_the_view(self) -> None:
        self.watcher.on_change()

    def hint(self, scene: Scene, shown: Page) -> Line | None:
        return key_hint(self.key, "runs") if self.watcher.has_choices else None

    def open(self, key: str, shown: Page) -> bool:
        opens = key in (self.key, "shift+tab")
        if opens and shown is not self:
            self._chosen, self._top, self.wanted = self.watcher.folder, 0, ""
        return opens

    def close(self) -> None:
        self._briefs.want([])

    def load(self) -> bool:
        shown = self.watcher.folder  # The watcher judges this one.
        self._briefs.want([r.entry for r in self._in_sight if r.entry and r.folder != shown])
        return False

    def type(self, key: str, character: str | None) -> None:
        if key in ("up", "down"):
            self.move(-1 if key == "up" else 1)
        else:
            super().type(key, character)

    def press(self, key: str) -> None:
        if key != "enter":
            super().press(key)
        elif rows := self._rows():
            self._show(rows[self._at(rows)])

    def click(self, kind: str, which: str) -> None:
        self._show(self._in_sight[int(which)])

    def cancel(self) -> None:
        self.is_typing = False

    def move(self, by: int) -> None:
        if rows := self._rows():
            self._chosen = rows[max(0, min(self._at(rows) + by, len(rows) - 1))].folder

    def _show(self, row: _Row) -> None:
        self.watcher.show(row.folder)
        self.is_done = True

    def _at(self, rows: list[_Row]) -> int:
        return next((at for at, row in enumerate(rows) if row.folder == self._chosen), 0)

    def _rows(self) -> list[_Row]:
        """Returns the running jobs, the machines, and then the runs that have ended."""
        watcher, entries = self.watcher, self.watcher.entries
        if self._listed is None or self._listed[0] is not entries:
            runs = [_Row(entry.folder, watcher.host_name(entry.folder), entry) for entry in entries]
            rows = [row for row in runs if row.state == "running"]
            rows += [_Row(place, watcher.host_name(place)) for place in watcher.machines]
            self._listed = entries, rows + [row for row in runs if row.state != "running"]
        rows = self._listed[1]
        return [row for row in rows if self.passes_filter(_words(row))] if self.wanted else rows

    def _brief(self, row: _Row, scene: Scene) -> Brief | None:
        if row.entry is None:
            return Brief("Its GPUs and processes, with no job")
        run, verdict = scene.run, self.watcher.verdict  # of the present, even if paused
        if run is not None and verdict is not None and run.id == row.entry.id:
            return _brief_on_show(verdict, weakref.ref(run))
        return self._briefs.of(row.entry)

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        rows = self._rows()
        at, lines = self._at(rows), blank_if(height > 12)
        bottom = [self._keys(rows, width)]
        if rows and height > 8:
            details = self._details(rows[at], scene, width)
            bottom[:0] = [*blank_if(height > 12), *to_height(details, _DETAIL_LINES)]
        room = max(1, height - len(lines) - 1 - len(bottom))
        self._top = max(0, at - room + 1, min(self._top, at, len(rows) - room))
        self._in_sight = rows[self._top : self._top + room]
        columns = self._columns(scene, width)
        lines.append(heading(columns))
        for number, row in enumerate(self._in_sight):
            line = fitted(cells(columns, row), width)
            if self._top + number == at:
                line = [(text, "reverse") for text, _ in line]
            lines.append(clickable(line, f"run:{number}"))
        if not rows:
            lines += paragraph("Nothing matches the filter.", width)
        return to_height(lines, max(0, height - len(bottom))) + bottom

    def _columns(self, scene: Scene, width: int) -> list[Column[_Row]]:
        def pace(row: _Row) -> str:
            known = self._brief(row, scene)
            return (known and known.pace) or (units.DASH if row.entry else "")

        def finding(row: _Row) -> str:
            known = self._brief(row, scene)
            return known.finding if known else units.DASH

        def tone(row: _Row) -> str:
            known = self._brief(row, scene)
            return _TONE_STYLES[known.tone] if known else FAINT

        def widest(texts: list[str], least: int, most: int) -> int:
            return min(most, max([least, *map(cell_len, texts)]))

        rows, shown = self._in_sight, self.watcher.folder
        name_width = widest([row.name for row in rows], 12, max(12, width // 5))
        columns: list[Column[_Row]] = [
            Column(" ", 2, lambda row: "●" if row.folder == shown else ""),
            Column("name", name_width, lambda row: row.name, STRONG),
        ]
        if len(self.watcher.machines) > 1:
            host_width = widest([row.host for row in rows], 4, max(4, width // 8))
            columns.append(Column("host", host_width, lambda row: row.host, gap=1))
        state_width = widest([row.state for row in rows], 8, width)
        columns.append(Column("state", state_width, lambda row: row.state, _state_style, gap=1))
        if width >= _WIDE:
            columns.append(Column("id", 10, lambda r: r.entry.id if r.entry else "", FAINT, gap=2))
            columns.append(FigureColumn("steps", 10, _steps, gap=1))
        if width >= ROOMY:
            columns.append(Column("started", 12, _started, gap=2))
            columns.append(FigureColumn("time", 7, _time, gap=1))
        if width >= _NARROW:
            columns.append(
                FigureColumn("pace", widest(list(map(pace, rows)), 15, width), pace, gap=1)
            )
        room = max(1, width - width_taken(columns) - 2)
        return [*columns, Column("finding", room, finding, tone, gap=2)]

    def _details(self, row: _Row, scene: Scene, width: int) -> list[Line]:
        if (entry := row.entry) is None:
            return []
        known = self._brief(row, scene)
        facts = [known and known.pace, f"{units.count(entry.steps, 'step')} in {_time(row)}"]
        facts += [f"started {_started(row)}", entry.id]
        parts: list[Line] = [[(fact, FAINT)] for fact in facts if fact]
        finding = paragraph(known.finding, width, most=_DETAIL_LINES - 1) if known else []
        return [spaced(parts, width), *finding]

    def _keys(self, rows: list[_Row], width: int) -> Line:
        if self.is_typing:
            return self.filter_prompt(width)
        hints = [key_hint("↑↓", "choose"), key_hint("enter", "show"), self.filter_hint()]
        if rows:
            hints.append([(f"{self._at(rows) + 1:,} of {len(rows):,}", FAINT)])
        return spaced(hints, width, gap=2)


@per_verdict
def _brief_on_show(verdict: Verdict, run: weakref.ref[Run]) -> Brief:
    """The cache keeps its arguments, and must not keep a run that is no longer shown."""
    return brief.of(cast(Run, run()), verdict)


def _words(row: _Row) -> str:
    return f"{row.name} {row.host} {row.state} {row.entry.id if row.entry else ''}"


def _state_style(row: _Row) -> str:
    return _STATE_STYLES.get(row.state, TROUBLE)


def _steps(row: _Row) -> str:
    return f"{row.entry.steps:,}" if row.entry else ""


def _time(row: _Row) -> str:
    return units.elapsed(row.entry.wall_s) if row.entry else ""


def _started(row: _Row) -> str:
    if row.entry is None:
        return ""
    return time.strftime("%b %d %H:%M", time.localtime(row.entry.started_unix_s))
