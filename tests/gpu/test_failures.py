"""Jobs on a device that hang or die."""

import socket
import sys

import pytest

from support.box import wait_for

START = """\
import os, sys, time, torch, gpuwatch
from support.gpu_cases import captured
from support.gpu_work import Training, loader
gpuwatch.watch()
"""
RANKS = """
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl")
    training = Training(ms=9)
    training.model = torch.nn.parallel.DistributedDataParallel(training.model)
    for step, _ in enumerate(loader(int(os.environ["STEPS"]))):
        training.step().item()
        if {when} and rank == int(os.environ["ODD_RANK"]):
            {fault}  # here
    torch.distributed.destroy_process_group()
"""


def start_ranks(box, count, fault, odd_rank, steps, when="step == 20"):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = box.write(RANKS.format(fault=fault, when=when), prelude=START)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NCCL_SOCKET_IFNAME": "lo"}
    variables |= {"WORLD_SIZE": count, "ODD_RANK": odd_rank, "STEPS": steps}
    variables = {name: str(value) for name, value in variables.items()}
    return [
        box.start(sys.executable, script, RANK=str(rank), LOCAL_RANK=str(rank), **variables)
        for rank in range(count)
    ]


@pytest.mark.parametrize(
    ("fault", "said"), [("time.sleep(1000)", "has not joined"), ("os._exit(1)", "died first")]
)
def test_under_nccl_the_rank_that_is_stuck_or_dead_is_named_with_its_line(box, gpu, fault, said):
    gpu(gpus=3)
    start_ranks(box, 3, fault, odd_rank=1, steps=1000)
    hang = box.wait_for_finding("hang")
    assert (hang["rank"], hang["line"]) == (1, box.line("# here"))
    assert said in hang["summary"] and "ranks 0, 2 have waited" in hang["summary"]


def test_a_rank_that_stalls_holds_up_the_others_and_its_time_is_claimed_once(box, gpu):
    gpu(gpus=2)
    for rank in start_ranks(box, 2, "time.sleep(0.03)", odd_rank=1, steps=80, when="True"):
        rank.communicate()
    report = box.report()
    slow = next(found for found in report["findings"] if found["kind"] == "straggler")
    assert (slow["rank"], slow["line"]) == (1, box.line("# here"))
    claimed_s = sum(found["lost_s"] or 0 for found in report["findings"] if found["rank"] == 1)
    assert claimed_s <= 1.01 * report["ranks"][1]["exposed_s"]


def test_one_rank_of_nccl_trains_to_its_end(box, gpu):
    [rank] = start_ranks(box, 1, "pass", odd_rank=0, steps=40)
    errors = rank.communicate()[1]
    assert rank.returncode == 0 and " is off" not in errors, errors
    assert box.report()["steps"] == 40


def test_a_hook_that_sticks_on_autograds_thread_is_named(box, gpu):
    script = """
        def hook(gradient):
            if step == 5:
                time.sleep(1000)  # here
        training = Training(ms=9)
        training.model.linear.weight.register_hook(hook)
        for step, _ in enumerate(loader(10)): training.step().item()
    """
    box.start_python(script, prelude=START)
    hang = box.wait_for_finding("hang")
    assert hang["line"] == box.line("# here")
    functions = [frame["function"] for frame in hang["stacks"][0]["frames"]]
    assert functions.index("backward") < functions.index("hook")


def test_a_host_that_waits_for_the_steps_it_has_queued_is_not_stuck(box, gpu):
    script = """
        graph, loss = captured(Training(ms=60), warm_up=1)
        for _ in range(140): graph.replay()
        loss.item()
    """
    job, seen = box.start_python(script, prelude=START), []

    def has_ended():
        for run in box.json("--once")["runs"]:
            seen.extend(found["kind"] for found in run["findings"])
        return job.poll() is not None

    wait_for(has_ended)
    assert "hang" not in seen and box.report()["steps"] == 141


def test_a_device_side_assert_is_the_scripts_own_error(box, gpu):
    script = """
        training = Training(ms=3)
        for step, _ in enumerate(loader(50)):
            torch._assert_async(torch.tensor(step < 20, device="cuda"))
            training.step().item()
    """
    result = box.fork(script, prelude=START)
    run = box.report()["run"]
    assert result.returncode != 0 and "Exception in thread" not in result.stderr
    assert run["state"] == "failed" and "device-side assert" in run["error"]
