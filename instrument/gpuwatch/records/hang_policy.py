"""Says when a job is stuck, and at which line. The viewer's finding and the job's own alert to W&B
both go by this."""

import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from gpuwatch.records.blockages import Blockage, Cause, Waits
from gpuwatch.records.collectives import Call, Collectives
from gpuwatch.records.goals import GRAPH, IDLE
from gpuwatch.records.phases import BY_NAME
from gpuwatch.records.structs import Place, Progress, Stack, Stacks, Steps

SHORTEST_S: Final = 5.0
# Work that is slow by nature shows no progress, so it is called by its name until then.
LONG_WORK_S: Final = 30 * 60.0
# Busy work between steps gets this long, or three times all start-up so far: it may set up a trial.
_BUSY_WORK_S: Final = 30.0
_BUSY_STARTUPS: Final = 3
_USUAL_STEPS: Final = 10
_RECENT_STEPS: Final = 101
_QUEUED_MARGIN: Final = 2
_STEPS_TO_KNOW: Final = 3  # how long a step takes on the device
_UNKNOWN_STEP_S: Final = 1.0
_IN_THE_MODEL: Final = ("_engine_run_backward", "_call_impl")
_UNKNOWN_WAIT_S: Final = 60.0
# A collective gets the time that its bytes would take on a very poor link.
_HOST_BYTES_PER_S: Final = 5e6
_DEVICE_BYTES_PER_S: Final = 100e6


class UsualStep:
    """The median time of a process's latest steps. Profiled steps are left out."""

    def __init__(self) -> None:
        self.recent_ns: deque[float] = deque(maxlen=_RECENT_STEPS)

    def add(self, record: Steps) -> None:
        counts, times = record.counts, record.time_ns
        if len(counts) > _RECENT_STEPS:
            counts = counts[-_RECENT_STEPS:]
            times = {phase: column[-_RECENT_STEPS:] for phase, column in times.items()}
        profiled = times.get("profiling") or [0] * len(counts)
        rows = zip(counts, map(sum, zip(*times.values(), strict=False)), profiled, strict=False)
        for count, spent_ns, profiled_ns in rows:
            if count > 0 and spent_ns > profiled_ns:
                self.recent_ns.append(spent_ns / count)

    def median_ns(self) -> float:
        return statistics.median_low(self.recent_ns or [0])


@dataclass(frozen=True)
class RankState:
    """What is known of a rank as of its last heartbeat, `now`."""

    now: Progress
    usual_step_ns: float | None
    stacks: list[Stack] = field(default_factory=list)
    workers_are_sampled: bool = True
    collectives: Collectives | None = None
    silent_s: float = 0.0  # the time since `now`
    has_ended: bool = False

    @property
    def quiet_s(self) -> float:
        """How long it has passed no probe, and neither begun nor finished a collective."""
        still_ns = self.collectives.still_ns if self.collectives else self.now.quiet_ns
        return min(self.now.quiet_ns, still_ns) / 1e9 + self.silent_s

    @property
    def is_late(self) -> bool:
        return self.now.activity != IDLE and self.quiet_s >= limit_s(self.now, self.usual_step_ns)

    @property
    def steps_so_far(self) -> float:
        """A step that it is in the middle of counts as a half."""
        is_training = self.now.activity != "eval" and is_in_the_model(self.stacks)
        return self.now.steps + (0.5 if is_training else 0)

    @property
    def waits(self) -> bool:
        return self.collectives is not None and self.collectives.waits

    @property
    def sits_in_a_call(self) -> bool:
        """A wait in start-up may be for a group to form, and one on a device for anything."""
        return self.waits and self.now.steps > 0 and not self.now.device_timed


class Job:
    """Judges the ranks together. One that waits for others is stuck only if they will not come."""

    def __init__(self, ranks: Mapping[int, RankState]) -> None:
        self.ranks = ranks
        # A silent rank may have left its call since it last spoke.
        heard = {
            rank: None if state.has_ended or state.silent_s >= SHORTEST_S else state.collectives
            for rank, state in ranks.items()
        }
        self.waits = Waits(heard, lambda rank: ranks[rank].steps_so_far)
        self.blockages = list(self.waits.blockages())

    def is_stuck(self, rank: int) -> bool:
        state = self.ranks[rank]
        if state.has_ended or state.now.activity == IDLE:
            return False
        if any(rank in blockage.held for blockage in self.overdue):
            return True
        if rank in self._explained:
            return state.is_late and state.quiet_s >= LONG_WORK_S
        return self._is_stuck_alone(state)

    @cached_property
    def overdue(self) -> list[Blockage]:
        """The blockages that have lasted long enough to be a hang, the surest first."""
        return list(filter(self._is_overdue, self.blockages))

    @cached_property
    def is_anyone_busy(self) -> bool:
        """Whether a rank does work that is slow by nature, for which the others may be waiting."""
        return any(
            is_slow_by_nature(state.now) and not state.has_ended and rank not in self._explained
            for rank, state in self.ranks.items()
        )

    @cached_property
    def _explained(self) -> set[int]:
        """The ranks that are known to wait for others, which have been heard from."""
        known = (
            each for each in self.blockages if each.cause is not Cause.ABSENCE or each.at_fault
        )
        return {rank for blockage in known for rank in blockage.held}

    def _is_stuck_alone(self, state: RankState) -> bool:
        if not state.is_late:
            return False
        if state.quiet_s >= LONG_WORK_S:
            return True
        if state.now.fetching:
            return not is_starting_workers(state.stacks, state.workers_are_sampled)
        if self._all_wait_unrecorded and state.quiet_s >= _UNKNOWN_WAIT_S:
            return True
        if state.waits and self._is_anyone_moving:
            return False
        return not (is_slow_by_nature(state.now) or self.is_anyone_busy)

    @cached_property
    def _is_anyone_moving(self) -> bool:
        return any(each.quiet_s < SHORTEST_S and not each.has_ended for each in self.ranks.values())

    @cached_property
    def _all_wait_unrecorded(self) -> bool:
        """Whether every rank's thread sits in a collective of which torch keeps no record."""
        return not self.blockages and all(state.sits_in_a_call for state in self.ranks.values())

    def _is_overdue(self, blockage: Blockage) -> bool:
        inside = [self.ranks[rank] for rank in blockage.inside & self.waits.waiting]
        if blockage.cause is Cause.ABSENCE:
            awaited = [self.ranks[rank] for rank in blockage.at_fault]
            stay_away = (each.has_ended or self._is_stuck_alone(each) for each in awaited)
            return bool(awaited) and all(stay_away) and any(each.is_late for each in inside)
        # The ranks' heartbeats differ in age. Only a time that they all cover proves anything.
        still_s = min(state.quiet_s - state.now.journal_period_ns / 1e9 for state in inside)
        if blockage.is_deadlock:
            return still_s >= SHORTEST_S
        calls = (each for meeting in blockage.meetings for each in meeting.calls.items())
        cause = blockage.cause
        return all(still_s >= _patience_s(self.ranks[rank], call, cause) for rank, call in calls)


