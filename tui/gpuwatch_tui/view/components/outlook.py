"""How far the job has got, how long it has left, and its rate of arithmetic."""

from typing import Final

from gpuwatch_tui.model.flops import flops
from gpuwatch_tui.model.goal import headway
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import outlook
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.render import charts
from gpuwatch_tui.view.render.layout import spaced, width_of
from gpuwatch_tui.view.render.text import FAINT, GOOD, STRONG, Line, labelled

TERMS: Final = {
    "FLOP/s": "the model's products, convolutions and unmasked attention, forward and backward, "
    "over all ranks, and their main precision. With ≥, some could not be counted",
    "MFU": "FLOP/s over the dense 16-bit peak of the job's GPUs, where that is known",
    "steps, epoch": "how far the job is, by its framework, progress bar or scheduler",
    "~ left": "the steps that remain at the recent pace, and the validation and checkpoints that "
    "will fall due",
}
_ROOM_FOR_ALL: Final = 110  # columns


def arithmetic(scene: Scene, run: Run, width: int) -> list[Line]:
    """Returns the figures for the line of rates. A narrow one leaves its room to the loss."""
    t_ns = None if scene.is_whole_run else scene.end_ns
    if (rate := scene.cache.get("flops", lambda: flops(run, t_ns))) is None:
        return []
    per_s, share = outlook.flops_rate(rate), outlook.utilization(rate)
    unit = f"{per_s.unit} {rate.precision}" if width >= _ROOM_FOR_ALL else per_s.unit
    parts = [[(per_s.value, ""), (f" {unit}", FAINT)]]
    if share is not None:
        parts.insert(0, labelled(share.name, share.value, STRONG))
    return parts if width >= _ROOM_FOR_ALL else parts[:1]


def progress_bar(scene: Scene, run: Run, width: int) -> list[Line]:
    """Returns one line, or none if the job has not said how far it means to go."""
    ahead = headway(run, scene.end_ns if scene.paused else None)
    parts: list[Line] = []
    share = ahead.epoch_share
    if ahead.total_steps:
        parts.append([(f"{ahead.steps_done:,}", ""), (f" of {ahead.total_steps:,} steps", FAINT)])
        share = (ahead.steps_done or 0) / ahead.total_steps
    if ahead.epoch:
        of_all = f"/{ahead.epochs:,}" if ahead.epochs else ""
        parts.append(labelled("epoch", f"{ahead.epoch:,}{of_all}"))
    if (left := outlook.time_left(ahead)) is not None and scene.hang is None:
        parts.append([(left.value, STRONG), (f" {left.unit}", FAINT)])
    line = spaced(parts, width)
    if line and share is not None and (room := width - width_of(line) - 3) > 4:
        line += [("   ", ""), *charts.bar(share, room, GOOD)]
    return [line] if line else []
