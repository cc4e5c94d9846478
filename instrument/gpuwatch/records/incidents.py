"""Things that happen at one step, and that the job goes on from."""

from typing import Literal

from gpuwatch.records.base import Record

IncidentKind = Literal["refused memory", "loss spike", "not finite", "skipped update"]


class Incident(Record, tag=33, frozen=True):
    t_ns: int
    step: int
    kind: IncidentKind
    value: float | None = None  # the bytes that were asked for, the loss, or the new loss scale
    usual: float | None = None  # the loss before a spike


class Checkpoint(Record, tag=34, frozen=True):
    """All that was saved after one step."""

    t_ns: int
    step: int
    path: str  # the file, or the folder of several
    disk_free_bytes: int | None = None
