"""Advice is followed to the letter in a simulated job, and must buy what it promised."""

import re
from dataclasses import dataclass, replace

import pytest
from msgspec.structs import replace as replace_field

from gpuwatch.records.loading import BatchContents, LoaderCounts, LoaderUse, Loading
from gpuwatch.records.structs import Environment, Lines, Place, Site, SiteTime, TorchSettings
from gpuwatch.timeline.batch_accounting import Pass
from gpuwatch_tui.diagnosis.verdict import judge_recent, judge_whole
from gpuwatch_tui.outputs import objects, phrases
from support.loops import MS
from support.recordings import Recording

START_MS = 70  # for each worker
LINE = Place("/code/dataset.py", 41, "decode")


@dataclass(frozen=True)
class Job:
    """A loop and its loader, played batch by batch, with no use of the product's forecast."""

    load_ms: float = 30
    step_ms: float = 10
    workers: int = 0
    persistent: bool = False
    passes: int = 1
    batches: int = 400  # in each pass
    tensors: int = 2
    cores: int = 32
    physical_cores: int | None = None
    worker_cores: int | None = None
    sampler_ms: float = 0  # in each pass
    finishes_passes: bool = True
    made_anew: bool = False
    blocked: bool = False
    read_bytes_per_s: float = 0
    obstacle: str = ""
    forks: bool = True
    is_iterable: bool = False
    has_worker_init: bool = False
    threads: int = 1

    @property
    def handover_ms(self):
        return 0.5 * self.tensors if self.workers else 0

    def starts_workers(self, number):
        return self.workers > 0 and (number == 0 or self.made_anew or not self.persistent)

    def waits_ms(self, number):
        """Yields the wait for each batch of a pass. Each worker is given two batches ahead."""
        if not self.workers:
            yield self.sampler_ms + self.load_ms
            yield from [self.load_ms] * (self.batches - 1)
            return
        load_ms = self.load_ms * max(1, self.workers / (self.worker_cores or self.workers))
        began = self.sampler_ms + (START_MS * self.workers if self.starts_workers(number) else 0)
        now, asked, free = 0, [began] * 2 * self.workers, [began] * self.workers
        for batch in range(self.batches):
            ready = max(asked[batch], free[batch % self.workers]) + load_ms
            free[batch % self.workers] = ready
            wait = max(0, ready - now) + self.handover_ms
            asked.append(now + wait)
            now += wait + self.step_ms
            yield wait

    def seconds(self):
        waits = [wait for number in range(self.passes) for wait in self.waits_ms(number)]
        after_startup = waits[1:] if self.workers else waits
        return (sum(after_startup) + self.step_ms * len(waits)) / 1000

    def following(self, advice):
        count = re.search(r"num_workers from \d+ to (\d+)", advice)
        return replace(
            self,
            workers=int(count[1]) if count else self.workers,
            persistent=self.persistent or "persistent_workers=True" in advice,
            worker_cores=None if "affinity" in advice else self.worker_cores,
        )

    def record(self):
        recording, count = Recording(), self.passes * self.batches
        cpu_ms = 0 if self.blocked else self.load_ms
        busy = count * (cpu_ms + self.step_ms * self.threads) / 1000 / self.seconds()
        recording.host = replace_field(recording.host, cores=self.cores, cores_busy=busy)
        recording.job = replace_field(
            recording.job,
            cores_allowed=self.cores,
            cores_busy=busy,
            physical_cores=self.physical_cores,
            read_bytes_per_s=self.read_bytes_per_s,
        )
        recording.add(TorchSettings(self.threads, False, False))
        waited_ms = 0
        for number in range(self.passes):
            recording.feed = Pass(starts_workers=self.starts_workers(number))
            for wait_ms in self.waits_ms(number):
                recording.step(wait_ms, self.step_ms / 2, self.step_ms / 2, 0)
                waited_ms += wait_ms
        self._add_totals(recording, count, waited_ms)
        recording.beat()
        return recording

    def _add_totals(self, recording, count, waited_ms):
        loading, receiving = int(count * self.load_ms * MS), int(count * self.handover_ms * MS)
        sampler, has_workers = int(self.passes * self.sampler_ms * MS), self.workers > 0
        loop = Place("/code/train.py", 9, "main")
        sites = [
            Site(0, LINE, None, "fetch"),
            Site(1, loop, None, "handover"),
            Site(2, Place("/code/sampler.py", 5, "__iter__"), None, "fetch", draws_indices=True),
            Site(3, loop, None, "fetch"),
        ]
        idle = max(0, int(waited_ms * MS) - receiving - sampler) if has_workers else 0
        times = [
            SiteTime(0, "data", has_workers, 50, loading, loading if self.blocked else 0),
            *(SiteTime(s, "data", False, 50, ns, 0) for s, ns in enumerate((receiving, sampler, idle), 1) if ns),
        ]  # fmt: skip
        counts = LoaderCounts(
            self.passes,
            finished_passes=self.passes if self.finishes_passes else 0,
            new_loaders=self.passes if self.made_anew else 1,
            batches=count,
            timed_batches=count,
            timed_wait_ns=int(waited_ms * MS),
            timed_cpu_ns=receiving // 2 if has_workers or self.blocked else loading + sampler,
            workers_cpu_ns=loading if has_workers and not self.blocked else 0,
        )
        use = LoaderUse(
            *("data", "Photos", self.workers, self.persistent, 8, counts),
            *(BatchContents(self.tensors, 1, 1024), self.obstacle, self.forks, self.worker_cores),
            is_iterable=self.is_iterable,
            has_worker_init=self.has_worker_init,
        )
        now_ns = recording.now_ns
        recording.add(*sites, Lines(now_ns, times), Loading(now_ns, count, [use]))

    def findings(self):
        return judge_whole(self.record().run).findings


