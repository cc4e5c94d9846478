"""How quick the Metrics page is with 500 metrics and a million steps, beside a run with one.

The points go through the job's own thinning and its journal's writer. The job is invented: it
makes 400 steps a second, and logs its loss at each step and all else at every 100th.
"""

import argparse
import math
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from gpuwatch.publishing.recorder import Recorder
from gpuwatch.records import frames, paths, structs
from gpuwatch.timeline.scalars import MetricPoints, Source
from viewing import Viewing

RUN = "0123456789"
STEPS_IN_A_TICK, STEP_NS, LOGS_EVERY = 200, 2_500_000, 100
KEYS = {"scroll": "jjjjj", "cursor": "hhhhh", "zoom": "+++++", "smooth": "ssss", "log": "yy"}
SLOWEST_KEY_S, SLOWEST_OPENING_S = 0.1, 5.0


def write(runs: Path, count: int, steps: int) -> Path:
    step, chance, source = 0, random.Random(0), Source("benchmark")
    clock = SimpleNamespace(present_step=lambda: step, now_ns=lambda: step * STEP_NS)
    points, names = MetricPoints(clock), [f"block{n // 20}/norm{n}" for n in range(count - 1)]
    start = structs.Start(RUN, 0, 1, "node", structs.ProcessId(1, 1, "elsewhere", ""), 1e9, 0)
    notes = SimpleNamespace(keep_beside=lambda _: None, remove=lambda: None)
    recorder = Recorder(paths.journal_path(runs, RUN, 0, 0), start, 256 << 20, notes, sys.exit)
    for tick in range(1, steps // STEPS_IN_A_TICK + 1):
        ones, began = [1] * STEPS_IN_A_TICK, step
        for step in range(began + 1, began + STEPS_IN_A_TICK + 1):
            points.put("loss", 50 / math.sqrt(step + 99) + chance.random() / 20, source)
            for name in names if step % LOGS_EVERY == 0 else ():
                points.put(name, math.log(step) + chance.random(), source)
        t_ns, is_last = step * STEP_NS, step + STEPS_IN_A_TICK > steps
        times = {"forward": [STEP_NS] * STEPS_IN_A_TICK}
        records = [start] * (tick == 1) + points.take(t_ns, step, is_last)
        records.append(structs.Steps(began * STEP_NS, began + 1, ones, ones, ones, times))
        records.append(
            structs.Progress(t_ns, "job", step, step, step, {"startup": 0, "forward": t_ns})
        )
        records += [structs.End("finished")] * is_last
        recorder.add(tick, records, frames.encode(frames.Frame(tick, tick, records)), is_last)
        # This job is far quicker than a real one, and a journal that falls behind is thinned.
        recorder.then((written := threading.Event()).set)
        written.wait()
    recorder.close(60)
    return recorder.path


def key_s(view: Viewing, key: str) -> float:
    view.read(0.3)
    before, began = len(view.output), time.monotonic()
    view.send(key)
    return view.until(lambda: len(view.output) > before) - began


def measure(count: int, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        figures = {"journal, MiB": os.path.getsize(write(Path(folder), count, steps)) / 2**20}
        view = Viewing(Path(folder), RUN)
        try:
            figures["first screen, s"] = view.until(lambda: "Metrics" in view.text) - view.began
            whole = view.until(lambda: "% read" not in view.text)
            figures["whole history, s"] = whole - view.began
            figures["the page, ms"] = 1e3 * view.press("8")
            for name, keys in KEYS.items():
                if name != "scroll" or count > 1:
                    figures[f"{name}, ms"] = 1e3 * statistics.median(key_s(view, k) for k in keys)
            return figures | {"memory, MiB": view.memory_mib("VmHWM")}
        finally:
            view.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metrics", type=int, default=500)
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()
    one, many = (measure(count, arguments.steps) for count in (1, arguments.metrics))
    print(f"{'':18}{arguments.metrics:>6} metrics{'1 metric':>12}{'ratio':>8}")
    for name, figure in many.items():
        beside = f"{one[name]:12.1f}{figure / one[name]:8.1f}" if name in one else ""
        print(f"{name:18}{figure:14.1f}{beside}")
    slowest_s = max(figure for name, figure in many.items() if name.endswith("ms")) / 1e3
    return slowest_s > SLOWEST_KEY_S or many["whole history, s"] > SLOWEST_OPENING_S


if __name__ == "__main__":
    sys.exit(main())
