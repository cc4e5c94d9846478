"""What the live view costs beside nvitop, and how soon a step shows on it.

All watch the same changing GPUs of the NVML stand-in, and the same job, each in a 120×40 pty.
"""

import argparse
import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.insert(0, str(TESTS))

from history import write_old_runs  # noqa: E402
from support.terminal import Terminal  # noqa: E402

SIZE = (120, 40)
WARM_UP_S = 5
OURS = [sys.executable, "-m", "gpuwatch_tui"]
WHOLE_FRAME = ("samples/s", "utilisation")
JOB = """
import random, signal, sys, time, gpuwatch
signal.signal(signal.SIGINT, signal.default_int_handler)  # even if started in the background
gpuwatch.watch()
def batches():
    while True:
        time.sleep(random.uniform(0.005, 0.03))
        yield [0] * 32
with open(sys.argv[1], "w", buffering=1) as step_ends:
    for step, batch in enumerate(gpuwatch.batches(batches()), 1):
        with gpuwatch.phase("forward"):
            time.sleep(random.uniform(0.06, 0.1))
        gpuwatch.log(loss=1 + 100 / (step + 50))
        gpuwatch.step()
        print(time.monotonic(), file=step_ends)
"""


class Viewer(NamedTuple):
    command: list[str]
    first_frame: tuple[str, ...]  # what a whole one shows


class Cost(NamedTuple):
    cpu_pct: float
    memory_mib: float
    kb_per_s: float
    steps_shown: list[tuple[float, int]]  # when, and the latest


def viewers() -> dict[str, Viewer]:
    found = {
        "gpuwatch": Viewer(OURS, WHOLE_FRAME),
        "--low-bandwidth": Viewer([*OURS, "--low-bandwidth"], WHOLE_FRAME),
    }
    nvitop = shutil.which("nvitop", path=Path(sys.executable).parent) or shutil.which("nvitop")
    if nvitop is None:
        print("nvitop is not installed, so there are no ratios: pip install nvitop")
    else:
        found["nvitop"] = Viewer([nvitop, "--monitor"], ("GiB",))
    return found


def change_gpus(state: Path, gpus: int, pid: int) -> None:
    ranges = {"UTIL": (30, 100), "POWER_W": (200, 650), "TEMP_C": (58, 64)}
    ranges["MEM_USED_MIB"] = (58_000, 62_000)
    settings = {
        name: ",".join(str(random.randint(*limits)) for _ in range(gpus))
        for name, limits in ranges.items()
    }
    settings |= {"GPUS": str(gpus), "PROCS": ",".join(f"{gpu}:{pid}" for gpu in range(gpus))}
    state.with_suffix(".new").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    state.with_suffix(".new").rename(state)


@contextmanager
def opened(viewer: Viewer, environment: dict[str, str]):
    terminal = Terminal(viewer.command, environment, SIZE, controlling=True)
    try:
        terminal.wait_for(*viewer.first_frame)
        yield terminal
    finally:
        terminal.process.kill()
        terminal.process.wait()
        terminal.hang_up()


def first_frame_s(viewer: Viewer, environment: dict[str, str]) -> float:
    began = time.monotonic()
    with opened(viewer, environment) as terminal:
        return terminal.last_read - began


def first_frames_s(
    cases: dict[str, tuple[Viewer, dict[str, str]]], starts: int
) -> dict[str, float]:
    """Takes the cases in turn, so that a busy spell slows them all alike."""
    for case in cases.values():  # waits for the job, and compiles as pip would have
        first_frame_s(*case)
    rounds = [{name: first_frame_s(*case) for name, case in cases.items()} for _ in range(starts)]
    return {name: statistics.median(each[name] for each in rounds) for name in cases}


def among_old_runs(
    folder: Path, count: int, environment: dict[str, str]
) -> dict[str, tuple[Viewer, dict[str, str]]]:
    """Each case waits for the right run. The newest of the old runs is number 0."""
    ours, shown = OURS, WHOLE_FRAME
    for name, runs in (("one", 1), ("old", count), ("copied", count), ("busy", count)):
        (folder / name).mkdir()
        write_old_runs(folder / name, runs, keeps_times=name != "copied")
    newest, oldest = f"{0:010x}", f"{count - 1:010x}"
    cases = {
        "no job, 1 old run": (Viewer(ours, (*shown, newest)), "one"),
        f"no job, {count:,} old runs": (Viewer(ours, (*shown, newest)), "old"),
        "  whose file times are lost": (Viewer(ours, (*shown, newest)), "copied"),
        "  one chosen by its id": (Viewer([*ours, oldest], (*shown, oldest)), "old"),
        f"a job, {count:,} old runs": (Viewer(ours, (*shown, "running")), "busy"),
    }
    return {
        label: (viewer, environment | {"GPUWATCH_DIR": str(folder / name)})
        for label, (viewer, name) in cases.items()
    }


