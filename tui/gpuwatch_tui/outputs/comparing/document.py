"""A comparison as a document."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.comparison.breakdown import TimeChange
from gpuwatch_tui.comparison.measured_run import MeasuredRun
from gpuwatch_tui.comparison.outcomes import Outcome, spread_of
from gpuwatch_tui.comparison.result import Comparison
from gpuwatch_tui.comparison.steady import StepGroup
from gpuwatch_tui.outputs.comparing.answer import (
    answer,
    short_time,
    side_outcomes,
    side_values,
    spread,
)
from gpuwatch_tui.outputs.documents import blocks
from gpuwatch_tui.outputs.documents.blocks import Bar, Block, Heading, Line, Remark, TableBlock
from gpuwatch_tui.outputs.printing import clipped

_SMALLEST_SHOWN: Final = 0.005  # A table of times leaves out a smaller share of the whole.
_LONGEST_VALUE: Final = 240
_MOST_PHASE_COLUMNS: Final = 5
_MOST_METRICS: Final = 24


def document(comparison: Comparison, notes: Sequence[str]) -> Iterator[Block]:
    yield answer(comparison)
    if (change := comparison.change) and change.interval:
        caption = "Throughput after, over throughput before, with its 95% interval"
        yield blocks.IntervalChart(caption, change.ratio, change.interval)
    yield from _time(comparison)
    yield from _families(comparison)
    yield from _differences(comparison)
    yield from _outcomes(comparison)
    yield from _runs(comparison)
    yield Heading("Commands")
    yield from _commands(comparison)
    if notes:
        yield Heading("Notes")
        yield from (Remark(note.rstrip(".") + ".") for note in notes)


def _marked(figure: str, is_estimate: bool) -> str:
    return f"~{figure}" if is_estimate else figure


def _labels(comparison: Comparison) -> list[str]:
    return [f"{n} {side or run.name}" for n, (side, run) in enumerate(comparison.sided_runs, 1)]


def _time(comparison: Comparison) -> Iterator[Block]:
    runs, one = comparison.runs, comparison.per[:-1]
    times = [run.time_s(comparison.per) for run in runs]
    estimated = "data" if any(run.data_sampled for run in runs) else None
    over_ranks = ", as the mean over ranks" if any(run.ranks > 1 for run in runs) else ""
    yield Heading(f"Time for a {one}, by phase{over_ranks}")
    bars = [
        Bar(label, parts, [short_time(sum(parts.values()))])
        for label, parts in zip(_labels(comparison), times, strict=True)
    ]
    yield blocks.BarChart("Each run, after its warm-up", bars, short_time)
    if comparison.after:
        yield _time_changes("phase", comparison.phases, estimated)
        return
    names = dict.fromkeys(name for parts in times for name in parts)
    ranked = sorted(names, key=lambda name: -max(t.get(name, 0) / sum(t.values()) for t in times))
    shown = ranked[:_MOST_PHASE_COLUMNS]
    rows = []
    for number, (run, bar) in enumerate(zip(runs, bars, strict=True), 1):
        parts = [_marked(short_time(bar.parts.get(name, 0)), name == estimated) for name in shown]
        rows.append([str(number), *bar.figures, spread(run.within(comparison.unit)), *parts])
    header = ("#", "in all", "varies", *(clipped(name, 13) for name in shown))
    yield TableBlock(header, rows, "<" + ">" * (len(header) - 1), elastic=[0])
    yield Remark('"varies" is the spread of the pace within that run.')


def _time_changes(kind: str, parts: list[TimeChange], estimated: str | None = None) -> TableBlock:
    total = TimeChange("in all", sum(p.before_s for p in parts), sum(p.after_s for p in parts))
    rows = []
    for name, before_s, after_s in (*parts, total):
        if max(before_s / total.before_s, after_s / total.after_s) >= _SMALLEST_SHOWN:
            times = [_marked(short_time(each), name == estimated) for each in (before_s, after_s)]
            sign = "-" if after_s < before_s else "+"
            gap = short_time(round(abs(after_s - before_s), 12))
            share = f"{round(100 * (after_s / before_s - 1)):+,}%" if before_s else "new"
            rows.append([name, *times, sign + gap, share])
    return TableBlock((kind, "before", "after", "change", ""), rows, "<>>>>", elastic=[0])


def _families(comparison: Comparison) -> Iterator[Block]:
    if not comparison.after:
        return
    if not comparison.families:
        yield Remark(
            "Operator families need a profile of each side, on the same kind of device. "
            "GPUWATCH_PROFILE=1 takes one."
        )
        return
    on_gpu = any(run.profile and run.profile.summary.gpu for run in comparison.runs)
    where = "GPU" if on_gpu else "CPU"
    yield Heading(f"{where} time for a {comparison.per[:-1]}, by operator family")
    yield _time_changes("family", comparison.families)
    yield Remark("From each run's last profile: a few steps, which the profiler slows.")


def _differences(comparison: Comparison) -> Iterator[Block]:
    if not comparison.differences:
        return
    yield Heading("What differs")
    rows: list[tuple[str, ...]] = []
    for found in comparison.differences:
        if comparison.after:
            values = [clipped(value, _LONGEST_VALUE) for value in side_values(found, comparison)]
            rows.append((found.kind, found.name, *values))
            continue
        for place, value in enumerate(dict.fromkeys(found.values)):
            runs = ", ".join(str(n) for n, each in enumerate(found.values, 1) if each == value)
            lead = ("", "") if place else (found.kind, found.name)
            shown = units.DASH if value is None else clipped(value, _LONGEST_VALUE)
            rows.append((*lead, shown, runs))
    columns = ("before", "after") if comparison.after else ("value", "runs")
    yield TableBlock(("kind", "setting", *columns), rows, "<<<<", elastic=[1, 2, 3], wraps=True)


def _outcomes(comparison: Comparison) -> Iterator[Block]:
    if not comparison.outcomes:
        return
    yield Heading("Final metrics")
    steps = Outcome("at step", [run.total_steps for run in comparison.runs])
    shown = [steps, *comparison.outcomes[:_MOST_METRICS]]
    if comparison.after:
        header = ["metric", "before", "after"]
        rows = [[each.name, *map(units.number, side_outcomes(each, comparison))] for each in shown]
    else:
        header = ["metric", "lowest", "median", "highest"]
        rows = [[each.name, *map(units.number, spread_of(each.values))] for each in shown]
    yield TableBlock(header, rows, "<" + ">" * (len(header) - 1), elastic=[0])
    remark = "The last value that each run logged."
    if comparison.after and len(comparison.runs) > 2:
        remark += " A side gives the median of its runs."
    if (more := len(comparison.outcomes) - _MOST_METRICS) > 0:
        remark += f" --json has {more:,} more."
    yield Remark(remark)


def _runs(comparison: Comparison) -> Iterator[Block]:
    runs, unit = comparison.runs, comparison.unit
    yield Heading("Runs")
    yield blocks.LineCharts([_pace_chart(comparison)])
    columns = {
        "#": [str(number) for number in range(1, len(runs) + 1)],
        "run": [f"{side}: {run.name}" if side else run.name for side, run in comparison.sided_runs],
        f"{unit}/s": [_marked(units.number(t.rates[unit]), t.lacks_ranks) for t in runs],
    }
    if any(run.ranks > 1 for run in runs):
        columns["ranks"] = [str(run.ranks) for run in runs]
    if any(scaling := [comparison.scaling_efficiency(run) for run in runs]):
        columns["scaling"] = list(map(units.percent, scaling))
    for run in runs:
        for name, text in _used(run).items():
            columns.setdefault(name, []).append(text)
    rows = list(zip(*columns.values(), strict=True))
    yield TableBlock(list(columns), rows, "<<" + ">" * (len(columns) - 2), elastic=[1])
    yield Remark(
        "Means after warm-up. CPU, in cores, and RAM are the job's; net is its hosts'. GPU figures "
        "are for one GPU, and energy is that of all the job's GPUs."
    )


def _used(run: MeasuredRun) -> dict[str, str]:
    used, energy_j = run.used, run.energy_per_sample_j
    return {
        "CPU": units.DASH if used.cores_busy is None else f"{used.cores_busy:.1f}",
        "RAM": units.size(used.memory_bytes),
        "net": units.byte_rate(used.net_bytes_per_s),
        "GPU": units.with_unit(used.gpu_utilization_pct, "%"),
        "GPU mem": units.size(used.gpu_memory_bytes),
        "J/sample": _marked(units.number(energy_j), bool(energy_j) and used.energy_estimated),
    }


def _pace_chart(comparison: Comparison) -> blocks.LineChart:
    unit, lines, warm_ups = comparison.unit, [], []

    def points(run: MeasuredRun, curve: Sequence[StepGroup]) -> list[tuple[float, float]]:
        # The curve is one rank's, and is scaled to the whole job's.
        own = sum(getattr(part, unit) for part in run.curve) / sum(p.seconds for p in run.curve)
        return [(part.t_ns / 1e9, part.rate(unit) * run.rates[unit] / own) for part in curve]

    named = zip(comparison.sided_runs, _labels(comparison), strict=True)
    for number, ((side, run), label) in enumerate(named):
        colour = ("before", "after").index(side) if side else number
        lines.append(Line(side or clipped(label, 30), colour, points(run, run.curve)))
        warm_up = points(run, [*run.warm_up_curve, run.curve[0]])
        warm_ups.append(Line("warm-up, left out", colour, warm_up, dashed=True))
    end_s = max(run.curve[-1].t_ns for run in comparison.runs) / 1e9
    return blocks.LineChart(f"Throughput, in {unit} a second", [*lines, *warm_ups], end_s)


def _commands(comparison: Comparison) -> Iterator[Block]:
    numbers: dict[str, list[str]] = {}
    for number, run in enumerate(comparison.runs, 1):
        command = shlex.join(run.command) if run.command else units.DASH
        numbers.setdefault(command, []).append(f"{number} ({run.id})")
    for command, runs in numbers.items():
        yield blocks.Verbatim(f"{'Runs' if len(runs) > 1 else 'Run'} {', '.join(runs)}", command)
