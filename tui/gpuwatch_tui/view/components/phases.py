"""Where the time goes, by phase, by line, and in one thread's stack."""

from collections.abc import Iterable
from itertools import cycle
from typing import Final

from rich.cells import cell_len

from gpuwatch.records.goals import IDLE
from gpuwatch.records.structs import Stack
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.window import Window, mean_time_s
from gpuwatch_tui.outputs import costly_lines, phrases
from gpuwatch_tui.outputs.costly_lines import CostlyLine
from gpuwatch_tui.view.components import colours
from gpuwatch_tui.view.components.frame_cache import per_verdict
from gpuwatch_tui.view.render.layout import flowed
from gpuwatch_tui.view.render.stacks import Fill
from gpuwatch_tui.view.render.table import Column, FigureColumn, table
from gpuwatch_tui.view.render.text import FAINT, STRONG, Line

# With few colours or none, neighbours differ in texture.
_TEXTURES: Final = "█▓▒░"


def phase_shares(windows: list[Window]) -> dict[str, float]:
    time_s = mean_time_s(windows)
    if any(spent for phase, spent in time_s.items() if phase != "startup"):
        del time_s["startup"]
    time_s.pop(IDLE, None)
    total_s = sum(time_s.values()) or 1.0
    return {phase: spent / total_s for phase, spent in time_s.items() if spent / total_s >= 0.005}


@per_verdict
def job_shares(verdict: Verdict) -> dict[str, float]:
    return phase_shares(verdict.windows)


@per_verdict
def job_phases(verdict: Verdict, width: int, most_lines: int) -> list[Line]:
    sampled = any(window.last.data_sampled for window in verdict.windows)
    return phase_bar(verdict, job_shares(verdict), width, most_lines, sampled)


def fills(verdict: Verdict | None, more: Iterable[str] = ()) -> dict[str, Fill]:
    """Returns how each of the job's phases is drawn, in order, and then each of `more`."""
    phases = dict.fromkeys([*(job_shares(verdict) if verdict else ()), *more])
    textures = cycle(_TEXTURES[0] if colours.has_palette() else _TEXTURES)
    return {phase: Fill(next(textures), colours.of_phase(phase)) for phase in phases}


def phase_bar(
    verdict: Verdict, shares: dict[str, float], width: int, most_lines: int, sampled: bool = False
) -> list[Line]:
    """Draws a bar and its legend, for the whole job or for one of its ranks."""
    drawn_as = fills(verdict, shares)
    bar: Line = []
    legend: dict[str, Line] = {}
    so_far = 0.0
    for phase, share in shares.items():
        texture, colour = drawn_as[phase]
        end = round(width * (so_far + share) / sum(shares.values()))
        bar.append((texture * (end - round(width * so_far / sum(shares.values()))), colour))
        so_far += share
        mark = "~" if sampled and phase == "data" else ""
        legend[phase] = [
            (texture.replace("█", "■"), colour),  # A full block would run into the bar.
            (f" {phase} ", FAINT),
            (mark + units.percent(share), ""),
        ]
    while len(lines := flowed(legend.values(), width, gap=2)) > most_lines and len(legend) > 1:
        del legend[min(legend, key=shares.__getitem__)]
    return [bar, *lines]


@per_verdict
def line_table(verdict: Verdict, width: int, most: int) -> list[Line]:
    """Lists the lines that the training thread and its workers are found on."""
    window = verdict.windows[0]
    if not (shown := costly_lines.of(window, most)):
        return []
    phase_width = min(16, max(10, *(cell_len(each.phase) for each in shown))) + 2
    longest = max(cell_len(each.line) for each in shown)
    line_width = max(4, min(width // 2, max(width // 5, longest) + 1))
    columns: list[Column[CostlyLine]] = [
        FigureColumn("time" if window.last.exposed_ns is None else "idle", 5, lambda c: c.percent),
        Column("phase", phase_width, lambda c: c.phase, _phase_colour, gap=2),
        Column("line", line_width, lambda c: c.line),
        Column("calling", None, lambda c: c.call, FAINT, gap=1),
    ]
    return table(columns, shown)


def _phase_colour(line: CostlyLine) -> str:
    return colours.of_phase(line.total.phase)


def stack_of(stack: Stack, width: int, most_frames: int | None = None) -> list[Line]:
    """Draws a thread's stack, with the user's own frames marked."""
    title, *frames = phrases.stack_lines(stack, most_frames, width - 2)
    lines: list[Line] = [[(f"  {frame}", "" if "›" in frame[:4] else FAINT)] for frame in frames]
    return [[(f"  {title}", STRONG)], *lines]
