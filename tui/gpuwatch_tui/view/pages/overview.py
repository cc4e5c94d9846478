"""The first page: the verdict, the pace, where the time goes, and the GPUs."""

import math
from typing import ClassVar, Final

from gpuwatch.records.phases import DECLARED
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.metrics import foremost
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import phrases
from gpuwatch_tui.view.components import (
    banner,
    hardware,
    history,
    outlook,
    panels,
    phases,
    processes,
)
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.pages.base import Movement, Page
from gpuwatch_tui.view.render.layout import after_blank, blank_if, spaced
from gpuwatch_tui.view.render.text import FAINT, STRONG, TROUBLE, Line, labelled

_SHORTEST_CHART = 3
_MOST_LINES = 9
_MOST_METRICS = 8
_USUAL_NODE = 8  # GPUs
_TERMS: Final = {
    "step": "one update of the weights; the figure is the median time between two",
    "p99": "one step in a hundred takes this long or longer",
    "samples/s": "of training batches over the last ten seconds, summed over ranks. With ~, it is "
    "inferred from what the model is called with. Where it is unknown, steps/s is shown",
    "tokens/s": "the same for tokens, where their number is known",
    "step time": "the slowest step in each column, in the colour of its longest phase; ▲ is off "
    "the scale, and red is a job that is stuck",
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
        draw = _with_job if scene.steps or scene.run.steps() else _starting
        return draw(scene, scene.run, scene.verdict, width, height)


def _gpus(scene: Scene, width: int, height: int) -> list[Line]:
    """Draws a row for each GPU if `height` allows, or else a grid."""
    if not scene.gpus or len(scene.gpus) < max(2, height):
        return hardware.gpu_table(scene, width)
    return hardware.gpu_grid(scene, width, max(2, height))


def _starting(scene: Scene, run: Run, verdict: Verdict, width: int, height: int) -> list[Line]:
    """Shows where start-up goes and what the machine does, while there is no step to chart."""
    top = banner.headline(scene, width, 2 + height // 12)
    if run.metrics():
        top.append(_pace(scene, run, verdict, width))
    if height > 16:
        top += [[], *phases.job_phases(verdict, width, 1)]
        top += after_blank(phases.line_table(verdict, width, height // 6))
    return _machine_alone(scene, top, width, height)


def _with_job(scene: Scene, run: Run, verdict: Verdict, width: int, height: int) -> list[Line]:
    figures = [_pace(scene, run, verdict, width)]
    figures += outlook.line(scene, run, verdict, width)
    # The rest needs 2 lines of headline, the figures, a chart, 2 of phases and the host's line.
    least = 2 + len(figures) + _SHORTEST_CHART + 1 + 2 + 1
    # The more GPUs there are, the less each is worth beside the job's own charts.
    shares = (height - least, height // 2 - 2, height // 4)
    share = shares[min(2, max(0, len(scene.gpus) - 1) // _USUAL_NODE)]
    gpus = _gpus(scene, width, min(height - least, share))
    spare = height - len(gpus) - least
    has_chart = spare > -_SHORTEST_CHART and (height > 12 or not (verdict.findings or scene.error))
    if not has_chart:
        spare += _SHORTEST_CHART + 1
    for_headline = min(spare, 1 + spare // 4, 4) if has_chart else spare
    headline = banner.headline(scene, width, 2 + max(0, for_headline))
    spare -= len(headline) - 2
    bar = phases.job_phases(verdict, width, 2 if spare > 2 else 1)
    spare -= len(bar) - 2
    above_gpus, below_headline = blank_if(spare > 0), blank_if(spare > 1)
    spare -= len(above_gpus) + len(below_headline)

    # Spare room goes to lines first, then to smaller charts, and the step chart takes the rest.
    extras: list[Line] = []
    hang = scene.hang
    if spare >= 5 and hang is not None and hang.stacks:
        extras = [[], *phases.stack_of(hang.stacks[0], width, min(_MOST_LINES, spare - 3))]
    elif spare >= 5:
        extras = after_blank(phases.line_table(verdict, width, min(_MOST_LINES, spare // 3 + 1)))
    if (room := spare - len(extras)) >= panels.SHORTEST + 3:
        extras += [[], *panels.row(scene, run, width, max(panels.SHORTEST, room // 2))]

    chart_height = max(1, _SHORTEST_CHART + spare - len(extras))
    chart = history.step_chart(scene, run, width, chart_height) if has_chart else []
    top = [*headline, *below_headline, *figures, *chart, *bar, *extras, *above_gpus]
    return [*top, *gpus, hardware.host_line(scene, width)]


def _machine_alone(scene: Scene, top: list[Line], width: int, height: int) -> list[Line]:
    top = [*top, *blank_if(height > 12)]
    room = height - len(top) - 1
    top += _gpus(scene, width, min(room, max(_USUAL_NODE + 1, room // 2 + 1)))
    top.append(hardware.host_line(scene, width))
    spare = height - len(top)
    room = spare - 1
    if spare > 2 * panels.SHORTEST:
        room = max(spare // 2, spare - panels.SHORTEST - 2)
    bottom = after_blank(processes.brief(processes.rows(scene), width, room))
    return [*top, *panels.machine_below(scene, width, spare - len(bottom)), *bottom]


def _pace(scene: Scene, run: Run, verdict: Verdict, width: int) -> Line:
    if scene.is_whole_run:
        pace, times = run.pace(), run.step_times()
        step_s: tuple[float, float | None] | None = (times.p50, times.p99) if times else None
    else:
        pace = run.pace(scene.end_ns)
        step_s = run.recent_step_s(verdict.windows[0].start_ns, scene.end_ns)
    median_s, p99_s = step_s or (None, None)
    parts: list[Line] = []
    for rate in phrases.rates(pace):
        value, unit = rate.split()
        parts.append([(value, STRONG), (f" {unit}", FAINT)])
    mark = "~" if scene.is_whole_run and run.has_rough_step_times else ""
    parts += [
        labelled("step", mark + units.duration(median_s), STRONG),
        labelled("p99", mark + units.duration(p99_s)),
    ]
    for metric in foremost(run.metrics())[:_MOST_METRICS]:
        if (logged := metric.at(scene.end_ns) if scene.paused else metric.last) is not None:
            style = "" if math.isfinite(logged) else TROUBLE
            parts.append(labelled(metric.name, units.number(logged), style))
    return spaced(parts, width)
