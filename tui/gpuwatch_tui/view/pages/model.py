"""The job's models as a tree, with each module's time in a step and its parameters."""

from collections.abc import Iterator
from functools import partial
from typing import ClassVar, Final, NamedTuple

from rich.cells import cell_len

from gpuwatch_tui import units
from gpuwatch_tui.model.modules import ModuleTrees, TimedModule
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import modules
from gpuwatch_tui.view.components import colours, panels
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import Page, TablePage
from gpuwatch_tui.view.render.layout import blank_if, fitted, paragraph, spaced, to_height
from gpuwatch_tui.view.render.table import Column, FigureColumn, cells, heading, width_taken
from gpuwatch_tui.view.render.text import FAINT, STRONG, Line, clickable, key_hint, labelled

_OPENING_KEYS: Final = ("right", "l")
_CLOSING_KEYS: Final = ("left", "h")
# Until the user says otherwise, a row is open if it has this share of the time.
_OPEN_SHARE: Final = 0.2
_OPEN_SHARE_WHEN_TALL: Final = 0.05
_TALL: Final = 30
_NARROWEST_NAME: Final = 16
_WIDEST_TYPE: Final = 32
_NARROWEST_BAR: Final = 8
_TERMS: Final = {
    "share": "of all modules' time, for this one with those inside it",
    "self": "the same, without the modules inside it",
    "forward": "its time in a step, with the modules inside it. The bar's first part shows it",
    "backward": "the same for its gradients, with any checkpoint that is computed again",
    "×12": "blocks that repeat, added up. One that is far slower than the rest is shown apart",
}
_NOT_YET: Final = "Modules are timed in a few sampled steps, from the fourth on. None has been yet."
_NEVER: Final = "No step of this run was sampled for its modules."

_Key = tuple[str, str]  # a module's model and name


class _ModuleRow(NamedTuple):
    module: TimedModule
    depth: int
    is_open: bool
    parent: _Key | None


