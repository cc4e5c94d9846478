"""Each rule, on runs from the real timeline with a simulated clock and invented readings."""

import re

import pytest
from msgspec.structs import replace

from gpuwatch.records import structs
from gpuwatch.timeline.batch_accounting import Pass
from gpuwatch_tui.diagnosis.verdict import judge_recent, judge_whole
from gpuwatch_tui.model.updates import Liveness
from support.recordings import GIB, Recording

HEALTHY = {"data": 0.1, "forward": 3, "backward": 5, "optimizer": 1.9}


@pytest.fixture
def job():
    return Recording()


def findings(job):
    return judge_whole(job.run).findings


def only(job, kind):
    assert [finding.kind for finding in findings(job)] == [kind]
    return findings(job)[0]


def on_gpu(job, **readings):
    job.gpus = [job.gpu(**readings)]
    return job


def test_a_healthy_job_has_no_findings_and_small_causes_are_none(job):
    on_gpu(job).train(30, lambda step: step % 100 or job.pause("checkpoint", 40), **HEALTHY)
    verdict = judge_whole(job.run)
    assert (verdict.findings, verdict.judged) == ([], True)


def test_two_steps_are_not_called_healthy(job):
    job.step()
    job.step()
    job.beat()
    assert not judge_whole(job.run).judged


def test_findings_are_ranked_by_time_lost_and_validation_is_not_blamed_on_input(job):
    def each_step(step):
        if step % 10 == 0:
            job.pause("eval", 700)
            job.pause("checkpoint", 150)

    job.train(19.9, each_step, data=6)
    assert [(f.kind, round(f.lost_s, 1)) for f in findings(job)] == [
        ("eval", 14.0),
        ("checkpoint", 3.0),
        ("input_bound", 1.2),
    ]
    assert findings(job)[0].ceiling == pytest.approx(1 / 0.3)


@pytest.mark.parametrize(
    ("cores_busy", "blocked", "advice"),
    [
        (3, False, "Raise num_workers from 2 to 5: 13 cores are idle."),
        (15, False, "Make dataset.py:41 cheaper, or cache its result."),
        (
            16,
            False,
            "Make dataset.py:41 cheaper, or cache its result. More workers would not help: no core is idle.",
        ),
        (16, True, "Raise num_workers from 2 to 5: loading often waits without using the CPU."),
    ],
)
def test_workers_are_advised_only_where_they_would_help(job, cores_busy, blocked, advice):
    job.loader(workers=2)
    job.host = replace(job.host, cores_busy=cores_busy)

    def each_step(_):
        job.sampled("data", 9, line=99)  # the training thread's own line
        job.sampled("data", 36, in_worker=True, off_cpu=blocked)

    finding = only(job.train(10, each_step, data=9), "input_bound")
    assert (finding.advice, finding.place.line) == (advice, 41)


def test_worker_startup(job):
    job.loader(workers=4)

    def each_step(step):
        if step % 100 == 0:
            job.feed = Pass(starts_workers=True)
            job.step(**HEALTHY | {"data": 1000})

    finding = only(job.train(20, each_step, **HEALTHY), "worker_startup")
    assert "persistent_workers=True" in finding.advice
    assert finding.speedup == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(("role", "kinds"), [("logging", ["host_code"]), ("upkeep", [])])
def test_code_between_steps_counts_unless_it_is_part_of_training(job, role, kinds):
    job.train(10, lambda _: (job.wait(5), job.sampled("other", 5, role=role)), **HEALTHY)
    assert [finding.kind for finding in findings(job)] == kinds


@pytest.mark.parametrize(("role", "speedups"), [("logging", [1 / 0.9]), ("sync", [])])
def test_with_no_exposed_time_recorded_utilisation_caps_the_gain_and_a_sync_is_free(
    job, role, speedups
):
    on_gpu(job, utilization_pct=90)
    job.train(10, lambda _: (job.wait(5), job.sampled("other", 5, role=role)), **HEALTHY)
    job.process.progress.items[-1] = replace(job.process.progress.latest, device_timed=True)
    assert [found.speedup for found in findings(job)] == pytest.approx(speedups)


