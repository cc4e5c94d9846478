"""Every metric of the job, as a grid of line charts."""

import math
import re
from collections import Counter
from typing import ClassVar, Final, NamedTuple

from gpuwatch.records.metrics import NS_IN_MS
from gpuwatch_tui import units
from gpuwatch_tui.model.metrics import Metric, foremost
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.view.components import metric_charts, panels
from gpuwatch_tui.view.components.colours import OTHER_RUN
from gpuwatch_tui.view.components.metric_charts import SMOOTHINGS, Look, Stretch, figure
from gpuwatch_tui.view.components.other_run import OtherRun
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import Page, TablePage, following
from gpuwatch_tui.view.render.layout import flowed, panel_width, paragraph, side_by_side, spaced
from gpuwatch_tui.view.render.text import (
    FAINT,
    STRONG,
    TROUBLE,
    Line,
    clickable,
    key_hint,
    labelled,
)

_NARROWEST: Final = 36
_LOWEST: Final = 6
_TALLEST: Final = 22
_PREFIX: Final = re.compile(r"[^/]+(?=/)|[^.]+(?=\.\D)")
_OWN_KEYS: Final = ("enter", "left", "right", "h", "l", "home", "end", "+", "=", "-", "a")
_UNLOGGED: Final = "seen by gpuwatch"
_NO_METRICS: Final = (
    "This job has no metrics yet. They come from W&B, TensorBoard, MLflow, Lightning, Trainer and "
    "Keras, or from gpuwatch.log(loss=loss)."
)


class _Row(NamedTuple):
    group: str
    first: int  # the place of its first chart among them all
    metrics: list[Metric]
    columns: int  # of its group


