"""How far a job means to go and may go, and the spans of its framework."""

from typing import Final

from gpuwatch.records.base import Record

# A step that is one compiled graph, inside which these phases are unknown.
GRAPH: Final = "graph"
INSIDE_THE_GRAPH: Final = ("data", "forward", "backward", "optimizer", "communication")
IDLE: Final = "idle"  # a notebook's time outside training
BAR: Final = "progress bar"
SCHEDULER: Final = "scheduler"


class Goal(Record, tag=21, frozen=True):
    """What a framework or the user has said. It is sent when it changes.

    A job that resumed has fewer steps to make than its total.
    """

    t_ns: int
    total_steps: int | None
    last_step: int | None  # the same end, in this process's own count
    epoch: int | None = None  # from 1
    epochs: int | None = None


class Plan(Record, tag=51, frozen=True):
    """What the script's loader, bars and schedulers show. It is sent when it changes."""

    t_ns: int
    epoch_steps: int | None = None
    epoch_last_step: int | None = None  # Later epochs are like this one, until another record.
    source: str | None = None  # of the rest: BAR or SCHEDULER
    total_steps: int | None = None
    last_step: int | None = None
    epochs: int | None = None


class Deadline(Record, tag=52, frozen=True):
    """When Slurm will end the job."""

    unix_s: int
