"""How far along a run is, where it has said how far it means to go."""

from typing import NamedTuple

from gpuwatch_tui.model.run import Run


class Headway(NamedTuple):
    total_steps: int | None = None
    steps_done: int | None = None  # with those from before the checkpoint that it resumed
    epoch: int | None = None
    epochs: int | None = None
    left_s: float | None = None  # at the mean pace so far, pauses included


def headway(run: Run, t_ns: int | None = None) -> Headway:
    goals = run.lead.goals
    goal = goals.latest if t_ns is None else goals.at(t_ns)
    if goal is None:
        return Headway()
    steps = run.steps(t_ns)
    # Past its total, the total was wrong.
    if goal.total_steps is None or goal.last_step is None or steps > goal.last_step:
        return Headway(epoch=goal.epoch, epochs=goal.epochs)
    left, whole = goal.last_step - steps, run.lead.steps.whole
    is_going = whole.steps and (run.state == "running" or t_ns is not None)
    left_s = left * whole.duration_ns / whole.steps / 1e9 if is_going else None
    return Headway(goal.total_steps, goal.total_steps - left, goal.epoch, goal.epochs, left_s)
