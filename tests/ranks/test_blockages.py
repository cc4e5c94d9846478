"""Who waits for whom, on invented calls and on NCCL's dumps of two real hangs."""

import json
import pickle
import tarfile
from pathlib import Path

import msgspec
import pytest

from gpuwatch.probes.torch.collectives import flight_recorder
from gpuwatch.probes.torch.collectives.groups import Group
from gpuwatch.probes.torch.collectives.reading import Reading
from gpuwatch.records import frames
from gpuwatch.records.blockages import Cause, Waits
from gpuwatch.records.collectives import Call, Collectives
from gpuwatch.records.structs import Place, Stack, Stacks
from gpuwatch.trackers.hangs import HangWatch
from gpuwatch_tui.diagnosis.verdict import judge_now
from gpuwatch_tui.model.run import Run
from support.recordings import Recording

SECOND = 10**9
REAL_HANGS = Path(__file__).parents[3] / "shared/recordings/nccl_hangs.tar.gz"


def call(operation, ranks, channel="all", number=9, line=7, **fields):
    place = Place("/code/train.py", line, "main")
    return Call(channel, number, operation, ranks, f"group {channel}", place=place, **fields)


def message(operation, sender, receiver, **fields):
    return call(operation, [sender, receiver], f"{sender}>{receiver}", number=1, **fields)


class Job:
    """Ranks that have trained, and then stand still, with a watch inside rank 0 beside the viewer."""

    def __init__(self, folder, size, activity=None):
        self.run, self.watch = Run("0123456789"), HangWatch()
        self.ranks = [
            Recording(rank=rank, run=self.run, size=size).train(1) for rank in range(size)
        ]
        self.folder = folder / self.run.id
        self.folder.mkdir(parents=True)
        self.alert, self._seen, self._still_ns = None, 0, 0
        for rank in self.ranks if activity else ():
            rank.detector.span_began(activity)

    def stand(self, seconds, *states):
        """A rank's state is its unfinished calls, or "asleep", "training" or "gone"."""
        self._still_ns += int(seconds * SECOND)
        for rank, state in zip(self.ranks, states, strict=True):
            if state == "training":
                rank.train(seconds)
            elif state != "gone":
                rank.wait(1000 * seconds)
                calls = [] if state == "asleep" else state
                entered = {"all": 8} | {each.channel: each.number for each in calls}
                stack = Stack("training thread", [Place("/code/train.py", 7 if calls else 3, "f")])
                waits = Collectives(rank.now_ns, self._still_ns, bool(calls), entered, calls)
                rank.add(Stacks(rank.now_ns, [stack]), waits)
            journal = self.folder / f"rank-{rank.process.rank}.journal"
            journal.write_bytes(b"".join(map(frames.encode, rank.frames)))
        for frame in self.ranks[0].frames[self._seen :]:
            for record in frame.records:
                self.watch.add(record)
        self._seen = len(self.ranks[0].frames)
        self.alert = self.alert or self.watch.new_alert()
        assert bool(self.alert) == bool(self.hang), "the job and the viewer must agree"
        return self.hang

    @property
    def hang(self):
        return next((each for each in judge_now(self.run).findings if each.kind == "hang"), None)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUWATCH_DIR", str(tmp_path))
    return lambda *arguments: Job(tmp_path, *arguments)


@pytest.mark.parametrize("activity", [None, "eval", "checkpoint"])
def test_a_mismatch_is_a_deadlock_after_five_seconds_in_any_phase(job, activity):
    ranks, usual = job(3, activity), [call("barrier", [0, 1, 2], line=9)]
    states = usual, usual, [call("broadcast", [0, 1, 2])]
    assert ranks.stand(4, *states) is None
    found = ranks.stand(2, *states)
    said = "rank 2 is in broadcast at train.py:7, but ranks 0, 1 are in barrier at train.py:9"
    assert (found.summary, found.rank, found.urgent) == (f"Deadlock for 6s: {said}", 2, True)
    assert said in ranks.alert[1] and ranks.watch.new_alert() is None


