"""Splits the time around one loader into the parts that its settings would move."""

from dataclasses import dataclass
from functools import cached_property
from typing import Final

from gpuwatch.records.loading import BatchContents, LoaderUse
from gpuwatch.records.phases import PAUSES
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.rule import Case
from gpuwatch_tui.model.loading import awaited_loader, waited_s
from gpuwatch_tui.model.series import mean_over_time
from gpuwatch_tui.model.sites import SiteTotal, seconds_in, shared_out

# benchmarks/workers.py measures these costs of taking a batch over from a worker.
_BATCH_S: Final = 0.1e-3
_TENSOR_S: Final = 0.5e-3
_OBJECT_S: Final = 0.2e-6
BYTE_S: Final = 0.4e-9
_SHARING_A_BYTE_S: Final = 1.4e-9  # The worker fills fresh shared memory.
_USUAL_BATCH: Final = BatchContents(tensors=2, objects=1, size_bytes=0)
# The receiver also waits for the worker's half of each exchange.
_WAIT_OVER_RECEIVERS_CPU: Final = 2
_NEARLY_ALL: Final = 0.99
_SATURATED: Final = 0.75  # Workers that load for this share of the time set the pace.
# A disk that takes 15 ms over each page still reads this much in a second of waiting.
_SLOWEST_STORAGE_BYTES_PER_S: Final = 256 << 10


