"""A batch that several ranks work on counts once."""

import textwrap

import pytest

from gpuwatch.records.counting import REPLICATED, SPLIT, Counting
from gpuwatch_tui.model.sharing import sharing
from support.ranks import ON_LOOPBACK, PRELUDE, free_port, succeed

JOB = """
    gpuwatch.watch()
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), torch.nn.Linear(4, 1)
    same = torch.arange(96.0).view(24, 4)
    def replicated(): return torch.nn.parallel.DistributedDataParallel(model)
    def run(net, batches, part=slice(None)):
        for batch in batches: net(batch[part]).sum().backward()
        dist.barrier()
"""
JOBS = {
    "each has its own batches": ("run(model, DataLoader(same + rank, 8))", 48, None),
    "each has part of the model": ("run(model, DataLoader(same, 8))", 24, "counted once"),
    "each keeps a slice": (
        "run(replicated(), DataLoader(same, 8), slice(rank, None, 2))",
        24,
        "counted once",
    ),
    "replicas with no loader": ("run(replicated(), same.split(8))", 48, None),
    "no loader, and no sign": (
        "run(model, same.split(8))",
        None,
        "unclear whether the ranks share",
    ),
}


@pytest.mark.system
@pytest.mark.parametrize(("loop", "samples", "note"), JOBS.values(), ids=JOBS)
def test_the_run_counts_each_sample_once(box, loop, samples, note):
    variables = ON_LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    source = textwrap.dedent(JOB) + loop
    ranks = [
        box.start_python(source, f"rank{rank}.py", PRELUDE, RANK=str(rank), **variables)
        for rank in range(2)
    ]
    succeed(*ranks)
    report = box.report()
    assert report["samples"] == samples
    notes = [each for each in report["notes"] if "batches" in each]
    assert [note in each for each in notes] == ([True] if note else [])
    assert (report["samples_per_s"] is None) == (samples is None)


@pytest.mark.parametrize(
    ("ranks", "counted"),
    [
        ([Counting(fingerprint=(group, 9)) for group in (1, 1, 2, 2)], [0, 2]),
        ([Counting(fingerprint=(1, 2), model_spread=REPLICATED)] * 2, [0, 1]),
        ([Counting(fingerprint=(1, 2), samples_given=True)] * 2, [0, 1]),
        ([Counting(fingerprint=(1, 1))] * 2, [0, 1]),
        ([Counting(samples_inferred=True, model_spread=SPLIT)] * 2, [0]),
        ([Counting()] * 2, [0, 1]),
    ],
)
def test_one_rank_of_each_group_is_counted(ranks, counted):
    assert list(sharing(ranks).samples_of) == counted
