"""A run: the processes of one job, and the figures that speak for them all."""

import statistics
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Final, NamedTuple

from gpuwatch.records.counting import Counting
from gpuwatch.records.structs import Progress, RunState
from gpuwatch_tui.model.attempts import Ending, JobStreams, Restart, blame_order
from gpuwatch_tui.model.metrics import Metric, of_ranks
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.profiles import Profile
from gpuwatch_tui.model.sharing import Sharing, sharing
from gpuwatch_tui.model.steps import StepTimes
from gpuwatch_tui.model.updates import Damaged, Loaded, RankLeft, RankNews, Update

_PACE_NS: Final = 10_000_000_000
_MANY_RANKS: Final = 64
_PACE_KEPT_NS: Final = 2_000_000_000
_PACE_STEPS: Final = 5
_MOST_STEPS_SORTED: Final = 4096
_STALE_S: Final = 3.0


class Pace(NamedTuple):
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    steps_per_s: float | None = None
    inferred: tuple[str, ...] = ()  # as `Run.inferred` gives it


class Run:
    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self.damaged_frames = 0
        self.loaded = 1.0  # the share of its history that is in; less while that fills in
        self.processes: dict[int, Process] = {}
        self._heard: list[Process] | None = None  # these are worked out again when a rank joins
        self._ranks: list[Process] = []
        self._world_size = 0
        self._kept_paces: dict[bool, tuple[int, Pace]] = {}  # by whether it is of the present
        self._kept_sharing: tuple[list[Counting], Sharing] = [], sharing([])
        self._streams = JobStreams()

    def process(self, rank: int) -> Process:
        if rank not in self.processes:
            self.processes[rank] = Process(rank, self._streams.by_rank[rank])
        return self.processes[rank]

    def apply(self, update: "Update | Run") -> None:
        """Changes the run. Another `Run` is this one read in more detail, and replaces it."""
        match update:
            case RankNews():
                process = self.process(update.rank)
                start, was_heard = process.start, bool(process.progress.items)
                process.apply(update.news)
                if process.start is not start and process.start is not None:
                    self.id, self._heard = process.start.run_id, None
                elif not was_heard:
                    self._heard = None
            case RankLeft(rank):
                self.processes.pop(rank, None)
                self._streams.by_rank.pop(rank, None)
                self._heard = None
            case Damaged(frames):
                self.damaged_frames = frames
            case Loaded(share):
                self.loaded = share
            case Run():
                self.processes, self._streams = update.processes, update._streams
                self.damaged_frames, self.loaded, self._heard = update.damaged_frames, 1.0, None

    def _everyone(self) -> list[Process]:
        """Returns the ranks that have been heard from, with those of earlier attempts."""
        heard = self._heard
        if heard is None:
            found = sorted(self.processes.items())
            starts = [(p, p.start) for _, p in found if p.start and p.progress.latest]
            attempt = max((start.attempt for _, start in starts), default=0)
            current = [(p, start) for p, start in starts if start.attempt == attempt]
            self._ranks = [p for p, _ in current]
            self._world_size = max((start.world_size for _, start in current), default=0)
            heard = self._heard = [p for p, _ in starts]
        return heard

    @property
    def ranks(self) -> list[Process]:
        """The ranks that have been heard from, since the last restart if there was one."""
        self._everyone()
        return self._ranks

    @property
    def attempt(self) -> int:
        return self.lead.start.attempt if self.ranks and self.lead.start else 0

    @property
    def endings(self) -> list[Ending]:
        """The end of every attempt of every rank, as if the present ones ended now."""
        return [e for p in self._everyone() for e in (*p.endings, p.ending(is_over=True))]

    @property
    def restarts(self) -> list[Restart]:
        """Each earlier attempt that is on record, and why it ended."""
        attempts: dict[int, list[Ending]] = {}
        for ending in self.endings if self.attempt else ():
            attempts.setdefault(ending.attempt, []).append(ending)
        restarts = []
        for attempt, endings in sorted(attempts.items())[:-1]:
            first = min((e for e in endings if e.error), key=blame_order, default=None)
            error = first and _of_rank(first.rank, first.error, first.world_size)
            steps, t_ns = max(e.steps for e in endings), max(e.t_ns for e in endings)
            restarts.append(Restart(attempt, steps, t_ns, error))
        return restarts

    @property
    def lead(self) -> Process:
        """The rank whose step times stand for the job's."""
        return self.ranks[0]

    @property
    def is_sampled(self) -> bool:
        """Parts of the lead's journal were passed over, so percentiles and events are partial."""
        return self.lead.steps.unread_until_ns > 0

    @property
    def has_unread_parts(self) -> bool:
        """Whether parts of any rank's journal were passed over."""
        return any(process.steps.unread_until_ns for process in self.ranks)

    @property
    def has_rough_step_times(self) -> bool:
        """Its percentiles are estimates, and its slowest step is a lower bound."""
        return self.is_sampled or self.lead.steps.has_groups

    @property
    def has_many_ranks(self) -> bool:
        """Whether reading them all would hold up a key."""
        return len(self.ranks) > _MANY_RANKS

    @property
    def name(self) -> str:
        return self.lead.progress.items[-1].name

    @property
    def started_unix_s(self) -> float:
        return min(process.start.unix_s for process in self._everyone() if process.start)

    @property
    def world_size(self) -> int:
        self._everyone()
        return self._world_size

    @property
    def t_ns(self) -> int:
        return self.lead.t_ns

    @property
    def state(self) -> RunState:
        left_behind = self._left_behind()
        is_running = any(not p.is_over and p not in left_behind for p in self.ranks)
        return "running" if is_running or self.awaits_restart else self.culprit.state

    def _left_behind(self) -> set[Process]:
        """Returns the copies that are silent, though every rank that we can see has ended."""
        if not all(p.is_over or p.liveness.is_copy for p in self.ranks):
            return set()
        return {p for p in self.ranks if not p.is_over and p.overdue_s > _STALE_S}

    @property
    def awaits_restart(self) -> bool:
        return any(p.liveness.awaits_restart and p.error for p in self.ranks)

    @property
    def stale(self) -> list[Process]:
        """Ranks on other machines that have fallen silent, and may only be cut off."""
        unseen = (p for p in self.ranks if p.liveness.status == "unknown" and not p.is_over)
        left_behind = self._left_behind()
        return [p for p in unseen if p.overdue_s > _STALE_S and p not in left_behind]

    @property
    def cut_short(self) -> list[Process]:
        """The ranks whose copies stop where the last viewer left, and not where they ended."""
        left_behind = self._left_behind()
        copies = [p for p in self.ranks if p.liveness.is_copy and p.end is None]
        copies = [p for p in copies if p.is_over or p in left_behind]
        if not copies or self.lead.state == "finished":
            return copies
        steps, step_s = self.steps(), (self.lead.steps.usual_ns or 0) / 1e9
        return [p for p in copies if (steps - p.ending().steps - 1) * step_s > _STALE_S]

    @property
    def culprit(self) -> Process:
        """The rank that died first, if any has."""
        unknown = set(self.cut_short)
        failed = (p for p in self.ranks if p.error and p not in unknown)
        return min(failed, key=lambda process: blame_order(process.ending()), default=self.lead)

    @property
    def error(self) -> str | None:
        culprit = self.culprit
        return _of_rank(culprit.rank, culprit.error, self.world_size)

    def _progress(self, t_ns: int | None, unit: str | None = None) -> list[Progress]:
        everyone = self._everyone() if unit is None else self.counted(unit, self._everyone())
        found = (p.progress.latest if t_ns is None else p.progress.at(t_ns) for p in everyone)
        return [progress for progress in found if progress is not None]

    def steps(self, t_ns: int | None = None) -> int:
        return max((progress.steps for progress in self._progress(t_ns)), default=0)

    def samples(self, t_ns: int | None = None) -> int | None:
        if self.sharing().is_unknown:
            return None
        return _total([progress.samples for progress in self._progress(t_ns, "samples")])

    def tokens(self, t_ns: int | None = None) -> int | None:
        if self.sharing().is_unknown:
            return None
        return _total([progress.tokens for progress in self._progress(t_ns, "tokens")])

    def sharing(self) -> Sharing:
        """Tells which of `ranks` work on the same batches."""
        countings = [process.progress.items[-1].counting for process in self.ranks]
        if countings != self._kept_sharing[0]:
            self._kept_sharing = countings, sharing(countings)
        return self._kept_sharing[1]

    def counted(self, unit: str, among: Iterable[Process] | None = None) -> list[Process]:
        """Returns the ranks whose samples or tokens add up: one of those that share a batch."""
        found, ranks = self.sharing(), self.ranks
        places = found.tokens_of if unit == "tokens" else found.samples_of
        left_out = set() if len(places) == len(ranks) else set(ranks) - {ranks[i] for i in places}
        return [process for process in among or ranks if process not in left_out]

    def inferred(self) -> tuple[str, ...]:
        """Names those of "samples" and "tokens" that were taken from the calls of a model."""
        if self.sharing().is_unknown:
            return ()
        countings = self._kept_sharing[0]
        marked = {
            "samples": any(each.samples_inferred for each in countings) and self.samples(),
            "tokens": any(each.tokens_inferred for each in countings) and self.tokens(),
        }
        return tuple(unit for unit, is_marked in marked.items() if is_marked)

    def metrics(self) -> dict[str, Metric]:
        """Returns the job's metrics by name. Each has its `last`, `min` and `max`."""
        return of_ranks(process.metrics for process in self.ranks)

    def profiles(self) -> list[Profile]:
        """Returns every rank's profiles, oldest first."""
        found = [profile for process in self.ranks for profile in process.profiles()]
        return sorted(found, key=lambda profile: (profile.first_step or 0, -(profile.rank or 0)))

    def step_times(self) -> StepTimes | None:
        return self.lead.steps.times()

    def pace(self, t_ns: int | None = None) -> Pace:
        """Returns the rates over the whole run, or over the ten seconds before `t_ns`."""
        if t_ns is None or not self.has_many_ranks:
            return self._pace(t_ns)
        for kept_ns, kept in sorted(self._kept_paces.values(), key=itemgetter(0), reverse=True):
            if 0 <= t_ns - kept_ns < _PACE_KEPT_NS:
                return kept
        return self.keep_pace(t_ns, is_present=t_ns >= self.t_ns)

    def keep_pace(
        self, t_ns: int, is_present: bool, give_way: Callable[[], None] = lambda: None
    ) -> Pace:
        """Works it out ahead of a frame, which cannot wait for a thousand ranks' steps."""
        pace = self._pace(t_ns, give_way)
        self._kept_paces = self._kept_paces | {is_present: (t_ns, pace)}
        return pace

    def _pace(self, t_ns: int | None, give_way: Callable[[], None] = lambda: None) -> Pace:
        paces = {}
        for process in self.ranks:
            give_way()
            paces[process] = pace_of(process, t_ns)
        samples = [paces[process].samples_per_s for process in self.counted("samples")]
        tokens = [paces[process].tokens_per_s for process in self.counted("tokens")]
        if t_ns is None and self.attempt and (spent_ns := self.lead.steps.whole.duration_ns):
            # Ranks may have come and gone, so their own rates do not add up to the job's.
            everyone, seconds = self._everyone(), spent_ns / 1e9
            samples = [p.steps.whole.samples / seconds for p in self.counted("samples", everyone)]
            tokens = [p.steps.whole.tokens / seconds for p in self.counted("tokens", everyone)]
        return Pace(
            None
            if None in samples or self.samples(t_ns) is None
            else sum(filter(None, samples), 0.0),
            None if None in tokens or self.tokens(t_ns) is None else sum(filter(None, tokens), 0.0),
            paces[self.lead].steps_per_s,
            self.inferred(),
        )

    def recent_step_s(self, start_ns: int, end_ns: int) -> tuple[float, float | None] | None:
        """The median step, and the 99th percentile where single steps are still at hand."""
        stretches = self.lead.steps.stretches.between(start_ns, end_ns)[-_MOST_STEPS_SORTED:]
        if not stretches:
            return None
        times = sorted(stretch.duration_ns / stretch.steps / 1e9 for stretch in stretches)
        single = all(stretch.steps == 1 for stretch in stretches)
        return statistics.median_low(times), times[int(len(times) * 0.99)] if single else None


def _of_rank(rank: int, error: str | None, world_size: int) -> str | None:
    return f"Rank {rank}: {error}" if error and world_size > 1 else error


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts or not counts else sum(filter(None, counts))


def pace_of(process: Process, t_ns: int | None) -> Pace:
    history = process.steps
    stretches, overrun_ns = [history.whole], 0.0
    if t_ns is not None:
        span_ns = max(_PACE_NS, int(_PACE_STEPS * (history.usual_ns or 0)))
        last = history.stretches.at(t_ns)
        if last is None:
            return Pace()
        stretches = history.stretches.between(t_ns - span_ns, t_ns)
        since_ns = max(last.t_ns, history.events.profiled_until_ns)
        # Whole steps only, so the figure is steady; but a step that runs late pulls it down.
        overrun_ns = max(0.0, min(t_ns, process.t_ns) - since_ns - 2 * (history.usual_ns or 0))
    duration_ns = samples = tokens = steps = 0
    for stretch in stretches:
        duration_ns += stretch.duration_ns
        samples += stretch.samples
        tokens += stretch.tokens
        steps += stretch.steps
    seconds = (duration_ns + overrun_ns) / 1e9
    return Pace(samples / seconds, tokens / seconds, steps / seconds) if seconds else Pace()
