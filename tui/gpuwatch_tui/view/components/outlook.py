"""How far the job has got, how long it has left, and its rate of arithmetic."""

import weakref
from typing import Final, cast

from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.flops import Flops, flops
from gpuwatch_tui.model.goal import Headway, headway
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import outlook
from gpuwatch_tui.view.components.frame_cache import per_verdict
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
_ROOM_FOR_ALL: Final = 100  # columns
_SHORTEST_BAR: Final = 5
_LONGEST_BAR: Final = 48
_GAP: Final = 3


def of(scene: Scene, run: Run, verdict: Verdict, width: int) -> tuple[list[Line], list[Line]]:
    """Returns a line of progress, or none if the job's length is unknown. The rate of arithmetic is
    then no part of it, and is returned second, to stand beside the other rates."""
    ahead = headway(run, scene.end_ns if scene.paused else None)
    rate = _flops(verdict, weakref.ref(run), scene.is_whole_run)
    progress, arithmetic = _progress(ahead, scene.hang is not None), _arithmetic(rate, width)
    if not progress:
        return [], arithmetic
    share = (ahead.steps_done or 0) / ahead.total_steps if ahead.total_steps else ahead.epoch_share
    room = width - width_of(spaced([*progress, *arithmetic], width)) - _GAP
    if share is not None and room >= _SHORTEST_BAR:
        progress.append(charts.bar(share, min(room, _LONGEST_BAR), GOOD))
    return [spaced([*progress, *arithmetic], width)], []


def _progress(ahead: Headway, is_stuck: bool) -> list[Line]:
    parts: list[Line] = []
    if ahead.total_steps:
        parts.append([(f"{ahead.steps_done:,}", ""), (f" of {ahead.total_steps:,} steps", FAINT)])
    if ahead.epoch:
        of_all = f"/{ahead.epochs:,}" if ahead.epochs else ""
        parts.append(labelled("epoch", f"{ahead.epoch:,}{of_all}"))
    if (left := outlook.time_left(ahead)) is not None and not is_stuck:
        parts.append([(left.value, STRONG), (f" {left.unit}", FAINT)])
    return parts


@per_verdict
def _flops(verdict: Verdict, run: weakref.ref[Run], is_whole: bool) -> Flops | None:
    """The cache keeps its arguments, and must not keep a run that is no longer shown."""
    return flops(cast(Run, run()), None if is_whole else verdict.windows[0].end_ns)


def _arithmetic(rate: Flops | None, width: int) -> list[Line]:
    if rate is None:
        return []
    per_s, share = outlook.flops_rate(rate), outlook.utilization(rate)
    unit = f"{per_s.unit} {rate.precision}" if width >= _ROOM_FOR_ALL else per_s.unit
    parts = [labelled(share.name, share.value, STRONG)] if share else []
    parts.append([(per_s.value, ""), (f" {unit}", FAINT)])
    return parts if width >= _ROOM_FOR_ALL else parts[:1]