def _patience_s(state: RankState, call: Call, cause: Cause) -> float:
    """Returns how long a call may take once all its ranks have entered it."""
    now = state.now
    patience_s = limit_s(now, state.usual_step_ns)
    is_forbidden = cause is Cause.CROSSED and not call.is_message  # by NCCL, in any phase
    if call.on_device and is_slow_by_nature(now) and not is_forbidden:
        # It may stand behind kernels that no count of steps shows, or be making its connections.
        patience_s = max(patience_s, _UNKNOWN_WAIT_S if now.steps else LONG_WORK_S)
    copies = len(call.ranks) if "gather" in call.operation else 1
    bytes_per_s = _DEVICE_BYTES_PER_S if call.on_device else _HOST_BYTES_PER_S
    return patience_s + copies * call.size_bytes / bytes_per_s


def waiting_for(now: Progress) -> str:
    """Returns the words that follow "stuck for 20 s"."""
    if now.activity == "communication":
        return " waiting for peers"
    return " waiting for a batch" if now.fetching else ""


def limit_s(now: Progress, usual_step_ns: float | None) -> float:
    """Returns how long ordinary work may stand still. A host that has run ahead stands still
    until its device has worked off the queued steps."""
    step_s = (usual_step_ns or 0) / 1e9
    is_known = now.steps - now.queued_steps >= _STEPS_TO_KNOW
    queued_s = now.queued_steps * (step_s if is_known else max(step_s, _UNKNOWN_STEP_S))
    return max(SHORTEST_S, _USUAL_STEPS * step_s + _QUEUED_MARGIN * queued_s)


def is_slow_by_nature(now: Progress) -> bool:
    """Says whether the present work shows no progress even when all is well."""
    phase = BY_NAME.get(now.activity)
    # A profiled step moves as any other does; starting and stopping the profiler are spans.
    is_span = (phase is None and now.activity != GRAPH) or (
        now.activity in ("profiling", "rollout") and now.activity_ns > 0
    )
    if is_span or (phase is not None and phase.is_slow_by_nature):
        return True
    # A job that only infers may wait for requests, or be about to train.
    return not now.steps or now.only_infers or _is_at_work(now)


def _is_at_work(now: Progress) -> bool:
    """Says whether it computes between steps or waits for an environment, for not too long yet."""
    if now.activity != "rollout" and not (now.computing and now.activity == "other"):
        return False
    startup_s = now.time_ns.get("startup", 0) / 1e9
    return now.quiet_ns / 1e9 < max(_BUSY_WORK_S, _BUSY_STARTUPS * startup_s)


def is_starting_workers(stacks: list[Stack], workers_are_sampled: bool) -> bool:
    """Says whether the loader waits for workers that are still importing the script."""
    functions = {place.function for stack in stacks[:1] for place in stack.places}
    none_has_begun = workers_are_sampled and not any(stack.in_worker for stack in stacks)
    return "_get_iterator" in functions or ("_try_get_data" in functions and none_has_begun)


def is_in_the_model(stacks: list[Stack]) -> bool:
    """Says whether the training thread is in a forward or a backward pass."""
    return any(place.function in _IN_THE_MODEL for stack in stacks[:1] for place in stack.places)


def if_current(taken: Stacks | None, now: Progress) -> Stacks | None:
    """Returns the stacks only if they were taken since the job last moved."""
    return taken if taken is not None and taken.t_ns > now.t_ns - now.quiet_ns else None


def blamed_place(stacks: list[Stack], is_fetching: bool) -> Place | None:
    """Returns the script's innermost line in the worker that has been longest on its batch, or else
    in a thread that fetches, or else in the training thread."""
    workers = [stack for stack in stacks if is_fetching and stack.in_worker and stack.places]
    prefetchers = [stack for stack in stacks[1:] if not stack.in_worker]
    longest = sorted(workers, key=lambda stack: stack.fetching_ns or 0)[-1:]
    for stack in longest or prefetchers or stacks[:1]:
        own = [place for place in stack.places if not place.library]
        return next(reversed(own or stack.places), None)
    return None
