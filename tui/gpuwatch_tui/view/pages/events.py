"""Each stall, pause and incident, newest first, with its step, length and cause."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Final, get_args

from rich.cells import cell_len

from gpuwatch.records import phases
from gpuwatch.records.incidents import IncidentKind
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import culprit, where
from gpuwatch_tui.model.events import MAX_EVENTS, WORKER_START, Event
from gpuwatch_tui.model.exposure import exposed_parts
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.sites import site_totals
from gpuwatch_tui.outputs import incidents
from gpuwatch_tui.view.components import banner, colours, panels
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import Page, with_more
from gpuwatch_tui.view.render.layout import flowed
from gpuwatch_tui.view.render.table import Column, FigureColumn, table, width_taken
from gpuwatch_tui.view.render.text import FAINT, STRONG, WARNING, Line

_TICK_NS: Final = 600_000_000
_INCIDENTS: Final = get_args(IncidentKind)
_TERMS: Final = {
    "an event": "a pause, a step far slower than its neighbours, a spike or a NaN in the loss, "
    "an update that a scaler skipped, or a request for memory that was refused",
    "time": "into the run",
    "length": "how long its cause lasted; where ranks shared it, the longest",
}


@dataclass
class _SharedEvent:
    """One cause at one step, on however many ranks. The longest stands for them all."""

    event: Event
    process: Process
    ranks: int = 0  # a bit for each

    def who(self) -> str:
        count = self.ranks.bit_count()
        return str(self.process.rank) if count == 1 else f"{count:,} ranks"


class EventsPage(Page):
    title = "Events"
    key = "5"
    help_sections: ClassVar = {title: _TERMS}

    def is_listed(self, scene: Scene, shown: Page, width: int) -> bool:
        return scene.run is not None

    def forget_run(self) -> None:
        self._by_cause: defaultdict[str, dict[int, _SharedEvent]] = defaultdict(dict)
        self._seen: dict[tuple[int, str], Event] = {}  # the latest, by rank and cause
        self._is_whole = True

    def _catch_up(self, run: Run) -> None:
        """Reads only what is new, since a thousand ranks hold a million events."""
        if (is_whole := run.loaded == 1) != self._is_whole:  # Older events have come in behind.
            self._is_whole, self._seen = is_whole, {}
        for process in run.ranks:
            for cause, kept in (*process.steps.events.by_cause.items(), *_incidents(process)):
                seen = self._seen.get((process.rank, cause))
                if not kept or kept[-1] == seen:
                    continue
                self._seen[process.rank, cause] = kept[-1]
                by_step, bit = self._by_cause[cause], 1 << process.rank
                for event in reversed(kept):
                    if event == seen:
                        break
                    shared = by_step.get(event.step)
                    if shared is None:
                        shared = by_step[event.step] = _SharedEvent(event, process)
                    elif event.duration_ns > shared.event.duration_ns:
                        shared.event, shared.process = event, process
                    shared.ranks |= bit
        for by_step in self._by_cause.values():
            for step in sorted(by_step)[:-MAX_EVENTS] if len(by_step) > MAX_EVENTS else ():
                del by_step[step]

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        if (run := scene.run) is None:
            return panels.no_job("Events come", scene, width, height)
        self._catch_up(run)
        everything = (shared for kept in self._by_cause.values() for shared in kept.values())
        events = [s for s in everything if s.event.t_ns <= scene.end_ns or not scene.paused]
        events.sort(key=lambda shared: -shared.event.t_ns)
        lines = banner.above_table(scene, width, height)
        if not events:
            ended = " has ended" if scene.hang else ""
            lines.append([(f"No stall or pause{ended} so far.", "")])
            return panels.with_charts(lines, scene, width, height)
        summary: list[Line] = []
        if any(len(kept) == MAX_EVENTS for kept in self._by_cause.values()):
            summary.append([(f"The last {MAX_EVENTS:,} of each cause:", FAINT)])
        if run.is_sampled:
            summary.append([("Of the parts that were read:", FAINT)])
        lines += [*flowed(summary + _totals(events), width)[:3], []]
        shown, below = self.scrolled(events, height - len(lines) - 1)
        lines += table(_columns(run, width), shown)
        if below:
            return with_more(lines, height, below)
        return panels.with_charts(lines, scene, width, height)


def _incidents(process: Process) -> Iterable[tuple[str, Sequence[Event]]]:
    by_kind: defaultdict[str, list[Event]] = defaultdict(list)
    for each in incidents.of(process):
        by_kind[each.kind].append(
            Event(each.t_ns, each.step, 0, each.kind, 0, incidents.detail(each))
        )
    return by_kind.items()


def _totals(events: list[_SharedEvent]) -> list[Line]:
    counts = Counter(shared.event.cause for shared in events)
    totals: Counter[str] = Counter()
    for shared in events:
        totals[shared.event.cause] += shared.event.duration_ns
    parts = []
    for cause, ns in totals.most_common():
        text = f" {units.count(counts[cause], 'time')}" + (f", {_length(ns)} in all" if ns else "")
        parts.append([(_cause(cause), _colour(cause)), (text, "")])
    return parts


def _columns(run: Run, width: int) -> list[Column[_SharedEvent]]:
    columns: list[Column[_SharedEvent]] = [
        FigureColumn("time", 7, lambda s: units.elapsed((s.event.t_ns - s.event.step_ns) / 1e9)),
        FigureColumn("step", 11, lambda s: f"{s.event.step:,}"),
        FigureColumn("length", 9, lambda s: _length(s.event.duration_ns), STRONG),
        Column(
            "cause", 20, lambda s: _cause(s.event.cause), lambda s: _colour(s.event.cause), gap=2
        ),
    ]
    if len(run.ranks) > 1 and width >= 60:
        columns.insert(2, FigureColumn("rank", 13, _SharedEvent.who))
    if (room := width - width_taken(columns)) > 8:
        columns.append(Column("line", None, lambda s: _line(s, room)))
    else:
        columns[-1].width = None
    return columns


def _length(ns: int) -> str:
    return units.duration(ns / 1e9) if ns else ""


def _cause(cause: str) -> str:
    if cause in _INCIDENTS:
        return cause
    if phase := phases.BY_NAME.get(cause):
        return phase.cause or (cause if phase.is_pause else f"slow {cause}")
    return "workers restarting" if cause == WORKER_START else f"slow {cause}"


def _colour(cause: str) -> str:
    if cause in _INCIDENTS:
        return WARNING
    return colours.of_phase("data" if cause == WORKER_START else cause)


def _line(shared: _SharedEvent, width: int) -> str:
    process, event = shared.process, shared.event
    if event.detail:
        return event.detail
    around = site_totals(process, event.t_ns - event.step_ns, event.t_ns + _TICK_NS)
    totals = [total for total in around if total.phase == event.cause]
    own = [total for total in totals if not total.in_worker]
    if process.progress.latest and process.progress.latest.exposed_ns is not None:
        own = exposed_parts(own)
    blame = culprit([total for total in totals if total.in_worker] or own)
    if blame is None:
        return ""
    text = where(blame.site.place)
    return text if cell_len(text) <= width else units.line_of(blame.site.place)
