"""Says which checkpoint a job can go back to."""

from collections.abc import Iterable

from gpuwatch.records.incidents import Checkpoint
from gpuwatch_tui.model.process import Process


def of(processes: Iterable[Process]) -> list[Checkpoint]:
    """Returns the job's checkpoints in order. Where ranks each save a part, the lowest speaks."""
    by_step: dict[int, Checkpoint] = {}
    for process in processes:
        for checkpoint in process.troubles.checkpoints:
            by_step.setdefault(checkpoint.step, checkpoint)
    return [by_step[step] for step in sorted(by_step)]


def before(step: int, processes: list[Process]) -> str:
    """Words the last checkpoint that holds nothing of this step or of later ones."""
    saves = of(processes)
    later = [save for save in saves if save.step >= step]
    spoilt = ""
    if len(later) == 1:
        spoilt = f" The checkpoint from step {later[0].step:,} was saved after it."
    elif later:
        spoilt = f" {len(later):,} checkpoints were saved after it, from step {later[0].step:,} on."
    overwritten = {save.path for save in later}
    earlier = [save for save in saves if save.step < step]
    good = [save for save in earlier if save.path not in overwritten]
    for last in (good or earlier)[-1:]:
        named = f"The last checkpoint before it is {last.path}, from step {last.step:,}"
        return f"{named}.{spoilt}" if good else f"{named}, but it has been overwritten since."
    return f"No checkpoint was seen before it.{spoilt}"
