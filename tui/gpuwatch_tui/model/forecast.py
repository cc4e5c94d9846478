"""How long a job will take to reach a step: its plain steps, and each pause that will fall due."""

from typing import Final, NamedTuple

from gpuwatch.records.structs import Progress
from gpuwatch_tui.model.events import WORKER_START
from gpuwatch_tui.model.process import Process

_REPEATING: Final = ("eval", "checkpoint", WORKER_START)
_FEWEST_STEPS: Final = 3
_FEWEST_RECOMPILES: Final = 3  # Fewer are part of warming up.
_MOST_TURNS_MISSED: Final = 2


class Cycle(NamedTuple):
    """A pause that comes round. It belongs to the step that follows it."""

    length_s: float
    every_steps: float
    last_step: int

    def times_until(self, step: int) -> int:
        return max(0, int((step - self.last_step) / self.every_steps + 1e-6))


class Forecast(NamedTuple):
    steps: int  # those made
    step_s: float  # without the pauses that come round
    cycles: dict[str, Cycle]
    open_s: float  # the time since the last step ended

    @classmethod
    def of(cls, process: Process, now: Progress, epoch_steps: int | None) -> "Forecast | None":
        """Returns None until there are steps to go by. The pace is that of their later half."""
        history = process.steps
        since_ns = process.endings[-1].t_ns if process.endings else 0  # A restart warms up anew.
        blocks = history.blocks.between(since_ns, now.t_ns)
        if not blocks or now.steps < _FEWEST_STEPS:
            return None
        halfway = (blocks[0].last_step - blocks[0].steps + blocks[-1].last_step) / 2
        later = [block for block in blocks if block.last_step > halfway]
        start_ns = blocks[-len(later) - 1].t_ns if len(later) < len(blocks) else since_ns
        last = history.stretches.at(now.t_ns) or blocks[-1]
        open_s = (now.t_ns - max(last.t_ns, history.events.profiled_until_ns)) / 1e9
        found = {cause: _cycle(process, cause, now, epoch_steps) for cause in _REPEATING}
        cycles = {cause: cycle for cause, cycle in found.items() if cycle is not None}
        spent_s = sum(block.time_ns.total() for block in later) / 1e9
        for cause in (*cycles, "compile"):
            repeats = history.events.repeats(cause, start_ns, later[-1].t_ns)
            if cause in cycles or repeats.times < _FEWEST_RECOMPILES:
                spent_s -= repeats.seconds
        step_s = max(0.0, spent_s) / sum(block.steps for block in later)
        before = process.progress.at(last.t_ns) or now
        for cause in _REPEATING:
            # A pause that has only now come for the first time is as long as it has been so far.
            so_far_s = (now.time_ns.get(cause, 0) - before.time_ns.get(cause, 0)) / 1e9
            if cause not in cycles and step_s < so_far_s <= open_s:
                cycles[cause] = Cycle(so_far_s, now.steps, 1)
        return cls(now.steps, step_s, cycles, max(0.0, open_s))

    def until_step_s(self, step: int) -> float:
        return self._until_s(step, pauses_until=step)

    def until_the_end_s(self, last_step: int) -> float:
        """A pause that falls due after the last step is still taken."""
        return self._until_s(last_step, pauses_until=last_step + 1)

    def _until_s(self, step: int, pauses_until: int) -> float:
        steps_s = (step - self.steps) * self.step_s
        in_this_step_s = self.step_s + self._pauses_s(self.steps + 1)
        return max(0.0, steps_s + self._pauses_s(pauses_until) - min(self.open_s, in_this_step_s))

    def _pauses_s(self, until_step: int) -> float:
        return sum(
            cycle.length_s * max(0, cycle.times_until(until_step) - cycle.times_until(self.steps))
            for cycle in self.cycles.values()
        )


def _cycle(process: Process, cause: str, now: Progress, epoch_steps: int | None) -> Cycle | None:
    """Returns None for a pause that has not come, has stopped coming, or is too short to list."""
    events, first = process.steps.events, process.steps.stretches.after(0)
    latest = next((each for each in reversed(events.of(cause)) if each.t_ns <= now.t_ns), None)
    if latest is None or first is None:
        return None
    # Many scripts validate once as they start, out of time with the rest.
    is_only_first = latest.t_ns <= first.t_ns
    repeats = events.repeats(cause, 0 if is_only_first else first.t_ns, now.t_ns)
    every_steps = repeats.every_steps or latest.step - 1
    if is_only_first and cause == WORKER_START and epoch_steps:
        every_steps = epoch_steps
    if not repeats.times or every_steps < 1:
        return None
    turns_missed = (now.steps - latest.step) // every_steps
    if turns_missed > (_MOST_TURNS_MISSED if repeats.times > 1 else 0):
        return Cycle(0.0, every_steps, latest.step)  # Its past time says nothing of the future.
    return Cycle(repeats.seconds / repeats.times, every_steps, latest.step)
