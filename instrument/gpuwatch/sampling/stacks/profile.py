"""Adds up the stack samples of the training thread and its workers, by line and phase."""

import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from itertools import islice
from typing import Final, NamedTuple

from gpuwatch.records.structs import AnyRecord, Lines, Site, SiteTime, Stack, Stacks
from gpuwatch.sampling.host.processes import child_pids
from gpuwatch.sampling.stacks import switching
from gpuwatch.sampling.stacks.autograd import TrainingStack
from gpuwatch.sampling.stacks.capture import RawStack, stack_of
from gpuwatch.sampling.stacks.environments import Environments, RolloutPart
from gpuwatch.sampling.stacks.feeding import Relation, relation
from gpuwatch.sampling.stacks.sampler import USUAL_TOLERANCE, Sample, StackSampler
from gpuwatch.sampling.stacks.sites import (
    Located,
    backward_call,
    locate,
    locate_line,
    places,
    without_ours,
)
from gpuwatch.sampling.stacks.workers import WorkerReport, inside_fetch
from gpuwatch.threads import Flag, listed
from gpuwatch.timeline.bookmarks import Bookmark
from gpuwatch.timeline.detector import Detector
from gpuwatch.timeline.device_clock import DeviceClock
from gpuwatch.timeline.fetch_estimate import FetchEstimate
from gpuwatch.timeline.ledger import (
    DATA,
    EVAL,
    FIRST_NAMED,
    FORWARD,
    GAP,
    GC,
    OTHER,
    ROLLOUT,
    STARTUP,
    TRANSFER,
    WAITING_SLOTS,
    WORKER_START,
)
from gpuwatch.timeline.record_builder import RecordBuilder
from gpuwatch.timeline.states import Life

# Faster at first, so that a run of a few seconds has enough samples too.
_EARLY_PERIOD_S: Final = 1 / 30
_EARLY_SAMPLES: Final = 120
_PERIOD_S: Final = 1 / 10
_STARTUP_PERIOD_S: Final = 0.1
_MAX_SITES: Final = 4096
_MAX_SITES_IN_DETAIL: Final = 3072  # The rest are kept for lines, without their library's calls.
_MOST_MODEL_CALLS: Final = 4
# A sample is held back for this long at most, while the phase of its time is in doubt.
_LONGEST_DOUBT_NS: Final = 2_000_000_000
_WORKER_SILENCE_S: Final = 3.0
_MAX_THREADS: Final = 64
# A late sample sees the queue as the next launch has left it, so on a device none may be late.
_TOLERANCE_ON_A_DEVICE: Final = 0.0


class _Amounts(NamedTuple):
    """As in `SiteTime`."""

    samples: int = 0
    time_ns: int = 0
    off_cpu_ns: int = 0
    exposed_samples: int = 0
    exposed_ns: int = 0


class _Moment(NamedTuple):
    """Where and when a sample fell."""

    located: Located
    phase: int  # the likeliest at the time
    steps: int
    t_ns: int
    bookmark: Bookmark | None = None  # It leads to the phase in which the time has ended up.
    in_worker: bool = False


