"""Two real ranks, with gloo on loopback."""

import sys

import pytest

from support.box import TORCH_PRELUDE, wait_for
from support.forked_ranks import FORKED_GROUP, IMPORTS

GROUP = f"""{IMPORTS}
dist.init_process_group("gloo")
rank = dist.get_rank()
"""
DELAYED = """
PLACE = os.environ["PLACE"]
def late(place): return rank == 1 and place == PLACE
class Rows(Dataset):
    def __len__(self): return 100
    def __getitem__(self, index):
        if late("data"): time.sleep(0.03)  # data
        return torch.ones(8, 4).cumsum(0) * (index + rank), torch.ones(8, 1)
class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()
    @staticmethod
    def backward(context, gradient):
        if late("backward"): time.sleep(0.03)  # backward
        return gradient
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
    def forward(self, x):
        if late("forward"): time.sleep(0.03)  # forward
        hidden = checkpoint(self.first, x.requires_grad_(), use_reentrant=True)
        return self.last(Slow.apply(self.norm(hidden)))
model = DDP(Net())
optimizer = sgd()
for x, y in DataLoader(Rows(), None):
    train_on(x, y, optimizer)
if rank == 0: print([p.tolist() for p in model.parameters()])
dist.destroy_process_group()
"""


def torchrun(box, source):
    script = box.write(source, prelude=TORCH_PRELUDE + GROUP)
    box.variables["GLOO_SOCKET_IFNAME"] = "lo"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    return [
        *launcher,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        script,
    ]


@pytest.mark.system
@pytest.mark.parametrize("place", ["data", "forward", "backward"])
def test_a_delay_is_pinned_on_its_rank_phase_and_line(box, place):
    result = box.run(*torchrun(box, DELAYED), PLACE=place)
    assert result.returncode == 0, result.stderr
    report = box.report()
    assert (report["steps"], report["samples"]) == (100, 1600)
    [found] = [finding for finding in report["findings"] if finding["kind"] == "straggler"]
    assert (found["rank"], found["phase"], found["line"]) == (1, place, box.line(f"# {place}"))
    assert report["ranks"][0]["time_s"]["communication"] > 2


def test_weights_are_identical_and_waits_are_seen(box):
    script = FORKED_GROUP + DELAYED + "if not rank: sys.exit(os.wait()[1] >> 8)"
    box.variables |= {"GLOO_SOCKET_IFNAME": "lo", "PLACE": "backward"}
    fast, slow = (rank["time_s"] for rank in box.train(script)["ranks"])
    assert fast["communication"] > slow["communication"] and slow["backward"] > 2.9
    watched = box.stdout
    (box.folder / "group").unlink(missing_ok=True)
    box.variables |= {"GPUWATCH": "0", "PLACE": ""}
    box.train(script)
    assert watched == box.stdout != ""


@pytest.mark.system
def test_an_even_job_on_busy_cpus_names_nobody(box):
    for _ in range(3):
        box.start(sys.executable, "-c", "while True: pass")
    assert (
        box.run(*torchrun(box, DELAYED.replace("return 100", "return 300")), PLACE="").returncode
        == 0
    )
    assert "straggler" not in [finding["kind"] for finding in box.report()["findings"]]


@pytest.mark.system
@pytest.mark.parametrize(
    "training",
    [
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        for part in (model[0], model): fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        def exchange(): pass
        """,
        """
        def exchange(): dist.all_to_all_single(torch.empty(2), torch.ones(2), async_op=True).wait()
        """,
    ],
    ids=["fsdp", "own collective"],
)
def test_waits_without_ddp(box, training):
    loop = """
        optimizer = sgd()
        for x, y in DataLoader(rows(800), 8, shuffle=True, generator=torch.Generator().manual_seed(rank)):
            time.sleep(0.03 * rank)
            exchange()
            train_on(x, y, optimizer)
        dist.destroy_process_group()
    """
    result = box.run(*torchrun(box, training + loop))
    assert result.returncode == 0, result.stderr
    report = box.report()
    assert report["ranks"][0]["time_s"]["communication"] > 2 and report["notes"] == []
    assert [f["rank"] for f in report["findings"] if f["kind"] == "straggler"] == [1]


@pytest.mark.parametrize(
    "afterwards",
    ["dist.barrier(elsewhere)", pytest.param("threading.Event().wait()", marks=pytest.mark.system)],
)
def test_with_uneven_batch_counts_the_rank_that_left_is_named(box, afterwards):
    script = f"""
        elsewhere = dist.new_group()
        model = DDP(model)
        optimizer = sgd()
        for x, y in DataLoader(rows(8 * (50 - 5 * rank)), 8):
            train_on(x, y, optimizer)
        {afterwards}  # left
    """
    box.start_python(script, prelude=TORCH_PRELUDE + FORKED_GROUP, GLOO_SOCKET_IFNAME="lo")
    found = wait_for(lambda: (f := box.wait_for_finding("hang"))["rank"] == 1 and f)
    said = "rank 1 is in barrier" if "barrier" in afterwards else "has not joined all_reduce"
    assert said in found["summary"] and "same number of batches" in found["advice"]
    assert found["line"] == box.line("# left")
    assert [stack["owner"].split(",")[0] for stack in found["stacks"]] == ["rank 1", "rank 0"]


def test_groups_written_in_python_and_compiled_collectives_work_as_before(box):
    box.variables["GLOO_SOCKET_IFNAME"] = "lo"
    box.train("""
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        class Group(dist.ProcessGroup):
            def barrier(self, *options): return super().barrier(*options)
        try: Group(0, 1).barrier(dist.BarrierOptions())
        except RuntimeError as error: print(type(error).__name__)
        @torch.compile(fullgraph=True, backend="eager")
        def summed(x):
            dist.all_reduce(x)
            return x + 1
        print(summed(torch.ones(1)).item())
    """)
    assert box.stdout.split() == ["RuntimeError", "2.0"]
