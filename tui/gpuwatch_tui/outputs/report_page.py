"""A run explained as a web page."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Final

from gpuwatch.records.structs import Scalars
from gpuwatch_tui import units
from gpuwatch_tui.comparison.resources import job_memory_bytes
from gpuwatch_tui.comparison.setups import KINDS, describe
from gpuwatch_tui.comparison.steady import slices
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.series import T, mean
from gpuwatch_tui.model.window import mean_time_s
from gpuwatch_tui.outputs import objects, phrases, traces
from gpuwatch_tui.outputs.documents import blocks, page
from gpuwatch_tui.outputs.documents.blocks import (
    Answer,
    Bar,
    BarChart,
    Block,
    Heading,
    Line,
    LineChart,
    Listing,
    Remark,
    Table,
)
from gpuwatch_tui.outputs.printing import clipped

_POINTS: Final = 240
_MOST_LINES: Final = 8
_MOST_RANKS: Final = 32
_MOST_OPERATORS: Final = 10
_GIB: Final = 1 << 30


def write(name: str, run: Run, verdict: Verdict) -> None:
    lasted = units.duration(run.t_ns / 1e9)
    facts = [
        run.id,
        f"running for {lasted}" if run.state == "running" else f"{run.state} after {lasted}",
        units.count(len(run.ranks), "rank"),
        time.strftime("started %Y-%m-%d %H:%M %Z", time.localtime(run.started_unix_s)),
    ]
    document = [
        *_answers(run, verdict),
        *_speed(run),
        *_phases(run, verdict),
        *_profile(run),
        *_hardware(run, verdict),
        *_environment(run),
    ]
    page.write(name, run.name, " · ".join(facts), document)


def _answers(run: Run, verdict: Verdict) -> Iterator[Block]:
    if run.error is not None:
        memory = phrases.last_memory(run.culprit)
        yield Answer("bad", clipped(run.error, 400), [memory] if memory else [])
        if run.culprit.last_words:
            yield Listing("Where it ended", run.culprit.last_words)
    if not verdict.findings:
        yield Answer("good" if verdict.judged else "plain", phrases.all_clear(verdict, run))
    for found in verdict.findings:
        tone: blocks.Tone = "bad" if found.urgent else "warning"
        yield Answer(tone, phrases.summary(found, run), [phrases.advice(found)], found.evidence)
        for stack in found.stacks:
            owner, *frames = phrases.stack_lines(stack)
            yield Listing(owner, "\n".join(frames))
    yield from (Remark(f"Note: {note}") for note in phrases.caveats(run))


def _speed(run: Run) -> Iterator[Block]:
    times, parts = run.step_times(), slices(run.lead.steps.stretches.items, _POINTS)
    if times is None:
        return
    rates = [rate.split(" ") for rate in phrases.rates(run.pace())]
    yield blocks.Figures(
        [
            *((value, unit) for value, unit in rates),
            ("~" * run.has_rough_step_times + units.duration(times.p50), "median step"),
            ("~" * run.has_rough_step_times + units.duration(times.p99), "99th percentile"),
            ("≥" * run.has_rough_step_times + units.duration(times.max), "slowest step"),
            (units.count(run.steps()), "steps"),
            (units.count(run.samples()), "samples"),
        ]
    )
    scale, unit = (1e3, "milliseconds") if times.p50 < 1 else (1, "seconds")
    each = round(sum(part.steps for part in parts) / len(parts))
    label = f"the mean of about {units.count(each, 'step')}" if each > 1 else ""
    points = [(part.t_ns / 1e9, scale * part.seconds / part.steps) for part in parts]
    charts = [LineChart(f"Step time, in {unit}", [Line(label, 0, points)], _end_s(run))]
    scalars = run.lead.scalars
    for name in list(scalars.latest.values if scalars.latest else ())[:_MOST_LINES]:
        logged = _logged(scalars.items, name)
        charts.append(LineChart(f"{name}, as logged", [Line("", 3, logged)], _end_s(run)))
    yield blocks.LineCharts(charts)


def _logged(samples: Sequence[Scalars], name: str) -> list[tuple[float, float | None]]:
    return _points(samples, lambda sample: sample.values.get(name))


def _end_s(run: Run) -> float:
    return max(1, *(process.t_ns for process in run.ranks)) / 1e9


def _points(
    samples: Sequence[T], value: Callable[[T], float | None], unit: float = 1
) -> list[tuple[float, float | None]]:
    size = len(samples) // _POINTS + 1
    groups = (samples[first : first + size] for first in range(0, len(samples), size))
    means = ((group[-1].t_ns / 1e9, mean([value(each) for each in group])) for group in groups)
    return [(seconds, found and found / unit) for seconds, found in means]


def _phases(run: Run, verdict: Verdict) -> Iterator[Block]:
    time_s = mean_time_s(verdict.windows)
    startup_s = time_s.pop("startup")
    if not (after_s := sum(time_s.values())):
        return
    sampled = any(window.last.data_sampled for window in verdict.windows)
    bars = []
    for phase, spent_s in sorted(time_s.items(), key=lambda item: -item[1]):
        if spent_s:
            mark = "~" if sampled and phase == "data" else ""
            text = f"{mark}{units.duration(spent_s)} · {mark}{units.percent(spent_s / after_s)}"
            bars.append(Bar(phase, {phase: spent_s / after_s}, text))
    yield Heading("Where the time goes")
    caption = (
        f"Share of the {units.duration(after_s)} after a start-up of {units.duration(startup_s)}"
    )
    yield BarChart(caption, bars, units.percent)
    if len(verdict.windows) > 1:
        # The rank that waits least for its peers is the one that they wait for.
        windows = sorted(verdict.windows, key=lambda w: w.share("communication"))[:_MOST_RANKS]
        caption = "Each rank"
        if len(windows) < len(verdict.windows):
            caption = f"The {len(windows)} ranks that wait least for their peers"
        bars = [
            Bar(
                f"rank {window.process.rank}",
                {phase: window.share(phase) for phase in window.time_s if phase != "startup"},
                window.process.start.host if window.process.start else "",
            )
            for window in sorted(windows, key=lambda window: window.process.rank)
        ]
        yield BarChart(caption, bars, units.percent)


def _profile(run: Run) -> Iterator[Block]:
    for profile in run.profiles()[-1:]:
        on_gpu = profile.summary.gpu is not None
        yield Heading("Profile")
        yield Remark(", ".join(traces.title(profile)))
        shares = [(name, share) for name, share in profile.shares().items() if share >= 0.005]
        if bars := [Bar(name, {"": share}, units.percent(share)) for name, share in shares]:
            caption = f"Share of the {'GPU' if on_gpu else 'CPU'} time, by operator family"
            yield BarChart(caption, bars, units.percent)
        rows = [
            (
                traces.short_name(operator.name),
                operator.family,
                units.count(operator.calls),
                units.duration(operator.self_cpu_ns / 1e9),
                units.duration(operator.device_ns / 1e9 if on_gpu else None),
            )
            for operator in profile.summary.operators[:_MOST_OPERATORS]
        ]
        yield Table(("operator", "family", "calls", "self CPU", "GPU"), rows, "<<>>>")
        yield from (Remark(f"{label}: {text}") for label, text in traces.facts(profile))


def _hardware(run: Run, verdict: Verdict) -> Iterator[Block]:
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
    yield Heading("Hardware")
    yield blocks.LineCharts(charts)
    if recorded := [objects.gpu(each) for each in objects.recorded_gpus(verdict.windows)]:
        header = ("GPU", "name", "state", "mean load", "peak memory", "mean power", "hottest")
        yield Table(header, list(map(_gpu_row, recorded)), "<<<>>>>")
    if len(gpus) > _MOST_LINES:
        yield Remark(f"The charts show the first {_MOST_LINES} of {len(gpus)} GPUs.")
    if not gpus:
        yield Remark("No GPU was recorded for this run.")


def _gpu_row(gpu: objects.Object) -> tuple[str, ...]:
    return (
        str(gpu["index"]),
        gpu["name"] or units.DASH,
        gpu["state"],
        units.with_unit(gpu["utilization_pct"], "%"),
        units.size_of(gpu["memory_used_bytes"], gpu["memory_total_bytes"]),
        units.with_unit(gpu["power_w"], " W"),
        units.with_unit(gpu["temperature_c"], "°C"),
    )


def _environment(run: Run) -> Iterator[Block]:
    yield Heading("Set-up")
    if (environment := run.lead.environment) is not None:
        yield Listing("Command", shlex.join(environment.command))
    grouped: dict[str, list[str]] = {}
    for (kind, name), value in describe(run).items():
        if kind != "command":
            grouped.setdefault(kind, []).append(f"{name} {value}")
    kinds = [kind for kind in KINDS if kind in grouped]
    yield Table(("kind", "settings"), [(kind, " · ".join(grouped[kind])) for kind in kinds], "<<")