@pytest.mark.parametrize(
    ("operation", "is_mismatch"), [("all_reduce", True), ("all_to_all", False)]
)
def test_sizes_must_match_only_where_the_collective_is_even(job, operation, is_mismatch):
    calls = [[call(operation, [0, 1], tensors=f"int8[{n}]", size_bytes=n)] for n in (3, 4)]
    found = job(2).stand(6, *calls)
    assert found.rank is None
    assert ("of int8[3] at train.py:7, but rank 1" in found.summary) == is_mismatch


def test_a_chain_of_waits_leads_to_the_rank_that_waits_for_nobody(job):
    ranks = job(4)
    found = ranks.stand(
        6,
        [message("recv", 1, 0)],
        [call("all_reduce", [1, 2], "pair")],
        [call("all_gather", [2, 3], "last")],
        "asleep",
    )
    said = "has not joined all_gather, at train.py:3 in f"
    assert found.summary == f"Rank 3 (node-1) {said}; ranks 0, 1, 2 have waited 6s"
    assert (found.rank, found.place.line) == (3, 3) and f"rank 3 {said}" in ranks.alert[1]


def test_a_cycle_leaves_out_the_ranks_that_only_wait_for_it(job):
    calls = [message("recv", 1, 0)], [message("recv", 2, 1)], [message("recv", 1, 2)]
    found = job(3, "eval").stand(6, *calls)
    assert found.summary.startswith("Deadlock for 6s: rank 1 is in a recv from rank 2")
    assert "rank 0" not in found.summary


def test_a_peer_that_waits_in_validation_is_no_excuse_for_one_that_sleeps(job):
    ranks = job(2)
    ranks.ranks[0].detector.span_began("eval")
    assert ranks.stand(6, [call("all_reduce", [0, 1])], "asleep").rank == 1


def test_a_wait_for_a_rank_that_has_ended_is_a_hang_in_validation_too(job):
    ranks = job(2, "eval")
    ranks.ranks[1].finish()
    found = ranks.stand(6, [call("all_reduce", [0, 1])], "gone")
    assert found.rank == 1 and "left the loop and finished" in found.summary


@pytest.mark.parametrize("activity", ["eval", "checkpoint", "compile"])
def test_ranks_may_wait_long_for_one_whose_work_is_slow_by_nature(job, activity):
    ranks, barrier = job(3), [call("barrier", [0, 1, 2])]
    ranks.ranks[2].detector.span_began(activity)
    assert ranks.stand(1700, barrier, barrier, "asleep") is None
    assert ranks.stand(200, barrier, barrier, "asleep").rank == 2


def test_ranks_may_wait_for_one_that_trains_on(job):
    assert job(2).stand(20, [call("barrier", [0, 1])], "training") is None


def test_a_collective_that_all_have_entered_gets_time_for_its_bytes(job):
    ranks, long = job(3), [call("all_reduce", [1, 2], "pair", size_bytes=500_000_000)]
    assert ranks.stand(100, [call("barrier", [0, 1, 2])], long, long) is None
    found = ranks.stand(10, [call("barrier", [0, 1, 2])], long, long)
    assert found.rank is None and "does not end, although all its ranks are in it" in found.summary


def test_in_validation_a_devices_collective_may_stand_behind_kernels(job):
    ranks, queued = job(2, "eval"), [call("all_reduce", [0, 1], on_device=True)]
    assert ranks.stand(50, queued, queued) is None
    assert ranks.stand(20, queued, queued) is not None


def test_a_device_runs_its_collectives_in_turn(job):
    def calls(*channels):
        pairs = zip(channels, (2, 1), strict=True)
        return [call("all_reduce", [0, 1], name, on_device=True, age_ns=age) for name, age in pairs]

    found = job(2, "eval").stand(6, calls("a", "b"), calls("b", "a"))
    assert "rank 0 is in all_reduce of group a" in found.summary and "same order" in found.advice


