"""Collectives that never end, and long ones that do, between two real ranks with gloo."""

import pytest

from support.box import TORCH_PRELUDE, wait_for
from support.forked_ranks import FORKED_GROUP, WAITED, calls_waited_in, recorded_run, was_ever_stuck

PRELUDE = TORCH_PRELUDE + FORKED_GROUP + WAITED
TRAINED = """
    model = DDP(nn.Sequential(nn.BatchNorm1d(4), model))
    optimizer = sgd()
    for x, y in DataLoader(rows(80), 8): train_on(x, y, optimizer)
    def validate(judge):
        with torch.no_grad():
            for x, y in DataLoader(rows(16), 8): judge.eval()(x)  # validation
"""
ENDED = """
    if not rank: sys.exit(os.wait()[1] >> 8)
"""


@pytest.fixture(autouse=True)
def on_loopback(box):
    box.variables["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.mark.system
def test_the_calls_of_compiled_graphs_fsdp_and_dtensor_are_seen_with_their_lines(box):
    script = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Shard
    mesh = init_device_mesh("cpu", (2,))
    @torch.compile(fullgraph=True, backend="aot_eager")  # compiled
    def summed(x):  # compiled
        dist.all_reduce(x)  # compiled
        return x + 1  # compiled
    hold_up("# compiled")
    summed(torch.ones(3, 5))
    fully_shard(model, mesh=mesh)
    hold_up("# sharded")
    model(torch.ones(2, 4))  # sharded
    hold_up("# spread")
    DTensor.from_local(torch.ones(7).long(), mesh, [Shard(0)]).full_tensor().sum()  # spread
    hold_up("# message")
    (dist.send if rank else dist.recv)(torch.ones(2).half(), 1 - rank)  # message
    """
    result = box.fork(script + ENDED, prelude=PRELUDE)
    assert result.returncode == 0 and " is off" not in result.stderr, result.stderr
    calls = calls_waited_in(recorded_run(box))
    assert [(each.made_by, each.operation, each.tensors) for each in calls] == [
        ("a compiled graph", "all_reduce", "float32[3, 5]"),
        ("FSDP", "all_gather", "float32[29]"),
        ("DTensor", "all_gather", "int64[7]"),
        ("", "recv", "float16[2]"),
    ]
    assert {(each.group, *sorted(each.ranks)) for each in calls} == {("the default group", 0, 1)}


@pytest.mark.system
def test_reading_the_recorder_imports_nothing_into_the_job(box):
    script = """
    rank = int(os.fork() == 0)
    dist = torch.distributed
    dist.init_process_group("gloo", "file://" + os.path.abspath("group"), rank=rank, world_size=2)
    before = set(sys.modules)
    hold_up("# barrier")
    dist.barrier()  # barrier
    if not rank: print([name for name in sys.modules.keys() - before if "torch" in name])
    """
    result = box.python(script + ENDED, prelude=TORCH_PRELUDE + WAITED)
    assert (result.returncode, result.stdout) == (0, "[]\n"), result.stderr


@pytest.mark.system
def test_validating_alone_through_ddp_is_a_deadlock_live_and_after_a_kill(box):
    script = """
    if not rank: validate(model)
    dist.barrier()  # barrier
    """
    job = box.start_python(TRAINED + script, prelude=PRELUDE)
    live = box.wait_for_finding("hang")
    box.close()
    wait_for(lambda: box.report()["run"]["state"] == "killed" and job.poll())
    [afterwards] = box.report()["findings"]
    validation, barrier = box.line("# validation"), box.line("# barrier")
    for found in (live, afterwards):
        assert found["summary"].startswith("Deadlock") and found["summary"].endswith(
            f"rank 0 is in broadcast at train.py:{validation}, "
            f"but rank 1 is in barrier at train.py:{barrier}"
        )
        assert (found["rank"], found["line"]) == (0, validation)
        assert "model.module" in found["advice"]


@pytest.mark.system
def test_a_job_that_dies_of_the_timeout_names_the_rank_that_was_awaited(box):
    script = """
    import datetime
    dist.barrier()
    hasty = dist.new_group(timeout=datetime.timedelta(seconds=6))
    if rank:
        while not os.path.exists("timed out"): time.sleep(0.05)  # late
    try:
        dist.all_reduce(torch.ones(1), group=hasty)
    finally:
        open("timed out", "w").close()
        if not rank: os.wait()
    """
    assert box.fork(TRAINED + script, prelude=PRELUDE).returncode == 1
    [found] = [each for each in box.report()["findings"] if each["kind"] == "hang"]
    assert (found["rank"], found["line"]) == (1, box.line("# late"))
    assert "has not joined all_reduce" in found["summary"]
    assert found["summary"].endswith("rank 0 timed out after 6s")
    _heading, lead, *_ = box.gpuwatch("report").stdout.split("\n\n")
    assert lead.startswith("▲ Rank 1") and "has not joined all_reduce" in lead


@pytest.mark.system
def test_waiting_for_a_rank_that_validates_saves_or_trains_in_a_subgroup_is_no_hang(box):
    script = """
    alone = dist.new_group([1])
    while rank and not waited(7, "# validated"): validate(model.module); time.sleep(0.3)
    dist.barrier()  # validated
    class Slow:
        def __reduce__(self):
            while not waited(7, "# saved"): time.sleep(0.3)
            return int, ()
    if rank: torch.save(Slow(), "checkpoint")
    dist.barrier()  # saved
    model = model.module.train()
    while rank and not waited(7, "# trained"):
        for x, y in DataLoader(rows(8), 8): train_on(x, y, optimizer)
        dist.all_reduce(x, group=alone); time.sleep(0.3)
    (dist.send if rank else dist.recv)(x, 1 - rank)  # trained
    """
    result = box.fork(TRAINED + script + ENDED, prelude=PRELUDE)
    assert result.returncode == 0, result.stderr
    run = recorded_run(box)
    assert len(calls_waited_in(run)) >= 3 and not was_ever_stuck(run)


@pytest.mark.system
def test_with_the_recorder_off_the_rank_that_is_behind_is_still_named(box):
    script = """
    if rank: time.sleep(1000)  # late
    dist.barrier()
    """
    box.start_python(TRAINED + script, prelude=PRELUDE, TORCH_FR_BUFFER_SIZE="0")
    found = wait_for(lambda: "joined" in (f := box.wait_for_finding("hang"))["summary"] and f)
    assert (found["rank"], found["line"]) == (1, box.line("# late"))
    assert "has not joined a collective" in found["summary"]
