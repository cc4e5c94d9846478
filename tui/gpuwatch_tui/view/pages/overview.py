"""The first page: the verdict, the pace, where the time goes, and the GPUs."""

from functools import partial
from typing import ClassVar, Final

from gpuwatch.records.phases import DECLARED
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.view.components import (
    banner,
    hardware,
    history,
    outlook,
    pace,
    panels,
    phases,
    processes,
    step_chart,
)
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import Movement, Page
from gpuwatch_tui.view.render import frames
from gpuwatch_tui.view.render.layout import after_blank, beside, blank_if, spaced
from gpuwatch_tui.view.render.text import Line

_SHORTEST_CHART = 3
_MOST_LINES = 9
_SHORTEST_WITH_FRAMES = 26
_SHORTEST_STEP_FRAME = 9
_TALLEST_STEP_FRAME = 22
_STEP_FRAMES_SHARE = 0.64  # of the width, beside a metric
_USUAL_NODE = 8  # GPUs
_TERMS: Final = {
    **pace.TERMS,
    "step chart": "each column is the mean of the last 24 steps or so, stacked by phase as in the "
    "bar below. · is the slowest step that ended there; ^ and ▲ are off the scale; red is a job "
    "that is stuck",
    **outlook.TERMS,
    "faster": "the gain if that cause were gone and nothing else changed",
    "time, line": "the share of the time on a line of your code, and the call that costs there. "
    "Loader workers have shares of their own",
    "idle, line": "on a GPU, the share of the time in which it sat idle during that line",
    "history read": "a long run is still loading, and its past is filling in",
    "~": "an estimate, from stack samples or a model of the GPU",
    "–": "unknown; for a GPU, the GPUs page says why",
}


class OverviewPage(Page):
    title = "Overview"
    key = "1"
    movement = Movement.ZOOM
    help_sections: ClassVar = {
        "Training": _TERMS,
        "Phases, which add up to all of the time": {each.name: each.meaning for each in DECLARED},
    }

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        if scene.run is None and (scene.waiting_for or not self.watcher.has_looked):
            waiting = f"● {scene.waiting_for or 'Reading the recordings'}…"
            return _machine_alone(scene, [[(waiting, "")], []], width, height)
        if scene.run is None or scene.verdict is None:
            return _machine_alone(scene, banner.headline(scene, width, 2), width, height)
        draw = _in_frames if _has_frames(width, height) else _with_job
        draw = draw if scene.steps or scene.run.steps() else _starting
        return draw(scene, scene.run, scene.verdict, width, height)


def _has_frames(width: int, height: int) -> bool:
    return height >= _SHORTEST_WITH_FRAMES and panels.has_room_for_frames(width, height)


def _machine(scene: Scene, width: int, height: int, has_frame: bool) -> list[Line]:
    """Draws the GPUs in about `height` lines, and the host below them."""
    if not has_frame:
        return [*_gpus(scene, width, height), hardware.host_line(scene, width)]
    inside = width - frames.EXTRA_WIDTH
    title: Line = [("GPUs", "")]
    return frames.framed(
        title, _gpus(scene, inside, height), width, hardware.host_line(scene, inside)
    )


