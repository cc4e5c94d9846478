"""The CPU that gpuwatch adds to a step of a tiny MLP loop, beside a bare loop and TraceML.

Each contender is a process of its own, and they take turns at short blocks of steps, so that drift
in the machine's speed falls on all alike. The CPU time is the whole training process's, with its
background threads. TraceML's aggregator is another process, and is left out in TraceML's favour.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Listener
from pathlib import Path

LOOP = Path(__file__).with_name("overhead_loop.py")
STEPS_IN_A_BLOCK = 1000


def commands(folder: str) -> dict[str, list[str]]:
    traceml = [str(Path(sys.executable).with_name("traceml")), "run", "--logs-dir", folder]
    traceml += ["--master-addr", "127.0.0.1", "--aggregator-bind-host", "127.0.0.1"]
    return {
        "bare": [sys.executable, str(LOOP)],
        "gpuwatch": [sys.executable, str(LOOP)],
        "traceml": [*traceml, str(LOOP)],
    }


def measure(rounds: int) -> list[dict[str, float]]:
    """CPU seconds a step, for each contender in each round."""
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/turns") as listener:
        processes, loops = [], dict[str, Connection]()
        for name, command in commands(folder).items():
            variables = {"CONTENDER": name, "TURNS": listener.address, "GPUWATCH_DIR": folder}
            variables["OMP_NUM_THREADS"] = "1"
            quiet = subprocess.DEVNULL
            processes.append(
                subprocess.Popen(command, env=os.environ | variables, stdout=quiet, stderr=quiet)
            )
            loops[name] = listener.accept()
        results = []
        for _ in range(2 + rounds):
            result = {}
            for name in random.sample(list(loops), len(loops)):
                loops[name].send(STEPS_IN_A_BLOCK)
                result[name] = loops[name].recv() / STEPS_IN_A_BLOCK
            results.append(result)
        for loop in loops.values():
            loop.send(0)
        for process in processes:
            process.wait()
    return results[2:]


def median_with_interval(values: list[float]) -> str:
    medians = sorted(statistics.median(random.choices(values, k=len(values))) for _ in range(1000))
    middle, low, high = (1e6 * v for v in (statistics.median(values), medians[25], medians[974]))
    return f"{middle:6.1f} µs (95% interval {low:.1f} to {high:.1f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=4, help="sets of fresh processes")
    parser.add_argument("--rounds", type=int, default=25, help="blocks for each, in each set")
    options = parser.parse_args()
    rounds = [result for _ in range(options.launches) for result in measure(options.rounds)]
    added = {name: [r[name] - r["bare"] for r in rounds] for name in ("gpuwatch", "traceml")}
    print(f"a bare step     {median_with_interval([r['bare'] for r in rounds])}")
    for name, values in added.items():
        print(f"{name + ' adds':16}{median_with_interval(values)}")
    ratio = statistics.median(added["gpuwatch"]) / statistics.median(added["traceml"])
    print(f"gpuwatch adds {ratio:.3f} of what TraceML does; the target is 0.200 at most")
    return int(ratio > 0.2)


if __name__ == "__main__":
    sys.exit(main())
