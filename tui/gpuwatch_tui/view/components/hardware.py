"""The GPUs as a table, or as a grid where they are too many for a row each, and the host's line."""

import math
from functools import partial
from operator import attrgetter

from rich.cells import cell_len

from gpuwatch.records.structs import GpuSample
from gpuwatch_tui import units
from gpuwatch_tui.model import machine
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import outlook, phrases
from gpuwatch_tui.view.components import colours
from gpuwatch_tui.view.components.scene import GpuTrack, Scene
from gpuwatch_tui.view.render import charts, columns
from gpuwatch_tui.view.render.layout import fitted, paragraph, spaced
from gpuwatch_tui.view.render.table import Column, FigureColumn, cells, heading, width_taken
from gpuwatch_tui.view.render.text import FAINT, STRONG, TROUBLE, WARNING, Line, clickable, labelled

_STALE_S = 2.5
_LOAD_WIDTH = 6
_MEMORY_WIDTH = 13
_GRID_GAP = 2
_GRID_LOAD_WIDTH = 5
_SHORTEST_SPARK = 4
_STATES = {
    "lost": "lost: the driver can no longer reach it",
    "denied": "denied: no permission to read it",
    "unresponsive": "unresponsive: the driver is not answering",
}


def _reading(title: str, width: int, field: str, unit: str) -> Column[GpuTrack]:
    """Returns a column for the field of that name in a GPU's sample."""
    return FigureColumn(title, width, lambda t: units.with_unit(getattr(t.sample, field), unit))


def utilisation(track: GpuTrack) -> str:
    return units.with_unit(track.sample.utilization_pct, "%")


