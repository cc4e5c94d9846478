"""Throughput, the step chart, and where the time goes by phase and by line."""

import math
import statistics
from collections.abc import Iterable
from itertools import cycle
from typing import Final

from gpuwatch.records.goals import IDLE
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import where
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.goal import headway
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.window import Window, by_line, mean_time_s
from gpuwatch_tui.outputs import phrases
from gpuwatch_tui.widgets import charts
from gpuwatch_tui.widgets.scene import Scene
from gpuwatch_tui.widgets.text import (
    FAINT,
    GOOD,
    STRONG,
    TROUBLE,
    Line,
    fitted,
    flowed,
    labelled,
    phase_colour,
    spaced,
    width_of,
)

# Neighbours differ in texture too, for terminals and eyes without colour.
_TEXTURES: Final = "█▓▒░"
_TALLEST_IN_MEDIANS: Final = 5
_MOST_CHARTED: Final = 16  # ranks


def figures(scene: Scene, run: Run, verdict: Verdict, width: int) -> Line:
    if scene.is_whole_run:
        pace, times = run.pace(), run.step_times()
        step_s: tuple[float, float | None] | None = (times.p50, times.p99) if times else None
    else:
        pace = run.pace(scene.end_ns)
        step_s = run.recent_step_s(verdict.windows[0].start_ns, scene.end_ns)
    median_s, p99_s = step_s or (None, None)
    parts: list[Line] = []
    for rate in phrases.rates(pace):
        value, unit = rate.split()
        parts.append([(value, STRONG), (f" {unit}", FAINT)])
    mark = "~" * (scene.is_whole_run and run.is_sampled)
    parts += [
        labelled("step", mark + units.duration(median_s), STRONG),
        labelled("p99", mark + units.duration(p99_s)),
    ]
    scalars = run.lead.scalars.at(scene.end_ns)
    for name, scalar in scalars.values.items() if scalars else ():
        parts.append(labelled(name, units.number(scalar), "" if math.isfinite(scalar) else TROUBLE))
    return spaced(parts, width)


def progress_bar(scene: Scene, run: Run, width: int) -> list[Line]:
    """One line, or none if the job has not said how far it means to go."""
    ahead = headway(run, scene.end_ns if scene.paused else None)
    parts: list[Line] = []
    if ahead.total_steps:
        parts.append([(f"{ahead.steps_done:,}", ""), (f" of {ahead.total_steps:,} steps", FAINT)])
    if ahead.epoch:
        parts.append(
            labelled("epoch", f"{ahead.epoch:,}" + f"/{ahead.epochs or 0:,}" * bool(ahead.epochs))
        )
    if ahead.left_s is not None:
        parts.append([(f"~{units.elapsed(ahead.left_s)}", STRONG), (" left", FAINT)])
    line = spaced(parts, width)
    if ahead.total_steps and (room := width - width_of(line) - 3) > 4:
        line += [("   ", ""), *charts.bar((ahead.steps_done or 0) / ahead.total_steps, room, GOOD)]
    return [line] if line else []


def step_chart(scene: Scene, run: Run, width: int, height: int) -> list[Line]:
    """Each column is the slowest step in it, in the colour of that step's longest phase."""
    count = max(1, width - charts.AXIS_WIDTH)
    start_ns = scene.end_ns - scene.span_ns
    column_ns = scene.span_ns / count
    # Edges stay put as time passes, so the chart slides and does not shimmer.
    shift = math.floor(scene.end_ns / column_ns) + 1 - count
    worst: list[float | None] = [None] * count
    colours = [""] * count

    def draw(began_ns: int, ended_ns: int, step_ns: int, phase: str) -> None:
        last = min(count - 1, int(ended_ns / column_ns) - shift)
        # A step shares its first column with the one before, and leaves it to that one.
        first = (
            min(last, int(began_ns / column_ns) - shift + 1) if began_ns < scene.end_ns else count
        )
        for column in range(max(0, first), last + 1):
            if step_ns / 1e9 > (worst[column] or 0):
                worst[column], colours[column] = step_ns / 1e9, phase_colour(phase)

    stretches = run.lead.steps.stretches
    straddling = stretches.after(scene.end_ns + 1)
    for stretch in [*stretches.between(start_ns, scene.end_ns), *filter(None, [straddling])]:
        draw(
            stretch.t_ns - stretch.duration_ns, stretch.t_ns, stretch.worst_ns, stretch.worst_phase
        )
    last, now = stretches.latest, run.lead.progress.latest
    if last is not None and now is not None and run.state != "finished":
        # A stall shows while it is still going on.
        since_ns = max(last.t_ns, run.lead.steps.profiled_until_ns)
        late_ns = 0 if now.activity in ("profiling", IDLE) else now.t_ns - since_ns
        if late_ns > 2 * (run.lead.steps.usual_ns or 0) and (late_ns > 1e9 or not now.device_timed):
            draw(since_ns, now.t_ns, late_ns, now.activity)
    known = sorted(filter(None, worst)) or [1.0]
    usual_s = (run.lead.steps.usual_ns or 0) / 1e9
    tallest = _TALLEST_IN_MEDIANS * max(usual_s, statistics.median_low(set(known)))
    top = charts.round_up(min(known[-1], tallest))
    return charts.chart(
        scene, worst, colours, height=height, top=top, label=units.duration, title="step time"
    )


def phase_shares(windows: list[Window]) -> dict[str, float]:
    time_s = mean_time_s(windows)
    if any(spent for phase, spent in time_s.items() if phase != "startup"):
        del time_s["startup"]
    time_s.pop(IDLE, None)
    total_s = sum(time_s.values()) or 1.0
    return {phase: spent / total_s for phase, spent in time_s.items() if spent / total_s >= 0.005}


