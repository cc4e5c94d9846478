"""Scripts and commands for jobs of several ranks, and nodes made of network namespaces."""

import os
import shutil
import socket
import subprocess
import sys
import uuid

import pytest

PRELUDE = """\
import os, sys, time
import torch, torch.distributed as dist
from torch.utils.data import DataLoader
import gpuwatch

def train(steps, each=lambda step: None):
    # No optimizer object: the first one imports the compiler, which takes seconds in each rank.
    weight = torch.ones(4, requires_grad=True)
    for step, batch in enumerate(DataLoader(torch.ones(8 * steps, 4), batch_size=8), 1):
        (batch @ weight).sum().backward()
        if dist.is_initialized(): dist.all_reduce(weight.grad)
        each(step)

def until(name):
    while not os.path.exists(name): time.sleep(0.02)
"""
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_NODE = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def srun_variables(rank, tasks=2, job="41", step="0"):
    """As Slurm 22.05's srun sets them."""
    names = {"PROCID": rank, "LOCALID": rank, "NTASKS": tasks, "JOB_ID": job, "STEP_ID": step}
    names |= {"CLUSTER_NAME": "test", "SRUN_COMM_PORT": 40001, "NNODES": 1}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def succeed(*processes):
    """Returns what they wrote to stderr."""
    errors = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), errors
    return "".join(errors)


def totals(report):
    return report["steps"], report["samples"], [rank["rank"] for rank in report["ranks"]]


class Nodes:
    """Two namespaces with no route out. The job's link is `job`; `side` can be cut without it."""

    def __init__(self):
        self.names = [f"gpuwatch-{uuid.uuid4().hex[:8]}" for _ in range(2)]
        if shutil.which("ip") is None or os.geteuid() != 0:
            pytest.skip("network namespaces need ip and root")
        if subprocess.run(["ip", "netns", "add", self.names[0]], capture_output=True).returncode:
            pytest.skip("this machine does not allow network namespaces")
        subprocess.run(["ip", "netns", "add", self.names[1]], check=True)
        for network, link in enumerate(("side", "job")):
            self.ip(0, f"link add {link} type veth peer name {link} netns {self.names[1]}")
            for node in (0, 1):
                self.ip(node, f"address add 10.77.{network}.{node + 1}/24 dev {link}")
                self.ip(node, f"link set {link} up")
                self.ip(node, "link set lo up")

    def ip(self, node, command):
        subprocess.run(["ip", "-n", self.names[node], *command.split()], check=True)

    def on(self, node):
        return ["ip", "netns", "exec", self.names[node]]

    def close(self):
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", name], check=True)
