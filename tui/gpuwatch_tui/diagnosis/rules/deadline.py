from dataclasses import replace
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.rule import Case, rule
from gpuwatch_tui.model.goal import headway_of
from gpuwatch_tui.model.process import Process

_SURE: Final = 1.05  # The time left is an estimate, so it must be this far past the limit.
_ENDED_AT_THE_LIMIT_S: Final = 120  # Slurm looks at limits about twice a minute, and then waits.
_SPARE: Final = 1.1
_OVERDUE: Final = 1.5
_MOST_SAVES_FORESEEN: Final = 5  # Further on, the pace is too unsure to say where a save will fall.
_SHORTEST_SAVE_S: Final = 0.001
_SAVE_AND_RESUME: Final = "Save a checkpoint before then, and resume from it in another job"


@rule("deadline", is_about_speed=False)
def check(case: Case) -> Finding | None:
    process, t_ns = case.window.process, case.window.end_ns
    if process.deadline is None or process.start is None:
        return None
    allowed_s = process.deadline.unix_s - process.start.unix_s - t_ns / 1e9
    if process.is_over and case.window.is_latest:
        found = _after_the_end(process, allowed_s)
    else:
        found = _ahead(process, t_ns, allowed_s)
    return found and replace(found, urgent=True, names_rank=True)


def _ahead(process: Process, t_ns: int, allowed_s: float) -> Finding | None:
    ahead = headway_of(process, t_ns, is_going=True)
    needed_s, goal = ahead.left_s, "it finishes"
    if needed_s is None:
        needed_s, goal = ahead.epoch_left_s, "this epoch ends"
    # A job that runs on past its limit has been given more time.
    if needed_s is None or allowed_s <= 0 or needed_s < _SURE * allowed_s:
        return None
    unsaved, saving = _unsaved(process, t_ns, allowed_s)
    short_s = needed_s - allowed_s
    summary = (
        f"Slurm will end the job in {units.elapsed(allowed_s)}, about {units.elapsed(short_s)} "
        f"before {goal}: {unsaved} of work would be lost"
    )
    advice = f"{_SAVE_AND_RESUME}."
    if ahead.left_s is not None:
        minutes = int(_SPARE * (t_ns / 1e9 + needed_s) / 60) + 1
        advice = f"{_SAVE_AND_RESUME}, or ask for --time={minutes // 60}:{minutes % 60:02}:00."
    evidence = [f"At this pace it needs {units.elapsed(needed_s)} more.", saving]
    return Finding(summary, advice, evidence=evidence, estimated=True)


def _after_the_end(process: Process, allowed_s: float) -> Finding | None:
    if process.state != "killed" or not -_ENDED_AT_THE_LIMIT_S <= allowed_s <= _slack_s(process):
        return None
    if _saved_as_it_ended(process):
        summary = "The job was ended at Slurm's time limit, as it saved a checkpoint"
        return Finding(summary, "Check that the checkpoint is whole, and resume from it.")
    unsaved, saving = _unsaved(process, process.t_ns, 0)
    summary = f"The job was ended at Slurm's time limit: {unsaved} of work was lost"
    advice = "Ask for a longer --time, or save a checkpoint shortly before the limit."
    return Finding(summary, advice, evidence=[saving])


def _slack_s(process: Process) -> float:
    """Returns how long a job may have lived after its last heartbeat."""
    return 2 + process.progress.items[-1].journal_period_ns / 1e9


def _unsaved(process: Process, t_ns: int, ahead_s: float) -> tuple[str, str]:
    """Words the time from the last checkpoint to `ahead_s` from now, and what that goes by."""
    history = process.steps
    began_ns = max(history.training_began_ns or 0, *(e.t_ns for e in process.endings[-1:]), 0)
    saves = history.events.ends("checkpoint", began_ns, t_ns)
    if saves is None:
        unsaved_s = (t_ns - began_ns) / 1e9 + ahead_s
        return f"with no checkpoint so far, {units.elapsed(unsaved_s)}", "No save was seen."
    first_ns, last_ns, gaps = saves
    # After a single one, the next is expected as long again after it.
    every_s = ((last_ns - first_ns) / gaps if gaps else last_ns - began_ns) / 1e9
    since_s = (t_ns - last_ns) / 1e9
    last = f"The last checkpoint was {units.elapsed(since_s)} before"
    if not ahead_s or since_s >= _OVERDUE * every_s:
        return units.elapsed(since_s + ahead_s), f"{last}."
    regular = f"{last}, and one comes every {units.elapsed(every_s)}."
    if ahead_s > _MOST_SAVES_FORESEEN * every_s:
        return f"up to {units.elapsed(every_s)}", regular
    return units.elapsed((since_s + ahead_s) % every_s), regular


def _saved_as_it_ended(process: Process) -> bool:
    """A script that handles the signal saves after its last step."""
    booked_s = process.steps.events.repeats("checkpoint", 0, process.t_ns).seconds
    spent_s = process.progress.items[-1].time_ns.get("checkpoint", 0) / 1e9
    return spent_s > booked_s + _SHORTEST_SAVE_S