@pytest.mark.parametrize(("call", "line"), [("gc.collect", 41), ("make_lists", None)])
def test_gc_blames_a_line_only_if_it_asks_for_the_collection(job, call, line):
    def each_step(_):
        job.collect(5)
        job.sampled("gc", 5, call=call)

    finding = only(job.train(10, each_step, **HEALTHY), "gc")
    assert (finding.place and finding.place.line) == line


@pytest.mark.parametrize(("every", "ms", "kinds"), [(50, 500, ["recompile"]), (500, 30, [])])
def test_recompiles_are_judged_by_time_lost_and_the_first_is_free(job, every, ms, kinds):
    job.fetch(0)
    job.pause("compile", 9000)
    job.train(20, lambda step: step % every or job.pause("compile", ms), **HEALTHY)
    assert [finding.kind for finding in findings(job)] == kinds
    assert all(finding.lost_s == pytest.approx(10, rel=0.05) for finding in findings(job))


@pytest.mark.parametrize(("used_gib", "kinds"), [(4, ["small_batch"]), (70, [])])
def test_a_larger_batch_is_advised_only_where_memory_is_free(job, used_gib, kinds):
    job.loader(workers=2)
    on_gpu(job, utilization_pct=9, memory_used_bytes=used_gib * GIB).train(10, **HEALTHY)
    assert [finding.kind for finding in findings(job)] == kinds
    assert all("from 8 to 128" in finding.advice for finding in findings(job))
    in_use = f"At most {used_gib:.1f}/80 GiB of GPU memory was in use."
    assert all(in_use in finding.evidence for finding in findings(job))


def test_anomaly_detection(job):
    job.add(structs.TorchSettings(1, anomaly_detection=True, cudnn_benchmark=False))
    job.train(10, lambda _: job.sampled("forward", 2, role="anomaly"), **HEALTHY)
    assert only(job, "debug_setting").lost_s == pytest.approx(2)


def test_blocking_launches_matter_only_with_a_gpu(job):
    job.add(structs.Environment([], "", None, {}, {"CUDA_LAUNCH_BLOCKING": "1"}))
    assert findings(job.train(5, **HEALTHY)) == []
    assert (
        "Unset" in only(on_gpu(job, utilization_pct=70).train(5, **HEALTHY), "debug_setting").advice
    )


@pytest.mark.parametrize(
    ("host", "ours", "threads", "workers", "words"),
    [
        ({"cores_busy": 16}, {}, 1, 0, "other programs use 15.0 of 16 cores"),
        ({"cores": 2, "throttled_share": 0.8}, {}, 64, 0, "the job's cgroup allows only 2 cores"),
        ({}, {"cores_allowed": 1}, 1, 4, "the job is pinned to 1 core"),
        ({"cores_busy": 16}, {"cores_busy": 16}, 1, 64, "64 workers on 16 cores"),
        ({"cores_busy": 16}, {"cores_busy": 16}, 64, 2, "64 threads on 16 cores"),
        ({"cores_busy": 16}, {"cores_busy": 16}, 1, 4, "the job's threads fill 16 cores"),
    ],
)
def test_cpu_contention_names_its_cause(job, host, ours, threads, workers, words):
    job.host, job.job, job.queued_share = replace(job.host, **host), replace(job.job, **ours), 0.4
    job.add(structs.TorchSettings(threads, False, False))
    job.loader(workers)
    finding = only(job.train(10, **HEALTHY), "cpu_contention")
    assert words in finding.summary and finding.lost_s == pytest.approx(4, rel=0.01)


def test_a_slowdown_says_when_and_in_which_phase(job):
    job.train(20, **HEALTHY).train(20, **HEALTHY | {"backward": 15})
    finding = only(job, "slowdown")
    said = re.match(r"Steps went from 10 ms to 20 ms near step ([\d,]+),", finding.summary)
    assert int(said[1].replace(",", "")) == pytest.approx(2000, abs=50)
    assert (finding.phase, finding.lost_s) == ("backward", pytest.approx(10, rel=0.06))


def test_a_slowdown_ranks_after_its_cause(job):
    job.train(20, **HEALTHY).train(20, **HEALTHY | {"data": 10})
    assert [finding.kind for finding in findings(job)] == ["input_bound", "slowdown"]


def test_a_spell_that_passes_or_a_slow_start_is_no_slowdown(job):
    slow = HEALTHY | {"backward": 15}
    assert (
        findings(job.train(5, **slow).train(20, **HEALTHY).train(5, **slow).train(9, **HEALTHY))
        == []
    )