def phase_bar(
    windows: list[Window], width: int, most_lines: int, like: Iterable[str] = ()
) -> list[Line]:
    """`like` has the phases of another bar, whose textures this one should share."""
    shares = phase_shares(windows)
    textures = dict(zip(dict.fromkeys([*like, *shares]), cycle(_TEXTURES)))
    sampled = any(window.last.data_sampled for window in windows)
    bar: Line = []
    legend: dict[str, Line] = {}
    so_far = 0.0
    for phase, share in shares.items():
        texture, colour = textures[phase], phase_colour(phase)
        end = round(width * (so_far + share) / sum(shares.values()))
        bar.append((texture * (end - round(width * so_far / sum(shares.values()))), colour))
        so_far += share
        mark = "~" if sampled and phase == "data" else ""
        legend[phase] = [
            (texture.replace("█", "■"), colour),  # a full block would run into the bar
            (f" {phase} ", FAINT),
            (mark + units.percent(share), ""),
        ]
    while len(lines := flowed(legend.values(), width, gap=2)) > most_lines and len(legend) > 1:
        del legend[min(legend, key=shares.__getitem__)]
    return [bar, *lines]


def line_table(verdict: Verdict, width: int, most: int) -> list[Line]:
    """The lines that the training thread is found on, and those that its workers are."""
    window, line_width = verdict.windows[0], max(4, min(52, width // 2 - 6))
    rows: list[Line] = []
    for in_worker, room in ((False, most), (True, most // 3)):
        totals = by_line(window.sites(in_worker=in_worker), key=lambda total: total.phase)
        whole_s = sum(total.seconds for total in totals)
        found: list[Line] = [
            [
                (f"{'~' + units.percent(total.seconds / whole_s):>5}  ", ""),
                *fitted(
                    [("in workers" if in_worker else total.phase, phase_colour(total.phase))], 12
                ),
                *fitted([(where(total.site.place), "")], line_width),
                (" " + _shortened(total.site.call or ""), FAINT),
            ]
            for total in totals[:room]
            if total.seconds >= 0.01 * whole_s > 0
        ]
        rows = rows[: most - len(found)] + found
    heading = f" time  {'phase':12}{'line':{line_width}} calling"
    return [[(heading, FAINT)], *rows] if rows else []


def _shortened(call: str) -> str:
    """The package, and the last two names."""
    names = [name for name in call.split(".") if name != "<locals>"]
    return ".".join(names) if len(names) <= 3 else f"{names[0]} {names[-2]}.{names[-1]}"


def throughput_chart(scene: Scene, run: Run, width: int, height: int) -> list[Line]:
    count = max(1, width - charts.AXIS_WIDTH)
    unit = (
        "tokens"
        if run.tokens() is not None
        else "samples"
        if run.samples() is not None
        else "steps"
    )
    rates: list[float | None] = [None] * count
    ranks = run.ranks if unit != "steps" else run.ranks[:1]
    some = ranks[:: -(-len(ranks) // _MOST_CHARTED)]
    for process in some:
        for column, rate in enumerate(_block_rates(scene, process, unit, count)):
            if rate is not None:
                rates[column] = (rates[column] or 0) + rate * len(ranks) / len(some)
    top = charts.round_up(max(filter(None, rates), default=1))
    plot = charts.chart(scene, rates, "green", height=height - 2, top=top, label=units.compact)
    title = f"{unit}/s" if len(some) == len(ranks) else f"~{unit}/s, from {len(some)} ranks"
    return [[(title, FAINT)], *plot]


def _block_rates(scene: Scene, process: Process, unit: str, count: int) -> list[float | None]:
    """Each block's work is spread evenly over its time."""
    start_ns, column_ns = scene.end_ns - scene.span_ns, scene.span_ns / count
    work, covered_ns = [0.0] * count, [0.0] * count
    blocks = process.steps.blocks
    for block in [
        *blocks.between(start_ns, scene.end_ns),
        *filter(None, [blocks.after(scene.end_ns + 1)]),
    ]:
        duration_ns = block.time_ns.total()
        began, ended = (
            (block.t_ns - duration_ns - start_ns) / column_ns,
            (block.t_ns - start_ns) / column_ns,
        )
        for column in range(max(0, int(began)), min(count, math.ceil(ended))):
            inside_ns = (min(ended, column + 1) - max(began, column)) * column_ns
            work[column] += (
                (block.steps if unit == "steps" else block.work) * inside_ns / duration_ns
            )
            covered_ns[column] += inside_ns
    return [done * 1e9 / ns if ns > 0 else None for done, ns in zip(work, covered_ns, strict=True)]


def scalar_chart(scene: Scene, run: Run, width: int, height: int) -> list[Line]:
    """The loss, or else the first scalar logged."""
    series = run.lead.scalars
    names = list(series.latest.values) if series.latest else []
    name = next((name for name in names if "loss" in name.lower()), "".join(names[:1]))
    count = max(1, width - charts.AXIS_WIDTH)
    values = charts.columns(
        [(series, scene.end_ns)], lambda s: s.values.get(name), scene.span_ns, count
    )
    known = [value for value in values if value is not None] or [0.0]
    bottom, top = charts.round_range(min(known), max(known))
    plot = charts.chart(
        scene, values, "blue", height=height - 2, top=top, bottom=bottom, label=units.compact
    )
    now = shown.values.get(name, 0.0) if (shown := series.at(scene.end_ns)) else 0.0
    return [[(name, FAINT), ("" if math.isfinite(now) else f" is {now}", TROUBLE)], *plot]
