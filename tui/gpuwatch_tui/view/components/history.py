"""Charts over time: of a job's steps, throughput and loss, and of its GPUs and host."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Final, NamedTuple, TypeVar

from gpuwatch.records.goals import IDLE
from gpuwatch.records.metrics import NS_IN_MS
from gpuwatch_tui import units
from gpuwatch_tui.model.metrics import Metric
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.series import Series
from gpuwatch_tui.model.steps import Block, Stretch
from gpuwatch_tui.outputs.counts import marked
from gpuwatch_tui.view.components import colours
from gpuwatch_tui.view.components.scene import GpuTrack, Scene
from gpuwatch_tui.view.render import charts, columns, lines
from gpuwatch_tui.view.render.columns import Grid
from gpuwatch_tui.view.render.text import FAINT, TROUBLE, Line

T = TypeVar("T")
Slowest = tuple[int, str]  # a step's time, or 0, and its longest phase

_TALLEST_IN_MEDIANS: Final = 5
_MOST_CHARTED: Final = 16  # ranks, or GPUs
_FEWEST_CORES: Final = 4


class Plot(NamedTuple):
    """How a small chart looks. With no `top`, its scale follows its values."""

    title: str
    colour: str
    label: Callable[[float], str] = units.compact
    top: float | None = None

    def draw(self, values: list[float | None], ends: tuple[str, str], height: int) -> list[Line]:
        top = self.top
        if top is None:
            top = charts.round_up(max(filter(None, values), default=1))
        rows = charts.chart(values, self.colour, ends, height - 2, self.label, top)
        return [[(self.title, FAINT)], *rows]


UTILISATION: Final = Plot("utilisation", colours.GPU, "{:.0f}%".format, 100)


def _count(width: int) -> int:
    return max(1, width - charts.AXIS_WIDTH)


def _some(many: Sequence[T]) -> Sequence[T]:
    """Picks evenly as many as a frame has time to chart."""
    return many[:: math.ceil(len(many) / _MOST_CHARTED)]


def step_chart(scene: Scene, run: Run, width: int, height: int) -> list[Line]:
    """Charts the slowest step in each column, in the colour of that step's longest phase."""
    grid = Grid.ending(scene.end_ns, scene.span_ns, _count(width))
    history, now = run.lead.steps, run.lead.progress.latest
    slowest = slowest_steps(history.stretches, grid)
    last, usual_ns = history.stretches.latest, history.usual_ns or 0
    if last is not None and now is not None and scene.state != "finished":
        # A stall shows while it is still going on.
        since_ns = max(last.t_ns, history.events.profiled_until_ns)
        late_ns = 0 if now.activity in ("profiling", IDLE) else now.t_ns - since_ns
        if late_ns > 2 * usual_ns and (late_ns > 1e9 or not now.device_timed):
            doing = now.activity if scene.hang is None else ""
            _add_step(slowest, grid, since_ns, now.t_ns, (late_ns, doing))
    times_s = [step_ns / 1e9 or None for step_ns, _ in slowest]
    known = sorted(set(filter(None, times_s))) or [1.0]
    # A low chart has no room for both the usual step and the stalls.
    medians = min(_TALLEST_IN_MEDIANS, max(2, height // 2))
    usual_s = max(usual_ns / 1e9, known[(len(known) - 1) // 2])
    top = charts.round_up(min(known[-1], medians * usual_s))
    colour_of = {p: colours.of_phase(p) if p else colours.STUCK for p in {p for _, p in slowest}}
    styles, ends = [colour_of[phase] for _, phase in slowest], scene.axis_ends()
    return charts.chart(times_s, styles, ends, height, units.duration, top, title="step time")


def throughput_chart(scene: Scene, run: Run, width: int, height: int) -> list[Line]:
    now, grid = run.lead.progress.items[-1], Grid.ending(scene.end_ns, scene.span_ns, _count(width))
    unit = "tokens" if now.tokens is not None else "samples" if now.samples is not None else "steps"
    if run.sharing().is_unknown:
        unit = "steps"
    ranks = run.counted(unit) if unit != "steps" else run.ranks[:1]
    some = _some(ranks)
    each = [rates(process.steps.blocks, unit == "steps", grid) for process in some]
    # Ranks report in turn, so one that has not yet is taken to be like the others.
    totals = [rate and rate * len(ranks) for rate in columns.mean_of(each)]
    title = marked(f"{unit}/s", unit, run.inferred())
    if len(some) < len(ranks):
        title = f"~{unit}/s, from {len(some)} ranks"
    return Plot(title, "green").draw(totals, scene.axis_ends(), height)


def metric_chart(scene: Scene, metric: Metric, width: int, height: int) -> list[Line]:
    trace = lines.Trace(metric.times_ms, metric.values, colours.METRIC)
    last_ms, span_ms = scene.end_ns / NS_IN_MS, scene.span_ns / NS_IN_MS
    axes = lines.Axes(last_ms - span_ms, last_ms, scene.axis_ends(), units.compact)
    title: Line = [(metric.name, FAINT)]
    if not math.isfinite(now := metric.at(scene.end_ns) or 0):
        title.append((f" is {now}", TROUBLE))
    return [title, *lines.chart([trace], axes, width, height - 2)]


def gpu_chart(
    scene: Scene, tracks: Sequence[GpuTrack], field: str, plot: Plot, width: int, height: int
) -> list[Line]:
    """Charts the mean, over these GPUs, of one field of their samples."""
    value, count = attrgetter(field), _count(width)
    each = [columns.readings(t.histories, field, value, scene.span_ns, count) for t in tracks]
    return plot.draw(columns.mean_of(each), scene.axis_ends(of_machine=True), height)


def utilisation_chart(scene: Scene, width: int, height: int) -> list[Line]:
    tracks = [track for track in scene.gpus if track.user] or scene.gpus
    whose = f"GPU {tracks[0].sample.index}" if len(tracks) == 1 else f"mean of {len(tracks)} GPUs"
    if len(some := _some(tracks)) < len(tracks):
        whose = f"{len(some)} of {len(tracks):,} GPUs"
    plot = UTILISATION._replace(title=f"utilisation, {whose}")
    return gpu_chart(scene, some, "utilization_pct", plot, width, height)


def cpu_chart(scene: Scene, width: int, height: int) -> list[Line]:
    histories, busy = scene.host_histories[::-1], attrgetter("cores_busy")
    values = columns.readings(histories, "CPU", busy, scene.span_ns, _count(width))
    # A few cores of a large machine would be a flat line on the scale of them all.
    title, top = "CPU cores busy", charts.round_up(max([_FEWEST_CORES, *filter(None, values)]))
    if host := scene.host:
        title, top = f"{title}, of {host.cores:g}", min(top, host.cores)
    return Plot(title, "cyan", top=top).draw(values, scene.axis_ends(of_machine=True), height)


def slowest_steps(stretches: Series[Stretch], whole: Grid) -> list[Slowest]:
    def fill(grid: Grid) -> list[Slowest]:
        found = [(0, "")] * grid.size
        for stretch in grid.items(stretches):
            step = stretch.worst_ns, stretch.worst_phase
            _add_step(found, grid, stretch.t_ns - stretch.duration_ns, stretch.t_ns, step)
        return found

    return columns.cached(stretches, "slowest", whole, fill)


def _add_step(found: list[Slowest], grid: Grid, began_ns: int, end_ns: int, step: Slowest) -> None:
    if began_ns < grid.end_ns:
        last = min(grid.size - 1, end_ns // grid.column_ns - grid.first)
        # A step shares its first column with the one before, and leaves it to that one.
        first = min(last, began_ns // grid.column_ns - grid.first + 1)
        for column in range(max(0, first), last + 1):
            if step > found[column]:
                found[column] = step


def rates(blocks: Series[Block], of_steps: bool, whole: Grid) -> list[float | None]:
    """Returns work, or steps, in a second. Each block's work is spread evenly over its time."""

    def fill(grid: Grid) -> list[float | None]:
        work, covered_ns = [0.0] * grid.size, [0.0] * grid.size
        for block in grid.items(blocks):
            duration_ns = block.time_ns.total()
            ended = (block.t_ns - grid.start_ns) / grid.column_ns
            began = ended - duration_ns / grid.column_ns
            for column in range(max(0, int(began)), min(grid.size, math.ceil(ended))):
                inside_ns = (min(ended, column + 1) - max(began, column)) * grid.column_ns
                work[column] += (block.steps if of_steps else block.work) * inside_ns / duration_ns
                covered_ns[column] += inside_ns
        return [w * 1e9 / ns if ns > 0 else None for w, ns in zip(work, covered_ns, strict=True)]

    return columns.cached(blocks, "steps" if of_steps else "work", whole, fill)
