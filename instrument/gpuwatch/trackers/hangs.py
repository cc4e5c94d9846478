"""Tells a hang from inside the job, where no viewer may be looking."""

import contextlib
import time
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from gpuwatch.records import blockage_words, hang_policy, paths
from gpuwatch.records.blockages import Cause
from gpuwatch.records.collectives import Collectives
from gpuwatch.records.figures import HANG_TITLE
from gpuwatch.records.frames import NewerFormatError
from gpuwatch.records.hang_policy import Job, RankState
from gpuwatch.records.journal import JournalReader, opening_frame
from gpuwatch.records.structs import AnyRecord, End, Progress, Stacks, Start, Steps

_SHORTEST_NS: Final = int(hang_policy.SHORTEST_S * 1e9)
_TAIL_BYTES: Final = 32 << 10  # enough of a stuck rank's journal to hold its stacks
_REST_AFTER_READING: Final = 20  # times as long as the peers' journals took, since it holds the GIL


class _Rank:
    """The latest of a rank's records."""

    def __init__(self) -> None:
        self.start: Start | None = None
        self.now: Progress | None = None
        self._stacks: Stacks | None = None
        self._collectives: Collectives | None = None
        self._has_ended = False

    def add(self, record: AnyRecord) -> None:
        match record:
            case Start():
                self.start = record
            case Progress():
                self.now = record
            case Stacks():
                self._stacks = record
            case Collectives():
                self._collectives = record
            case End():
                self._has_ended = True

    def state(
        self, now: Progress, usual_ns: float, are_sampled: bool, silent_s: float
    ) -> RankState:
        taken, calls = hang_policy.if_current(self._stacks, now), self._collectives
        stacks = taken.stacks if taken is not None else []
        calls = calls if calls is not None and calls.t_ns == now.t_ns else None
        return RankState(now, usual_ns, stacks, are_sampled, calls, silent_s, self._has_ended)


class _Peer(_Rank):
    """Another rank, followed by the end of its journal."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._reader = JournalReader(path)
        self._reader.offset = max(0, path.stat().st_size - _TAIL_BYTES)
        self._heard_ns = 0
        opening = opening_frame(path)
        for record in opening.records if opening is not None else ():
            if isinstance(record, Start):
                self.add(record)

    def read(self, t_ns: int) -> None:
        for frame in self._reader.new_frames():
            self._heard_ns = t_ns
            for record in frame.records:
                self.add(record)

    def silent_s(self, t_ns: int) -> float:
        period_ns = self.now.journal_period_ns if self.now is not None else 0
        return max(0, t_ns - self._heard_ns - period_ns) / 1e9


class HangWatch:
    def __init__(self, steps_before: int = 0, workers_are_sampled: bool = True) -> None:
        self._steps_before = steps_before  # Each run of a sweep has a start-up of its own.
        self._workers_are_sampled = workers_are_sampled
        self._own = _Rank()
        self._peers: dict[Path, _Peer] = {}
        self._usual = hang_policy.UsualStep()
        self._has_alerted = False
        self._excused_until_ns = self._next_look_ns = 0

    def add(self, record: AnyRecord) -> None:
        self._own.add(record)
        if isinstance(record, Steps):
            self._usual.add(record)
        elif isinstance(record, Progress) and record.quiet_ns < _SHORTEST_NS:
            self._has_alerted = False
            self._peers.clear()

    def new_alert(self) -> tuple[str, str] | None:
        """Returns a title and a text, once for each hang."""
        now, start = self._own.now, self._own.start
        if now is None or start is None or self._has_alerted or now.quiet_ns < _SHORTEST_NS:
            return None
        if now.t_ns < self._next_look_ns:
            return None
        began_ns = time.thread_time_ns()
        job = self._job(now, start)
        stuck = next(filter(job.is_stuck, job.ranks), None)
        self._next_look_ns = now.t_ns + _REST_AFTER_READING * (time.thread_time_ns() - began_ns)
        if stuck is None and job.is_anyone_busy and len(job.ranks) > 1:
            # A peer counts as busy for a moment longer, since this rank needs time to move again.
            self._excused_until_ns = now.t_ns + _SHORTEST_NS
        if stuck is None or (now.t_ns < self._excused_until_ns and not job.overdue):
            return None
        self._has_alerted = True
        text = _describe(job, stuck, start.world_size)
        return HANG_TITLE, f"{text} On {start.host}, run: gpuwatch stacks {start.run_id}"

    def _job(self, own: Progress, start: Start) -> Job:
        """Returns this rank first, and then those whose journals can be read from here."""

        def state(rank: _Rank, now: Progress, silent_s: float) -> RankState:
            now = replace(now, steps=max(0, now.steps - self._steps_before))
            return rank.state(now, usual_ns, self._workers_are_sampled, silent_s)

        usual_ns = self._usual.median_ns()
        states = {start.rank: state(self._own, own, 0.0)}
        folder = paths.runs_folder() / start.run_id
        for path in sorted(folder.glob(f"*{paths.JOURNAL_SUFFIX}")) if start.world_size > 1 else ():
            with contextlib.suppress(OSError, NewerFormatError):
                peer = self._peers[path] = self._peers.get(path) or _Peer(path)
                peer.read(own.t_ns)
                if peer.start and peer.now and peer.start.attempt == start.attempt:
                    silent_s = peer.silent_s(own.t_ns)
                    states.setdefault(peer.start.rank, state(peer, peer.now, silent_s))
        return Job(states)


def _describe(job: Job, rank: int, world_size: int) -> str:
    state = job.ranks[rank]
    now = state.now
    who = f"Rank {rank} of {now.name}" if world_size > 1 else now.name
    text = f"{who} has been stuck for {state.quiet_s:.0f} s{hang_policy.waiting_for(now)}"
    text += f", after step {now.steps:,}{_at(state)}."
    if (blockage := next(iter(job.overdue), None)) is not None:
        at = _at(job.ranks[blockage.at_fault[0]]) if blockage.cause is Cause.ABSENCE else ""
        title = "Deadlock" if blockage.sides else "Cause"
        text += f" {title}: {blockage_words.what_holds(blockage)}{at}."
    meetings = blockage.meetings if blockage is not None else job.waits.meetings
    calls = [blockage_words.describe(each) for each in meetings[:1] if not each.is_guessed]
    return " ".join([text, *calls])


def _at(state: RankState) -> str:
    place = hang_policy.blamed_place(state.stacks, state.now.fetching)
    return f", at {Path(place.file).name}:{place.line} in {place.function}" if place else ""