def _rows_for_gpus(scene: Scene, height: int) -> int:
    """The more GPUs there are, the less each is worth beside the job's own charts."""
    shares = (height, height // 2 - 2, height // 4)
    return shares[min(2, max(0, len(scene.gpus) - 1) // _USUAL_NODE)]


def _gpus(scene: Scene, width: int, height: int) -> list[Line]:
    """Draws a row for each GPU if `height` allows, or else a grid."""
    if not scene.gpus or len(scene.gpus) < max(2, height):
        return hardware.gpu_table(scene, width)
    return hardware.gpu_grid(scene, width, max(2, height))


def _starting(scene: Scene, run: Run, verdict: Verdict, width: int, height: int) -> list[Line]:
    """Shows where start-up goes and what the machine does, while there is no step to chart."""
    top = banner.headline(scene, width, 2 + height // 12)
    if run.metrics():
        top.append(spaced(pace.latest_metrics(scene, run), width))
    if height > 16:
        top += [[], *phases.job_phases(verdict, width, 1)]
        top += after_blank(phases.line_table(verdict, width, height // 6))
    return _machine_alone(scene, top, width, height)


def _with_job(scene: Scene, run: Run, verdict: Verdict, width: int, height: int) -> list[Line]:
    main, spread = pace.speed(scene, run, verdict)
    metrics = pace.latest_metrics(scene, run)
    progress, arithmetic = outlook.of(scene, run, verdict, width)
    rates = [*main, *metrics[:1], *arithmetic, *spread, *metrics[1:]]
    figures = [spaced(rates, width), *progress]
    # The rest needs 2 lines of headline, the figures, a chart, 2 of phases and the host's line.
    least = 2 + len(figures) + _SHORTEST_CHART + 1 + 2 + 1
    gpus = _gpus(scene, width, min(height - least, _rows_for_gpus(scene, height)))
    spare = height - len(gpus) - least
    has_chart = spare > -_SHORTEST_CHART and (height > 12 or not (verdict.findings or scene.error))
    if not has_chart:
        spare += _SHORTEST_CHART + 1
    for_headline = min(spare, 1 + spare // 4, 4) if has_chart else spare
    headline = banner.headline(scene, width, 2 + max(0, for_headline))
    spare -= len(headline) - 2
    bar = phases.job_phases(verdict, width, 2 if spare > 2 else 1)
    spare -= len(bar) - 2
    below_gpus, below_headline = blank_if(spare > 0), blank_if(spare > 1)
    spare -= len(below_gpus) + len(below_headline)

    # Spare room goes to lines first, then to smaller charts, and the step chart takes the rest.
    extras: list[Line] = []
    if spare >= 5:
        extras = after_blank(
            _lines(scene, verdict, width, spare - 3 if scene.hang else spare // 3 + 1)
        )
    if (room := spare - len(extras)) >= panels.SHORTEST + 3:
        extras += [[], *panels.row(scene, run, width, max(panels.SHORTEST, room // 2))]

    chart_height = max(1, _SHORTEST_CHART + spare - len(extras))
    chart = step_chart.draw(scene, run, width, chart_height, step_chart.TITLE) if has_chart else []
    top = [*headline, *below_headline, *gpus, hardware.host_line(scene, width), *below_gpus]
    return [*top, *figures, *chart, *bar, *extras]


def _lines(scene: Scene, verdict: Verdict, width: int, most: int) -> list[Line]:
    """Lists the costliest lines, or the stack of a job that is stuck."""
    if scene.hang is not None and scene.hang.stacks:
        return phases.stack_of(scene.hang.stacks[0], width, min(_MOST_LINES, most))
    return phases.line_table(verdict, width, min(_MOST_LINES, most))


def _in_frames(scene: Scene, run: Run, verdict: Verdict, width: int, height: int) -> list[Line]:
    top = banner.headline(scene, width, 2 + height // 16)
    progress, arithmetic = outlook.of(scene, run, verdict, width - frames.EXTRA_WIDTH)
    top += [[("  ", ""), *line] for line in progress]
    room = height - len(top) - _SHORTEST_STEP_FRAME - frames.EXTRA_HEIGHT
    top += _machine(scene, width, min(room, _rows_for_gpus(scene, height)), has_frame=True)
    spare = height - len(top) - _SHORTEST_STEP_FRAME

    # Spare room goes to lines first, then to smaller charts, and the step chart takes the rest.
    below: list[Line] = []
    most = min(spare - frames.EXTRA_HEIGHT - 2, spare // 3 + 1)
    if most > 0 and (lines := _lines(scene, verdict, width - frames.EXTRA_WIDTH, most)):
        title = "Where it is stuck" if scene.hang else "Where the time goes"
        below = frames.framed([(title, "")], lines, width)
    if (room := spare - len(below)) >= panels.SHORTEST + 4:
        rows = max(panels.SHORTEST + 2, 2 * room // 5)
        rows = max(rows, room + _SHORTEST_STEP_FRAME - _TALLEST_STEP_FRAME)
        below += panels.row(scene, run, width, rows, metric=False)
    main, spread = pace.speed(scene, run, verdict)
    size = width, height - len(top) - len(below)
    return [
        *top,
        *_steps_and_metric(scene, run, verdict, [*main, *arithmetic, *spread], *size),
        *below,
    ]


def _steps_and_metric(
    scene: Scene, run: Run, verdict: Verdict, figures: list[Line], width: int, height: int
) -> list[Line]:
    metric = panels.main_metric(run)
    left = width if metric is None else int(_STEP_FRAMES_SHARE * width)
    inside = left - frames.EXTRA_WIDTH
    chart = step_chart.draw(scene, run, inside, height - frames.EXTRA_HEIGHT - 2, step_chart.TITLE)
    bar, *legend = phases.job_phases(verdict, inside, 1)
    steps = frames.framed(spaced(figures, inside), [*chart, bar], left, next(iter(legend), None))
    if metric is None:
        return steps
    others = spaced(pace.latest_metrics(scene, run)[1:], width - left - frames.EXTRA_WIDTH)
    drawn = panels.framed(
        partial(history.metric_chart, scene, metric), width - left, height, others
    )
    return beside([steps, drawn], [left, width - left])


def _machine_alone(scene: Scene, top: list[Line], width: int, height: int) -> list[Line]:
    has_frames = _has_frames(width, height)
    top = [*top, *blank_if(height > 12 and not has_frames)]
    room = height - len(top) - 1 - has_frames
    top += _machine(scene, width, min(room, max(_USUAL_NODE + 1, room // 2 + 1)), has_frames)
    spare = height - len(top)
    room = spare - 1
    if spare > 2 * panels.SHORTEST:
        room = max(spare // 2, spare - panels.SHORTEST - 2)
    bottom = after_blank(processes.brief(processes.rows(scene), width, room))
    return [*top, *panels.machine_below(scene, width, spare - len(bottom)), *bottom]