def gpu_table(scene: Scene, width: int) -> list[Line]:
    if not scene.gpus:
        return paragraph(scene.no_gpu_reason, width, FAINT, most=2)
    names: list[Column[GpuTrack]] = [
        Column("GPU", 5, lambda t: f"{t.sample.index:>3}", lambda t: STRONG if t.user else "")
    ]
    heat = _reading("temp", 7, "temperature_c", "°C")
    heat.style = lambda t: TROUBLE if "too hot" in machine.clock_faults(t.sample) else ""
    figures = [_reading("power", 7, "power_w", " W"), heat]
    if width >= 110:
        names += [Column("name", 19, _name), Column("", 1, lambda t: "")]
        figures.append(_reading("clock", 11, "sm_clock_mhz", " MHz"))
        figures.append(_reading("SM", 6, "sm_active_pct", "%"))
    if width >= 130 and any(track.sample.nvlink_bytes_per_s for track in scene.gpus):
        figures.append(FigureColumn("NVLink", 10, _nvlink))
    if width >= 64 and any(track.user for track in scene.gpus):
        figures += [
            FigureColumn("rank", 7, lambda t: str(t.user.process.rank) if t.user else ""),
            FigureColumn("data", 6, _data_share),
        ]
    fixed = width_taken(names + figures) + _LOAD_WIDTH + _MEMORY_WIDTH
    flexible = max(0, width - fixed)
    bar_width = min(24, flexible - flexible * 3 // 5)
    spark_width = flexible - bar_width
    is_now = scene.state not in (None, "running") and scene.machine_ns is not None
    load = "utilisation now" if is_now else "utilisation"
    load = load if cell_len(load) < spark_width + _LOAD_WIDTH else "busy"
    shown = [
        *names,
        Column(load, spark_width + _LOAD_WIDTH, lambda t: _load(scene, t, spark_width)),
        Column("memory", bar_width + _MEMORY_WIDTH, lambda t: _memory(t.sample, bar_width)),
        *figures,
    ]
    lines = [heading(shown)]
    for number, track in enumerate(scene.gpus):
        if track.sample.state == "ok":
            line = cells(shown, track)
        else:
            line = [*cells(names, track), (f"▲ {_STATES[track.sample.state]}", TROUBLE)]
        lines.append(clickable(line, f"gpu:{number}"))
    return lines


def gpu_grid(scene: Scene, width: int, height: int) -> list[Line]:
    """Draws as much of each GPU as lets them all fit. Failing that, it draws the worst of them."""
    tracks, rows = list(enumerate(scene.gpus)), max(1, height - 1)
    label_width = scene.label_width + 1
    least = label_width + _GRID_LOAD_WIDTH + _GRID_GAP
    across = min(math.ceil(len(tracks) / rows), max(1, (width + _GRID_GAP) // least))
    cell_width = (width + _GRID_GAP) // across - _GRID_GAP
    shown = _grid_columns(scene, cell_width - label_width - _GRID_LOAD_WIDTH)
    title = f"{len(tracks):,} GPUs" + (" by rank" if scene.spans_nodes else "")
    if scene.is_whole_run and scene.is_now:  # They are not as the job left them.
        title += " now"
    if len(tracks) > across * rows:
        tracks = sorted(tracks, key=lambda each: _worst_first(each[1]))[: across * rows]
        title = f"The {len(tracks)} least busy of {title}"
    title += ": " + ", ".join(column.title for column in shown if column.title)
    drawn = []
    for number, track in tracks:
        cell: Line = [(f"{scene.label(track):>{label_width}}", FAINT)]
        trouble = _trouble(track)
        cell += [(" ", ""), *trouble] if trouble else cells(shown, track)
        drawn.append([*clickable(fitted(cell, cell_width), f"gpu:{number}"), (" " * _GRID_GAP, "")])
    rows = math.ceil(len(drawn) / across)
    lines = [[span for cell in drawn[row::rows] for span in cell][:-1] for row in range(rows)]
    return [[(title, FAINT)], *lines][-height:]


def _grid_columns(scene: Scene, room: int) -> list[Column[GpuTrack]]:
    """Returns the utilisation, and what fits in the `room` beside it."""
    rest: list[Column[GpuTrack]] = [
        FigureColumn("memory", 12, lambda t: units.size_of(*machine.memory_bytes(t.sample))),
        _reading("power", 7, "power_w", " W"),
        _reading("temperature", 5, "temperature_c", "°C"),
    ]
    if room < width_taken(rest) + _SHORTEST_SPARK:
        rest = rest[:1] if room >= width_taken(rest[:1]) else []
    room -= width_taken(rest)
    length = room - 1 if room > _SHORTEST_SPARK else 0
    history = Column("", length, partial(_spark, scene, length), gap=room - length)
    return [FigureColumn("utilisation", _GRID_LOAD_WIDTH, utilisation, STRONG), history, *rest]


def _worst_first(track: GpuTrack) -> tuple[bool, float]:
    load = track.sample.utilization_pct
    return not _trouble(track), math.inf if load is None else load


def _name(track: GpuTrack) -> str:
    return (track.sample.name or units.DASH).removeprefix("NVIDIA ").removeprefix("AMD ")


def _load(scene: Scene, track: GpuTrack, spark_width: int) -> Line:
    remark = _remark(track)
    history = fitted(remark, spark_width) if remark else _spark(scene, spark_width, track)
    return [(f"{utilisation(track):>4} ", STRONG), *history, (" ", "")]


def _nvlink(track: GpuTrack) -> str:
    return units.byte_rate(outlook.nvlink_bytes_per_s(track.sample))


def _data_share(track: GpuTrack) -> str:
    user = track.user
    return "" if user is None else units.percent(user.share("data") if user.seconds else None)


def with_known_ecc(track: GpuTrack) -> GpuSample:
    """Returns its sample, with the ECC errors that came during any history counted as new."""
    sample = track.sample
    for series, _ in track.histories if sample.ecc_errors else ():
        sample = machine.with_ecc_since(sample, machine.first_ecc_count(series.items, sample))
    return sample


def _trouble(track: GpuTrack) -> Line:
    sample = track.sample
    has_signs = sample.state != "ok" or sample.xids or sample.ecc_errors or sample.clock_reasons
    if has_signs and (found := machine.troubles(with_known_ecc(track))):
        return [(f"▲ {', '.join(found)}", TROUBLE)]
    return [(f"{units.elapsed(track.age_s)} old", WARNING)] if track.age_s > _STALE_S else []


def _remark(track: GpuTrack) -> Line:
    """Returns what the user must know about a GPU, to show in the place of its history."""
    sample = track.sample
    if found := _trouble(track):
        return found
    if sample.card_uuid is not None:
        return [(f"MIG {slice_name(sample.name)}", FAINT)]
    if sample.utilization_pct is None:
        return [(f"MIG, {len(sample.slices)} slices" if sample.slices else "not reported", FAINT)]
    return []


def slice_name(name: str | None) -> str:
    """Returns a MIG slice's size, such as "1g.10gb"."""
    return (name or "").rpartition("MIG ")[2]


def _spark(scene: Scene, width: int, track: GpuTrack) -> Line:
    if width < 1:
        return []
    value = attrgetter("utilization_pct")
    history = columns.readings(track.histories, "spark", value, scene.span_ns, width)
    return [(charts.sparkline(history), colours.GPU)]


def _memory(sample: GpuSample, bar_width: int) -> Line:
    used, total = machine.memory_bytes(sample)
    if used is not None and total and not sample.memory_shared:
        gauge = charts.bar(used / total, bar_width, colours.MEMORY)
    else:
        gauge = fitted([("shared" if sample.memory_shared else "", FAINT)], bar_width)
    return [*gauge, (f"{units.size_of(used, total):>{_MEMORY_WIDTH}}", "")]


def host_line(scene: Scene, width: int) -> Line:
    parts = [labelled(*figure) for figure in phrases.host_figures(scene.host)] if scene.host else []
    run = scene.run
    if run is not None and (scene.machine_ns is None or scene.state == "running"):
        parts += scene.cache.get("job", lambda: _job_figures(run, scene.end_ns))
    return spaced(parts, width)


def _job_figures(run: Run, t_ns: int) -> list[Line]:
    jobs = [job for process in run.ranks if (job := process.job.at(t_ns))]
    busy = [job.cores_busy for job in jobs if job.cores_busy is not None]
    memory = sum((job.memory_bytes or 0) + (job.workers_memory_bytes or 0) for job in jobs)
    text = f"{sum(busy):,.1f} cores, {units.size(memory)}"
    return [labelled("job", text)] if busy and memory else []
