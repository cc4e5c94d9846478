"""Charts over time: of a job's throughput and loss, and of its GPUs and host."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Final, NamedTuple, TypeVar

from gpuwatch.records.metrics import NS_IN_MS
from gpuwatch_tui import units
from gpuwatch_tui.model.metrics import Metric
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.series import Series
from gpuwatch_tui.model.steps import Block
from gpuwatch_tui.outputs.counts import marked
from gpuwatch_tui.view.components import colours, pace
from gpuwatch_tui.view.components.scene import GpuTrack, Scene
from gpuwatch_tui.view.render import charts, columns, lines
from gpuwatch_tui.view.render.columns import Grid
from gpuwatch_tui.view.render.text import FAINT, STRONG, Line

T = TypeVar("T")

_MOST_CHARTED: Final = 16  # ranks, or GPUs
_MARGIN: Final = 0.1  # around a level, so that a wobble of one degree looks small
_FEWEST_CORES: Final = 4


class Plot(NamedTuple):
    """How a small chart looks. With no `top`, its scale follows its values."""

    title: str
    colour: str
    label: Callable[[float], str] = units.compact
    top: float | None = None
    is_level: bool = (
        False  # Zero says nothing of it, so it is a line, and is not filled from there.
    )

    def draw(self, values: list[float | None], ends: tuple[str, str], height: int) -> list[Line]:
        if self.is_level:
            return [[(self.title, FAINT)], *self._line(values, ends, height - 2)]
        top = self.top
        if top is None:
            top = charts.round_up(max(filter(None, values), default=1))
        rows = charts.chart(values, self.colour, ends, height - 2, self.label, top)
        return [[(self.title, FAINT)], *rows]

    def _line(self, values: list[float | None], ends: tuple[str, str], height: int) -> list[Line]:
        known = [(at, value) for at, value in enumerate(values) if value is not None]
        trace = lines.Trace([at for at, _ in known], [value for _, value in known], self.colour)
        low, high = min(trace.ys, default=0), max(trace.ys, default=1)
        scale = charts.round_range((1 - _MARGIN) * low, (1 + _MARGIN) * high)
        axes = lines.Axes(0, len(values) - 1, ends, self.label, scale=scale)
        return lines.chart([trace], axes, len(values) + charts.AXIS_WIDTH, height)


UTILISATION: Final = Plot("utilisation", colours.GPU, "{:.0f}%".format, 100)


def _count(width: int) -> int:
    return max(1, width - charts.AXIS_WIDTH)


def _some(many: Sequence[T]) -> Sequence[T]:
    """Picks evenly as many as a frame has time to chart."""
    return many[:: math.ceil(len(many) / _MOST_CHARTED)]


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
    title = pace.latest(scene, metric, STRONG) or [(metric.name, FAINT)]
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
