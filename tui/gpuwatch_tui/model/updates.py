"""All that a source can tell a run. `Run.apply` takes these, and nothing else changes a run."""

from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from gpuwatch.records.frames import Frame
from gpuwatch.records.profiles import Capture

KILLED_FOR_MEMORY: Final = "out of memory, most likely: its cgroup has counted such a kill since"
KILLED_OUTRIGHT: Final = "ended with no chance to say why, as by SIGKILL or os._exit()"


@dataclass(frozen=True)
class Liveness:
    """What a source can tell of a process from outside."""

    status: Literal["alive", "stopped", "dead", "unknown"] = "unknown"
    silent_s: float = 0.0
    cause: str | None = None  # of death
    last_stack: str | None = None
    is_copy: bool = False  # we have only what a viewer has fetched from its node
    awaits_restart: bool = False  # its launcher lives, and may start it again
    exit_code: int | None = None  # where its records leave open how it ended


class RankNews(NamedTuple):
    """A rank's frame, its liveness, or a profile whose summary came after the job had ended."""

    rank: int
    news: Frame | Liveness | Capture


class RankLeft(NamedTuple):
    """That process has turned out to be another rank, or of another run."""

    rank: int


class Damaged(NamedTuple):
    frames: int  # in all its journals so far


class Loaded(NamedTuple):
    share: float  # of its history


Update = RankNews | RankLeft | Damaged | Loaded
