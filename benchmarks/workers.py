"""What a DataLoader's workers cost here, and whether the forecast of their gain comes true.

First it times the costs that diagnosis/loading assumes for a job with no workers. Then it watches
some jobs, and times each of them without gpuwatch, as it is and with the advised settings. The
machine must be otherwise idle.
"""

import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.utils.data import DataLoader

import gpuwatch
from reports.score import PERSISTENT, WORKERS

OTHER_WAY = re.compile(r"Another fix, about ([\d.]+)× faster: (.*)")


@dataclass(frozen=True)
class Job:
    loading: Callable[[float], None]
    load_ms: float
    stepping: Callable[[float], None]
    step_ms: float
    batches: int
    passes: int = 1
    tensors: int = 2
    size_bytes: int = 16
    workers: int = 0
    persistent: bool = False

    def __len__(self) -> int:
        return self.batches

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        self.loading(self.load_ms)
        return [torch.ones(self.size_bytes // 4) for _ in range(self.tensors)]

    def loader(self) -> DataLoader:
        return DataLoader(self, None, num_workers=self.workers, persistent_workers=self.persistent)


# The amounts of work are fixed, and take about so many milliseconds on one core.
def interpret(ms: float) -> None:
    sum(number * number for number in range(int(21_000 * ms)))


def multiply(ms: float) -> None:
    square = torch.ones(256, 256)
    for _ in range(int(2.7 * ms)):
        square @ square


def transform(ms: float) -> None:
    pixels = torch.ones(256, 256)
    for _ in range(int(2.7 * ms)):
        pixels.mm(pixels.T)


def sleep(ms: float) -> None:
    time.sleep(ms / 1000)


JOBS = {
    "Python beside multiplying": Job(interpret, 20, multiply, 20, 50),
    "multiplying beside multiplying": Job(transform, 20, multiply, 20, 50),
    "light loading": Job(interpret, 6, multiply, 20, 70),
    "the step waits, as for a GPU": Job(interpret, 20, sleep, 20, 50),
    "short passes": Job(interpret, 20, sleep, 20, 8, passes=7),
    "blocked reads": Job(sleep, 30, multiply, 10, 80),
    "blocked reads, one worker": Job(sleep, 30, multiply, 10, 80, workers=1),
    "restarts": Job(interpret, 8, multiply, 10, 8, passes=15, workers=2),
    "many tensors": Job(interpret, 0.1, multiply, 10, 80, tensors=24, workers=1),
}


def train(job: Job, folder: str | None, seconds: "multiprocessing.Queue[float]") -> None:
    if folder is not None:
        os.environ |= {"GPUWATCH_DIR": folder, "CUDA_VISIBLE_DEVICES": ""}
        gpuwatch.watch()
    model, loader, began = torch.nn.Linear(4, 1), job.loader(), None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(job.passes):
        for batch in loader:
            began = began or time.perf_counter()
            loss = model(batch[0][None]).sum()
            loss.register_hook(lambda _: job.stepping(job.step_ms))
            loss.backward()
            optimizer.step()
    seconds.put(time.perf_counter() - began)


def seconds_of(job: Job, folder: str | None = None) -> float:
    seconds = multiprocessing.Queue()
    process = multiprocessing.Process(target=train, args=(job, folder, seconds))
    process.start()
    process.join()
    return seconds.get_nowait()


def advised_setting(job: Job) -> tuple[float, str] | None:
    """Returns the promised gain and the words of the first finding's best change of settings."""
    with tempfile.TemporaryDirectory() as folder:
        seconds_of(job, folder)
        command = [sys.executable, "-m", "gpuwatch_tui", "report", "--json"]
        report = subprocess.check_output(command, env=os.environ | {"GPUWATCH_DIR": folder})
    for first in [each for each in json.loads(report)["findings"] if each["phase"] == "data"][:1]:
        others = [
            (float(gain), f"{words} (not first)")
            for gain, words in OTHER_WAY.findall("\n".join(first["evidence"]))
        ]
        for gain, words in [(first["speedup"], first["advice"]), *others]:
            if WORKERS.search(words) or PERSISTENT.search(words):
                return gain, words
    return None


def print_costs() -> None:
    empty = Job(interpret, 0, interpret, 0, 40, tensors=0, workers=1)
    starts = []
    for _ in range(9):
        began = time.perf_counter()
        list(replace(empty, batches=1).loader())
        starts.append(time.perf_counter() - began)
    print(f"starting and stopping a worker: {statistics.median(starts) * 1e3:.1f} ms")
    for tensors, size_bytes in ((0, 0), (1, 16), (20, 16), (1, 16 << 20)):
        batches, waits = iter(replace(empty, tensors=tensors, size_bytes=size_bytes).loader()), []
        for _ in range(15):
            sleep(50)
            began = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - began)
        wait_ms = statistics.median(waits) * 1e3
        print(f"taking over {tensors} tensors of {size_bytes:,} bytes: {wait_ms:.2f} ms")


def main() -> None:
    multiprocessing.set_start_method("fork")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)])  # imports the compiler once, for every fork
    print_costs()
    print(f"\n{'job':32}{'promised':>9}{'measured':>10}{'error':>7}")
    for name, job in JOBS.items():
        if (found := advised_setting(job)) is None:
            print(f"{name:32}no setting is advised", flush=True)
            continue
        promised, words = found
        workers = WORKERS.search(words)
        advised = replace(job, persistent=bool(PERSISTENT.search(words)))
        advised = replace(advised, workers=int(workers[1]) if workers else job.workers)
        measured = seconds_of(job) / seconds_of(advised)
        error = promised / measured - 1
        print(f"{name:32}{promised:8.2f}×{measured:9.2f}×{error:+7.0%}  {words}", flush=True)


if __name__ == "__main__":
    main()
