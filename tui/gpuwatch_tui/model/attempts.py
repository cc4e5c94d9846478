"""Turns a rank's frames into one stream of records, in which a restart reads as the same run going
on. The model, the exports and W&B's rows all read frames through it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from gpuwatch.records import structs
from gpuwatch.records.frames import Frame
from gpuwatch.records.goals import Goal, Plan
from gpuwatch.records.incidents import Checkpoint, Incident
from gpuwatch.records.memory import MemoryUse
from gpuwatch.records.metrics import Metrics, MetricsRecap
from gpuwatch.records.numerics import Divergence, NonFinite
from gpuwatch.records.profiles import Capture
from gpuwatch.records.structs import RECOUNT, AnyRecord, Progress, Start
from gpuwatch.records.trials import Trial, TrialResumed

NOTHING_YET = Progress(0, "", 0, None, None, {})
_WITH_A_STEP = (Metrics, structs.Scalars, Checkpoint, Incident, NonFinite, Divergence, MemoryUse)
_SITES_OF_AN_ATTEMPT = 1 << 32  # each attempt numbers its lines from 0


class Ending(NamedTuple):
    """Where one rank stood when its attempt was over."""

    attempt: int
    rank: int
    world_size: int
    steps: int
    t_ns: int
    unix_s: float
    error: str | None


class Restart(NamedTuple):
    attempt: int  # the one that ended
    steps: int  # of the whole run by then
    t_ns: int
    error: str | None


def blame_order(ending: Ending) -> tuple[bool, float]:
    """Sorts first the rank that died first. A launcher sends SIGTERM to those that are left."""
    return ending.error == "ended by SIGTERM", ending.unix_s


def _time_between(earlier: Start, later: Start) -> int:
    if earlier.process.boot and earlier.process.boot == later.process.boot:
        return later.monotonic_ns - earlier.monotonic_ns
    return int((later.unix_s - earlier.unix_s) * 1e9)


class Shift(NamedTuple):
    """What a later attempt's records count on from. The wait for it is start-up."""

    t_ns: int
    before: Progress
    sites: int
    queued_ns: int

    def apply(self, record: AnyRecord) -> AnyRecord:
        steps = self.before.steps
        match record:
            case Start():
                return replace(
                    record,
                    unix_s=record.unix_s - self.t_ns / 1e9,
                    monotonic_ns=record.monotonic_ns - self.t_ns,
                )
            case Progress():
                record = self._totals(record)
            case structs.Steps():
                # A recount would drop the steps of earlier attempts too.
                counts = [0 if count == RECOUNT else count for count in record.counts]
                record = replace(record, first_step=record.first_step + steps, counts=counts)
            case _ if isinstance(record, _WITH_A_STEP):
                record = replace(record, step=record.step + steps)
            case structs.Site():
                record = replace(record, id=record.id + self.sites)
            case structs.Lines():
                times = [replace(time, site=time.site + self.sites) for time in record.times]
                record = replace(record, times=times)
            case structs.JobSample():
                read_ns = record.workers_memory_t_ns
                record = replace(
                    record,
                    queued_ns=record.queued_ns and record.queued_ns + self.queued_ns,
                    workers_memory_t_ns=read_ns and read_ns + self.t_ns,
                )
            case Trial():
                record = Trial(
                    record.steps_before + steps,
                    record.samples_before + (self.before.samples or 0),
                    record.earlier_ended_ns + self.t_ns,
                    record.began_ns + self.t_ns,
                )
            case TrialResumed():
                record = TrialResumed(record.steps_before + steps)
            case Goal() if record.last_step is not None:
                record = replace(record, last_step=record.last_step + steps)
            case Plan():
                record = replace(
                    record,
                    last_step=record.last_step and record.last_step + steps,
                    epoch_last_step=record.epoch_last_step and record.epoch_last_step + steps,
                )
            case Capture() if record.first_step is not None:
                record = replace(record, first_step=record.first_step + steps)
        stamps = [name for name in ("t_ns", "start_ns") if hasattr(record, name)]
        later = {name: getattr(record, name) + self.t_ns for name in stamps}
        return cast(AnyRecord, replace(cast(Any, record), **later))

    def _totals(self, now: Progress) -> Progress:
        before = self.before

        def total(earlier: int | None, later: int | None) -> int | None:
            if not before.steps or not now.steps:
                return earlier if before.steps else later
            return None if earlier is None or later is None else earlier + later

        time_ns = dict(before.time_ns)
        for phase, spent in (("startup", self.t_ns - before.t_ns), *now.time_ns.items()):
            time_ns[phase] = time_ns.get(phase, 0) + spent
        exposed_ns = None if now.exposed_ns is None and now.steps else before.exposed_ns
        if now.exposed_ns is not None:
            exposed_ns = dict(Counter(before.exposed_ns or {}) + Counter(now.exposed_ns))
        return replace(
            now,
            exposed_ns=exposed_ns,
            steps=before.steps + now.steps,
            samples=total(before.samples, now.samples),
            tokens=total(before.tokens, now.tokens),
            time_ns=time_ns,
            worker_start_ns=before.worker_start_ns + now.worker_start_ns,
        )