@pytest.mark.parametrize(
    ("job", "advice"),
    [
        (Job(), "Raise num_workers from 0 to 4: 31 cores are idle."),
        (Job(workers=1), "Raise num_workers from 1 to 4: 31 cores are idle."),
        (
            Job(blocked=True, cores=2),
            "Raise num_workers from 0 to 4: loading often waits without using the CPU.",
        ),
        (Job(blocked=True, read_bytes_per_s=5e7), "to 4: loading often waits for storage."),
        (Job(is_iterable=True), "to 4, and give the dataset at least 4 shards"),
        (Job(passes=20, batches=30), "with persistent_workers=True"),
        (Job(5, workers=2, passes=20, batches=30), "Set persistent_workers=True"),
        (Job(0.2, workers=2, tensors=20), "Lower num_workers from 2 to 0"),
        (Job(workers=4, worker_cores=1), "Widen the workers' CPU affinity to the job's 32 cores."),
    ],
)
def test_a_setting_buys_what_it_promises_and_is_not_advised_again(job, advice):
    first = job.findings()[0]
    mended = job.following(first.advice)
    assert advice in first.advice and first.is_forecast
    assert first.speedup == pytest.approx(job.seconds() / mended.seconds(), rel=0.1)
    assert all(advice not in finding.advice for finding in mended.findings())


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (Job(obstacle="unsharded"), "Workers could repeat your data: this Iterable"),
        (Job(workers=1, obstacle="unsharded"), "Workers could repeat your data: this Iterable"),
        (Job(obstacle="device"), "the batches are made on a GPU"),
        (Job(cores=1), "no core is idle"),
        (Job(cores=8, threads=8), "no core is idle"),
        (Job(tensors=200), "Make dataset.py:41 cheaper"),
        (Job(passes=100, batches=4, made_anew=True), "Make dataset.py:41 cheaper"),
        (Job(passes=10, batches=40, made_anew=True, forks=False), "Make dataset.py:41 cheaper"),
        (Job(1, passes=10, batches=40, sampler_ms=500), "Workers cannot help: it runs in the main"),
    ],
)
def test_workers_are_not_advised_where_they_would_harm(job, words):
    first = job.findings()[0]
    assert words in first.advice and not first.is_forecast
    assert "Raise num_workers" not in " ".join([first.advice, *first.evidence])


def test_a_second_hyperthread_is_not_a_second_core():
    def gain(**machine):
        first = Job(10, **machine).findings()[0]
        other = re.search(r"about ([\d.]+)× faster: Raise", " ".join(first.evidence))
        return first.speedup if first.is_forecast else float(other[1])

    assert gain(cores=2, physical_cores=1) < 1.25 < 1.7 < gain(cores=8, physical_cores=4)


def test_a_new_pass_for_each_batch_is_the_fault_and_not_the_lack_of_workers():
    (finding,) = Job(1, passes=300, batches=1, sampler_ms=11, finishes_passes=False).findings()
    assert finding.advice.startswith("Call iter() on the loader once")
    assert finding.speedup == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loader_that_is_made_anew_cannot_keep_its_workers(persistent):
    job = Job(9, workers=2, persistent=persistent, passes=20, batches=30, made_anew=True)
    first = job.findings()[0]
    assert first.advice.startswith("Make the DataLoader once")
    assert ("persistent_workers" in first.advice) is not persistent


def test_a_cheaper_line_promises_its_own_share_and_gives_the_ceiling_apart():
    job = Recording()
    job.host = replace_field(job.host, cores_busy=16)
    job.loader(workers=0)
    job.train(10, lambda _: (job.sampled("data", 6), job.sampled("data", 3, line=50)), data=9)
    (finding,) = judge_whole(job.run).findings
    assert phrases.advice(finding).endswith(
        "Up to 1.50× faster (2.0× if this cost were gone entirely)."
    )
    assert objects.finding(finding)["speedup_ceiling"] == pytest.approx(2)


