"""The jobs of footprint.py. `footprint_jobs.py JOB SIZE` writes its figures to $FIGURES."""

import atexit
import gc
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from pathlib import Path
from queue import SimpleQueue

import torch
import torch._dynamo  # every optimizer imports it
from torch import nn
from torch.utils.data import DataLoader

from memory import anonymous_mib

STEP_S = 0.02
PADDING_S = 0.019
PAIRS = 8
# These fall inside our threads' wakes, and are shown apart.
PAGE_WALK = "a worker's page walk"  # one system call, without the GIL
COLLECTION = "a garbage collection"  # of the script's objects, on whichever thread allocates next
STEPS_IN_A_TURN = 50  # a second, so that each turn has a wake of every thread
WARM_UP_S = 9  # the samplers run faster at first


def memory_mib(pid="self"):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 2**20


def watch():
    import gpuwatch

    gpuwatch.watch()
    return gpuwatch


def trainer(width, batch_size, workers=0, around=nullcontext):
    """Returns a function that makes so many steps."""
    model = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = [torch.randn(batch_size, width)] * 200_000
    source = iter(DataLoader(batches, batch_size=None, num_workers=workers))

    def train(steps):
        for x in itertools.islice(source, steps):
            with around(model):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), x).backward()
                optimizer.step()

    return train


def batch_size_for_20_ms():
    train = trainer(512, 256)
    train(5)
    began = time.thread_time()
    train(20)
    return round(256 * STEP_S * 20 / (time.thread_time() - began))


def paced_trainer():
    """A small real step, and 19 ms of CPU in small operators. A shared machine's speed drifts, and
    differs between processes, by far more than is measured here; a fixed amount of CPU does not."""
    factor = torch.randn(128, 128)

    @contextmanager
    def padded(model):
        yield
        end = time.thread_time() + PADDING_S
        while time.thread_time() < end:
            factor @ factor

    return trainer(16, 8, workers=2, around=padded)


def warm_up(train):
    for _ in range(2 * WARM_UP_S):
        train(1)
        time.sleep(0.5)


def cpu_s_with_workers():
    # Linux's number for another process's CPU clock.
    clocks = [~worker.pid << 3 | 2 for worker in multiprocessing.active_children()]
    return time.process_time() + sum(map(time.clock_gettime, clocks))


CLOCKS = {"wall": time.perf_counter, "thread": time.thread_time, "cpu": cpu_s_with_workers}


def take_turns(turns, is_watched):
    if is_watched:
        watch()
    train = paced_trainer()
    warm_up(train)
    turns.send(None)
    while turns.recv():
        before = [clock() for clock in CLOCKS.values()]
        train(STEPS_IN_A_TURN)
        turns.send([clock() - then for clock, then in zip(CLOCKS.values(), before, strict=True)])


def slowdown(rounds):
    """A bare fork and a watched one take turns, so that the machine's drift falls on both."""
    forks = multiprocessing.get_context("fork")
    pairs = []
    for _ in range(PAIRS):
        pipes = [forks.Pipe(), forks.Pipe()]
        jobs = [
            forks.Process(target=take_turns, args=(theirs, is_watched))
            for is_watched, (_, theirs) in enumerate(pipes)
        ]
        for job in jobs:
            job.start()
        turns, times = [ours for ours, _ in pipes], ([], [])
        for turn in turns:
            turn.recv()
        for number in range(rounds):
            for side in (number % 2, 1 - number % 2):
                turns[side].send(True)
                times[side].append(turns[side].recv())
        for turn, job in zip(turns, jobs, strict=True):
            turn.send(False)
            job.join()
        pairs.append(list(zip(*times, strict=True)))
    return {
        name: [statistics.median(b[at] / a[at] - 1 for a, b in pair) for pair in pairs]
        for at, name in enumerate(CLOCKS)
    }


