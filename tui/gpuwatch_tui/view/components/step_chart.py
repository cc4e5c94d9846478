"""The chart of step time: the mean step stacked by phase, with the worst marked above it."""

from bisect import bisect_left
from collections import Counter
from operator import attrgetter
from typing import Final

from gpuwatch.records.goals import IDLE
from gpuwatch_tui import units
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.series import Series
from gpuwatch_tui.model.steps import Block, Stretch
from gpuwatch_tui.view.components import colours, phases
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.render import charts, columns, stacks
from gpuwatch_tui.view.render.columns import Grid
from gpuwatch_tui.view.render.stacks import Fill, Stack
from gpuwatch_tui.view.render.text import Line

Mean = dict[str, float]  # a step's seconds in each phase

# A long step covers many columns. With no others beside it in their means, a rare pause would fill
# far more of the chart than its share of the time.
_STEPS_IN_A_MEAN: Final = 24
_LONGEST_MEAN: Final = 1 / 2  # of the chart's span
_HEADROOM: Final = 1.2  # for the marks
_TALLEST_IN_MEANS: Final = 2  # Beyond this, the usual step would be too low to read.
TITLE: Final = "mean step by phase, · the worst"
_STUCK: Final = Fill("█", colours.STUCK)


def draw(scene: Scene, run: Run, width: int, height: int, title: str = "") -> list[Line]:
    """Draws `height` rows, and the axis below."""
    grid = Grid.ending(scene.end_ns, scene.span_ns, max(1, width - charts.AXIS_WIDTH))
    history = run.lead.steps
    means, worst_s = mean_steps(history.blocks, grid), worst_steps(history.stretches, grid)
    fills = phases.fills(scene.verdict, (phase for mean in means for phase in mean))
    drawn = [
        Stack([(fill, mean[phase]) for phase, fill in fills.items() if phase in mean], worst)
        for mean, worst in zip(means, worst_s, strict=True)
    ]
    totals_s = sorted(sum(mean.values()) for mean in means if mean) or [1.0]
    limit_s = _TALLEST_IN_MEANS * totals_s[len(totals_s) // 2]
    near_s = [each for each in worst_s if each is not None and each <= limit_s]
    top = charts.round_up(max([_HEADROOM * min(totals_s[-1], limit_s), *near_s]))
    _add_late_step(drawn, scene, run, grid)
    rows = stacks.rows(drawn, top, height, colours.has_palette())
    return charts.with_axes(rows, grid.size, scene.axis_ends(), units.duration, top, title)


def _add_late_step(drawn: list[Stack], scene: Scene, run: Run, grid: Grid) -> None:
    """Shows a stall while it is still going on, as a step that grows."""
    history, now = run.lead.steps, run.lead.progress.latest
    last = history.stretches.latest
    if last is None or now is None or scene.state == "finished":
        return
    since_ns = max(last.t_ns, history.events.profiled_until_ns)
    late_ns = 0 if now.activity in ("profiling", IDLE) else now.t_ns - since_ns
    if late_ns <= max(1e9, 2 * (history.usual_ns or 0)):
        return
    fill = _STUCK if scene.hang else phases.fills(scene.verdict, [now.activity])[now.activity]
    for column in range(max(0, since_ns // grid.column_ns - grid.first + 1), grid.size):
        lasted_ns = (grid.first + column + 1) * grid.column_ns - since_ns
        drawn[column] = Stack([(fill, min(late_ns, lasted_ns) / 1e9)])


def mean_steps(blocks: Series[Block], whole: Grid) -> list[Mean]:
    """Returns each column's mean step, over its own steps and enough of those before them."""
    longest_ns = _LONGEST_MEAN * whole.size * whole.column_ns

    def fill(grid: Grid) -> list[Mean]:
        items, means = blocks.items, []
        for column in range(grid.first, grid.first + grid.size):
            start_ns = column * grid.column_ns
            end_ns = min(grid.end_ns, start_ns + grid.column_ns)
            last = min(len(items) - 1, bisect_left(items, end_ns, key=attrgetter("t_ns")))
            if last >= 0 and _began_ns(items[last]) >= end_ns:
                last -= 1
            is_empty = last < 0 or items[last].t_ns < start_ns
            means.append({} if is_empty else _mean(items, last, start_ns, end_ns - longest_ns))
        return means

    return columns.cached(blocks, "mean step", whole, fill)


def _began_ns(block: Block) -> int:
    return block.t_ns - block.time_ns.total()


def _mean(blocks: list[Block], last: int, start_ns: int, earliest_ns: float) -> Mean:
    time_ns: Counter[str] = Counter()
    steps = 0
    for at in range(last, -1, -1):
        block = blocks[at]
        has_enough = steps >= _STEPS_IN_A_MEAN or block.t_ns < earliest_ns
        if steps and block.t_ns < start_ns and has_enough:
            break
        steps += block.steps
        for phase, spent in block.time_ns.items():
            time_ns[phase] += spent
    return {phase: spent / steps / 1e9 for phase, spent in time_ns.items()}


def worst_steps(stretches: Series[Stretch], whole: Grid) -> list[float | None]:
    """Returns the seconds of the slowest step that ended in each column."""

    def fill(grid: Grid) -> list[float | None]:
        found: list[float | None] = [None] * grid.size
        for stretch in grid.items(stretches):
            if 0 <= (column := stretch.t_ns // grid.column_ns - grid.first) < grid.size:
                found[column] = max(found[column] or 0, stretch.worst_ns / 1e9)
        return found

    return columns.cached(stretches, "worst step", whole, fill)
