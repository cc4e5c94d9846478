"""The live view of many simulated ranks, at 10 steps a second, through the real sockets."""

import argparse
import contextlib
import multiprocessing
import random
import re
import resource
import socket
import statistics
import sys
import tempfile
import time
import tracemalloc
from multiprocessing.synchronize import Barrier, Event
from pathlib import Path
from typing import Any

import zmq

from gpuwatch.publishing.publisher import TICK_S
from gpuwatch.publishing.server import Server
from gpuwatch.records import frames, paths
from gpuwatch.records.journal import JournalWriter
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.updates import RankNews
from simulation import Rank, opening
from viewing import Viewing

RUN_ID = "5ca1ab1e00"
STEP_NS = 100_000_000
STEPS_A_TICK = 5
RANKS_A_PROCESS = 64  # Starting a server takes longer with each descriptor that its process holds.
BACK, RESUME = "h", " "
KEYS = {"3": "Ranks", "2": "GPUs", "5": "Events", "6": "Processes", "\t": "Runs", "1": "Overview"}
KEYS |= {BACK: "going back", RESUME: "resuming"}


def straggler(size: int) -> int:
    return size * 2 // 3


def publish(runs: Path, ranks: range, size: int, ready: Barrier, stop: Event, sent: Any) -> None:
    """Each rank has the shim's own server and journal. Their ticks are spread evenly. `sent`
    gets the time of each tick, which a busy machine makes late."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
    with contextlib.ExitStack() as exits:
        jobs = []
        for rank in ranks:
            address = paths.socket_path(runs, RUN_ID, rank)
            inbox = exits.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            inbox.bind(str(paths.inbox_path(address)))
            exits.callback(paths.inbox_path(address).unlink, missing_ok=True)
            server = Server(address, list, list, lambda _: None)
            exits.callback(server.close)
            journal = JournalWriter(paths.journal_path(runs, RUN_ID, rank))
            waiting = 0.03 if rank == straggler(size) else 0.3
            jobs.append((Rank(rank, STEP_NS, waiting), server, journal))
        ready.wait()
        tick, began = 0, time.monotonic()
        while not stop.is_set():
            tick += 1
            for at, (job, server, journal) in enumerate(jobs):
                if at % 16 == 0:
                    due = began + (tick + at / len(jobs)) * TICK_S
                    time.sleep(max(0.0, due - time.monotonic()))
                if at == 0 and not sent[tick]:  # The screen shows the furthest rank's step.
                    sent[tick] = time.monotonic()
                records = job.tick(tick, STEPS_A_TICK)
                if tick == 1:
                    records[:0] = opening(RUN_ID, job.rank, size, time.monotonic() - began)
                encoded = frames.encode(frames.Frame(tick, tick, records))
                journal.append(encoded)
                with contextlib.suppress(zmq.Again):
                    server.answer_request()
                server.publish(tick, encoded)


def shown_step(view: Viewing) -> int | None:
    found = re.search(r"step ([\d,]+)", view.row(0))
    return int(found[1].replace(",", "")) if found else None


def held_kib(size: int, hours: float) -> tuple[float, float]:
    """The most that one rank's history takes, in the first and second halves of that time."""
    run, job, ticks = Run(RUN_ID), Rank(1, STEP_NS, 0.3), int(hours * 3600 / TICK_S)
    peaks = []
    run.process(1)  # only its history is measured
    tracemalloc.start()
    for tick in range(1, ticks + 1):
        records = [*(opening(RUN_ID, 1, size) if tick == 1 else ()), *job.tick(tick, STEPS_A_TICK)]
        for frame in frames.FrameParser().feed(frames.encode(frames.Frame(tick, tick, records))):
            run.apply(RankNews(1, frame))
        if tick in (ticks // 2, ticks):
            peaks.append(tracemalloc.get_traced_memory()[1] / 1024)
            tracemalloc.reset_peak()
    tracemalloc.stop()
    return peaks[0], peaks[-1]


def measure(view: Viewing, size: int, sent: Any, seconds: float) -> bool:
    first_s = view.until(lambda: f"{size} ranks" in view.row(0).replace(",", "")) - view.began
    print(f"first frame with the job   {first_s:.1f} s")
    named = f"Rank {straggler(size)} ("
    view.until(lambda: named in view.text or time.monotonic() > view.began + first_s + 30)
    is_named = named in view.text
    print(f"the planted straggler      {'named' if is_named else 'NOT NAMED'}")
    lags, memory, keys = [], [], {key: [] for key in KEYS}
    signs = {BACK: lambda: "PAUSED" in view.row(0), RESUME: lambda: "PAUSED" not in view.row(0)}
    start, cpu_s, step = time.monotonic(), view.cpu_s(), shown_step(view)
    while time.monotonic() < start + seconds:
        for key, presses in keys.items():
            presses.append((view.press(key, signs.get(key)), view.key_cpu_s))
            deadline = time.monotonic() + random.uniform(0.2, 0.8)
            while (left_s := deadline - time.monotonic()) > 0:
                view.read(left_s)
                if (now := shown_step(view)) and now > step and key != BACK:
                    step = now
                    lags.append(view.drawn - sent[step // STEPS_A_TICK])
        memory.append(view.memory_mib())
    share = (view.cpu_s() - cpu_s) / (time.monotonic() - start)
    print(f"CPU, at two keys a second  {share:.0%} of one core")
    print(
        f"from sending to the screen median {statistics.median(lags):.2f} s, most {max(lags):.2f} s"
    )
    ticks = step // STEPS_A_TICK
    pace = (ticks - 1) * STEPS_A_TICK / (sent[ticks] - sent[1])
    print(f"the ranks' own pace        {pace:.1f} steps a second")
    quarters = ", ".join(f"{memory[(len(memory) - 1) * n // 4]:.0f}" for n in range(5))
    print(f"memory, at each quarter    {quarters} MiB; peak {view.memory_mib('VmHWM'):.0f} MiB")
    for key, presses in keys.items():
        times, spent_s = zip(*presses, strict=True)
        median_ms, most_ms = 1e3 * statistics.median(times), 1e3 * max(times)
        print(
            f"key for {KEYS[key]:18} median {median_ms:.0f} ms, most {most_ms:.0f} ms; "
            f"the viewer's CPU meanwhile, most {1e3 * max(spent_s):.0f} ms"
        )
    return is_named


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=100)
    parser.add_argument("--hours", type=float, default=1, help="of one rank, fed at full speed")
    options = parser.parse_args()
    size, stop = options.ranks, multiprocessing.Event()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as exits:
        sent = multiprocessing.RawArray("d", int((options.seconds + 3600) / TICK_S))
        firsts = range(0, size, RANKS_A_PROCESS)
        ready = multiprocessing.Barrier(len(firsts) + 1)  # The ranks must start in step.
        for first in firsts:
            ranks = range(size)[first : first + RANKS_A_PROCESS]
            arguments = (Path(folder), ranks, size, ready, stop, sent)
            publisher = multiprocessing.Process(target=publish, args=arguments)
            publisher.start()
            exits.callback(publisher.join)
            exits.callback(stop.set)
        while ready.n_waiting < ready.parties - 1:
            if len(multiprocessing.active_children()) < ready.parties - 1:
                ready.abort()
                return 1
            time.sleep(0.1)
        ready.wait()
        time.sleep(3 * TICK_S)  # Each rank has spoken by then.
        print(f"{size:,} ranks, for {options.seconds:g} s")
        view = exits.enter_context(contextlib.closing(Viewing(Path(folder))))
        is_named = measure(view, size, sent, options.seconds)
    if options.hours:
        halfway, end = (kib * size / 1024 for kib in held_kib(size, options.hours))
        print(
            f"history, one rank × {size:,}  at most {halfway:.0f} MiB by {options.hours / 2:g} h, "
            f"and {end:.0f} MiB by {options.hours:g} h"
        )
    return 0 if is_named else 1


if __name__ == "__main__":
    sys.exit(main())
