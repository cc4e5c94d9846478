"""Faults in the use of CPUs and memory. They are sized from the number of cores."""

import os
import subprocess
import sys

import torch

from cases import case
from cases.workload import BATCH, Trainer, loader

CORES = sorted(os.sched_getaffinity(0))


@case("cpu_contention", sampled=True)
def other_programs_take_the_cpu(fixed):
    spin = [sys.executable, "-c", "while True: pass"]
    others = [] if fixed else [subprocess.Popen(spin) for _ in range(2 * len(CORES))]
    try:
        Trainer().fit(loader(70))
    finally:
        for other in others:
            other.kill()


@case("cpu_contention", sampled=True)
def threads_sized_for_a_larger_machine(fixed):
    torch.set_num_threads(len(CORES) * (1 if fixed else 16))
    Trainer(paced=False).fit(loader(200))


@case("cpu_contention", sampled=True)
def pinned_to_one_core_with_a_worker(fixed):
    if not fixed:
        os.sched_setaffinity(0, CORES[:1])
    Trainer().fit(loader(90, lambda index: sum(range(15_000)), num_workers=1))


@case("memory_growth", predicts=False)
def a_loss_total_keeps_its_graph(fixed):
    trainer, total = Trainer(paced=False), 0
    for step, batch in enumerate(loader(350)):
        trainer.step(*batch)
        total += trainer.loss(batch[0][:8], batch[1][:8]) if step else 0


@case("memory_growth", predicts=False)
def forked_workers_copy_a_list(fixed):
    index = [{"path": f"{number}.jpg"} for number in range(2_500_000)]
    steps = 1400
    each = len(index) // (steps * BATCH)
    Trainer().fit(loader(steps, lambda at: len(index[at * each : (at + 1) * each]), num_workers=1))
