"""The first page: the verdict, the pace, where the time goes, and the GPUs."""

from collections.abc import Callable
from functools import partial

from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.widgets import banner, hardware, training
from gpuwatch_tui.widgets.scene import Scene
from gpuwatch_tui.widgets.text import Line, cut_to, panel_width, side_by_side

Panel = Callable[[int, int], list[Line]]

_SHORTEST_CHART = 3
_SHORTEST_PANEL = 5
_NARROWEST_PANEL = 36
_MOST_LINES = 9


def draw(scene: Scene, width: int, height: int) -> list[Line]:
    if scene.run is None or scene.verdict is None:
        return _machine_alone(scene, width, height)
    return _with_job(scene, scene.run, scene.verdict, width, height)


def _with_job(scene: Scene, run: Run, verdict: Verdict, width: int, height: int) -> list[Line]:
    gpus = hardware.gpu_table(scene, width)
    figures = [training.figures(scene, run, verdict, width)]
    figures += training.progress_bar(scene, run, width)
    # What is left after the least of everything: 2 of headline, figures, chart, 2 of phases, host.
    spare = height - len(gpus) - (2 + len(figures) + _SHORTEST_CHART + 1 + 2 + 1)
    headline = banner.headline(scene, width, 2 + max(0, min(spare, 1 + spare // 4, 4)))
    spare -= len(headline) - 2
    phases = training.phase_bar(verdict.windows, width, 1 + (spare > 2))
    spare -= len(phases) - 2
    gaps: list[list[Line]] = [[[]] if spare > number else [] for number in range(2)]
    spare -= sum(map(len, gaps))

    # With room to spare: lines first, then smaller charts, and the step chart takes the rest.
    extras: list[Line] = []
    if spare >= 5 and (
        lines := training.line_table(verdict, width, min(_MOST_LINES, spare // 3 + 1))
    ):
        extras = [[], *lines]
        spare -= len(extras)
    if spare >= _SHORTEST_PANEL + 3:
        panels: list[Panel] = [partial(training.throughput_chart, scene, run)]
        panels += [partial(hardware.utilisation_chart, scene)] * bool(scene.gpus)
        panels += [partial(training.scalar_chart, scene, run)] * bool(run.lead.scalars.items)
        panels += [partial(hardware.cpu_chart, scene)]
        row = _row_of(panels, width, max(_SHORTEST_PANEL, spare // 2))
        extras = [*extras, [], *row]
        spare -= len(row) + 1

    chart = training.step_chart(scene, run, width, max(1, _SHORTEST_CHART + spare))
    top = [
        *headline,
        *gaps[1],
        *figures,
        *(chart if spare > -2 * _SHORTEST_CHART or height > 16 else []),
    ]
    top += [*phases, *extras, *gaps[0]]
    return [*top, *cut_to(gpus, height - len(top) - 1, "GPUs"), hardware.host_line(scene, width)]


def _machine_alone(scene: Scene, width: int, height: int) -> list[Line]:
    top = [*banner.headline(scene, width, 2), []]
    top += cut_to(hardware.gpu_table(scene, width), height - len(top) - 1, "GPUs")
    top.append(hardware.host_line(scene, width))
    spare = height - len(top)
    processes = hardware.process_table(scene)
    room = (
        max(spare // 2, spare - _SHORTEST_PANEL - 2) if spare > 2 * _SHORTEST_PANEL else spare - 1
    )
    bottom = [[], *cut_to(processes, room, "processes")] if processes and room > 1 else []
    spare -= len(bottom) + 1
    panels: list[Panel] = [partial(hardware.utilisation_chart, scene)] * bool(scene.gpus)
    panels.append(partial(hardware.cpu_chart, scene))
    return [*top, *([[], *_row_of(panels, width, spare)] if spare >= 4 else []), *bottom]


def _row_of(panels: list[Panel], width: int, height: int) -> list[Line]:
    panels = panels[: max(1, width // _NARROWEST_PANEL)]
    return side_by_side([panel(panel_width(len(panels), width), height) for panel in panels], width)
