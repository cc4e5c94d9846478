"""A report's line charts: the readings of a run, thinned to what a page can draw."""

from collections.abc import Callable, Iterator, Sequence
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.comparison.resources import job_memory_bytes
from gpuwatch_tui.comparison.steady import step_groups
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.series import T, mean
from gpuwatch_tui.outputs.documents import blocks
from gpuwatch_tui.outputs.documents.blocks import Block, Line, LineChart, Remark

_POINTS: Final = 240
_MOST_LINES: Final = 8
_GIB: Final = 1 << 30


def step_times(run: Run, median_step_s: float) -> Block:
    parts = step_groups(run.lead.steps.stretches.items, _POINTS)
    scale, unit = (1e3, "milliseconds") if median_step_s < 1 else (1, "seconds")
    each = round(mean([part.steps for part in parts]) or 0)
    label = f"the mean of about {units.count(each, 'step')}" if each > 1 else ""
    points = [(part.t_ns / 1e9, scale * part.seconds / part.steps) for part in parts]
    chart = LineChart(f"Step time, in {unit}", [Line(label, 0, points)], _end_s(run))
    return blocks.LineCharts([chart])


def _end_s(run: Run) -> float:
    return max(1, *(process.t_ns for process in run.ranks)) / 1e9


def _points(
    samples: Sequence[T], value: Callable[[T], float | None], unit: float = 1
) -> list[tuple[float, float | None]]:
    size = len(samples) // _POINTS + 1
    groups = (samples[first : first + size] for first in range(0, len(samples), size))
    means = ((group[-1].t_ns / 1e9, mean([value(each) for each in group])) for group in groups)
    return [(seconds, found and found / unit) for seconds, found in means]


def hardware(run: Run) -> Iterator[Block]:
    job = run.lead.job.items
    host = next((process.host.items for process in run.ranks if process.host.items), [])
    ours = "the job" if run.world_size == 1 else f"rank {run.lead.rank}"
    series = ((p, each.items) for p in run.ranks for each in p.gpus.values() if each.items)
    many_hosts = len({process.start.host for process in run.ranks if process.start}) > 1
    gpus = {
        f"GPU {items[-1].index}" + (f" on {p.start.host}" if p.start and many_hosts else ""): items
        for p, items in series
    }

    def of_gpus(field: str, unit: float = 1) -> list[Line]:
        return [
            Line(label, number, _points(gpu, lambda s: getattr(s, field), unit))
            for number, (label, gpu) in enumerate(list(gpus.items())[:_MOST_LINES])
        ]

    drawn = {
        "GPU utilisation, in %": of_gpus("utilization_pct"),
        "GPU memory, in GiB": of_gpus("memory_used_bytes", _GIB),
        "GPU power, in watts": of_gpus("power_w"),
        "CPU, in busy cores": [
            Line(ours, 0, _points(job, lambda sample: sample.cores_busy)),
            Line("the host", 1, _points(host, lambda sample: sample.cores_busy)),
        ],
        "RAM, in GiB": [
            Line(ours, 0, _points(job, job_memory_bytes, _GIB)),
            Line("the host", 1, _points(host, lambda sample: sample.memory_used_bytes, _GIB)),
        ],
        "The host's traffic, in MB a second": [
            Line("disk", 2, _points(host, lambda sample: sample.disk_bytes_per_s, 1e6)),
            Line("network", 3, _points(host, lambda sample: sample.net_bytes_per_s, 1e6)),
        ],
    }
    charts = [
        LineChart(title, known, _end_s(run), top=100 if title.endswith("%") else None)
        for title, lines in drawn.items()
        if (known := [line for line in lines if any(v is not None for _, v in line.points)])
    ]
    yield blocks.LineCharts(charts)
    if len(gpus) > _MOST_LINES:
        remark = Remark(f"The charts show the first {_MOST_LINES} of {len(gpus)} GPUs.")
        yield blocks.PageOnly(remark)
