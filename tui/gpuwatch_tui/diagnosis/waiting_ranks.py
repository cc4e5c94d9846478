"""Gives the hang policy every rank's state: as it is, or as it was when the job died waiting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Final, NamedTuple

from gpuwatch.records.blockages import Blockage
from gpuwatch.records.collectives import Call, Collectives
from gpuwatch.records.hang_policy import SHORTEST_S, Job, RankState
from gpuwatch_tui.diagnosis.stacks import stacks_of, taken_stacks
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.window import Window

# The last heartbeat of a wait may come this long before its end.
_UNSEEN_NS: Final = 1_500_000_000
# A rank that is killed in its wait, or by its launcher, ends within this of the others.
_TOGETHER_S: Final = SHORTEST_S / 2


class Timeout(NamedTuple):
    rank: int
    call: Call
    t_ns: int  # just before it, on that rank's clock


@dataclass(frozen=True)
class Moment:
    windows: dict[int, Window]
    job: Job
    timeout: Timeout | None = None  # The job ran into this just afterwards.

    @property
    def blockage(self) -> Blockage | None:
        """What has made the job hang, if that is a wait for other ranks."""
        if self.timeout is not None:
            return next((b for b in self.job.blockages if self.timeout.rank in b.held), None)
        return next(iter(self.job.overdue), None)


def present(windows: Sequence[Window]) -> Moment:
    return _moment(tuple(windows))


def fatal_wait(windows: Sequence[Window]) -> Moment | None:
    """Returns the moment before the first rank died in a hang. Its peers then fail one by one, and
    their last heartbeats no longer show who was awaited."""
    return _fatal_wait(tuple(windows))


def moment_of_hang(windows: Sequence[Window]) -> Moment:
    return fatal_wait(windows) or present(windows)


# Each rank's check asks about the same windows.
@lru_cache(maxsize=1)
def _moment(windows: tuple[Window, ...]) -> Moment:
    return _moment_of(windows, timeout=None)


@lru_cache(maxsize=1)
def _fatal_wait(windows: tuple[Window, ...]) -> Moment | None:
    latest = [window for window in windows if window.is_latest and window.process.standstills.items]
    if timeouts := [(w.process, found) for w in latest if (found := _timeout_of(w.process))]:
        process, timeout = min(timeouts, key=lambda each: _unix_s(each[0], each[1].t_ns))
        return _moment_of(_rewound(windows, _unix_s(process, timeout.t_ns)), timeout)
    if killed := [_unix_s(w.process, w.end_ns) for w in latest if _was_killed_waiting(w)]:
        moment = _moment_of(_rewound(windows, min(killed)), timeout=None)
        return moment if moment.blockage is not None else None
    return None


def _moment_of(windows: Sequence[Window], timeout: Timeout | None) -> Moment:
    last_s = max(_heard_until_s(window) for window in windows)
    states = {window.process.rank: _state(window, last_s) for window in windows}
    return Moment({window.process.rank: window for window in windows}, Job(states), timeout)


def _state(window: Window, last_s: float) -> RankState:
    process, now = window.process, window.last
    is_live = window.is_latest and process.state == "running"
    # If it was stuck when it was killed, its stack says more than its end does.
    was_stuck = process.state == "killed" and now.quiet_ns >= _TOGETHER_S * 1e9
    went_first = _unix_s(process, now.t_ns) < last_s - _TOGETHER_S
    return RankState(
        now,
        process.steps.usual_ns,
        stacks_of(window),
        process.workers_are_sampled,
        _collectives(window),
        silent_s=process.overdue_s if is_live else 0.0,
        has_ended=window.is_latest and process.is_over and went_first and not was_stuck,
    )


def _collectives(window: Window) -> Collectives | None:
    now, taken = window.last, taken_stacks(window)
    if taken is not None and taken.collectives:  # An old recording has only these counts.
        return Collectives(now.t_ns, now.quiet_ns, waits=True, entered=taken.collectives)
    return window.process.standstills.during(now.t_ns)


def _timeout_of(process: Process) -> Timeout | None:
    """Finds a call that lasted as long as its timeout, with no step after it."""
    attempt_began_ns = process.endings[-1].t_ns if process.endings else 0
    for record in reversed(process.standstills.between(attempt_began_ns, process.t_ns)):
        then, now = process.progress.at(record.t_ns), process.progress.items[-1]
        # The error may still be on its way up. Without this, the hang would go and come again.
        is_unwinding = 0 < now.t_ns - record.t_ns < SHORTEST_S * 1e9 <= record.still_ns
        has_failed = process.error is not None if process.is_over else is_unwinding
        if not has_failed or then is None or then.steps < now.steps:
            return None
        for call in record.unfinished if record.waits else ():
            left_ns = (call.timeout_ns or 0) - call.age_ns - record.still_ns
            if call.timeout_ns and left_ns < _UNSEEN_NS:
                return Timeout(process.rank, call, record.t_ns + min(0, left_ns))
    return None


def _was_killed_waiting(window: Window) -> bool:
    record = window.process.standstills.during(window.end_ns)
    return window.process.state == "killed" and record is not None and record.waits


def _rewound(windows: Sequence[Window], unix_s: float) -> list[Window]:
    def rewound(window: Window) -> Window:
        # A microsecond more, so that rounding does not lose the heartbeat of that very moment.
        t_ns = int((unix_s - _unix_s(window.process, 0)) * 1e9) + 1000
        return Window(window.process, min(window.first.t_ns, t_ns), t_ns)

    return list(map(rewound, windows))


def _heard_until_s(window: Window) -> float:
    is_live = window.is_latest and not window.process.is_over
    return float("inf") if is_live else _unix_s(window.process, window.end_ns)


def _unix_s(process: Process, t_ns: int) -> float:
    return (process.start.unix_s if process.start else 0) + t_ns / 1e9
