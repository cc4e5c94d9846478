"""Each stall and pause, newest first, with its step, length and cause."""

from collections import Counter

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import culprit, where
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.steps import MAX_EVENTS, WORKER_START, Event
from gpuwatch_tui.model.window import site_totals
from gpuwatch_tui.widgets.scene import Scene
from gpuwatch_tui.widgets.text import FAINT, TROUBLE, Line, fitted, flowed, phase_colour

_CAUSES = {
    "data": "waited for data",
    "eval": "validation",
    "checkpoint": "checkpoint",
    "compile": "compilation",
    "profiling": "profiling",
    "gc": "garbage collection",
    "other": "code between steps",
    WORKER_START: "workers restarting",
}
_TICK_NS = 600_000_000


def draw(scene: Scene, width: int, height: int, scroll: int) -> tuple[list[Line], int]:
    """Also returns how far it could be scrolled."""
    run = scene.run
    if run is None:
        return [[], [("Events come from a job, and there is none.", "")]], 0
    events = sorted(
        (
            (e, p)
            for p in run.ranks
            for kept in p.steps.events.values()
            for e in kept
            if e.t_ns <= scene.end_ns or not scene.paused
        ),
        key=lambda pair: -pair[0].t_ns,
    )
    top: list[Line] = [[]]
    if run.error and not scene.paused:
        top.append([(f"▲ {run.culprit.state} at step {run.steps():,}: {run.error}", TROUBLE)])
    if not events:
        return [*top, [("No stall or pause so far.", "")]], 0
    counts = Counter(event.cause for event, _ in events)
    totals: Counter[str] = Counter()
    for event, _ in events:
        totals[event.cause] += event.duration_ns
    is_cut = any(len(kept) == MAX_EVENTS for p in run.ranks for kept in p.steps.events.values())
    summary: list[Line] = [[(f"The last {MAX_EVENTS:,} of each cause:", FAINT)]] * is_cut + [
        [
            (_cause(cause), _colour(cause)),
            (f" {units.count(counts[cause], 'time')}, {units.duration(ns / 1e9)} in all", ""),
        ]
        for cause, ns in totals.most_common()
    ]
    rank_heading = "  rank" if len(run.ranks) > 1 else ""
    heading = f"{'time':>7}{'step':>10}{rank_heading}{'length':>10}  {'cause':20}line"
    top += [*flowed(summary, width)[:3], [], [(heading, FAINT)]]
    room = max(1, height - len(top))
    furthest = max(0, len(events) - room)
    rows = [
        [
            (f"{units.elapsed((event.t_ns - event.step_ns) / 1e9):>7}{event.step:>10,}", ""),
            (f"{process.rank:>6}" if rank_heading else "", ""),
            (f"{units.duration(event.duration_ns / 1e9):>10}  ", "bold"),
            *fitted([(_cause(event.cause), _colour(event.cause))], 20),
            (_line(process, event), ""),
        ]
        for event, process in events[min(scroll, furthest) :][:room]
    ]
    return [*top, *rows], furthest


def _cause(cause: str) -> str:
    return _CAUSES.get(cause, f"slow {cause}")


def _colour(cause: str) -> str:
    return phase_colour("data" if cause == WORKER_START else cause)


def _line(process: Process, event: Event) -> str:
    around = site_totals(process, event.t_ns - event.step_ns, event.t_ns + _TICK_NS)
    totals = [total for total in around if total.phase == event.cause]
    blame = culprit([total for total in totals if total.in_worker] or totals)
    return where(blame.site.place) if blame else ""
