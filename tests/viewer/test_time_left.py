"""The time left, Slurm's deadline and the GPUs' energy, on a simulated clock."""

import time

import pytest

from gpuwatch.records import frames
from gpuwatch.records.arithmetic import Arithmetic
from gpuwatch.records.goals import BAR, Deadline, Goal, Plan
from gpuwatch.records.setup import ModelSize, Settings
from gpuwatch.records.structs import End
from gpuwatch_tui.diagnosis.verdict import judge_now
from gpuwatch_tui.model.goal import headway
from gpuwatch_tui.model.spending import spending
from gpuwatch_tui.outputs import outlook
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.journal.searching import find_said_once
from support.recordings import Recording

STARTED_UNIX_S = 10**9


def train(job, steps, pauses=()):
    """Each step takes 100 ms. A pause is its phase, the steps between two, and its milliseconds."""
    for _ in range(steps):
        job.step(10, 30, 50, 10)
        done = job.detector.counter.steps
        for phase, every, ms in pauses:
            if done % every == 0:
                job.pause(phase, ms)
        if done % 5 == 0:
            job.beat()
    job.beat()
    return job


@pytest.mark.parametrize("steps", [200, 205, 330, 399, 400, 990])
def test_validation_and_checkpoints_are_counted_as_they_will_fall_due(steps):
    pauses = [("eval", 200, 15_000), ("checkpoint", 70, 2000)]
    job = Recording()
    job.add(Goal(0, 1000, 1000))
    job.pause("compile", 30_000)
    left_s = headway(train(job, steps, pauses).run).left_s
    began_ns = job.now_ns
    assert left_s == pytest.approx((train(job, 1000 - steps, pauses).now_ns - began_ns) / 1e9, 0.01)


def test_with_no_total_it_is_the_time_left_in_the_epoch():
    job = Recording()
    job.add(Plan(0, 100, 100))
    ahead = headway(train(job, 230, [("eval", 100, 5000)]).run)
    assert (ahead.left_s, ahead.epoch_left_s) == (None, pytest.approx(7, 0.01))
    assert outlook.time_left(ahead).unit == "left in this epoch"


def test_an_epoch_of_a_second_shows_no_time_left():
    job = Recording()
    job.add(Plan(0, 10, 10))
    assert outlook.time_left(headway(train(job, 235).run)) is None


def test_a_total_that_is_passed_is_dropped_and_a_frameworks_comes_first():
    job = Recording()
    job.add(Plan(0, None, None, BAR, 50, 50))
    assert headway(train(job, 20).run).source == BAR
    assert headway(train(job, 40).run).total_steps is None
    job.add(Plan(job.now_ns, None, None, BAR, 80, 80), Goal(job.now_ns, 90, 90))
    assert headway(job.run).total_steps == 90


def deadline_of(job):
    return next((f for f in judge_now(job.run).findings if f.kind == "deadline"), None)


def under_slurm(limit_s, total=10_000):
    job = Recording()
    job.add(Deadline(STARTED_UNIX_S + limit_s), Goal(0, total, total))
    return job


def test_a_job_that_slurm_will_end_is_told_what_it_would_lose():
    assert deadline_of(train(under_slurm(1100), 500)) is None
    assert deadline_of(train(under_slurm(600, total=None), 500)) is None
    unsaved = deadline_of(train(under_slurm(600), 500))
    assert unsaved.summary.startswith("Slurm will end the job in 9m10s, about 6m")
    assert unsaved.summary.endswith(
        " before it finishes: with no checkpoint so far, 10m00s of work would be lost"
    )
    assert unsaved.advice.endswith("--time=0:19:00.")
    # A checkpoint ends every 21 s, so the last before a limit of 96 s is at 84 s.
    for limit_s, lost in ((96, "11s"), (600, "up to 21s")):
        saved = deadline_of(train(under_slurm(limit_s), 500, [("checkpoint", 200, 1000)]))
        assert saved.summary.endswith(f": {lost} of work would be lost")


def test_a_job_that_was_ended_at_the_limit_is_told_so():
    for limit_s, lost in ((52, "9s"), (600, None)):
        job = train(under_slurm(limit_s), 500, [("checkpoint", 200, 1000)])
        job.add(End("killed", "ended by SIGTERM"))
        found = deadline_of(job)
        assert (found and found.summary.split(": ")[1].split()[0]) == lost
    job = train(under_slurm(52), 500)
    job.pause("checkpoint", 1000)
    job.add(End("killed", "ended by SIGTERM"))
    assert deadline_of(job).summary.endswith("as it saved a checkpoint")


@pytest.mark.parametrize("asks", [False, True])
def test_the_limit_comes_from_slurms_variable_or_else_from_squeue(box, asks):
    end = int(time.time()) + 3600
    box.write(f'#!/bin/sh\n[ "$3 $SLURM_TIME_FORMAT" = "77 %s" ] && echo {end}\n', "bin/squeue")
    (box.folder / "bin/squeue").chmod(0o755)
    box.variables |= {"SLURM_JOB_ID": "77", "PATH": str(box.folder / "bin")}
    box.variables |= {} if asks else {"SLURM_JOB_END_TIME": str(end + 1)}
    box.train("""
        from support.watched import session
        train_on(*rows(2).tensors, sgd())
        session()._describing.join()
    """)
    assert Catalog(box.runs).open(None).lead.deadline.unix_s == (end if asks else end + 1)


def test_energy_and_hours_count_each_gpu_once_and_go_on_after_a_restart():
    first = Recording(size=2)
    assert spending(train(first, 5).run) == (None, False, None)
    second = Recording(rank=1, run=first.run)
    for job in (first, second):
        for energy_j in (100, 400, 50):
            job.gpus = [job.gpu(index, energy_j=energy_j) for index in (0, 1)]
            train(job, 120)
    used = spending(first.run)
    assert (used.energy_j, used.gpu_hours) == (900, pytest.approx(2 * 36.5 / 3600))


def test_a_sampled_journal_does_not_pass_over_what_is_said_only_once(tmp_path):
    records = [Plan(10**9, 5, 5), Deadline(STARTED_UNIX_S), Arithmetic(10**9, 1, 0, {"tf32": 1.0})]
    records += [Settings("config", {"lr": "1"}), ModelSize(10**10, 5, ["float32"])]
    path = tmp_path / "journal"
    path.write_bytes(b"".join(frames.encode(frames.Frame(1, 1, [each])) for each in records))
    with path.open("rb") as file:
        found = find_said_once(file.fileno(), 0, path.stat().st_size, lambda _: None)
    assert {kind for kind, offsets in found.items() if offsets} == set(map(type, records))