@dataclass(frozen=True)
class Feed:
    """One loader and the loop that it feeds, which trains or validates. Times are window totals."""

    case: Case
    use: LoaderUse

    @classmethod
    def of(cls, case: Case, phase: str) -> "Feed | None":
        use = awaited_loader(case.window, phase)
        return None if use is None else cls(case, use)

    @property
    def workers(self) -> int:
        return self.use.num_workers

    @property
    def batches(self) -> int:
        return self.use.counts.batches

    @property
    def is_for_training(self) -> bool:
        return self.use.phase == "data"

    @property
    def passes(self) -> int:
        """The passes that began in the window. The first one for training begins in start-up."""
        begins_in_startup = self.is_for_training and self.case.window.first.steps == 0
        passes = self.use.counts.passes
        return min(self.batches, max(0, passes - 1) if begins_in_startup else passes)

    @property
    def is_made_anew(self) -> bool:
        """Whether most passes have a DataLoader of their own, so that none can keep workers."""
        return self.use.counts.new_loaders > max(1, self.use.counts.passes / 2)

    @property
    def restarts_for_each_batch(self) -> bool:
        counts = self.use.counts
        is_left_early = counts.finished_passes < counts.passes / 2
        return self.passes > 1 and is_left_early and self.batches <= 2 * counts.passes

    @cached_property
    def wait_s(self) -> float:
        lost_s = self.case.lost_s(self.use.phase)
        return lost_s if self.is_for_training else min(lost_s, waited_s(self.use.counts))

    @cached_property
    def crowded_out_s(self) -> float:
        """How long training waited for a CPU that only its own workers can have held."""
        case, window = self.case, self.case.window
        is_computing = self.workers and self.computing_s > self.blocked_s
        if not is_computing or not self.is_for_training:
            return 0.0
        if case.is_confined or window.last.device_timed:
            return 0.0
        return min(window.queued_s, 0.5 * (window.seconds - window.time_s["data"]))

    @cached_property
    def working_s(self) -> float:
        """The loop's own time, behind which workers can load. They soon stop during a pause."""
        window = self.case.window
        if not self.is_for_training:
            return window.time_s[self.use.phase] - self.wait_s
        paused_s = sum(window.time_s[pause] for pause in PAUSES)
        return max(0.0, window.seconds - paused_s - self.wait_s - self.crowded_out_s)

    @property
    def seconds(self) -> float:
        return self.working_s + self.wait_s + self.crowded_out_s

    @cached_property
    def own_sites(self) -> list[SiteTotal]:
        """Where the loop's own thread was while it waited."""
        if self.is_for_training:
            return self.case.losing_sites("data")
        totals = self.case.window.sites([self.use.phase])
        return [total for total in totals if total.site.role in ("fetch", "handover")]

    @property
    def dropping_s(self) -> float:
        """The other time on the lines that fetch, which goes on ending and freeing iterators."""
        places, dropping_s = {total.site.place for total in self.own_sites}, 0.0
        for phase in ("other", "forward"):
            totals = shared_out(self.case.losing_sites(phase), self.case.lost_s(phase))
            dropping_s += seconds_in(
                total
                for total in totals
                if total.site.place in places and total.site.role != "model"
            )
        return dropping_s

    @cached_property
    def loading_sites(self) -> list[SiteTotal]:
        """Where the batches were made: in workers, in a prefetch thread, or in the loop."""
        window = self.case.window
        elsewhere = window.sites([self.use.phase], in_worker=True)
        if self.workers or (elsewhere and self.is_for_training and window.last.data_sampled):
            return elsewhere
        return [total for total in self.own_sites if not total.site.draws_indices]

    @property
    def sampler_sites(self) -> list[SiteTotal]:
        return [total for total in self.own_sites if total.site.draws_indices]

    def _waited_in_s(self, totals: list[SiteTotal]) -> float:
        return self.wait_s * seconds_in(totals) / (seconds_in(self.own_sites) or 1)

    @cached_property
    def sampler_s(self) -> float:
        """The time in drawing indices, which stays in the loop's thread whatever the workers."""
        return self._waited_in_s(self.sampler_sites)

    @cached_property
    def loading_s(self) -> float:
        if self.workers:
            measured_s = self.use.counts.workers_cpu_ns / 1e9
            sampled_s = seconds_in(self.loading_sites)
            return measured_s + self.blocked_s if measured_s else sampled_s
        # A device or a prefetch thread hides a part of the loading, which then is no wait.
        last = self.case.window.last
        may_be_hidden = last.device_timed or last.data_sampled
        whole_s = max(self.wait_s, waited_s(self.use.counts)) if may_be_hidden else self.wait_s
        return whole_s - self.sampler_s

    @cached_property
    def blocked_s(self) -> float:
        """The part of the loading that was neither on a CPU nor waiting for one."""
        window = self.case.window
        if self.workers:
            counts = self.use.counts
            # A sample can catch a worker waiting for the GIL, so its CPU time is a check on them.
            off_cpu_s = min(
                sum(total.off_cpu_s for total in self.loading_sites),
                seconds_in(self.loading_sites) - counts.workers_cpu_ns / 1e9,
            )
            return max(0.0, off_cpu_s - counts.workers_queued_ns / 1e9)
        if (counts := self.use.counts).timed_wait_ns:
            cpu_s = self.loading_s * counts.timed_cpu_ns / counts.timed_wait_ns
            # The waits for a CPU are shared out by where the job used one.
            all_cpu_s = min(
                window.seconds - window.queued_s, (window.job_cores or 1) * window.seconds
            )
            queued_s = window.queued_s * cpu_s / max(cpu_s, all_cpu_s, 1e-9)
            return max(0.0, self.loading_s - cpu_s - queued_s)
        sampled = window.sites([self.use.phase]) if self.is_for_training else self.own_sites
        off_cpu_s = sum(total.off_cpu_s for total in sampled) - window.queued_s
        return self.loading_s * max(0.0, off_cpu_s) / (seconds_in(sampled) or 1)

    @property
    def computing_s(self) -> float:
        return self.loading_s - self.blocked_s

    @cached_property
    def read_bytes_per_s(self) -> float | None:
        """What the job read from storage, if that is enough to explain the blocked time."""
        window = self.case.window
        rate = mean_over_time(window.jobs, lambda sample: sample.read_bytes_per_s) or 0
        is_enough = rate * window.seconds > _SLOWEST_STORAGE_BYTES_PER_S * self.blocked_s
        return rate if self.blocked_s and is_enough else None

    @cached_property
    def handover_s(self) -> float:
        """The loop's time in taking batches over from workers, or what that would be."""
        batch, counts = self.use.batch or _USUAL_BATCH, self.use.counts
        each_s = _BATCH_S + _TENSOR_S * batch.tensors + _OBJECT_S * batch.objects
        expected_s = self.batches * (each_s + BYTE_S * batch.size_bytes)
        if not self.workers:
            return expected_s
        if counts.timed_batches:
            each_s = counts.timed_cpu_ns / counts.timed_batches / 1e9
            expected_s = self.batches * each_s * _WAIT_OVER_RECEIVERS_CPU
        receiving = [total for total in self.own_sites if total.site.role == "handover"]
        sampled_s = self._waited_in_s([t for t in receiving if not t.site.draws_indices])
        # A worker hands a batch over only when it has its GIL, so a busy one draws that out.
        busy_s = self.loading_s + counts.workers_queued_ns / 1e9
        if busy_s >= _SATURATED * self.workers * self.seconds:
            return min(sampled_s, expected_s)
        return sampled_s if self.is_for_training else min(expected_s, self.wait_s)

    @property
    def sending_s(self) -> float:
        """The workers' side of the handover, where that is no part of the measured loading."""
        if self.workers:  # Short-lived workers end before theirs is read.
            return max(self.use.counts.workers_sending_ns / 1e9, self.handover_s / 2)
        size_bytes = self.use.batch.size_bytes if self.use.batch else 0
        return self.handover_s / 2 + self.batches * size_bytes * _SHARING_A_BYTE_S

    @property
    def lost_to_handover_s(self) -> float:
        """The part of the wait that is the handover: the loop's side, and the workers' side too
        where they spend longer on that than on loading."""
        if not self.workers:
            return 0.0
        if self.use.counts.workers_sending_ns / 1e9 > self.loading_s:
            return max(0.0, self.wait_s - self.starting_s - self.sampler_s)
        return self.handover_s

    @property
    def starts(self) -> int:
        """How often the workers were started in the window."""
        if not self.workers:
            return 0
        if self.use.persistent_workers and not self.is_made_anew:
            return 0
        return self.passes

    @cached_property
    def starting_s(self) -> float:
        """The wait at the edges of passes, less what kept workers would need there too."""
        if self.is_for_training:
            edges_s = min(self.wait_s, self.case.window.worker_start_s)
        else:
            edges_s = min(self.wait_s, self.use.counts.edges_ns / 1e9) if self.starts else 0.0
        first_batches_s = self.starts / self.batches * (self.loading_s + self.handover_s)
        return max(0.0, edges_s - first_batches_s - self.sampler_s)

    def evidence(self) -> list[str]:
        use, evidence = self.use, []
        if self.loading_s and self.loading_sites:
            evidence.append(self._what_loading_does())
        if self.blocked_s > self.computing_s and self.read_bytes_per_s:
            evidence.append(f"The job read {units.byte_rate(self.read_bytes_per_s)} from storage.")
        settings = f"batch_size={use.batch_size}, num_workers={use.num_workers}"
        if use.num_workers:
            settings += f", persistent_workers={use.persistent_workers}"
        evidence.append(f"The DataLoader over {use.dataset} has {settings}.")
        if use.batch is not None:
            tensors, size = units.count(use.batch.tensors, "tensor"), use.batch.size_bytes
            evidence.append(f"Its first batch held {units.size(size)}, with {tensors}.")
        if self.passes > 1:
            passes = f"{use.counts.passes:,} passes over the data"
            evidence.append(f"It gave {self.batches:,} batches in {passes}.")
        return evidence

    def _what_loading_does(self) -> str:
        share = self.computing_s / self.loading_s
        if share >= _NEARLY_ALL:
            return "Loading is CPU work: it hardly waits for a disk, the network or a lock."
        waiting = "waiting, as for a disk, the network or a lock"
        if share <= 1 - _NEARLY_ALL:
            return f"Loading hardly uses the CPU: its time is spent {waiting}."
        return f"{units.percent(share)} of the loading is CPU work. The rest is spent {waiting}."
