"""The rules that set ranks beside one another, on more ranks than are judged in full."""

import random

import pytest

from gpuwatch.records.structs import Place, Stack, Stacks
from gpuwatch.timeline.ledger import COMMUNICATION
from gpuwatch_tui.diagnosis.verdict import judge_now
from gpuwatch_tui.model.run import Run
from support.recordings import Recording

SIZE = 24


def job(size=SIZE):
    run = Run("0123456789")
    return [Recording(rank=rank, run=run, size=size) for rank in range(size)]


def train(ranks, steps, forward=lambda rank, step: 100, exchange=2):
    """Each rank waits for the last to arrive, and then for the exchange."""
    for step in range(steps):
        work = [forward(rank, step) for rank in range(len(ranks))]
        for rank, ms in zip(ranks, work, strict=True):
            rank.fetch(1)
            rank.forward(ms)
            rank.backward(100)
            rank.wait_for_peers(max(work) - ms + exchange)
            rank.update(5)
            if step % 3 == 2:
                rank.beat()
    return ranks


def findings(ranks):
    return judge_now(ranks[0].run).findings


def stick(rank, line, waiting=True):
    rank.fetch(1)
    rank.forward(100)
    if waiting:
        rank.backward(100)
        rank.detector.waiting_began(COMMUNICATION, False)
    rank.wait(20_000)
    stack = Stack("training thread", [Place("/code/train.py", line, "main")])
    rank.add(Stacks(rank.now_ns, [stack]))


def test_a_constant_straggler_is_named_among_many():
    [found] = findings(train(job(), 30, lambda rank, step: 160 if rank == 17 else 100))
    assert (found.kind, found.rank, found.phase) == ("straggler", 17, "forward")
    assert found.lost_s == pytest.approx(30 * 0.06, rel=0.1)


def test_a_rotating_straggler_names_no_rank():
    lengths = random.Random(0)
    [found] = findings(train(job(), 60, lambda rank, step: lengths.uniform(50, 200)))
    assert (found.kind, found.rank, found.phase) == ("straggler", None, "forward")
    assert found.estimated


def test_ranks_that_wait_alike_blame_the_exchange():
    [found] = findings(train(job(), 30, exchange=100))
    assert (found.kind, found.rank) == ("communication", None)
    assert found.lost_s == pytest.approx(30 * 0.1, rel=0.1)


@pytest.mark.parametrize("size", [2, SIZE])
@pytest.mark.parametrize(("others_ms", "named"), [(95, None), (30, 1)])
def test_a_cause_names_a_rank_only_if_the_others_are_better_off(size, others_ms, named):
    ranks = job(size)
    for number, rank in enumerate(ranks):
        rank.train(5, data=100 if number == 1 else others_ms, forward=100)
    assert next(f for f in findings(ranks) if f.kind == "input_bound").rank == named


def test_an_even_job_names_nobody():
    noise = random.Random(0)
    verdict = judge_now(train(job(), 30, lambda rank, step: noise.uniform(98, 102))[0].run)
    assert verdict.judged
    assert verdict.findings == []


def test_a_hang_names_the_odd_rank():
    ranks = train(job(), 15)
    for number, rank in enumerate(ranks):
        stick(rank, 77 if number == 19 else 50, waiting=number != 19)
    found = findings(ranks)[0]
    assert (found.kind, found.rank, found.place.line) == ("hang", 19, 77)
    assert "23 ranks have waited" in found.summary


def test_a_rank_that_died_first_is_named():
    ranks = train(job(), 15)
    ranks[11].finish("failed", "ValueError")
    for rank in (*ranks[:11], *ranks[12:]):
        stick(rank, 50)
    found = findings(ranks)[0]
    assert (found.kind, found.rank, found.advice) == ("hang", 11, "ValueError")
    assert "died first" in found.summary
    for rank in (*ranks[:11], *ranks[12:]):
        rank.finish("failed", "RuntimeError: connection closed by peer")
    assert ranks[0].run.error == "Rank 11: ValueError"


@pytest.mark.parametrize("fault", [{"xids": [79]}, {"new_ecc_errors": 2}, {"state": "lost"}])
def test_a_gpu_fault_on_one_rank_of_many_is_found(fault):
    ranks = job()
    for number, rank in enumerate(ranks):
        rank.gpus = [rank.gpu(number % 8, **(fault if number == 21 else {}))]
    found = findings(train(ranks, 15))[0]
    assert (found.kind, found.rank, found.urgent) == ("gpu_fault", 21, True)


def test_one_rank_of_a_thousand_still_knows_its_last_minute():
    rank = Recording(rank=5, size=1024).train(3000, forward=400)
    window = judge_now(rank.run).windows[0]
    assert 60 <= window.seconds < 70
    assert rank.process.steps.whole.steps == rank.run.steps()
