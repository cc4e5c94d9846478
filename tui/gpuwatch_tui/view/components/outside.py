"""A process that is sampled from outside: its lines and its stack, beside its GPU's load."""

from collections import Counter
from collections.abc import Sequence
from typing import Final

from rich.cells import cell_len

from gpuwatch.records.structs import Stack
from gpuwatch.sampling.stacks.origins import module_name
from gpuwatch_tui import units
from gpuwatch_tui.model.outside import MAIN, WORKERS, Frames, LineShare
from gpuwatch_tui.outputs.phrases import ADD_THE_LINE
from gpuwatch_tui.sources.outside.sampler import Seen
from gpuwatch_tui.view.components import colours, hardware, history, panels, phases
from gpuwatch_tui.view.components.processes import ProcessRow
from gpuwatch_tui.view.components.scene import GpuTrack, Scene
from gpuwatch_tui.view.render import layout
from gpuwatch_tui.view.render.layout import after_blank, paragraph
from gpuwatch_tui.view.render.table import Column, FigureColumn, table
from gpuwatch_tui.view.render.text import FAINT, STRONG, WARNING, Line, key_hint, labelled

_LEAST_SHARE: Final = 0.01
_LONGEST_WHO: Final = 20
_SIDE_BY_SIDE_FROM: Final = 70  # cells across
_WITH_THE_LINE: Final = (
    f"Add `{ADD_THE_LINE}`, or start it under `gpuwatch run`, to see its steps and phases, which "
    "of these lines leave the GPU idle, and what a fix would buy."
)


def draw(scene: Scene, row: ProcessRow, seen: Seen, width: int, height: int) -> list[Line]:
    track = next((t for t in scene.gpus if t.is_here and t.sample.index == row.gpu), None)
    top: list[Line] = [[(f"Process {row.process.pid}  ", STRONG), (row.owner.command, "")]]
    top.append(layout.spaced(_figures(track, row, seen), width))
    if seen.problem is not None:
        top += [[], *paragraph(seen.problem, width, WARNING, "▲ ")]
    elif not seen.lines:
        top += [[], [("● Taking the first samples…", "")]]
    bottom = [key_hint("esc", "back to the processes")]
    if row.job is None and height > 12:
        bottom[:0] = paragraph(_WITH_THE_LINE, width, FAINT)
    spare = height - len(top) - len(bottom)
    most_rows = max(spare // 2, spare - 2 * panels.SHORTEST) if spare > 10 else spare - 2
    top += after_blank(_line_table(seen.lines, width, most_rows))
    if (spare := height - len(top) - len(bottom) - 2) >= panels.SHORTEST - 1:
        top += [[], *_stack_and_load(scene, track, seen, width, spare)]
    return layout.to_height(top, height - len(bottom)) + bottom


def _figures(track: GpuTrack | None, row: ProcessRow, seen: Seen) -> list[Line]:
    figures = []
    if track is not None:
        figures.append(labelled(f"GPU {row.gpu} utilisation", hardware.utilisation(track), STRONG))
        now = [each for each in track.sample.processes if each.pid == row.process.pid]
        figures += [labelled("its memory", units.size(each.memory_bytes)) for each in now]
    if seen.seconds:
        figures.append([(f"{seen.seconds} s of samples, from outside", FAINT)])
    return figures


def _line_table(lines: Sequence[LineShare], width: int, most: int) -> list[Line]:
    if not (shown := _fitting(lines, most)):
        return []
    who_width = min(_LONGEST_WHO, max(cell_len(line.who) for line in shown))
    line_width = min(width // 2, max(cell_len(_where(line)) for line in shown))
    columns: list[Column[LineShare]] = [
        FigureColumn("time", 5, lambda line: f"~{units.percent(line.share)}"),
        Column("of", who_width, lambda line: line.who, _colour, gap=2),
        Column("line", line_width, _where, lambda line: FAINT * line.place.library, gap=2),
        Column("calling", None, _call, FAINT, gap=2),
    ]
    return table(columns, shown)


def _fitting(lines: Sequence[LineShare], most: int) -> list[LineShare]:
    """Keeps the largest lines, in their order. The main thread and the workers get room first."""
    ranks: dict[LineShare, int] = {}
    so_far = Counter[str]()
    for line in (line for line in lines if line.share >= _LEAST_SHARE):
        so_far[line.who] += 1 if line.who in (MAIN, WORKERS) else 3
        ranks[line] = so_far[line.who]
    kept = sorted(ranks, key=ranks.__getitem__)[: max(0, most)]
    return [line for line in lines if line in kept]


def _colour(line: LineShare) -> str:
    return colours.of_phase("data") if line.who == WORKERS else ""


def _where(line: LineShare) -> str:
    return f"{units.line_of(line.place)} in {line.place.function}"


def _call(line: LineShare) -> str:
    if line.call is None:
        return ""
    return f"{module_name(line.call.file).partition('.')[0]}: {line.call.function}"


def _stack(frames: Frames, width: int, height: int) -> list[Line]:
    """Where the whole stack does not fit, the user's own frames say most."""
    stack = Stack("The main thread's latest stack", list(frames))
    if len(frames) >= height and (own := [place for place in frames if not place.library]):
        stack = Stack(f"{stack.owner}: your code", own)
    return phases.stack_of(stack, width, None if len(stack.places) < height else height - 2)


def _stack_and_load(
    scene: Scene, track: GpuTrack | None, seen: Seen, width: int, height: int
) -> list[Line]:
    has_both = bool(seen.stack) and track is not None and width >= _SIDE_BY_SIDE_FROM
    stack_width = width * 3 // 5 if has_both else width
    drawn = _stack(seen.stack, stack_width - 2, height) if seen.stack else []
    if track is None or (drawn and not has_both):
        return drawn
    plot = history.UTILISATION._replace(title=f"utilisation, GPU {track.sample.index}")
    room = width - stack_width if drawn else width
    chart = history.gpu_chart(scene, [track], "utilization_pct", plot, room, height)
    rows = zip(layout.to_height(drawn, len(chart)), chart, strict=True)
    return [[*layout.fitted(left, width - room), *right] for left, right in rows]