@pytest.mark.parametrize(
    ("part", "field", "words"),
    [
        (
            "job",
            "memory_bytes",
            "The job's memory grows by 600 MiB a minute: at this rate, none is left in 1h35m",
        ),
        ("job", "workers_memory_bytes", "The workers' memory"),
        ("host", "shm_used_bytes", "/dev/shm"),
        ("gpu", "memory_used_bytes", "GPU 0's memory"),
    ],
)
def test_memory_growth(job, part, field, words):
    def each_step(_):
        size = {field: int(job.now_ns / 1e9 * (10 << 20))}
        if part == "gpu":
            on_gpu(job, **size)
        else:
            setattr(job, part, replace(getattr(job, part), **size))

    assert only(job.train(30, each_step, **HEALTHY), "memory_growth").summary.startswith(words)


@pytest.mark.parametrize(
    "size", [lambda s: min(s, 8), lambda s: s % 6], ids=["warm-up", "sawtooth"]
)
def test_memory_that_levels_off_or_comes_back_is_no_leak(job, size):
    def each_step(_):
        job.job = replace(job.job, memory_bytes=int(size(job.now_ns / 1e9) * GIB))

    assert findings(job.train(30, each_step, **HEALTHY)) == []


@pytest.mark.parametrize(
    ("reasons", "mhz", "kinds"),
    [
        (0x40, 990, ["gpu_throttled"]),
        (0x8, 990, ["gpu_throttled"]),
        (0x4, 1700, []),
        (0x1, 300, []),
    ],
)
def test_throttling_is_a_slow_clock_with_a_reason(job, reasons, mhz, kinds):
    on_gpu(job, clock_reasons=reasons, sm_clock_mhz=mhz, utilization_pct=100).train(10, **HEALTHY)
    assert [finding.kind for finding in findings(job)] == kinds
    assert all(finding.speedup == pytest.approx(2) for finding in findings(job))


@pytest.mark.parametrize(
    ("reading", "words"),
    [
        ({"state": "lost"}, "is lost"),
        ({"xids": [79]}, "Xid 79"),
        ({"ecc_errors": 2, "new_ecc_errors": 2}, "2 uncorrected"),
    ],
)
def test_a_gpu_fault_goes_first(job, reading, words):
    first, second = findings(on_gpu(job, **reading).train(10, data=9))[:2]
    assert (first.kind, second.kind) == ("gpu_fault", "input_bound") and words in first.summary


@pytest.mark.parametrize("state", ["unresponsive", "lost"])
def test_a_gpu_that_is_back_is_told_of_in_the_past_and_hides_no_other(job, state):
    on_gpu(job, state=state).train(5, **HEALTHY)
    finding = only(on_gpu(job).train(5, **HEALTHY), "gpu_fault")
    assert "for a while" in finding.summary and not finding.urgent
    job.gpus.append(job.gpu(1, state="lost"))
    assert only(job.train(2, **HEALTHY), "gpu_fault").summary == "GPU 1 is lost"


def test_a_gpu_that_is_held_and_idle(job):
    job.gpus = [job.gpu(0), job.gpu(1, utilization_pct=0)]
    assert "GPU 1" in only(job.train(10, **HEALTHY), "idle_gpu").summary


@pytest.mark.parametrize(("visible", "kinds"), [("0", ["idle_gpu"]), ("", [])])
def test_training_on_the_cpu_beside_an_unused_gpu(job, visible, kinds):
    environment = structs.Environment([], "", None, {}, {"CUDA_VISIBLE_DEVICES": visible})
    job.add(environment, structs.TorchSettings(1, False, False), structs.UnusedGpus(0, [0]))
    assert [finding.kind for finding in findings(job.train(10, **HEALTHY))] == kinds


def is_stuck_after(job, seconds):
    job.wait(1000 * seconds)
    job.beat()
    return "hang" in [finding.kind for finding in judge_recent(job.run).findings]


@pytest.mark.parametrize(("step_ms", "limit_s"), [(10, 5), (2000, 20)])
def test_a_hang_is_the_longer_of_five_seconds_and_ten_steps(job, step_ms, limit_s):
    job.train(30, data=0, forward=step_ms, backward=0, optimizer=0)
    assert not is_stuck_after(job, limit_s - 0.1)
    assert is_stuck_after(job, 0.2)


