"""Things that a job is running out of, or has run out of, on invented readings."""

import random

import pytest
from msgspec.structs import replace

from gpuwatch.records import structs, tracebacks
from gpuwatch.records.incidents import Checkpoint
from gpuwatch.records.memory import Holder, MemoryKinds, MemoryUse
from gpuwatch_tui.diagnosis.verdict import judge_now
from gpuwatch_tui.model.updates import KILLED_FOR_MEMORY, KILLED_OUTRIGHT, Liveness, RankNews
from support.recordings import GIB, Recording

HEALTHY = {"data": 1, "forward": 30, "backward": 60, "optimizer": 9}
MIB = 1 << 20
WORKER_KILLED = "RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed."


def findings(job):
    return judge_now(job.run).findings


def trained(seconds, **readings):
    """Each keyword is a field of the job's sample, and a function of the time."""
    job = Recording()

    def each_step(_):
        job.job = replace(
            job.job, **{name: int(of(job.now_ns / 1e9)) for name, of in readings.items()}
        )

    return job.train(seconds, each_step, **HEALTHY)


def test_readings_that_swing_are_no_leak_until_they_have_risen_far_more():
    for seed in range(40):
        draw = random.Random(seed)
        job = trained(
            29, memory_bytes=lambda s, draw=draw: 4 * GIB + (5 * s + draw.uniform(0, 300)) * MIB
        )
        assert findings(job) == []
    job = trained(300, memory_bytes=lambda s: 4 * GIB + (5 * s + draw.uniform(0, 300)) * MIB)
    assert [found.kind for found in findings(job)] == ["memory_growth"]


def test_a_job_that_has_ended_gets_no_forecast():
    job = trained(30, memory_bytes=lambda s: s * GIB)
    assert findings(job)[0].urgent and "at this rate" in findings(job)[0].summary
    [found] = findings(job.finish("failed", "ValueError"))
    assert (
        not found.urgent
        and "grew by 60 GiB a minute" in found.summary
        and "rate" not in found.summary
    )


def grow_with_no_step(job, seconds):
    for _ in range(seconds):
        job.job = replace(job.job, memory_bytes=job.job.memory_bytes + 50 * MIB)
        job.wait(1000)
        job.beat()
    return [found.kind for found in findings(job) if found.kind == "memory_growth"]


def test_loading_and_compiling_are_no_leak_unless_they_never_end():
    job = Recording()
    assert grow_with_no_step(job, 60) == []
    assert grow_with_no_step(job.train(0.1, **HEALTHY), 60) == []
    assert grow_with_no_step(job, 240) == ["memory_growth"]


def test_nor_is_what_a_job_took_after_its_last_step():
    job = Recording().train(2, **HEALTHY)
    grow_with_no_step(job, 30)
    assert grow_with_no_step(job.finish(), 0) == []


@pytest.mark.parametrize("what", ["descriptors", "threads"])
def test_a_count_that_grows_towards_its_limit(what):
    [found] = findings(trained(30, **{what: lambda s: 20 * s, f"most_{what}": lambda s: 1024}))
    assert found.kind == "resource_growth" and found.urgent and "left in 2" in found.summary
    assert (
        findings(trained(30, **{what: lambda s: min(20 * s, 200), f"most_{what}": lambda s: 1024}))
        == []
    )


@pytest.mark.parametrize(("kept", "kinds"), [(100, ["resource_growth"]), (5, [])])
def test_checkpoints_that_fill_their_disk_unless_the_old_ones_are_removed(kept, kinds):
    job, seen = Recording(), set()
    for number in range(1, 11):
        job.train(10, **HEALTHY)
        job.add(
            Checkpoint(
                job.now_ns, 100 * number, f"/out/{number}.pt", (30 - min(number, kept)) * GIB
            )
        )
        seen |= {found.kind for found in findings(job)}
    assert sorted(seen) == kinds


@pytest.mark.parametrize(
    ("retries", "kinds"), [(lambda s: min(s, 2) * 5, []), (lambda s: s, ["memory_pressure"])]
)
def test_an_allocator_that_keeps_emptying_its_cache(retries, kinds):
    job = Recording()
    for second in range(10):
        job.train(1, **HEALTHY).add(
            structs.AllocatorSample(job.now_ns, GIB, 2 * GIB, GIB, retries(second))
        )
    assert [found.kind for found in findings(job)] == kinds


@pytest.mark.parametrize(
    ("cause", "used_gib", "is_named"),
    [(KILLED_FOR_MEMORY, 8, True), (KILLED_OUTRIGHT, 63, True), (KILLED_OUTRIGHT, 8, False)],
)
def test_a_kill_is_put_down_to_memory_only_on_evidence_and_names_the_last_holder(
    cause, used_gib, is_named
):
    job = trained(3, memory_bytes=lambda s: s * GIB)
    holder = Holder("history", 2 * GIB, 500, structs.Place("/code/train.py", 17, "main"))
    job.host = replace(job.host, memory_used_bytes=used_gib * GIB)
    job.add(
        MemoryUse(job.now_ns, 20, MemoryKinds(1, 1, 1, 1, None), (8, 4), None, [holder], 2 * GIB)
    )
    job.train(1, **HEALTHY).run.apply(RankNews(0, Liveness("dead", 1.0, cause)))
    lines = [found.place.line for found in findings(job) if found.kind == "out_of_memory"]
    assert lines == [17] * is_named


@pytest.mark.parametrize("kills", [0, 1])
def test_so_is_the_kill_of_a_worker(kills):
    job = Recording()
    job.host = replace(job.host, oom_kills=0)
    job.train(3, **HEALTHY).add(replace(job.host, t_ns=job.now_ns, oom_kills=kills))
    assert [found.kind for found in findings(job.finish("failed", WORKER_KILLED))] == [
        "out_of_memory"
    ] * kills


def test_the_scripts_own_frame_is_found_in_what_faulthandler_writes():
    dump = """Fatal Python error: Segmentation fault

Thread 0x00007f01 (most recent call first):
  File "/code/prefetch.py", line 3 in load

Current thread 0x00007f02 (most recent call first):
  File "/env/lib/python3.11/site-packages/torch/nn/functional.py", line 9 in relu
  File "/code/model.py", line 41 in forward
  File "/env/lib/python3.11/site-packages/gpuwatch/probes/torch/forward.py", line 5 in call
  File "/code/train.py", line 12 in <module>"""
    assert [place.line for place in tracebacks.places(dump)] == [12, 41, 9]
    assert tracebacks.own_place(dump) == structs.Place("/code/model.py", 41, "forward")