@pytest.mark.parametrize("timeout_s", [8, 600])
def test_a_death_is_put_down_to_the_awaited_rank_only_if_the_wait_timed_out(job, timeout_s):
    ranks = job(2)
    ranks.ranks[1].detector.span_began("eval")
    assert not ranks.stand(7.5, [call("barrier", [0, 1], timeout_ns=timeout_s * SECOND)], "asleep")
    for rank in ranks.ranks:
        rank.wait(500)
        rank.finish("failed", "RuntimeError")
    if timeout_s == 600:
        assert ranks.hang is None
    else:
        assert ranks.hang.rank == 1 and ranks.hang.summary.endswith("rank 0 timed out after 8s")
        assert "longer timeout" in ranks.hang.advice


def test_with_no_record_of_calls_ranks_that_all_wait_in_validation_get_a_minute(job):
    ranks = job(2, "eval")
    for seconds, is_a_hang in ((50, False), (20, True)):
        for count, rank in enumerate(ranks.ranks):
            rank.wait(1000 * seconds)
            rank.add(Collectives(rank.now_ns, rank.progress().quiet_ns, True, {"gloo 0": count}))
        assert bool(ranks.hang) == is_a_hang
    assert ranks.hang.rank is None


def test_with_no_record_of_calls_a_rank_may_wait_for_one_that_moves(job):
    ranks = job(2)
    waiting, moving = ranks.ranks
    moving.train(20)
    waiting.wait(20_000)
    waiting.add(Collectives(waiting.now_ns, 20 * SECOND, True, {"gloo 0": 9}))
    assert ranks.hang is None


def test_an_old_recordings_counts_still_name_the_rank_that_is_behind(job):
    ranks = job(3)
    for rank, count in zip(ranks.ranks, (9, 8, 9), strict=True):
        rank.wait(6000)
        stack = Stack("training thread", [Place("/code/train.py", count, "main")])
        rank.add(Stacks(rank.now_ns, [stack], {"0": count}))
    assert ranks.hang.summary.startswith("Rank 1 (node-1) has not joined a collective")


class PlainData(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def recorded(archive, name):
    dump = PlainData(archive.extractfile(name)).load()
    config = sorted(dump["pg_config"].values(), key=lambda group: int(group["name"]))
    groups = {each["name"]: Group(each["desc"], json.loads(each["ranks"])) for each in config}
    # A live rank asks each group for its count. Here they are in the order of the groups' making.
    statuses = [dump["pg_status"][key] for key in sorted(dump["pg_status"], key=int)]
    counts = [status["last_enqueued_collective"] for status in statuses]
    reading = Reading({f"nccl {name}": count for name, count in zip(groups, counts, strict=True)})
    reading.add_entries(msgspec.convert(dump, flight_recorder.Dump).entries, groups, 2 * 10**18)
    return Collectives(0, 0, bool(reading.unfinished), reading.entered, reading.unfinished)


@pytest.mark.parametrize(
    ("hang", "cause"), [("lock_gil_1st", Cause.ABSENCE), ("gpu_error_1st", Cause.LAG)]
)
def test_the_ranks_at_fault_in_real_hangs_of_sixteen_gpus(hang, cause):
    if not REAL_HANGS.exists():
        pytest.skip("the recordings from real GPUs are not here")
    with tarfile.open(REAL_HANGS) as archive:
        ranks = {rank: recorded(archive, f"{hang}/_dump_{rank}") for rank in range(16)}
        first_line = archive.extractfile(f"{hang}/fault_injection.log").readline()
    [blockage] = Waits(ranks, lambda rank: 0).blockages()
    assert (blockage.cause, blockage.at_fault) == (cause, json.loads(first_line.split(b":")[1]))
    assert blockage.held | set(blockage.at_fault) == set(range(16))
