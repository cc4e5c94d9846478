"""What a framework tells of a job: how far it means to go, and spans of its own."""

from typing import Final

from gpuwatch.records.base import Record

# A step that is one compiled graph, inside which these phases are unknown.
GRAPH: Final = "graph"
INSIDE_THE_GRAPH: Final = ("data", "forward", "backward", "optimizer", "communication")
IDLE: Final = "idle"  # a notebook's time outside training


class Goal(Record, tag=21, frozen=True):
    """Sent when it changes. A job that resumed has fewer steps to make than its total."""

    t_ns: int
    total_steps: int | None
    last_step: int | None  # the same end, in this process's own count
    epoch: int | None = None  # from 1
    epochs: int | None = None
