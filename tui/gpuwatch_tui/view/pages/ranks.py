"""The ranks side by side, slowest first, under a map of them all."""

import math
import statistics
from functools import partial
from typing import ClassVar, Final

from rich.cells import cell_len

from gpuwatch.records.blockage_words import name_of, named
from gpuwatch.records.meetings import Meeting
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import waiting_ranks
from gpuwatch_tui.diagnosis.finding import in_phase, where
from gpuwatch_tui.diagnosis.stacks import stacks_of
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.diagnosis.waiting_ranks import Moment
from gpuwatch_tui.model.window import Window
from gpuwatch_tui.view.components import banner, panels, phases
from gpuwatch_tui.view.components.frame_cache import per_verdict
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import Page, with_more
from gpuwatch_tui.view.render.layout import blank_if, spaced, width_of
from gpuwatch_tui.view.render.table import Column, FigureColumn, table, width_taken
from gpuwatch_tui.view.render.text import FAINT, STRONG, TROUBLE, WARNING, Line

# A shade says how much more a rank works than is usual, as a share of the step. Shapes differ too.
_SHADES: Final = (
    (0.5, "█", WARNING),
    (0.2, "▓", "yellow"),
    (0.05, "▒", "yellow"),
    (-math.inf, "·", FAINT),
)
_LOST: Final = ("x", TROUBLE)
_SILENT_S: Final = 5.0
_MAP_FROM: Final = 9  # ranks
_LABEL_WIDTH: Final = 6
_FIGURES: Final = ("work", "wait", "data", "forward", "backward", "optimizer", "other", "steps")
_FIGURE_WIDTH: Final = 10
_SHORTEST_STRIP: Final = 17
_ALIKE: Final = 0.02  # of a step
_TERMS: Final = {
    "work": "a rank's own time in a step: all but pauses and waits for other ranks",
    "wait": "its time in a step spent waiting for them. A straggler works most, waits least",
    "· ▒ ▓ █": "how much more it works than the median rank, as a share of the step: in the map a "
    "cell is a rank, and under latest steps a step",
    "x": "a rank that has died, is silent, or blocks the others",
}


