"""How far along a run is, where it has said how far it means to go."""

import math
from typing import Final, NamedTuple

from gpuwatch.records.goals import Goal, Plan
from gpuwatch_tui.model.forecast import Forecast
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.run import Run

_NO_GOAL: Final = Goal(0, None, None)
_NO_PLAN: Final = Plan(0)


class Headway(NamedTuple):
    total_steps: int | None = None
    steps_done: int | None = None  # with those from before the checkpoint that it resumed
    epoch: int | None = None
    epochs: int | None = None
    source: str | None = None  # what the total was worked out from, if nothing gave it in steps
    left_s: float | None = None
    epoch_share: float | None = None  # how much of the present epoch is done
    epoch_left_s: float | None = None
    epoch_s: float = 0.0  # how long the steps of a whole epoch take


def headway(run: Run, t_ns: int | None = None) -> Headway:
    is_going = run.state == "running" or t_ns is not None
    return headway_of(run.lead, run.t_ns if t_ns is None else t_ns, is_going)


def headway_of(process: Process, t_ns: int, is_going: bool) -> Headway:
    goal, plan = process.goals.at(t_ns) or _NO_GOAL, process.plans.at(t_ns) or _NO_PLAN
    if (now := process.progress.at(t_ns)) is None or (goal is _NO_GOAL and plan is _NO_PLAN):
        return Headway()
    forecast = Forecast.of(process, now, plan.epoch_steps) if is_going else None
    ahead = Headway(epoch=goal.epoch, epochs=goal.epochs)
    declared = plan if goal.total_steps is None else goal
    total, last = declared.total_steps, declared.last_step
    if total is not None and last is not None and now.steps <= last:  # Past it, it was wrong.
        done = total - (last - now.steps)
        ahead = ahead._replace(total_steps=total, steps_done=done)
        ahead = ahead._replace(left_s=forecast and forecast.until_the_end_s(last))
        if declared is plan:
            ahead = ahead._replace(source=plan.source)
        if declared is plan and plan.epochs and plan.epoch_steps:
            epoch = max(1, math.ceil(done / plan.epoch_steps))
            ahead = ahead._replace(epoch=epoch, epochs=plan.epochs)
    if forecast is not None and plan.epoch_steps and plan.epoch_last_step is not None:
        left = (plan.epoch_last_step - now.steps) % plan.epoch_steps
        ahead = ahead._replace(
            epoch_share=1 - left / plan.epoch_steps,
            epoch_left_s=forecast.until_step_s(now.steps + left),
            epoch_s=plan.epoch_steps * forecast.step_s,
        )
    return ahead