class LineProfile:
    def __init__(self, detector: Detector, builder: RecordBuilder) -> None:
        self._detector = detector
        self._builder = builder
        self._samples: deque[tuple[_Moment, _Amounts]] = deque(maxlen=2048)
        self._copies: deque[tuple[RawStack, int]] = deque(maxlen=2048)
        self._sites: dict[Located, int] = {}
        self._new_sites: list[Site] = []
        self._times: dict[tuple[int, str, bool], list[int]] = {}
        self._steps: dict[tuple[int, str, bool], tuple[int, int]] = {}  # the first and the last
        self._workers: dict[int, tuple[float, WorkerReport]] = {}
        self._workers_queued_ns = 0
        self.training_stack = TrainingStack(detector)
        self._environments = Environments(detector.phases)
        self._model_calls: deque[RawStack] = deque(maxlen=_MOST_MODEL_CALLS)

    def note_model_call(self, stack: RawStack) -> None:
        """Takes the stack of a call of the model, by which a loop with no loader is read."""
        if (stack := without_ours(stack)) not in self._model_calls:
            self._model_calls.append(stack)

    def sample_until(self, stopped: Flag) -> None:
        """Takes samples, on the sampling thread."""
        detector = self._detector
        sampler = StackSampler(lambda: detector.thread, self.training_stack.now)
        taken = 0
        try:
            while not stopped.is_set():
                sample = sampler.next(*self._pace(taken))
                if detector.phases.life is Life.STARTING:
                    self._take_in_startup(sample)
                elif not detector.phases.is_starting and self._take(sampler, sample):
                    taken += 1
        finally:
            switching.restore()

    def _clock(self) -> DeviceClock | None:
        clock = self._detector.phases.clock
        return clock if isinstance(clock, DeviceClock) and not clock.has_failed else None

    def _pace(self, taken: int) -> tuple[float, float | None]:
        """Returns the period, and the share of samples that may come late."""
        if self._detector.phases.is_starting:
            return _STARTUP_PERIOD_S, None
        if (clock := self._clock()) is not None:
            return clock.exposure.period_ns(self._detector.clock_ns()) / 1e9, _TOLERANCE_ON_A_DEVICE
        return _EARLY_PERIOD_S if taken < _EARLY_SAMPLES else _PERIOD_S, USUAL_TOLERANCE

    def _take_in_startup(self, sample: Sample) -> None:
        span = self._detector.phases.span
        if (located := locate_line(sample.stack)) is not None:
            phase = span if span and span >= FIRST_NAMED else STARTUP
            self._samples.append((_Moment(located, phase, 0, 0), _Amounts(1, sample.weight_ns)))

    def _take(self, sampler: StackSampler, sample: Sample) -> bool:
        detector, phases = self._detector, self._detector.phases
        slot, phase = phases.span or detector.position()[0], self._builder.activity()
        steps, bookmark = detector.counter.steps, self._bookmark(slot)
        if (located := sampler.locate(sample.stack)) is None:
            return False
        is_off_cpu = cache(partial(sampler.is_off_cpu, detector.thread_cpu_clock))
        estimate = None
        if self._follows_a_collection(sample) and phase != EVAL and not phases.span:
            phase, bookmark = GC, None
        elif part := self._environments.part_of(sample, slot, self._model_calls):
            if part is RolloutPart.ENVIRONMENT:
                located = located._replace(role="environment")
            if slot == GAP and phases.rollouts.were_seen:
                phase, bookmark = ROLLOUT, None
        elif not phases.sees_fetches and slot in (GAP, FORWARD):
            estimate = phases.fetch_estimates[slot]
            if self._is_fetch(located, sample.stack, slot, is_off_cpu):
                # Between two calls that do not train it will go with them, so its bookmark stays.
                follows_a_call = phases.rollouts.is_under_way or phases.rollouts.waiting
                phase, bookmark = DATA, bookmark if follows_a_call else None
        moment = _Moment(located, phase, steps, detector.now_ns(), bookmark)
        if (clock := self._clock()) is not None:
            clock.sample_queue(sample.weight_ns, phase, partial(self._blame, moment, estimate))
        elif estimate is not None:
            estimate.add(phase == DATA, sample.weight_ns)
        # Torch's own work is not watched, nor a wait for workers, since that would tell nothing.
        may_block = not self._workers if located.role == "fetch" else not located.launches
        off_cpu_ns = sample.weight_ns if may_block and is_off_cpu() else 0
        self._samples.append((moment, _Amounts(1, sample.weight_ns, off_cpu_ns)))
        if phase == DATA and not phases.sees_fetches and not self._workers:
            self._sample_prefetchers(sampler, moment, sample.weight_ns)
        return True

    def _bookmark(self, slot: int) -> Bookmark | None:
        """Returns one where the timeline has yet to name the present time."""
        if slot not in WAITING_SLOTS or self._detector.fast_path.position() is not None:
            return None
        return self._detector.phases.clock.bookmarks.at(slot)

    def _blame(self, moment: _Moment, estimate: FetchEstimate | None, exposed_ns: int) -> None:
        """On the training thread, once the device has shown that it was idle during a sample."""
        self._samples.append((moment, _Amounts(exposed_samples=1, exposed_ns=exposed_ns)))
        if estimate is not None:
            estimate.add(moment.phase == DATA, exposed_ns)

    def _follows_a_collection(self, sample: Sample) -> bool:
        """A collection holds the GIL, so a sample that falls in one is taken just after it."""
        try:
            ended_ns, began_ns = islice(reversed(self._detector.phases.collections), 2)
        except (ValueError, RuntimeError):  # there is none, or the timeline is taking them
            return False
        is_recent = self._detector.clock_ns() - ended_ns < sample.weight_ns / 2
        return is_recent and ended_ns - began_ns > sample.weight_ns / 2

    def _sample_prefetchers(self, sampler: StackSampler, wait: _Moment, weight_ns: int) -> None:
        """A thread that fetches for the training thread counts as a worker."""
        for thread in list(self._detector.fetching):
            if (located := sampler.locate(inside_fetch(stack_of(thread)))) is not None:
                moment = wait._replace(located=located, in_worker=True)
                self._samples.append((moment, _Amounts(1, weight_ns)))

    def _is_fetch(
        self, located: Located, stack: RawStack, slot: int, is_off_cpu: Callable[[], bool]
    ) -> bool:
        """With no loader to time, the fetch is the code whose result the model is given, or a wait
        that comes before each call of the model."""
        if located.role in ("model", "upkeep", "anomaly"):
            return False
        stack = without_ours(stack)
        if not self._model_calls:  # Only its use of torch then tells the model from its input.
            return located.without_torch and relation(stack, backward_call()) is Relation.FEEDS
        relations = {relation(stack, call) for call in list(self._model_calls)}
        if Relation.FEEDS in relations:
            return True
        may_wait = slot == GAP and Relation.ALWAYS_PRECEDES in relations and not located.launches
        return may_wait and is_off_cpu()

    def add_copy(self, stack: RawStack, took_ns: int) -> None:
        """One that the host does not wait for is never sampled, so each names its own line."""
        self._copies.append((stack, took_ns))

    def add_report(self, report: WorkerReport, phase: str | None) -> None:
        """Adds a worker's samples to the phase that its loader serves, or else seems to."""
        self._workers.pop(report.pid, None)
        if not report.leaving:
            self._workers[report.pid] = (time.monotonic(), report)
        phase = phase or ("eval" if self._builder.activity() == EVAL else "data")
        self._workers_queued_ns += report.queued_ns
        for located, *amounts in report.times:
            self._add(located, phase, True, _Amounts(*amounts))

    def _add(
        self,
        located: Located,
        phase: str,
        in_worker: bool,
        amounts: _Amounts,
        steps: int | None = None,
    ) -> None:
        if located not in self._sites and len(self._sites) >= _MAX_SITES_IN_DETAIL:
            located = located._replace(inside=())
        site = self._sites.get(located)
        if site is None:
            if len(self._sites) >= _MAX_SITES:
                return
            site = self._sites[located] = len(self._sites)
            self._new_sites.append(Site(site, *located))
        key = site, phase, in_worker
        totals = self._times.setdefault(key, list(_Amounts()))
        for column, amount in enumerate(amounts):
            totals[column] += amount
        if steps is not None:
            first, last = self._steps.get(key, (steps, steps))
            self._steps[key] = min(first, steps), max(last, steps)

    def _add_samples(self, t_ns: int, names: dict[int, str]) -> None:
        for _ in range(len(self._samples)):
            moment, amounts = self._samples.popleft()
            phase = moment.bookmark.slot_now if moment.bookmark else moment.phase
            if phase in WAITING_SLOTS:
                if t_ns - moment.t_ns < _LONGEST_DOUBT_NS:
                    self._samples.append((moment, amounts))
                    continue
                phase = moment.phase
            elif phase == OTHER and moment.phase == DATA:  # It is the gap's share of fetching.
                phase = DATA
            name = names[DATA if phase == WORKER_START else phase]
            self._add(moment.located, name, moment.in_worker, amounts, moment.steps)

    def records(self, t_ns: int) -> list[AnyRecord]:
        names = self._detector.spans.names()
        self._add_samples(t_ns, names)
        copies = [self._copies.popleft() for _ in range(len(self._copies))]
        lines = {stack: locate(stack) for stack in {stack for stack, _ in copies}}
        for stack, took_ns in copies:
            if (line := lines[stack]) is not None:
                amounts = _Amounts(exposed_samples=1, exposed_ns=took_ns)
                self._add(line, names[TRANSFER], False, amounts)
        if not self._times:
            return []
        times = []
        for key, totals in self._times.items():
            first_step, last_step = self._steps.pop(key, (None, None))
            times.append(SiteTime(*key, *_Amounts(*totals), first_step, last_step))
        records: list[AnyRecord] = [*self._new_sites, Lines(t_ns, times, self._workers_queued_ns)]
        self._new_sites, self._times, self._workers_queued_ns = [], {}, 0
        return records

    def stacks(self, t_ns: int, every_thread: bool = False) -> Stacks:
        training_thread = self._detector.thread
        stacks = [Stack("training thread", places(self.training_stack.now()))]
        now = time.monotonic()
        for pid, (heard, report) in sorted(self._workers.items()):
            # A worker that holds its GIL goes silent, and its last stack is the best there is.
            if now - heard > _WORKER_SILENCE_S and pid not in child_pids():
                del self._workers[pid]
            else:
                owner = f"worker {report.worker} (pid {pid})"
                stacks.append(Stack(owner, report.stack, True, report.fetching_ns))
        others = [
            thread
            for thread in listed()
            if thread.ident != training_thread
            if every_thread or thread.ident in self._detector.fetching
        ]
        for thread in others[:_MAX_THREADS]:
            stack = stack_of(thread.ident or 0)
            stacks.append(Stack(f"thread {thread.name!a}", places(stack)))
        return Stacks(t_ns, stacks)