class RankStream:
    """Yields each of a rank's records once, however often and by whatever way its frames come.

    `job` holds the streams of all the job's ranks, since a restart counts on from them all. A
    stream with no job, which is given one attempt's frames, yields the records as they are.
    """

    def __init__(self, job: "JobStreams | None" = None) -> None:
        self.start: Start | None = None
        self.latest = NOTHING_YET
        self.last_tick = self.missed_ticks = self.restarts = 0
        self._job = job or JobStreams()
        self._as_recorded: Start | None = None
        self._shift: Shift | None = None
        self._queued_ns = 0

    def records(self, frame: Frame) -> Iterator[AnyRecord]:
        if frame.first <= 1:  # it may begin another attempt, whose ticks count from 1 again
            starts = [record for record in frame.records if isinstance(record, Start)]
            if starts:
                yield from self._introduce(max(starts, key=lambda start: start.revision))
        if 0 < frame.last <= self.last_tick:
            return
        overlaps = 0 < frame.first <= self.last_tick  # a thinned frame, part of which we have seen
        self.missed_ticks += max(0, frame.first - self.last_tick - 1)
        self.last_tick = max(self.last_tick, frame.last)
        for record in frame.records:
            if overlaps and type(record) is Metrics:
                record = MetricsRecap(record.t_ns, record.step, record.series)
            if type(record) is Start:
                yield from self._introduce(record)
            elif not (overlaps and isinstance(record, (structs.Steps, structs.Lines))):
                joined = self._shift.apply(record) if self._shift else record
                if type(joined) is Progress and joined.t_ns >= self.latest.t_ns:
                    self.latest = joined
                elif type(joined) is structs.JobSample:
                    self._queued_ns = joined.queued_ns or 0
                yield joined

    def _introduce(self, start: Start) -> Iterator[AnyRecord]:
        """Yields the record if it is news: a later revision, or a later attempt."""
        known = self._as_recorded
        if known is not None:
            is_same = (start.process, start.monotonic_ns) == (known.process, known.monotonic_ns)
            if start.revision <= known.revision if is_same else start.attempt <= known.attempt:
                return
        if start.attempt and (known is None or start.monotonic_ns != known.monotonic_ns):
            self._resume(start)
        self._as_recorded = start
        self.start = cast(Start, self._shift.apply(start)) if self._shift else start
        yield self.start

    def _resume(self, start: Start) -> None:
        before, steps, self.last_tick = self.latest, self._job.steps_before(start.attempt), 0
        if self.start is not None:
            self.restarts += 1
        # A rank that was stopped has lost its last half second, and its peers have not.
        if self.start is not None and self.start.attempt == start.attempt - 1 and before.steps:
            before = replace(before, steps=max(steps, before.steps))
        if (origin := self.start or self._job.origin()) is not None:
            t_ns = max(before.t_ns, _time_between(origin, start))
            self._shift = Shift(t_ns, before, start.attempt * _SITES_OF_AN_ATTEMPT, self._queued_ns)


class JobStreams:
    """The streams of a job's ranks, and where the job stood at each restart."""

    def __init__(self) -> None:
        self.by_rank: defaultdict[int, RankStream] = defaultdict(lambda: RankStream(self))
        self._steps_before: dict[int, int] = {}

    def origin(self) -> Start | None:
        """Returns the start of the lowest rank that has been heard from."""
        streams = (self.by_rank[rank] for rank in sorted(self.by_rank))
        return next((s.start for s in streams if s.start and s.latest is not NOTHING_YET), None)

    def steps_before(self, attempt: int) -> int:
        """Returns the job's steps as they stood when the first rank began that attempt."""
        if not self._steps_before.get(attempt):
            earlier = (s for s in self.by_rank.values() if s.start and s.start.attempt < attempt)
            self._steps_before[attempt] = max((s.latest.steps for s in earlier), default=0)
        return self._steps_before[attempt]
