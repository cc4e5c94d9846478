"""The ranks side by side, slowest first, under a map of them all."""

import math
import statistics
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.model.ranks import Ranks
from gpuwatch_tui.model.window import Window
from gpuwatch_tui.outputs.printing import clipped
from gpuwatch_tui.widgets import banner, training
from gpuwatch_tui.widgets.scene import Scene
from gpuwatch_tui.widgets.text import FAINT, STRONG, TROUBLE, WARNING, Line, fitted, spaced

# By how much more work than a usual rank's, as a share of the step. Each differs in shape too.
_SHADES: Final = (
    (0.5, "█", WARNING),
    (0.2, "▓", "yellow"),
    (0.05, "▒", "yellow"),
    (-math.inf, "·", FAINT),
)
_LOST: Final = ("x", TROUBLE)
_SILENT_S: Final = 5.0
_MAP_FROM: Final = 9  # ranks
_LABEL_WIDTH: Final = 6
_FIGURE_WIDTH: Final = 10
_SHORTEST_STRIP: Final = 12


def draw(scene: Scene, width: int, height: int, scroll: int) -> tuple[list[Line], int]:
    """Also returns how far it could be scrolled."""
    run, verdict = scene.run, scene.verdict
    if run is None or verdict is None:
        return [[], [("Ranks come from a job, and there is none.", "")]], 0
    ranks = verdict.ranks
    step_s = ranks.usual_work_s + statistics.median_high(ranks.each_step_s("communication") or [0])
    extra = {
        window.process.rank: (work_s - ranks.usual_work_s) / step_s if step_s else 0.0
        for window, work_s in zip(ranks.windows, ranks.work_s, strict=True)
    }
    blamed = next((f for f in verdict.findings if f.kind in ("hang", "straggler")), None)
    troubles = {w.process.rank: t for w in verdict.windows if (t := _trouble(w, scene, blamed))}
    top = [*banner.headline(scene, width, 3), []] if height > 14 else []
    if run.world_size >= _MAP_FROM:
        seen = {window.process.rank for window in verdict.windows}
        lost = {*troubles, *(rank for rank in range(run.world_size) if rank not in seen)}
        top += _map(run.world_size, extra, lost, width, max(1, (height - len(top)) // 2 - 1))
    top.append(_legend(width, has_map=run.world_size >= _MAP_FROM))
    order = sorted(
        verdict.windows,
        key=lambda w: (w.process.rank not in troubles, -extra.get(w.process.rank, 0)),
    )
    room = max(1, height - len(top) - 1)
    furthest = max(0, len(order) - room)
    lines = [*top, *_table(order[min(scroll, furthest) :][:room], ranks, troubles, width)]
    if len(ranks.windows) == len(order) and height - len(lines) > len(order) + 3:
        lines += [[], *_phase_bars(order, width, (height - len(lines) - 3) // len(order))]
    return lines, furthest


def _phase_bars(windows: list[Window], width: int, each: int) -> list[Line]:
    """Where a rank works and another waits, their bars do not line up."""
    lines: list[Line] = [[("Where each rank's time goes", FAINT)]]
    phases = training.phase_shares(windows)
    for window in windows:
        bar, *_ = training.phase_bar([window], width - _LABEL_WIDTH, 1, like=phases)
        labels = [f"{window.process.rank:>4}  ", *[" " * _LABEL_WIDTH] * min(2, each - 2)]
        lines += [[(label, STRONG), *bar] for label in labels] + [[]] * (each > 1)
    legend = training.phase_bar(windows, width - _LABEL_WIDTH, 1)[1:]
    return [*lines, *([(" " * _LABEL_WIDTH, ""), *line] for line in legend)]


def _trouble(window: Window, scene: Scene, blamed: Finding | None) -> str | None:
    process = window.process
    if blamed is not None and blamed.kind == "hang" and blamed.rank == process.rank:
        return "blocks the others" if process.state == "running" else process.state
    if scene.paused:
        return None
    if process.state == "running" and process.overdue_s >= _SILENT_S:
        return f"stale {units.elapsed(process.pulse.silent_s)}"
    return process.state if process.error else None


def _shade(extra: float) -> tuple[str, str]:
    return next((mark, style) for least, mark, style in _SHADES if extra >= least)


def _map(size: int, extra: dict[int, float], lost: set[int], width: int, rows: int) -> list[Line]:
    """In blocks of eight cells. Where a cell must stand for several ranks, it shows the worst."""
    columns = 8 * 2 ** int(math.log2(max(1, (width - _LABEL_WIDTH) // 9)))
    each = 2 ** max(0, math.ceil(math.log2(size / (columns * rows))))
    lines: list[Line] = []
    for first in range(0, size, columns * each):
        line: Line = [(f"{first:>{_LABEL_WIDTH - 2}} ", FAINT)]
        for number, start in enumerate(range(first, min(size, first + columns * each), each)):
            cell = range(start, min(size, start + each))
            worst = max(extra.get(rank, 0.0) for rank in cell)
            mark, style = _shade(worst) if lost.isdisjoint(cell) else _LOST
            mark = " " * (number % 8 == 0) + mark
            line[-1:] = (
                [(line[-1][0] + mark, style)] if line[-1][1] == style else [line[-1], (mark, style)]
            )
        lines.append(line)
    if each > 1:
        lines.append([(f"{'':{_LABEL_WIDTH}}each cell is the worst of {each} ranks", FAINT)])
    return lines


def _legend(width: int, has_map: bool) -> Line:
    parts: list[Line] = [[("Slower than usual by", FAINT)]]
    parts += [
        [(mark, style), (f" {least:.0%}+" if least > 0 else " <5%", FAINT)]
        for least, mark, style in reversed(_SHADES)
    ]
    parts += [[("of a step", FAINT)], *[[_LOST, (" lost or stuck", FAINT)]] * has_map]
    return spaced(parts, width, gap=2)


def _table(windows: list[Window], ranks: Ranks, troubles: dict[int, str], width: int) -> list[Line]:
    hosts = {w.process.rank: w.process.start.host if w.process.start else "" for w in windows}
    host_width = min(width // 7, max(4, *map(len, hosts.values())))
    has_gpus = any(window.process.gpus for window in windows)
    left = 4 + 1 + host_width + 4 * has_gpus
    wanted = ["work", "wait", "data", "forward", "backward", "optimizer", "other", "steps"]
    columns = wanted[: max(1, (width - left - 2 - _SHORTEST_STRIP) // _FIGURE_WIDTH)]
    strip_width = max(0, width - left - 2 - _FIGURE_WIDTH * len(columns))
    heading = f"rank {'host':{host_width}}{' GPU' * has_gpus}"
    heading += "".join(f"{column:>{_FIGURE_WIDTH}}" for column in columns)
    lines: list[Line] = [[(heading + "  latest steps" * bool(ranks.worked_s), FAINT)]]
    place = {window.process.rank: at for at, window in enumerate(ranks.windows)}
    steps = list(zip(ranks.worked_s, ranks.waited_s, strict=True))[-strip_width:]
    usual = [(statistics.median_low(worked), worked[0] + waited[0]) for worked, waited in steps]
    for window in windows:
        rank, at = window.process.rank, place.get(window.process.rank)
        line: Line = [(f"{rank:>4} ", STRONG)]
        line += fitted([(clipped(hosts[rank], host_width), "")], host_width)
        if has_gpus:
            line.append((f"{next(iter(window.process.gpus), units.DASH):>4}", ""))
        for column in columns:
            spent_s = None
            if at is not None and column != "steps":
                phase = "communication" if column == "wait" else column
                spent_s = (
                    ranks.work_s[at] if column == "work" else window.time_s[phase] / window.steps
                )
            text = f"{window.last.steps:,}" if column == "steps" else units.duration(spent_s)
            line.append((f"{text:>{_FIGURE_WIDTH}}", STRONG if column == "work" else ""))
        line.append(("  ", ""))
        if rank in troubles:
            line.append((troubles[rank], TROUBLE))
        elif at is not None:
            line += [
                _shade((worked[at] - usual_s) / (step_s or 1))
                for (worked, _), (usual_s, step_s) in zip(steps, usual, strict=True)
            ]
        lines.append(line)
    return lines