class MetricsPage(TablePage):
    title = "Metrics"
    key = "8"
    clicks = ("metric",)
    overridden_keys: tuple[str, ...] = _OWN_KEYS
    help_sections: ClassVar = {
        "Keys of the Metrics page": {
            "↑ ↓ [ ]": "choose a chart; enter enlarges it",
            "← →": "move a cursor that reads every chart; end takes it away",
            "+ - a": "zoom in or out around the cursor, or show the whole run",
            "s y x": "smooth the lines, use a log scale, put steps or time along the bottom",
            "o O": "draw the next or the previous run over this one",
            "×": "a value that is NaN or infinite",
        }
    }
    _smoothing = "off"
    _is_log = False
    _prefers_steps = True

    def forget_run(self) -> None:
        self._stretch = Stretch()
        self._other = OtherRun(self.watcher)
        self._rows: list[_Row] = []
        self._chosen: Metric | None = None
        self._top = self._rows_shown = self.position = 0
        self._enlarge(False)

    def is_listed(self, scene: Scene, shown: Page, width: int) -> bool:
        return scene.run is not None and any(process.metrics for process in scene.run.ranks)

    def load(self) -> bool:
        self._other.read_if_due()
        return False

    def _enlarge(self, is_large: bool) -> None:
        self._is_large = is_large
        self.overridden_keys = (*_OWN_KEYS, "escape") if is_large else _OWN_KEYS

    def press(self, key: str) -> None:
        match key:
            case "enter" | "escape":
                self._enlarge(not self._is_large)
            case "[" | "]":
                self.position = max(0, self.position + (1 if key == "]" else -1))
            case "s":
                self._smoothing = following(list(SMOOTHINGS), self._smoothing)
            case "y":
                self._is_log = not self._is_log
            case "x":
                self._prefers_steps = not self._stretch.in_steps
            case "o" | "O":
                self._other.choose_next(1 if key == "o" else -1)
            case "/":
                self.is_typing = True
            case _:
                with self.watcher.lock:
                    self._look_around(key)

    def _look_around(self, key: str) -> None:
        stretch, chosen = self._stretch, self._chosen
        if key in ("+", "=", "-"):
            stretch.zoom(1 if key == "-" else -1)
        elif key == "a":
            stretch.span = None
        elif key == "end":
            stretch.put_cursor(None)
        elif key == "home" and chosen is not None:
            stretch.put_cursor(stretch.xs(chosen)[0])
        elif key in ("left", "h", "right", "l") and chosen is not None:
            stretch.move_cursor(-1 if key in ("left", "h") else 1, chosen)

    def click(self, kind: str, which: str) -> None:
        if int(which) == self.position:
            self._enlarge(not self._is_large)
        self.position = int(which)

    def move(self, by: int) -> None:
        """Moves by rows, and stays in its column. A page is as many rows as are in view."""
        if not self._rows:
            return
        at = self._row_number()
        rows = by if abs(by) != 10 else by // 10 * max(1, self._rows_shown)
        row = self._rows[max(0, min(len(self._rows) - 1, at + rows))]
        self.position = row.first + min(self.position - self._rows[at].first, len(row.metrics) - 1)

    def _row_number(self) -> int:
        return sum(row.first <= self.position for row in self._rows) - 1

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        if scene.run is None:
            return panels.no_job("Metrics come", scene, width, height)
        if not (metrics := scene.run.metrics()):
            return panels.with_charts([[], *paragraph(_NO_METRICS, width)], scene, width, height)
        self._fit_stretch(scene, scene.run)
        shown = [metric for metric in foremost(metrics) if self.passes_filter(metric.name)]
        columns = 1 if self._is_large else max(1, width // _NARROWEST)
        self._rows = _in_rows(shown, columns)
        self.position = max(0, min(self.position, len(shown) - 1))
        top = self._heading(len(shown), len(metrics), width)
        if not shown:
            self._chosen = None
            return [*top, [], [("No metric has those words in its name.", "")]]
        row = self._rows[self._row_number()]
        self._chosen = row.metrics[self.position - row.first]
        if self._is_large:
            below = flowed(_facts(self._chosen), width)
            chart = self._chart(self._chosen, "", self.position, width, height - len(top + below))
            return [*top, *chart, *below]
        return top + self._grid(width, height - len(top))

    def _fit_stretch(self, scene: Scene, run: Run) -> None:
        in_steps = self._prefers_steps and scene.steps > 0
        if in_steps != self._stretch.in_steps:
            self._stretch = Stretch(in_steps)
        stretch = self._stretch
        ends = [scene.steps if in_steps else scene.end_ns // NS_IN_MS, 1.0]
        if not scene.paused:  # A point may be of the step that is under way.
            every = (*run.metrics().values(), *self._other.metrics.values())
            ends += [stretch.xs(metric)[-1] for metric in every]
        stretch.whole = max(ends)

    def _heading(self, shown: int, total: int, width: int) -> list[Line]:
        if self.is_typing:
            return [self.filter_prompt(width)]
        stretch, other = self._stretch, self._other
        hints = [
            self.filter_hint(),
            key_hint("s", "smooth" if self._smoothing == "off" else f"smooth: {self._smoothing}"),
            key_hint("y", "log" if self._is_log else "linear"),
            key_hint("x", "steps" if stretch.in_steps else "time"),
            key_hint("o", "overlay"),
            key_hint("←→", "cursor"),
            key_hint("enter", "grid" if self._is_large else "enlarge"),
        ]
        count = units.count(total, "metric")
        state: list[Line] = [[(count if shown == total else f"{shown:,} of {count}", FAINT)]]
        if stretch.cursor is not None:
            what = "at step" if stretch.in_steps else "at"
            state.append(labelled(what, stretch.label(stretch.cursor), STRONG))
        if other.entry is not None:
            name = f"{other.entry.name} {other.entry.id}"
            state.append(labelled("vs", ": ".join(filter(None, (name, other.trouble))), OTHER_RUN))
        if len(one_line := flowed([*state, *hints], width, gap=2)) == 1:
            return one_line
        return [spaced(hints, width, gap=2), *flowed(state, width, gap=2)[:2]]

    def _grid(self, width: int, height: int) -> list[Line]:
        rows, chosen = self._rows, self._row_number()
        # More room makes for taller charts, and then for more of them.
        count = min(len(rows), max(1, height // (_LOWEST + 1 + height // 20)))
        self._top = max(0, min(self._top, chosen, len(rows) - count), chosen - count + 1)
        self._rows_shown, in_view = count, rows[self._top : self._top + count]
        groups = [row.group for row in in_view]
        headed = [bool(group) and group not in groups[:at] for at, group in enumerate(groups)]
        below = sum(len(row.metrics) for row in rows[self._top + count :])
        each_height = min(_TALLEST, (height - sum(headed) - bool(below)) // count)
        lines: list[Line] = []
        for row, has_heading in zip(in_view, headed, strict=True):
            if has_heading:
                rule = "─" * max(0, width - len(row.group) - 4)
                lines.append([("── ", FAINT), (row.group, STRONG), (f" {rule}", FAINT)])
            each_width = panel_width(row.columns, width)
            charts = [
                self._chart(metric, row.group, place, each_width, each_height)
                for place, metric in enumerate(row.metrics, row.first)
            ]
            lines += side_by_side(charts, (each_width + 3) * len(charts) - 3)
        return lines + [clickable([(f"↓ {below:,} more", FAINT)], "pagedown")] * bool(below)

    def _chart(self, metric: Metric, group: str, place: int, width: int, height: int) -> list[Line]:
        title = metric.name[len(group) + 1 :] if group and group != _UNLOGGED else metric.name
        look = Look(title, self._smoothing, self._is_log, place == self.position)
        other = self._other.metrics.get(metric.name)
        lines = metric_charts.draw(metric, other, self._stretch, look, width, max(3, height))
        return [clickable(line, f"metric:{place}") for line in lines]


def _in_rows(metrics: list[Metric], columns: int) -> list[_Row]:
    """Groups them by prefix. Those with none, or with one to themselves, come first."""
    prefixes = [found[0] if (found := _PREFIX.match(m.name)) else "" for m in metrics]
    sizes = Counter(prefixes)
    groups: dict[str, list[Metric]] = {"": []}
    for metric, prefix in zip(metrics, prefixes, strict=True):
        groups.setdefault(prefix if sizes[prefix] > 1 else "", []).append(metric)
    if len(groups) > 1 and all(m.is_observed and m.name != "loss" for m in groups[""]):
        groups[_UNLOGGED] = groups.pop("")
    rows, first = [], 0
    for name, group in groups.items():
        # Five charts make rows of three and two, and not of four and one.
        across = math.ceil(len(group) / math.ceil(len(group) / columns)) if group else 1
        for start in range(0, len(group), across):
            rows.append(_Row(name, first + start, group[start : start + across], across))
        first += len(group)
    return rows


def _facts(metric: Metric) -> list[Line]:
    named = {"last": metric.last, "min": metric.min, "max": metric.max}
    facts: list[Line] = [[(f"{name} ", FAINT), *figure(value)] for name, value in named.items()]
    if (step := metric.first_non_finite_step) is not None:
        facts.append([(f"first not finite at step {step:,}", TROUBLE)])
    if metric.is_observed:
        facts.append([("seen by gpuwatch; the script does not log it", FAINT)])
    return facts
