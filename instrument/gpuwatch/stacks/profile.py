"""Adds up the stack samples of the training thread and its workers, by line and phase."""

import threading
import time
from collections import deque
from itertools import islice
from typing import Final

from gpuwatch.hardware.processes import child_pids
from gpuwatch.records.structs import AnyRecord, Lines, Site, SiteTime, Stack, Stacks
from gpuwatch.stacks import switching
from gpuwatch.stacks.capture import RawStack, stack_of
from gpuwatch.stacks.sampling import Sample, StackSampler, is_off_cpu
from gpuwatch.stacks.sites import Located, comes_before, places
from gpuwatch.stacks.workers import WorkerReport, inside_fetch
from gpuwatch.timeline.detector import Detector
from gpuwatch.timeline.ledger import DATA, EVAL, FORWARD, GAP, GC
from gpuwatch.timeline.tally import Tally

# Faster at first, so that a run of a few seconds has enough samples too.
_EARLY_PERIOD_S: Final = 1 / 30
_EARLY_SAMPLES: Final = 120
_PERIOD_S: Final = 1 / 10
_STARTUP_PERIOD_S: Final = 0.1
_MAX_SITES: Final = 4096
_WORKER_SILENCE_S: Final = 3.0
_MAX_THREADS: Final = 64


class LineProfile:
    def __init__(self, detector: Detector, tally: Tally) -> None:
        self._detector = detector
        self._tally = tally
        self._samples: deque[tuple[Located, int, bool, int, bool]] = deque(maxlen=1024)
        self._sites: dict[Located, int] = {}
        self._new_sites: list[Site] = []
        self._times: dict[tuple[int, str, bool], list[int]] = {}
        self._workers: dict[int, tuple[float, WorkerReport]] = {}
        self._workers_queued_ns = 0
        self.forward_call: RawStack = ()  # the forward probe sets it, in a loop with no loader

    def sample_until(self, stopped: threading.Event) -> None:
        """The sampling thread's work."""
        detector, phases = self._detector, self._detector.phases
        sampler = StackSampler(lambda: detector.thread)
        taken = 0
        try:
            while not stopped.is_set():
                period_s = _EARLY_PERIOD_S if taken < _EARLY_SAMPLES else _PERIOD_S
                sample = sampler.next(
                    _STARTUP_PERIOD_S if phases.starting else period_s, not phases.starting
                )
                slot, phase = phases.span or phases.slot, self._tally.activity()
                if phases.starting or (located := sampler.locate(sample.stack)) is None:
                    continue
                taken += 1
                if self._follows_a_collection(sample) and phase != EVAL and not phases.span:
                    phase = GC
                elif not phases.fed and slot in (GAP, FORWARD):
                    phase = self._vote(located, sample, slot) or phase
                is_loading = phase == DATA and not self._workers and phases.fed
                off_cpu = is_loading and is_off_cpu(detector.thread_cpu_clock)
                self._samples.append((located, phase, False, sample.weight_ns, off_cpu))
                if phase == DATA and not phases.fed and not self._workers:
                    self._sample_prefetchers(sampler, sample.weight_ns)
        finally:
            switching.restore()

    def _follows_a_collection(self, sample: Sample) -> bool:
        """A collection holds the GIL, so a sample that falls in one is taken just after it."""
        try:
            ended_ns, began_ns = islice(reversed(self._detector.phases.collections), 2)
        except (ValueError, RuntimeError):  # there is none, or the timeline is taking them
            return False
        is_recent = self._detector.clock_ns() - ended_ns < sample.weight_ns / 2
        return is_recent and ended_ns - began_ns > sample.weight_ns / 2

    def _sample_prefetchers(self, sampler: StackSampler, weight_ns: int) -> None:
        """A thread that fetches for the training thread counts as a worker."""
        for thread in list(self._detector.fetching):
            if (located := sampler.locate(inside_fetch(stack_of(thread)))) is not None:
                self._samples.append((located, DATA, True, weight_ns, False))

    def _vote(self, located: Located, sample: Sample, slot: int) -> int | None:
        """With no loader to time, the fetch is what is named like one, or else whatever the loop
        does above its call of the model."""
        phases = self._detector.phases
        is_fetch = located.role == "fetch"
        if slot == FORWARD:
            phases.forward_votes.add(is_fetch, sample.weight_ns)
        else:
            waits = located.role == "logging" and (located.call or "").endswith("sleep")
            if not located.role or waits:
                is_fetch = comes_before(sample.stack, self.forward_call)
            phases.gap_votes.add(is_fetch, sample.weight_ns)
        if is_fetch:
            return DATA
        return None if phases.saw_model else FORWARD

    def add_report(self, report: WorkerReport) -> None:
        self._workers.pop(report.pid, None)
        if not report.leaving:
            self._workers[report.pid] = (time.monotonic(), report)
        phase = "eval" if self._tally.activity() == EVAL else "data"
        self._workers_queued_ns += report.queued_ns
        for place, call, role, *amounts in report.times:
            self._add(Located(place, call, role), phase, True, amounts)

    def _add(self, located: Located, phase: str, in_worker: bool, amounts: list[int]) -> None:
        site = self._sites.get(located)
        if site is None:
            if len(self._sites) >= _MAX_SITES:
                return
            site = self._sites[located] = len(self._sites)
            self._new_sites.append(Site(site, *located))
        totals = self._times.setdefault((site, phase, in_worker), [0, 0, 0])
        for column, amount in enumerate(amounts):
            totals[column] += amount

    def records(self, t_ns: int) -> list[AnyRecord]:
        names = {slot: name for name, slot in list(self._detector.slots.items())}
        for _ in range(len(self._samples)):
            located, phase, in_worker, weight_ns, off_cpu = self._samples.popleft()
            self._add(located, names[phase], in_worker, [1, weight_ns, weight_ns * off_cpu])
        if not self._times:
            return []
        times = [SiteTime(*key, *totals) for key, totals in self._times.items()]
        records: list[AnyRecord] = [*self._new_sites, Lines(t_ns, times, self._workers_queued_ns)]
        self._new_sites, self._times, self._workers_queued_ns = [], {}, 0
        return records

    def stacks(self, t_ns: int, every_thread: bool = False) -> Stacks:
        training_thread = self._detector.thread
        stacks = [Stack("training thread", places(stack_of(training_thread)))]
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
            for thread in threading.enumerate()
            if thread.ident != training_thread and not thread.name.startswith("gpuwatch")
            if every_thread or thread.ident in self._detector.fetching
        ]
        for thread in others[:_MAX_THREADS]:
            stack = stack_of(thread.ident or 0)
            stacks.append(Stack(f"thread {thread.name!a}", places(stack)))
        return Stacks(t_ns, stacks)