class ModelPage(TablePage):
    title = "Model"
    key = "7"
    clicks = ("module", "by")
    overridden_keys = ("enter", *_OPENING_KEYS, *_CLOSING_KEYS)
    key_help: ClassVar = {
        "f": "fold or unfold the model's repeated blocks. There, enter ← → open and close a module"
    }
    help_sections: ClassVar = {"Model, from a few sampled steps": _TERMS}

    def forget_run(self) -> None:
        self.wanted, self.is_typing, self.order = "", False, ""
        self._is_folded = True
        self._opened: dict[_Key, bool] = {}  # by the user
        self._rows: list[_ModuleRow] = []  # as last drawn
        self._chosen: _Key | None = None  # This names a module and not a position, since rows move.

    def is_listed(self, scene: Scene, shown: Page, width: int) -> bool:
        return scene.run is not None and scene.run.lead.modules is not None

    @property
    def _at(self) -> int:
        keys = [_key(row.module) for row in self._rows]
        return keys.index(self._chosen) if self._chosen in keys else 0

    def move(self, by: int) -> None:
        if self._rows:
            self._chosen = _key(self._rows[max(0, min(self._at + by, len(self._rows) - 1))].module)

    def press(self, key: str) -> None:
        if key == "f":
            self._is_folded = not self._is_folded
        elif key not in self.overridden_keys:
            super().press(key)
        elif self._rows:
            row = self._rows[self._at]
            self._chosen = _key(row.module)
            is_open = self._opened.get(self._chosen, row.is_open)
            if key in _CLOSING_KEYS and not (is_open and row.module.children):
                self._chosen = row.parent or self._chosen
            else:
                self._opened[self._chosen] = not is_open if key == "enter" else key in _OPENING_KEYS

    def click(self, kind: str, which: str) -> None:
        if kind == "by":
            self.order = which
        elif int(which) < len(self._rows):
            self._chosen = _key(self._rows[int(which)].module)
            self.press("enter")

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        if (run := scene.run) is None:
            return panels.no_job("A model comes", scene, width, height)
        notes = [line for note in modules.notes(run) for line in paragraph(note, width, FAINT)]
        if (trees := run.lead.modules) is None or not trees.roots:
            self._rows = []
            absent = paragraph(_NOT_YET if run.state == "running" else _NEVER, width)
            return panels.with_phases([[], *(notes or absent)], scene, width, height)
        top = [_summary(run, trees, width), *notes[: height // 5], *blank_if(height > 12)]
        roots = trees.folded_roots if self._is_folded else trees.roots
        figures = _figure_columns(trees, width)
        sortable = [*figures, Column[TimedModule]("module", None, str)]
        open_s = trees.total_s * (_OPEN_SHARE_WHEN_TALL if height >= _TALL else _OPEN_SHARE)
        self._rows = list(self._listed(roots, sortable, open_s, 0, None))
        bottom = [self._hints(width)]
        if self._rows and height > 12:
            bottom[:0] = [[], _details(trees, self._rows[self._at].module, width)]
        lines = top + self._table(trees, figures, width, height - len(top) - len(bottom))
        if len(lines) + len(bottom) + 2 * panels.SHORTEST < height:
            lines = panels.with_phases(lines, scene, width, height - len(bottom))
        return to_height(lines, height - len(bottom)) + bottom

    def _listed(
        self,
        siblings: list[TimedModule],
        columns: list[Column[TimedModule]],
        open_s: float,
        depth: int,
        parent: _Key | None,
    ) -> Iterator[_ModuleRow]:
        """Yields the rows in view. A filter keeps the modules that match, and those above them."""
        for module in self.in_order(columns, siblings):
            if self.wanted:
                matches = [self._matches(each) for each in module.with_descendants()]
                if not any(matches):
                    continue
                is_open = any(matches[1:])
            else:
                is_costly = module.total_s >= open_s and module.total_s > module.self_s
                is_open = self._opened.get(_key(module), is_costly)
            yield _ModuleRow(module, depth, is_open, parent)
            if is_open:
                yield from self._listed(module.children, columns, open_s, depth + 1, _key(module))

    def _matches(self, module: TimedModule) -> bool:
        return self.passes_filter(f"{module.name or module.model} {module.type}")

    def _table(
        self, trees: ModuleTrees, figures: list[Column[TimedModule]], width: int, height: int
    ) -> list[Line]:
        room = width - width_taken(figures)
        names = max((cell_len(_tree_label(row)) for row in self._rows), default=0) + 2
        types = max((cell_len(modules.kind(row.module)) for row in self._rows), default=0)
        name_width = max(_NARROWEST_NAME, min(names, room - min(types, 2 * room // 5)))
        name_width = max(2, min(name_width, room))
        type_width = min(types, _WIDEST_TYPE, room - name_width)
        columns = figures
        if type_width > 4:
            kind = partial(modules.kind, width=type_width)
            columns = [Column("type", type_width, kind, FAINT), *figures]
        bar_width = width - name_width - width_taken(columns) - 2
        name: Column[TimedModule] = Column("module", name_width, str)
        lines = [heading([name, *columns], "by", {self.order: f"↓{self.order}"})]
        if not self._rows:
            return [*lines, [("Nothing matches the filter.", "")]]
        fits = len(self._rows) < height
        at, shown = self._at, max(1, height - (1 if fits else 2))
        # The rows scroll only when the chosen one would leave them.
        self.position = max(0, at - shown + 1, min(self.position, at, len(self._rows) - shown))
        for number, row in list(enumerate(self._rows))[self.position : self.position + shown]:
            line = [(Column.aligned(_tree_label(row), name_width - 1, 0) + " ", "")]
            line += cells(columns, row.module)
            if number == at:
                line = [(text, "reverse") for text, _ in line]
            if bar_width >= _NARROWEST_BAR:
                line += [("  ", ""), *_bar(trees, row.module, bar_width)]
            lines.append(clickable(line, f"module:{number}"))
        if (below := len(self._rows) - self.position - shown) > 0:
            lines.append(clickable([(f"↓ {below:,} more", FAINT)], "pagedown"))
        return lines

    def _hints(self, width: int) -> Line:
        if self.is_typing:
            return self.filter_prompt(width)
        hints = [key_hint("↑↓", "choose"), key_hint("enter", "open, close"), key_hint("s", "sort")]
        hints += [key_hint("f", "unfold repeats" if self._is_folded else "fold repeats")]
        return spaced([*hints, self.filter_hint()], width, gap=2)


def _key(module: TimedModule) -> _Key:
    return module.model, module.name


def _tree_label(row: _ModuleRow) -> str:
    mark = " " if not row.module.children else "▾" if row.is_open else "▸"
    return f"{' ' * row.depth}{mark} {row.module.label}"


def _summary(run: Run, trees: ModuleTrees, width: int) -> Line:
    parts = [labelled("modules", f"~{units.duration(trees.total_s)}", STRONG)]
    if step_ns := run.lead.steps.usual_ns:
        parts.append(labelled("step", units.duration(step_ns / 1e9)))
    parts.append([(f"from {modules.method(run, trees)}", FAINT)])
    return spaced(parts, width)


def _details(trees: ModuleTrees, module: TimedModule, width: int) -> Line:
    parts: list[Line] = [[(modules.full_name(trees, module), STRONG)]]
    if module.unseen is not None:
        parts.append([(f"parts unseen: {modules.WHY_UNSEEN[module.unseen]}", "")])
    elif not module.total_s:
        parts.append([("no call of it was seen", FAINT)])
    if module.calls:
        parts.append(labelled("calls a step", units.number(module.calls)))
        if module.place is not None:
            parts.append(labelled("forward at", units.line_of(module.place)))
    return fitted(spaced(parts, width), width)


def _figure_columns(trees: ModuleTrees, width: int) -> list[Column[TimedModule]]:
    """A module that was not seen to run has a dash, since it may have run inside another."""
    largest_s = max(root.total_s for root in trees.roots)

    def column(title: str, cells_wide: int, attribute: str) -> Column[TimedModule]:
        def text(module: TimedModule) -> str:
            value = getattr(module, attribute)
            if title == "parameters":
                return units.compact(value)
            if not module.total_s:
                return units.DASH
            if title in ("share", "self"):
                return units.percent(modules.share(trees, value))
            return units.duration_beside(value, largest_s, 5)

        return FigureColumn(
            title, cells_wide, text, sort_key=lambda each: getattr(each, attribute), descends=True
        )

    shares = [column("share", 7, "total_s"), column("self", 6, "self_s")]
    times = [column("forward", 10, "total_forward_s"), column("backward", 10, "total_backward_s")]
    return [*shares, *(times if width >= 70 else ()), column("parameters", 12, "parameters")]


def _bar(trees: ModuleTrees, module: TimedModule, width: int) -> Line:
    """Draws its forward share and then its backward share."""
    forward = round(width * modules.share(trees, module.total_forward_s))
    backward = round(width * modules.share(trees, module.total_s)) - forward
    return [
        ("█" * forward, colours.of_phase("forward")),
        (("█" if colours.has_palette() else "▒") * backward, colours.of_phase("backward")),
    ]