def wakes(seconds):
    """The CPU time of each of our threads, from one call that blocks to the next."""
    from gpuwatch import threads
    from gpuwatch.publishing import publisher, recorder, sockets
    from gpuwatch.sampling.host import job
    from gpuwatch.sampling.stacks import sampler

    spent, woke, collection_began = defaultdict(list), {}, 0

    def our_thread():
        ident = threading.get_ident()
        return next((each.name for each in threads._running.copy() if each.ident == ident), None)

    def timed(blocks):
        def call(*arguments, **options):
            if (thread := our_thread()) and thread in woke:
                spent[thread].append(time.thread_time() - woke[thread])
            result = blocks(*arguments, **options)
            woke[thread] = time.thread_time()
            return result

        return call

    def set_apart(name, began):
        if (thread := our_thread()) and thread in woke:
            spent[name].append(time.thread_time() - began)
            woke[thread] += spent[name][-1]

    def walk(pid, read=job._private_bytes):
        began = time.thread_time()
        size = read(pid)
        set_apart(PAGE_WALK, began)
        return size

    def collecting(phase, _):
        nonlocal collection_began
        if phase == "start":
            collection_began = time.thread_time()
        else:
            set_apart(COLLECTION, collection_began)

    job._private_bytes = walk
    gc.callbacks.append(collecting)
    sampler.sleep, publisher.wait_readable = timed(sampler.sleep), timed(publisher.wait_readable)
    sockets.wait_readable = timed(sockets.wait_readable)
    threads.Flag.wait = timed(threads.Flag.wait)
    recorder.SimpleQueue = type("Queue", (SimpleQueue,), {"get": timed(SimpleQueue.get)})
    batch_size = batch_size_for_20_ms()
    watch()
    train = trainer(512, batch_size, workers=2)
    warm_up(train)
    spent.clear()
    train(round(seconds / STEP_S))
    return dict(spent)


def cost(steps):
    """Of one contender: its start, and then a loop of tiny steps."""
    contender, around = os.environ["CONTENDER"], nullcontext
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    if contender == "gpuwatch":
        watch()
    elif contender == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        around = traceml_ai.trace_step
    figures = {"wall_s": time.perf_counter() - wall_s, "cpu_s": time.process_time() - cpu_s}
    trainer(16, 8, around=around)(steps)
    figures["mib"] = memory_mib()
    if contender == "traceml":
        import psutil

        torchrun, launcher, *_ = psutil.Process().parents()
        (aggregator,) = (child for child in launcher.children() if child != torchrun)
        figures["aggregator_mib"] = memory_mib(aggregator.pid)
    return figures


def many_steps(steps):
    """Steps by hand, some ten thousand a second. Gives the memory after each tenth."""
    gpuwatch, memory = watch(), []
    for step, _ in enumerate(gpuwatch.batches(itertools.repeat([0] * 8, steps)), 1):
        gpuwatch.log(loss=1 / step)
        gpuwatch.step()
        if step % 100 == 0:
            time.sleep(0.001)
        if step % (steps // 10) == 0:
            memory.append(anonymous_mib())
    return memory


def stuck_exit(steps):
    """Its journal's writes never return. Saves how long the exit then takes."""
    from gpuwatch.records.journal import JournalWriter

    JournalWriter.append = lambda *_: threading.Event().wait()
    exits = []
    atexit.register(lambda: save(time.perf_counter() - exits[0]))  # it runs after gpuwatch's
    gpuwatch = watch()
    for _ in range(steps):
        gpuwatch.step()
    atexit.register(lambda: exits.append(time.perf_counter()))


def save(figures):
    Path(os.environ["FIGURES"]).write_text(json.dumps(figures))


if __name__ == "__main__":
    torch.set_num_threads(1)
    job = {job.__name__: job for job in (slowdown, wakes, cost, many_steps, stuck_exit)}[
        sys.argv[1]
    ]
    save(job(int(sys.argv[2])))
