"""Everything about one GPU, its history, and the processes on all of them."""

import math
from collections import defaultdict
from functools import partial
from typing import ClassVar, Final

from rich.cells import cell_len

from gpuwatch.records.structs import GpuSample
from gpuwatch.sampling.gpu import missing
from gpuwatch_tui import units
from gpuwatch_tui.model import machine
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.outputs import memory
from gpuwatch_tui.view.components import colours, hardware, history, panels, processes
from gpuwatch_tui.view.components.history import Plot
from gpuwatch_tui.view.components.scene import GpuTrack, Scene
from gpuwatch_tui.view.pages.base import Movement, Page
from gpuwatch_tui.view.render import frames
from gpuwatch_tui.view.render.layout import blank_if, flowed, paragraph
from gpuwatch_tui.view.render.text import FAINT, STRONG, TROUBLE, WARNING, Line, clickable, labelled

_SHORTEST_CHART = 4
_ROWS_WITHOUT_FRAMES = 20
_SELECTOR = "↑↓ "
_TERMS: Final = {
    "utilisation": "the share of time in which any kernel ran. It does not say how full the GPU "
    "was: one small kernel, or a wait for other ranks, also reads 100%",
    "SM, tensor": "the share of multiprocessors, or tensor cores, at work (Hopper and later)",
    "DRAM": "the share of the memory's bandwidth in use",
    "memory": "what processes hold, including torch's cache",
    "torch": "allocated is in tensors, reserved adds the cache, peak is the most allocated",
    "headroom": "how much more than its peak the job could allocate",
    "activations": "what a forward pass keeps for the backward pass. Each kind of memory is shown "
    "at its largest in a step",
    "cache": "what torch has reserved beyond its peak",
    "outside torch": "CUDA's context, libraries such as NCCL, and other processes",
    "peak in": "the most that was allocated in each phase; ≥ marks a lower bound",
    "power, clock": "now, and the limit",
    "throttled": "why the clock is held down. The card's highest power limit does not count",
    "energy": "since the readings began",
    "ECC, Xid": "memory errors that could not be corrected, and the driver's fault codes",
    "PCIe, NVLink": "the link's generation and lanes, and the traffic out of the GPU and in",
    "rank, data": "the rank that trains on it, and how much of its time it waits for data",
    "r12": "the GPU of rank 12, where a job has several nodes",
    "busy": "one process's share of the GPU's time",
    "CPU, RAM, time": "of one process, without its workers: 100% is one core; its resident memory; "
    "how long it has run. They are read only on this machine",
    "●": "a process that gpuwatch is watching",
    "CPU, RAM": "under the GPUs: in use, of the machine's or of the container's (limit). Job "
    "counts its ranks and their workers",
}


