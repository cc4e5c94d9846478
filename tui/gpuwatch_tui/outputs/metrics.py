"""A run's metrics in reports and snapshots."""

import math
from collections.abc import Iterator
from typing import Final

from gpuwatch.records.metrics import telling_points
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.metrics import Metric, foremost
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs.documents import blocks
from gpuwatch_tui.outputs.documents.blocks import Block, Heading, Line, LineChart, Remark

_MOST_ROWS: Final = 20
_MOST_CHARTS: Final = 48
_BINS_OF_A_CHART: Final = 200
_MOST_IN_A_LINE: Final = 6
_COLOUR: Final = 3


def as_object(run: Run) -> dict[str, dict[str, float | None]]:
    """JSON has no NaN and no infinity, so such a last value is null."""
    return {
        name: {"last": m.last if math.isfinite(m.last) else None, "min": m.min, "max": m.max}
        for name, m in run.metrics().items()
    }


def latest(run: Run) -> list[str]:
    """Names the foremost few, each with its last value."""
    shown = foremost(run.metrics())[:_MOST_IN_A_LINE]
    return [f"{metric.name} {units.number(metric.last)}" for metric in shown]


def section(run: Run, verdict: Verdict) -> Iterator[Block]:
    if not (metrics := foremost(run.metrics())):
        return
    yield Heading("Metrics")
    yield _table(metrics[:_MOST_ROWS])
    if rest := metrics[_MOST_ROWS:]:
        yield Remark(f"{len(rest):,} more are in the JSON, the web page and the export.")
    yield blocks.LineCharts([_chart(metric, run) for metric in metrics[:_MOST_CHARTS]])
    if rest:
        yield blocks.PageOnly(_table(rest))


def _table(metrics: list[Metric]) -> Block:
    rows = [
        (metric.name, *map(units.precise, (metric.last, metric.min, metric.max)), _note(metric))
        for metric in metrics
    ]
    return blocks.TableBlock(("Metric", "last", "min", "max", ""), rows, "<>>><", elastic=[0])


def _note(metric: Metric) -> str:
    step = metric.first_non_finite_step
    return "" if step is None else f"not finite at step {step:,}"


def _chart(metric: Metric, run: Run) -> LineChart:
    in_steps = run.steps() > 0
    xs = metric.steps if in_steps else [t_ms / 1e3 for t_ms in metric.times_ms]
    kept = sorted({0, *telling_points(xs, metric.values, _BINS_OF_A_CHART)})
    line = Line("", _COLOUR, [(xs[at], metric.values[at]) for at in kept])
    end = max(xs[-1], run.steps() if in_steps else run.t_ns / 1e9, 1e-9)
    return LineChart(metric.name, [line], end, in_steps=in_steps)