@pytest.mark.parametrize("name", ["compile", "checkpoint", "eval"])
def test_long_work_is_called_by_its_name_and_is_no_hang(job, name):
    job.train(5, **HEALTHY).detector.span_began(name)
    assert not is_stuck_after(job, 300)
    assert job.process.progress.latest.activity == name
    assert is_stuck_after(job, 1600)


def test_a_missing_heartbeat_is_a_hang(job):
    job.train(5, **HEALTHY).process.liveness = Liveness("alive", silent_s=6)
    assert "holding the GIL" in only(job, "hang").summary


def test_the_live_view_judges_the_recent_past_and_the_report_the_whole_run(job):
    job.train(100, data=10).train(100, **HEALTHY)
    assert judge_recent(job.run).findings == []
    assert findings(job)[0].kind == "input_bound"


def test_a_finding_near_its_threshold_does_not_flicker(job):
    verdict, shown = None, []
    for data in [0.56, 0.46] * 3:
        verdict = judge_recent(job.train(61, data=data, forward=3.5).run, earlier=verdict)
        shown.append([finding.kind for finding in verdict.findings])
    assert shown == [["input_bound"]] * 6
    assert judge_recent(job.run).findings == []


def test_a_long_periodic_pause_keeps_its_true_share_between_pauses(job):
    speedups = []
    for _ in range(4):
        for _ in range(3):
            job.train(90, data=0, forward=500)
            speedups += [finding.ceiling for finding in judge_recent(job.run).findings]
        job.pause("eval", 30_000)
    assert len(speedups) == 9
    assert speedups[-6:] == pytest.approx([1 / 0.9] * 6, rel=0.02)


@pytest.mark.parametrize("pause", ["compile", "checkpoint"])
def test_an_old_pause_does_not_blunt_the_live_view(job, pause):
    job.fetch(0)
    job.pause(pause, 3000)
    job.train(3600, data=0, forward=300).train(120, data=600, forward=300)
    assert judge_recent(job.run).findings[0].kind == "input_bound"
    job.detector.span_began("checkpoint")
    job.wait(90_000)
    job.beat()
    assert judge_recent(job.run).findings[0].kind == "input_bound"


def test_many_small_stalls_do_not_push_out_the_pauses(job):
    job.train(40, lambda step: step % 50 or job.pause("compile", 4000), **HEALTHY)
    job.train(90, lambda step: step % 3 or job.step(**HEALTHY | {"backward": 30}), **HEALTHY)
    assert findings(job)[0].kind == "recompile"


def test_much_time_between_steps_is_a_finding_even_with_no_samples(job):
    assert only(job.train(5, lambda _: job.wait(90), **HEALTHY), "host_code").place is None


def test_an_xid_keeps_its_time_and_gives_way_once_it_is_old(job):
    on_gpu(job).train(10, data=900, forward=900)
    on_gpu(job, xids=[31]).train(700, data=900, forward=900)
    assert [finding.kind for finding in findings(job)] == ["input_bound", "gpu_fault"]
    assert findings(job)[1].evidence[0].startswith("First seen 12s")


@pytest.fixture
def ranks(job):
    return job.train(5, **HEALTHY), Recording(rank=1, run=job.run).train(5, **HEALTHY)


def test_a_rank_that_waits_for_another_to_save_is_not_stuck(ranks):
    ranks[0].detector.span_began("checkpoint")
    ranks[1].detector.backward_began()
    assert [is_stuck_after(rank, 60) for rank in ranks] == [False, False]


def test_the_stuck_rank_is_named_and_not_the_one_that_waits_for_it(ranks):
    ranks[0].detector.backward_began()
    ranks[1].detector.fetch_began(ranks[1].feed)
    assert is_stuck_after(ranks[0], 9) and is_stuck_after(ranks[1], 8)
    assert findings(ranks[0])[0].rank == 1


def test_the_rank_that_died_is_named_while_others_live_and_after_they_are_stopped(ranks):
    run = ranks[1].train(1).finish("failed", "out of memory").run
    assert (run.state, run.error) == ("running", "Rank 1: out of memory")
    ranks[0].process.liveness = Liveness("dead", cause="ended by SIGTERM")
    assert (run.state, run.error) == ("failed", "Rank 1: out of memory")