class GpusPage(Page):
    title = "GPUs"
    key = "2"
    movement = Movement.CHOOSE
    clicks = ("gpu",)
    help_sections: ClassVar = {title: _TERMS}

    def draw(self, scene: Scene, width: int, height: int) -> list[Line]:
        self.position = min(self.position, max(0, len(scene.gpus) - 1))
        if not scene.gpus:
            reason = paragraph(scene.no_gpu_reason, width)
            top = [[], *reason, [], hardware.host_line(scene, width)]
            top += [*(_job_memory(scene, scene.run.lead, width) if scene.run else ()), []]
            if (spare := height - len(top)) >= _SHORTEST_CHART:
                top += panels.in_a_row([partial(history.cpu_chart, scene)], width, spare)
            return top
        track, is_tall = scene.gpus[self.position], height >= 16
        top = [*_selector(scene, self.position, width, 2 if is_tall else 1), *blank_if(is_tall)]
        if panels.has_room_for_frames(width, height - _ROWS_WITHOUT_FRAMES):
            title, *details = _details(scene, track, width - frames.EXTRA_WIDTH)
            top[-1:] = frames.framed(title, details, width)
        else:
            top += _details(scene, track, width)
        spare = height - len(top)
        found = processes.rows(scene, first=track)
        room = min(spare // 2, spare - _SHORTEST_CHART - 2) if spare > 8 else spare - 1
        listed = [[(processes.NONE_LISTED, FAINT)]]
        if found:
            listed = processes.brief(found, width, room)
        return [*top, *_history(scene, track, width, spare - len(listed) - 1), [], *listed]


def _selector(scene: Scene, selected: int, width: int, most_lines: int) -> list[Line]:
    """Lists the GPUs around the chosen one."""
    label_width = scene.label_width
    across = max(1, (width - cell_len(_SELECTOR)) // (label_width + 7))
    rows = math.ceil(len(scene.gpus) / across)
    first = max(0, min(selected // across, rows - most_lines))
    lines: list[Line] = []
    for row in range(first, min(rows, first + most_lines)):
        line: Line = [(_SELECTOR if row == first else " " * cell_len(_SELECTOR), FAINT)]
        for number, track in enumerate(scene.gpus[row * across :][:across], row * across):
            label = f"{scene.label(track):>{label_width}}"
            faults = machine.faults(hardware.with_known_ecc(track))
            load = "▲" if faults else hardware.utilisation(track)
            style = TROUBLE if faults else ""
            tab = [(f" {label} ", FAINT), (f"{load:>4} ", style)]
            if number == selected:
                tab = [(f"[{label} {load:>4}]", f"reverse {style}")]
            line += clickable(tab, f"gpu:{number}")
        lines.append(line)
    return lines


def _details(scene: Scene, track: GpuTrack, width: int) -> list[Line]:
    sample = hardware.with_known_ecc(track)
    name = f"GPU {sample.index}: {sample.name or 'unnamed'}"
    if scene.spans_nodes and track.user is not None and track.user.process.start is not None:
        name += f" on {track.user.process.start.host}"
    title: list[Line] = [[(name, STRONG)], [(sample.uuid or "", FAINT)]]
    if trouble := machine.faults(sample):
        title.insert(1, [(f"▲ {', '.join(trouble)}", TROUBLE)])
    lines = flowed(title, width)
    if sample.state != "ok":
        return lines
    for group in (_load(sample), _power(sample), _links(sample)):
        lines += flowed(group, width)
    if track.user is not None:
        lines += _job_memory(scene, track.user.process, width)
    elif (
        scene.is_whole_run and scene.run is not None and (fullest := memory.fullest(scene.run)).gpus
    ):
        lines += [
            [("The job, when it was last measured:", FAINT)],
            *_job_memory(scene, fullest, width),
        ]
    if sample.card_uuid is not None:
        lines += paragraph("Power, heat, clock and ECC errors are the whole card's.", width, FAINT)
    if sample.memory_shared and machine.is_amd(sample):
        lines += paragraph("Power and energy are the whole chip's, with its CPU.", width, FAINT)
    for part in sample.slices:
        figures = [
            [(f"slice {hardware.slice_name(part.name)}", STRONG)],
            labelled("memory", units.size_of(part.memory_used_bytes, part.memory_total_bytes)),
            labelled("SM", units.with_unit(part.sm_active_pct, "%")),
            labelled("pids", " ".join(str(p.pid) for p in part.processes) or "none"),
        ]
        lines += flowed(figures, width)
    readings: defaultdict[str, list[str]] = defaultdict(list)
    for reading, code in sample.missing.items():
        readings[missing.reason(code)].append(reading)
    for reason, names in readings.items():
        lines += paragraph(f"{', '.join(names)}: {reason}", width, FAINT, f"{units.DASH} ")
    return lines


def _load(sample: GpuSample) -> list[Line]:
    memory = units.size_of(sample.memory_used_bytes, sample.memory_total_bytes)
    return [
        labelled("utilisation", units.with_unit(sample.utilization_pct, "%")),
        labelled("SM", units.with_unit(sample.sm_active_pct, "%")),
        labelled("tensor", units.with_unit(sample.tensor_active_pct, "%")),
        labelled("DRAM", units.with_unit(sample.dram_active_pct, "%")),
        labelled("shared memory" if sample.memory_shared else "memory", memory),
    ]


def _power(sample: GpuSample) -> list[Line]:
    def of(value: float | None, limit: float | None, unit: str) -> str:
        if value is None or limit is None:
            return units.with_unit(value, unit)
        return f"{value:,.0f}/{limit:,.0f}{unit}"

    ecc = units.count(sample.ecc_errors)
    if machine.old_ecc_errors(sample):
        ecc += f", {sample.new_ecc_errors or 'none'} new"
    energy = units.DASH if sample.energy_j is None else f"{sample.energy_j / 3600:,.1f} Wh"
    xids = " ".join(map(str, sample.xids)) or "none"
    return [
        labelled("power", of(sample.power_w, sample.power_limit_w, " W")),
        labelled("temp", units.with_unit(sample.temperature_c, "°C")),
        labelled("clock", of(sample.sm_clock_mhz, sample.sm_clock_max_mhz, " MHz")),
        _throttling(sample),
        labelled("energy", f"~{energy}" if sample.energy_estimated else energy),
        labelled("ECC errors", ecc),
        labelled("Xid", units.DASH if "Xid" in sample.missing else xids),
    ]


def _throttling(sample: GpuSample) -> Line:
    if reasons := machine.throttle_reasons(sample):
        style = TROUBLE if machine.clock_faults(sample) else WARNING
        return labelled("throttled", ", ".join(reasons), style)
    text, limit = "no", "its highest power limit"
    if machine.is_throttled(sample) is None:
        text, limit = units.DASH, "a limit that may be its highest"
    if machine.is_at_power_limit(sample):
        text += f", at {limit}"
    return labelled("throttled", text)


def _links(sample: GpuSample) -> list[Line]:
    def traffic(rates: tuple[float, float] | None) -> str:
        if rates is None:
            return units.DASH
        return f"{units.byte_rate(rates[0])} out, {units.byte_rate(rates[1])} in"

    link = "gen {} ×{}".format(*sample.pcie_link) if sample.pcie_link else units.DASH
    if sample.pcie_link and sample.pcie_link_max not in (None, sample.pcie_link):
        link += " of gen {} ×{}".format(*sample.pcie_link_max or ())
    return [
        labelled("PCIe", ", ".join(dict.fromkeys([link, traffic(sample.pcie_bytes_per_s)]))),
        labelled("NVLink", traffic(sample.nvlink_bytes_per_s)),
    ]


def _job_memory(scene: Scene, process: Process, width: int) -> list[Line]:
    groups: list[list[Line]] = [[]]
    if (sample := process.allocator.at(scene.end_ns)) is not None:
        groups[0] += [
            labelled("torch: allocated", units.size(sample.allocated_bytes)),
            labelled("reserved", units.size(sample.reserved_bytes)),
            labelled("peak", units.size(sample.peak_bytes)),
        ]
    if (use := process.troubles.memory.at(scene.end_ns)) is not None:
        if use.limit_bytes is not None:
            groups[0].append(labelled("headroom", memory.headroom(process, use, scene.end_ns)))
        groups.append([labelled(*part) for part in memory.by_kind(use)])
        peaks = enumerate(memory.by_phase(use))
        groups.append(
            [labelled(phase if at else f"peak in {phase}", size) for at, (phase, size) in peaks]
        )
    return [line for group in groups if group for line in flowed(group, width)]


def _history(scene: Scene, track: GpuTrack, width: int, height: int) -> list[Line]:
    sample, total_bytes = track.sample, track.sample.memory_total_bytes or None
    plots = [
        ("utilization_pct", history.UTILISATION),
        ("memory_used_bytes", Plot("memory", colours.MEMORY, units.size, total_bytes)),
        ("power_w", Plot("power", "yellow", "{:.0f} W".format, sample.power_limit_w or None)),
        ("temperature_c", Plot("temperature", "cyan", "{:.0f}°C".format, is_level=True)),
        ("sm_active_pct", history.UTILISATION._replace(title="SM activity")),
        ("sm_clock_mhz", Plot("clock, MHz", "blue", units.number, is_level=True)),
    ]
    across = 3 if width >= 150 else 2 if width >= 60 else 1
    fitting = height // (_SHORTEST_CHART + 2) or height // (_SHORTEST_CHART + 1)
    rows = min(len(plots) // across, fitting)
    lines: list[Line] = []
    for row in range(max(0, rows)):
        room, shown = (height + row) // rows, plots[row * across :][:across]
        charts: list[panels.Panel] = [
            partial(history.gpu_chart, scene, [track], *plot) for plot in shown
        ]
        gap = blank_if(not panels.has_room_for_frames(width, room))
        lines += [*gap, *panels.in_a_row(charts, width, room - len(gap))]
    return lines
