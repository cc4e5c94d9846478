"""Small charts side by side, and what fills the room that a page has left over."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Final

from gpuwatch_tui.model.metrics import Metric, foremost
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.view.components import history, phases, step_chart
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.render import frames
from gpuwatch_tui.view.render.layout import after_blank, beside, panel_width, side_by_side
from gpuwatch_tui.view.render.text import FAINT, Line

Panel = Callable[
    [int, int], list[Line]
]  # It takes a width and a height. Its first line is its title.

SHORTEST: Final = 5
_NARROWEST: Final = 36
_NARROWEST_WITH_FRAMES: Final = 96


def row(
    scene: Scene, run: Run | None, width: int, height: int, gpus: bool = True, metric: bool = True
) -> list[Line]:
    """Draws as many small charts as fit. With no `run`, or a stuck one, they are the machine's."""
    moving = run if scene.hang is None else None
    panels: list[Panel] = []
    if moving is not None and metric and (main := main_metric(moving)) is not None:
        panels.append(partial(history.metric_chart, scene, main))
    if moving is not None:
        panels.append(partial(history.throughput_chart, scene, moving))
    if gpus and scene.gpus:
        panels.append(partial(history.utilisation_chart, scene))
    panels.append(partial(history.cpu_chart, scene))
    return in_a_row(panels[: max(1, width // _NARROWEST)], width, height)


def main_metric(run: Run) -> Metric | None:
    """A learning rate alone says little."""
    first = next(iter(foremost(run.metrics())), None)
    return first if first and (not first.is_observed or first.name == "loss") else None


def has_room_for_frames(width: int, height: int) -> bool:
    return width >= _NARROWEST_WITH_FRAMES and height >= SHORTEST + 1


def in_a_row(panels: list[Panel], width: int, height: int) -> list[Line]:
    if not has_room_for_frames(width, height):
        return side_by_side(
            [each(panel_width(len(panels), width), height) for each in panels], width
        )
    edges = [width * number // len(panels) for number in range(len(panels) + 1)]
    widths = [right - left for left, right in pairwise(edges)]
    return beside([framed(*pair, height) for pair in zip(panels, widths, strict=True)], widths)


def framed(panel: Panel, width: int, height: int, below: Line | None = None) -> list[Line]:
    title, *lines = panel(width - frames.EXTRA_WIDTH, height - 1)
    return frames.framed(
        [(text, "" if style == FAINT else style) for text, style in title], lines, width, below
    )


def _steps(scene: Scene, run: Run, width: int, height: int) -> list[Line]:
    return [[(step_chart.TITLE, FAINT)], *step_chart.draw(scene, run, width, height - 2)]


def machine_below(scene: Scene, width: int, height: int) -> list[Line]:
    return [[], *row(scene, None, width, height - 1)] if height >= SHORTEST else []


def with_charts(lines: list[Line], scene: Scene, width: int, height: int) -> list[Line]:
    """Fills up a page with the job's charts, or with the machine's while there is no step."""
    spare = height - len(lines)
    if scene.run is None or not scene.steps:
        return lines + machine_below(scene, width, spare)
    small: list[Line] = []
    if spare > 3 * SHORTEST:
        small = row(scene, scene.run, width, spare // 2 - 1, gpus=False)
        small = small if has_room_for_frames(width, len(small)) else [[], *small]
    if (room := spare - len(small) - 1) < SHORTEST:
        return lines
    return [*lines, [], *in_a_row([partial(_steps, scene, scene.run)], width, room), *small]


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
