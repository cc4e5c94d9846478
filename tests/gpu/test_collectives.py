"""NCCL's Flight Recorder, read beside two ranks on a device."""

from support.forked_ranks import WAITED, calls_waited_in, recorded_run, was_ever_stuck

START = f"""\
import datetime, os, sys, time, torch, torch.distributed as dist, gpuwatch
from support.gpu_work import Training, loader
gpuwatch.watch()
rank = int(os.fork() == 0)
torch.set_num_threads(1)  # as forkserver.py does after its fork
torch.cuda.set_device(rank)
dist.init_process_group("nccl", "file://" + os.path.abspath("group"), rank=rank, world_size=2)
x = torch.ones(4, device="cuda")
training = Training(ms=3)
for _ in loader(5): training.step().item(); dist.all_reduce(x)
{WAITED}
"""
ENDED = """
    dist.destroy_process_group()
    if not rank: sys.exit(os.wait()[1] >> 8)
"""


def test_calls_are_seen_after_a_batch_of_messages_and_a_capture_is_left_alone(box, gpu):
    gpu(gpus=2)
    script = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    def exchange():
        calls = [dist.P2POp(each, x.clone(), 1 - rank) for each in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(calls): work.wait()  # exchange
        x.sum().item()
    exchange()
    hold_up("# exchange")
    exchange()
    model = fully_shard(torch.nn.Linear(4, 4).cuda(), mesh=init_device_mesh("cuda", (2,)))
    hold_up("# sharded")
    model(x).sum().item()  # sharded
    if rank:
        while not os.path.exists("captured"): time.sleep(0.05)
    work = dist.all_reduce(x, async_op=True)
    if not rank:
        dumps, dump = [], torch._C._distributed_c10d._dump_nccl_trace
        torch._C._distributed_c10d._dump_nccl_trace = lambda *a: dumps.append(a[0]) or dump(*a)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            x.add_(1)
            while len(dumps) < 2: time.sleep(1.5)
            assert not any(dumps), "the entries were read during a capture"
            graph.capture_end()
        open("captured", "w").close()
    work.wait()
    """
    result = box.fork(script + ENDED, prelude=START, NCCL_SOCKET_IFNAME="lo")
    assert result.returncode == 0 and " is off" not in result.stderr, result.stderr
    run = recorded_run(box)
    send, gather = calls_waited_in(run)[:2]
    assert (send.operation, send.number, send.ranks, send.on_device) == ("send", 2, [0, 1], True)
    assert (gather.made_by, gather.operation) == ("FSDP", "all_gather_into_tensor")
    assert all(len(record.unfinished) <= 2 for record in run.lead.standstills.items)


def test_different_calls_in_validation_are_a_deadlock(box, gpu):
    gpu(gpus=2)
    gpu.needs_standin()  # What a real NCCL does with them is undefined.
    script = """
    with gpuwatch.phase("eval"):
        if rank: dist.barrier()  # barrier
        else: dist.broadcast(x, 0)  # broadcast
        x.sum().item()
    """
    box.start_python(script, prelude=START, NCCL_SOCKET_IFNAME="lo")
    found = box.wait_for_finding("hang")
    assert (found["rank"], found["line"]) == (0, box.line("# broadcast"))
    assert found["summary"].endswith(f"rank 1 is in barrier at train.py:{box.line('# barrier')}")


def test_a_collective_behind_long_kernels_in_validation_is_no_hang(box, gpu):
    gpu(gpus=2)
    gpu.needs_standin()
    script = """
    with gpuwatch.phase("eval"):
        torch.cuda._sleep(8 * 10**9 * rank)
        dist.all_reduce(x)
        x.sum().item()
    """
    assert box.fork(script + ENDED, prelude=START, NCCL_SOCKET_IFNAME="lo").returncode == 0
    run = recorded_run(box)
    assert calls_waited_in(run) and not was_ever_stuck(run)