def steady_cost(viewer: Viewer, environment: dict[str, str], seconds: float) -> Cost:
    with opened(viewer, environment) as terminal:
        process, shown = psutil.Process(terminal.process.pid), []

        def watch(length_s: float) -> tuple[float, float, int]:
            end = time.monotonic() + length_s
            while time.monotonic() < end:
                if terminal.receive() and (step := re.search(r"step ([\d,]+)", terminal.text)):
                    shown.append((terminal.last_read, int(step[1].replace(",", ""))))
            return time.monotonic(), sum(process.cpu_times()[:4]), len(terminal.output)

        before = watch(WARM_UP_S)
        del shown[:-1]
        wall_s, cpu_s, sent = (b - a for a, b in zip(before, watch(seconds), strict=True))
        memory_mib = process.memory_info().rss / 2**20
        return Cost(100 * cpu_s / wall_s, memory_mib, sent / wall_s / 1000, shown)


def delays_s(shown: list[tuple[float, int]], step_ends: list[float]) -> list[float]:
    """Returns, for every step, the time until the screen first counts it."""
    delays, counted = [], shown[0][1]
    for when, step in shown:
        delays += [when - ended for ended in step_ends[counted:step]]
        counted = max(counted, step)
    return delays


def print_table(starts: dict[str, float], costs: dict[str, Cost], step_ends: list[float]) -> None:
    rows = {
        "CPU, % of a core": {name: cost.cpu_pct for name, cost in costs.items()},
        "memory, MiB": {name: cost.memory_mib for name, cost in costs.items()},
        "first frame, s": starts,
        "output, kB/s": {name: cost.kb_per_s for name, cost in costs.items()},
    }
    delays = {n: delays_s(c.steps_shown, step_ends) for n, c in costs.items() if c.steps_shown}
    for label, figure in (("median", statistics.median), ("longest", max)):
        rows[f"step to screen, {label}, s"] = {name: figure(each) for name, each in delays.items()}
    print(f"{'':27}{'gpuwatch':>9}{'--low-bandwidth':>17}{'nvitop':>9}{'ratio':>8}{'low':>8}")
    for label, row in rows.items():
        ours, low, peer = (row.get(name) for name in ("gpuwatch", "--low-bandwidth", "nvitop"))
        beside = f"{peer:9.2f}{ours / peer:7.2f}×{low / peer:7.2f}×" if peer else ""
        print(f"{label:27}{ours:9.2f}{low:17.2f}{beside}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=90, help="of steady watching, or 0")
    parser.add_argument("--starts", type=int, default=7, help="first frames to take a median of")
    parser.add_argument("--gpus", type=int, default=8, help="up to 64")
    parser.add_argument("--old-runs", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
        folder, contenders = Path(name), viewers()
        state, step_ends = folder / "nvml-state", folder / "step-ends"
        build = ["cc", "-O2", "-shared", "-fPIC", "-pthread", "-o", folder / "libnvidia-ml.so.1"]
        subprocess.run([*build, TESTS / "nvml_standin/nvml_standin.c"], check=True)
        unwanted = ("NO_COLOR", "PYTHONDONTWRITEBYTECODE")
        environment = {k: v for k, v in os.environ.items() if k not in unwanted}
        environment["PYTHONPYCACHEPREFIX"] = f"{name}/bytecode"
        environment |= {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", "LD_LIBRARY_PATH": name}
        environment |= {"GPUWATCH_DIR": f"{name}/runs", "NVML_STANDIN_STATE": str(state)}
        cases = {name: (viewer, environment) for name, viewer in contenders.items()}
        cases |= among_old_runs(folder, arguments.old_runs, environment)
        job, other_job = (
            subprocess.Popen([sys.executable, "-c", JOB, ends], env=env, stderr=subprocess.DEVNULL)
            for ends, env in (
                (step_ends, environment),
                (os.devnull, environment | {"GPUWATCH_DIR": f"{name}/busy"}),
            )
        )

        def keep_changing() -> None:
            while job.poll() is None:
                change_gpus(state, arguments.gpus, job.pid)
                time.sleep(0.5)

        try:
            threads.submit(keep_changing)
            starts = first_frames_s(cases, arguments.starts)
            running = {
                name: threads.submit(steady_cost, viewer, environment, arguments.seconds)
                for name, viewer in contenders.items()
                if arguments.seconds
            }
            costs = {name: future.result() for name, future in running.items()}
        finally:
            for each in (job, other_job):
                each.send_signal(signal.SIGINT)
                each.wait()
        print(f"{arguments.gpus} GPUs and a job, {arguments.seconds:g} s, each at its own defaults")
        if costs:
            print_table(starts, costs, list(map(float, step_ends.read_text().split())))
        print("first frame, s")
        for label, seconds in starts.items():
            ratio = f"{seconds / starts['nvitop']:7.2f}×" if "nvitop" in starts else ""
            print(f"  {label:29}{seconds:5.2f}{ratio}")


if __name__ == "__main__":
    main()
