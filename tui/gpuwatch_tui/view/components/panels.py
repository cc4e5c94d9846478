"""Small charts side by side, and what fills the room that a page has left over."""

from collections.abc import Callable
from functools import partial
from typing import Final

from gpuwatch_tui.model.metrics import foremost
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.view.components import history, phases
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.render.layout import after_blank, panel_width, side_by_side
from gpuwatch_tui.view.render.text import Line

Panel = Callable[[int, int], list[Line]]

SHORTEST: Final = 5
_NARROWEST: Final = 36


def row(scene: Scene, run: Run | None, width: int, height: int, gpus: bool = True) -> list[Line]:
    """Draws as many small charts as fit. With no `run`, or a stuck one, they are the machine's."""
    moving = run if scene.hang is None else None
    panels: list[Panel] = []
    if moving is not None:
        panels.append(partial(history.throughput_chart, scene, moving))
    if gpus and scene.gpus:
        panels.append(partial(history.utilisation_chart, scene))
    for metric in foremost(moving.metrics())[:1] if moving is not None else ():
        if not metric.is_observed or metric.name == "loss":  # A learning rate alone says little.
            panels.append(partial(history.metric_chart, scene, metric))
    panels.append(partial(history.cpu_chart, scene))
    panels = panels[: max(1, width // _NARROWEST)]
    return side_by_side([panel(panel_width(len(panels), width), height) for panel in panels], width)


def machine_below(scene: Scene, width: int, height: int) -> list[Line]:
    return [[], *row(scene, None, width, height - 1)] if height >= SHORTEST else []


def with_charts(lines: list[Line], scene: Scene, width: int, height: int) -> list[Line]:
    """Fills up a page with the job's charts, or with the machine's while there is no step."""
    spare = height - len(lines)
    if scene.run is None or not scene.steps:
        return lines + machine_below(scene, width, spare)
    small: list[Line] = []
    if spare > 3 * SHORTEST:
        small = [[], *row(scene, scene.run, width, spare // 2 - 1, gpus=False)]
    if (rows := spare - len(small) - 2) < 3:
        return lines
    return [*lines, [], *history.step_chart(scene, scene.run, width, rows), *small]


def with_phases(lines: list[Line], scene: Scene, width: int, height: int) -> list[Line]:
    """Fills up a page with where the time goes, and then with charts."""
    if scene.verdict is not None and (spare := height - len(lines)) >= 3:
        lines = [*lines, [], *phases.job_phases(scene.verdict, width, 1)]
        if spare >= 7:
            lines += after_blank(phases.line_table(scene.verdict, width, spare // 4 + 1))
    return with_charts(lines, scene, width, height)


def no_job(subject: str, scene: Scene, width: int, height: int) -> list[Line]:
    """Stands in for a page that needs a job. `subject` is such as "Events come"."""
    lines: list[Line] = [[], [(f"{subject} from a job, and there is none.", "")]]
    return with_charts(lines, scene, width, height)
