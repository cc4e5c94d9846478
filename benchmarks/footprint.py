"""What gpuwatch costs a job in time, memory and disk, beside each target and beside TraceML."""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpuwatch

JOBS = Path(__file__).with_name("footprint_jobs.py")
TRACEML = Path(sys.executable).with_name("traceml")
T_OF_EIGHT = 2.365  # Student's t, for a 95% interval from eight pairs of processes
BUDGET_MIB = 4
FLAT_MIB = 4

# What, the figure, and its target with whether that is met.
Row = tuple[str, str] | tuple[str, str, str, bool]


def run(job: str, size: int, contender: str = "gpuwatch", **variables: str) -> tuple[Any, int]:
    """The job's figures, and the bytes that it has recorded."""
    with tempfile.TemporaryDirectory() as folder:
        runs, figures = Path(folder, "runs"), Path(folder, "figures")
        command = [sys.executable, JOBS, job, str(size)]
        if contender == "traceml":
            command = [TRACEML, "run", "--logs-dir", runs, "--master-addr", "127.0.0.1"]
            command += ["--aggregator-bind-host", "127.0.0.1", JOBS, "--args", job, str(size)]
        variables |= {"CONTENDER": contender, "FIGURES": str(figures), "GPUWATCH_DIR": str(runs)}
        variables["OMP_NUM_THREADS"] = "1"
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if not figures.exists():
            sys.exit(f"{job} failed under {contender}:\n{result.stderr[-2000:]}")
        files = [path for path in runs.rglob("*") if path.is_file()]
        return json.loads(figures.read_text()), sum(path.stat().st_size for path in files)


def slowdown(scale: float) -> Iterator[Row]:
    pairs, _ = run("slowdown", max(2, round(10 * scale)))
    rows = {
        "wall": "slowdown of a 20 ms step",
        "thread": "  its training thread's CPU",
        "cpu": "  all CPU, with 2 workers",
    }
    for clock, what in rows.items():
        mean = statistics.mean(pairs[clock])
        margin = T_OF_EIGHT * statistics.stdev(pairs[clock]) / len(pairs[clock]) ** 0.5
        row = what, f"{mean:+.2%} ± {margin:.2%} (95%)"
        yield (*row, "under 0.5%", mean < 0.005) if clock == "wall" else row


def wakes(scale: float) -> Iterator[Row]:
    threads, _ = run("wakes", max(2, round(15 * scale)))
    if not threads:
        raise SystemExit("no wake was seen: our threads block in none of the timed calls")
    for name, spent in sorted(threads.items()):
        figure = f"{max(spent) * 1e3:.2f} ms (median {statistics.median(spent) * 1e3:.2f})"
        yield f"wake: {name.removeprefix('gpuwatch ')}", figure, "1 ms", max(spent) <= 0.001


def start(scale: float) -> Iterator[Row]:
    steps = round(10_000 * scale)
    compileall.compile_dir(Path(gpuwatch.__file__).parent, quiet=1)  # as installing it does
    bare, _ = run("cost", steps, "bare")
    ours, recorded = run("cost", steps)
    mib, each = ours["mib"] - bare["mib"], recorded / steps
    took = f"{ours['wall_s'] * 1e3:.0f} ms (CPU {ours['cpu_s'] * 1e3:.0f})"
    yield "import and watch()", took, "under 150 ms", ours["wall_s"] < 0.15
    yield "memory beyond torch", f"{mib:.1f} MiB", "under 30 MiB", mib < 30
    yield "journal, on a fast loop", f"{each:.1f} bytes a step", "under 64", each < 64
    if not TRACEML.exists():
        yield "TraceML", "not installed"
        return
    peer, recorded = run("cost", steps, "traceml")
    yield "TraceML: import and init", f"{peer['wall_s'] * 1e3:.0f} ms"
    yield "TraceML: memory", f"{peer['mib'] - bare['mib']:.1f} MiB"
    yield "TraceML: its aggregator", f"{peer['aggregator_mib']:.0f} MiB"
    yield "TraceML: its logs", f"{recorded / steps:,.0f} bytes a step"
    yield "  ours, as a share of those", f"{each * steps / recorded:.3f}"


def growth(scale: float) -> Iterator[Row]:
    steps = round(1_000_000 * scale)
    memory, recorded = run("many_steps", steps, GPUWATCH_JOURNAL_MIB=str(BUDGET_MIB))
    grown, mib = memory[-1] - memory[4], recorded / 2**20
    yield f"memory, {steps:,} steps", " ".join(f"{each - memory[0]:+.0f}" for each in memory)
    yield "  over the second half", f"{grown:+.1f} MiB", f"under {FLAT_MIB} MiB", grown < FLAT_MIB
    yield "  their journal", f"{mib:.2f} MiB", f"budget {BUDGET_MIB} MiB", mib <= BUDGET_MIB


def ending(scale: float) -> Iterator[Row]:
    delay_s, _ = run("stuck_exit", round(1000 * scale))
    yield "exit, with a dead disk", f"{delay_s:.2f} s", "1 s", delay_s <= 1


def main() -> int:
    parts = {part.__name__: part for part in (slowdown, wakes, start, growth, ending)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--scale", type=float, default=1, help="10 for ten times as many steps")
    options = parser.parse_args()
    missed = False
    for name in options.only or parts:
        for what, figure, *target in parts[name](options.scale):
            verdict = f"{target[0]:14}{'met' if target[1] else 'MISSED'}" if target else ""
            missed |= bool(target) and not target[1]
            print(f"{what:29}{figure:26}{verdict}".rstrip(), flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