def validating(every, ms, seconds=4, phase="eval"):
    job = Recording()
    return job.train(seconds, lambda step: step % every or job.pause(phase, ms(step)), data=0)


@pytest.mark.parametrize(("phase", "verb"), [("eval", "Validate"), ("checkpoint", "Save")])
def test_short_pauses_are_counted_and_less_often_names_its_factor(phase, verb):
    job = validating(8, lambda step: 30 if step % 32 == 0 else 6, phase=phase)
    (finding,) = judge_whole(job.run).findings
    assert finding.advice == f"{verb} every 32 steps, not every 8."
    assert "times, every 8 steps, and took 11.6 ms" in " ".join(finding.evidence)
    assert finding.speedup == pytest.approx((72 + 12) / (72 + 3), rel=0.01)


@pytest.mark.parametrize("phase", ["eval", "checkpoint"])
def test_what_happened_once_is_not_to_be_done_less_often(phase):
    job = validating(300, lambda _: 1000, phase=phase)
    (finding,) = judge_whole(job.run).findings
    assert "every" not in finding.advice and "often" not in finding.advice


@pytest.mark.parametrize("phase", ["eval", "checkpoint"])
def test_a_pause_after_the_last_step_is_no_finding(phase):
    job = Recording().train(4, data=0)
    job.pause(phase, 2000)
    assert judge_whole(job.finish().run).findings == []


def with_validation_loader(workers, edge_ms, each_ms):
    """Validates on 10 batches after every 8 steps, with 5 ms in the model."""
    job = validating(8, lambda _: 5 + edge_ms + 9 * each_ms, seconds=8)
    passes = job.process.progress.latest.steps // 8
    counts = LoaderCounts(
        *(passes, passes, 1, 10 * passes, int(passes * edge_ms * MS)),
        *(9 * passes, int(9 * passes * each_ms * MS), int(9 * passes * each_ms * MS / 2)),
        workers_cpu_ns=passes * MS if workers else 0,
    )
    use = LoaderUse("eval", "Held", workers, False, 8, counts, BatchContents(2, 1, 1024))
    job.add(Loading(job.now_ns, job.process.progress.latest.steps, [use]))
    return judge_whole(job.run).findings[0]


def test_the_validation_loader_is_judged_by_its_own_settings():
    assert with_validation_loader(0, 1, 1).advice.startswith("Validate every")
    finding = with_validation_loader(1, 60, 1)
    assert finding.advice.startswith("In the validation loader, ")
    assert "raise" not in finding.advice and finding.speedup > 1.6
    assert "raise num_workers from 0" in with_validation_loader(0, 50, 50).advice


def test_the_live_view_counts_only_the_passes_in_its_window():
    job = Recording()
    job.loader(workers=0)
    for passes in (500, 501, 502):
        job.train(70, lambda _: job.sampled("data", 9), data=9)
        steps = job.process.progress.latest.steps
        counts = LoaderCounts(passes, passes, 1, steps)
        job.add(Loading(job.now_ns, steps, [LoaderUse("data", "Photos", 0, False, 8, counts)]))
    assert judge_recent(job.run).findings[0].advice.startswith("Raise num_workers from 0 to 2:")


def test_threads_that_the_variable_already_limits_are_set_in_the_script():
    job = Recording()
    job.host, job.queued_share = replace_field(job.host, cores_busy=16), 0.4
    job.job = replace_field(job.job, cores_busy=16)
    job.add(TorchSettings(64, False, False), Environment([], "", None, {}, {"OMP_NUM_THREADS": "16"}))  # fmt: skip
    (finding,) = judge_whole(job.train(10, data=0).run).findings
    assert finding.advice.startswith("Call torch.set_num_threads(16)")


def test_short_waits_for_a_cpu_beside_idle_cores_do_not_blame_thread_pools():
    job = Recording()
    job.queued_share = 0.12
    job.loader(workers=1)
    assert judge_whole(job.train(10, data=0).run).findings == []


def test_short_passes_of_kept_workers_would_gain_from_being_joined():
    job = Job(60, workers=8, persistent=True, passes=40, batches=10)
    first = job.findings()[0]
    words = " ".join([phrases.advice(first), *first.evidence])
    promised = float(re.search(r"about ([\d.]+)× faster: Use a sampler that repeats", words)[1])
    joined = replace(job, passes=1, batches=400)
    assert promised == pytest.approx(job.seconds() / joined.seconds(), rel=0.1)


def test_dropping_workers_warns_that_their_set_up_goes_with_them():
    first = Job(0.2, workers=2, tensors=20, has_worker_init=True).findings()[0]
    assert first.advice.startswith("Join a batch's 20 tensors")
    assert first.evidence[-1].endswith("Its worker_init_fn will no longer run.")