class RanksPage(Page):
    title = "Ranks"
    key = "3"
    help_sections: ClassVar = {title: _TERMS}

    def is_listed(self, scene: Scene, shown: Page, width: int) -> bool:
        return scene.run is not None and scene.run.world_size > 1

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        run, verdict = scene.run, scene.verdict
        if run is None or verdict is None:
            return panels.no_job("Ranks come", scene, width, height)
        each = ((window.process.rank, _trouble(window, scene)) for window in verdict.windows)
        troubles = scene.cache.get("troubles", lambda: {rank: text for rank, text in each if text})
        lines = banner.above_table(scene, width, height)
        if has_map := run.world_size >= _MAP_FROM:
            seen = {window.process.rank for window in verdict.windows}
            lost = {*troubles, *(rank for rank in range(run.world_size) if rank not in seen)}
            rows = max(1, (height - len(lines)) // 2 - 1)
            lines += _map(run.world_size, _extra_work(verdict), lost, width, rows)
        if has_map or (verdict.ranks.worked_s and verdict.standstill is None):
            lines.append(_legend(width, has_map))
        order = _slowest_first(verdict)
        order = sorted(order, key=lambda w: w.process.rank not in troubles) if troubles else order
        shown, below = self.scrolled(order, height - len(lines) - 1)
        lines += _table(shown, verdict, troubles, width)
        if below:
            return with_more(lines, height, below)
        if len(verdict.ranks.windows) == len(order) <= (room := height - len(lines) - 3):
            lines += [[], *_phase_bars(verdict, order, width, is_roomy=room >= 2 * len(order))]
        return panels.with_charts(lines, scene, width, height)


@per_verdict
def _extra_work(verdict: Verdict) -> dict[int, float]:
    """Returns each rank's work beyond a usual rank's, as a share of the step."""
    ranks = verdict.ranks
    step_s = ranks.usual_work_s + statistics.median_high(ranks.each_step_s("communication") or [0])
    return {
        window.process.rank: (work_s - ranks.usual_work_s) / step_s if step_s else 0.0
        for window, work_s in zip(ranks.windows, ranks.work_s, strict=True)
    }


@per_verdict
def _slowest_first(verdict: Verdict) -> list[Window]:
    """Sorts the ranks. Those that are alike keep their order, and do not swap at each frame."""
    extra = {rank: share for rank, share in _extra_work(verdict).items() if abs(share) >= _ALIKE}
    return sorted(verdict.windows, key=lambda window: -extra.get(window.process.rank, 0))


def _phase_bars(verdict: Verdict, windows: list[Window], width: int, is_roomy: bool) -> list[Line]:
    """Draws each rank's phases. Where one works and another waits, their bars do not line up."""
    lines: list[Line] = [[("Where each rank's time goes", FAINT)]]
    for window in windows:
        bar, *_ = phases.phase_bar(verdict, phases.phase_shares([window]), width - _LABEL_WIDTH, 1)
        lines += [[(f"{window.process.rank:>4}  ", STRONG), *bar], *blank_if(is_roomy)]
    legend = phases.job_phases(verdict, width - _LABEL_WIDTH, 1)[1:]
    return [*lines, *([(" " * _LABEL_WIDTH, ""), *line] for line in legend)]


@per_verdict
def _hang(verdict: Verdict) -> Moment | None:
    return waiting_ranks.moment_of_hang(verdict.windows) if verdict.standstill else None


@per_verdict
def _at_fault(verdict: Verdict) -> set[int]:
    hang, moment = verdict.standstill, _hang(verdict)
    if hang is None or hang.rank is None or moment is None:
        return set()
    return {hang.rank, *(moment.blockage.at_fault if moment.blockage else ())}


@per_verdict
def _calls(verdict: Verdict) -> dict[int, Meeting]:
    """Returns the oldest call that each rank waits in, while the job hangs."""
    if (moment := _hang(verdict)) is None:
        return {}
    waits = moment.job.waits
    newest_first = reversed(waits.meetings)
    return {rank: each for each in newest_first for rank in each.calls if rank in waits.waiting}


def _trouble(window: Window, scene: Scene) -> str | None:
    process = window.process
    if scene.verdict is not None and process.rank in _at_fault(scene.verdict):
        has_peers = scene.run is not None and scene.run.world_size > 1
        return process.state if process.is_over else "blocks the others" if has_peers else "stuck"
    if scene.paused:
        return None
    if process.is_over:
        return process.state if process.error else None
    is_stale = process.overdue_s >= _SILENT_S
    return f"stale {units.elapsed(process.liveness.silent_s)}" if is_stale else None


def _whereabouts(window: Window, verdict: Verdict, width: int) -> str:
    """Says where a rank is that has taken no step of late, as fully as there is room for."""
    rank = window.process.rank
    if (moment := _hang(verdict)) is not None:
        window = moment.windows[rank]
    own = [place for stack in stacks_of(window)[:1] for place in stack.places if not place.library]
    place, doing, for_whom = next(reversed(own), None), in_phase(window.last.activity), ""
    if (meeting := _calls(verdict).get(rank)) is not None:
        call = meeting.calls[rank]
        place, doing = call.place or place, f"in {name_of(call)}"
        if meeting.absent and not call.is_message:
            for_whom = f", for {named(meeting.absent)}"
    elif not window.last.steps:
        return "no step yet"
    texts = [f"{doing}{for_whom}", doing]
    if place is not None:
        line = units.line_of(place)
        texts = [f"{texts[0]}, at {where(place)}", *(f"{text}, at {line}" for text in texts), line]
    return next((text for text in texts if cell_len(text) <= width), texts[-1])


def _shade(extra: float) -> tuple[str, str]:
    return next((mark, style) for least, mark, style in _SHADES if extra >= least)


def _map(size: int, extra: dict[int, float], lost: set[int], width: int, rows: int) -> list[Line]:
    """Draws all ranks in blocks of eight cells. A cell that stands for several shows the worst."""
    columns = 8 * 2 ** int(math.log2(max(1, (width - _LABEL_WIDTH) // 9)))
    each = 2 ** max(0, math.ceil(math.log2(size / (columns * rows))))
    lines: list[Line] = []
    for first in range(0, size, columns * each):
        line: Line = [(f"{first:>{_LABEL_WIDTH - 2}} ", FAINT)]
        for number, start in enumerate(range(first, min(size, first + columns * each), each)):
            cell = range(start, min(size, start + each))
            worst = max([extra.get(rank, 0.0) for rank in cell])
            mark, style = _shade(worst) if lost.isdisjoint(cell) else _LOST
            if number % 8 == 0:
                mark = f" {mark}"
            if line[-1][1] == style:  # Fewer spans are quicker to draw.
                mark = line.pop()[0] + mark
            line.append((mark, style))
        lines.append(line)
    if each > 1:
        lines.append([(f"{'':{_LABEL_WIDTH}}each cell is the worst of {each} ranks", FAINT)])
    return lines


def _legend(width: int, has_map: bool) -> Line:
    parts: list[Line] = [[("Slower than usual by", FAINT)]]
    for least, mark, style in reversed(_SHADES):
        parts.append([(mark, style), (f" {least:.0%}+" if least > 0 else " <5%", FAINT)])
    parts.append([("of a step", FAINT)])
    if has_map:
        parts.append([_LOST, (" lost or stuck", FAINT)])
    return spaced(parts, width, gap=2)


@per_verdict
def _latest_steps(verdict: Verdict, most: int) -> list[tuple[tuple[float, ...], float, float]]:
    """Returns, for each step, every rank's work, the usual work, and the whole step's time."""
    steps = list(zip(verdict.ranks.worked_s, verdict.ranks.waited_s, strict=True))[::-1][:most]
    return [(work, statistics.median_low(work), work[0] + wait[0]) for work, wait in steps[::-1]]


def _table(
    rows: list[Window], verdict: Verdict, troubles: dict[int, str], width: int
) -> list[Line]:
    ranks = verdict.ranks
    host_width = min(width // 7, max(4, *(cell_len(_host(window)) for window in rows)))
    columns: list[Column[Window]] = [
        FigureColumn("rank", 4, lambda w: str(w.process.rank), STRONG),
        Column("host", host_width, _host, gap=1),
    ]
    if any(window.process.gpus for window in rows):
        columns += [FigureColumn("GPU", 4, lambda w: str(next(iter(w.process.gpus), units.DASH)))]
    room = width - width_taken(columns) - 2
    shows_steps = bool(ranks.windows) and verdict.standstill is None
    titles: tuple[str, ...] = _FIGURES if shows_steps else ("steps",)
    titles = titles[: max(1, (room - _SHORTEST_STRIP) // _FIGURE_WIDTH)]
    room -= _FIGURE_WIDTH * len(titles)
    place = {window.process.rank: at for at, window in enumerate(ranks.windows)}
    steps = _latest_steps(verdict, max(0, room))
    longest_s = max([*ranks.work_s, *(step_s for *_, step_s in steps)], default=0.0)

    def figure(title: str, window: Window) -> str:
        if title == "steps":
            return f"{window.last.steps:,}"
        if (at := place.get(window.process.rank)) is None:
            return units.DASH
        phase = "communication" if title == "wait" else title
        spent_s = ranks.work_s[at] if title == "work" else window.time_s[phase] / window.steps
        return units.duration_beside(spent_s, longest_s)

    def latest(window: Window) -> Line:
        if (trouble := troubles.get(window.process.rank)) is not None:
            line: Line = [(trouble, TROUBLE), ("  ", "")]
            if shows_steps:
                return line[:1]
            return [*line, (_whereabouts(window, verdict, room - width_of(line)), "")]
        if (at := place.get(window.process.rank)) is None or not shows_steps:
            return [(_whereabouts(window, verdict, room), "")]
        return [_shade((worked[at] - usual_s) / (step_s or 1)) for worked, usual_s, step_s in steps]

    for title in titles:
        style = STRONG if title == "work" else ""
        columns.append(FigureColumn(title, _FIGURE_WIDTH, partial(figure, title), style))
    title = "latest steps" if ranks.worked_s and shows_steps else ""
    columns.append(Column(title, None, latest, gap=2))
    return table(columns, rows)


def _host(window: Window) -> str:
    return window.process.start.host if window.process.start else ""
