"""Cases on the tests' simulated device and NVML stand-in, which imitate a GPU's timing only."""

import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

from cases import case
from cases.workload import start_timer
from support.devices import imitate_cuda


def train(steps, device_ms, between=lambda wait: None, load=lambda: None, **readings):
    os.environ.update({f"NVML_STANDIN_{name}": str(value) for name, value in readings.items()})
    device, on_device = imitate_cuda(torch)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def item():
        time.sleep(device.backlog_ns() / 1e9)

    def collate(items):
        load()
        return torch.ones(8, 8)

    for x in DataLoader(range(steps), collate_fn=collate):
        start_timer()
        loss = on_device(model(x).mean())
        device.launch(int(device_ms * 1e6))
        loss.backward()
        optimizer.step()
        time.sleep(max(0, device.backlog_ns() / 1e9 - 0.1))  # a real queue has its limit too
        between(item)
    item()


BUSY = {"MEM_USED_MIB": 60_000, "UTIL": 99}


@case("host_code", imitates_gpu=True)
def a_sync_exposes_logging(fixed):
    def log(item):
        if not fixed:
            item()
        time.sleep(0.012)

    train(100, 20, log, **BUSY | {"UTIL": 60})


@case(None, imitates_gpu=True)
def a_sync_that_costs_little():
    """The host spends nearly all its time in the sync, and removing it would gain 4% at most."""
    train(60, 60, lambda item: item(), **BUSY | {"UTIL": 96})


@case(None, imitates_gpu=True)
def a_fetch_hidden_by_queued_work():
    train(120, 30, load=lambda: time.sleep(0.015), **BUSY)


@case("input_bound", imitates_gpu=True)
def a_fetch_that_starves_the_device(fixed):
    train(100, 15, load=lambda: time.sleep(0 if fixed else 0.035), **BUSY | {"UTIL": 40})


@case("small_batch", imitates_gpu=True, predicts=False)
def a_batch_too_small_for_the_gpu(fixed):
    train(4000, 0.1, UTIL=9, MEM_USED_MIB=2000)


@case("gpu_throttled", imitates_gpu=True)
def a_hot_gpu(fixed):
    train(100, 20 if fixed else 40, **BUSY, REASONS="0x40", SM_MHZ=990)
