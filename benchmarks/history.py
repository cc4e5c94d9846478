"""The viewer on a month-long run of 8 ranks, and on a folder of 1,000 old runs."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpuwatch import settings
from gpuwatch.publishing import thinning
from gpuwatch.publishing.publisher import TICK_S
from gpuwatch.records import frames, paths, structs
from simulation import Rank, opening
from viewing import Viewing

RUN_ID = "10d6e57000"
STEP_NS = 259_200_000  # 10 million of these are 30 days
SAVE_EVERY = 5000
SAVING_NS = 8_000_000_000
PATIENCE_S = 120
REST_S = 30  # in which the view looks at every old run once


def write_long_run(runs: Path, steps: int, size: int) -> None:
    """Thinned as the recorder thins, under its budget. The ranks differ only in their first frame,
    which makes this quick and reading no quicker."""
    job, budget = Rank(0, STEP_NS), settings.journal_budget_bytes()
    first = frames.Frame(1, 1, job.tick(1, 2))
    tick, written, next_save = 1, 0, SAVE_EVERY
    with tempfile.TemporaryFile(dir=runs) as body:
        while job.steps < steps:
            period_s = thinning.period_s(written, budget)
            ticks = max(1, round(period_s / TICK_S))
            count = min(round(ticks * TICK_S * 1e9 / STEP_NS), steps - job.steps)
            saving_ns = SAVING_NS * (job.steps + count >= next_save)
            next_save += SAVE_EVERY * bool(saving_ns)
            counts = [1] * count
            if period_s:
                counts = [count - 1, 1] if saving_ns and count > 1 else [count]
            record = job.train(counts, saving_ns)
            records = job.readings() if period_s or tick % 2 else []
            records += [record, job.lines(count * STEP_NS, saving_ns), job.progress(period_s)]
            records += [structs.End("finished")] * (job.steps == steps)
            written += body.write(frames.encode(frames.Frame(tick + 1, tick + ticks, records)))
            tick += ticks
        (runs / RUN_ID).mkdir()
        for rank in range(size):
            records = [*opening(RUN_ID, rank, size, job.t_ns / 1e9), *first.records]
            with paths.journal_path(runs, RUN_ID, rank).open("wb") as journal:
                journal.write(frames.encode(frames.Frame(1, 1, records)))
                body.seek(0)
                shutil.copyfileobj(body, journal)


def write_old_runs(runs: Path, count: int, keeps_times: bool = True) -> None:
    """Without `keeps_times`, the files look as new as those that `cp -r` makes."""
    job = Rank(0, 100_000_000)
    ticks = [frames.Frame(tick, tick, job.tick(tick, 5)) for tick in range(1, 121)]
    ticks.append(frames.Frame(121, 121, [job.progress(), structs.End("finished")]))
    body = b"".join(map(frames.encode, ticks[1:]))
    for number in range(count):
        run_id = f"{number:010x}"
        records = [*opening(run_id, 0, 1, 3600 * (number + 1)), *ticks[0].records]
        (runs / run_id).mkdir()
        first = frames.encode(frames.Frame(1, 1, records))
        paths.journal_path(runs, run_id, 0).write_bytes(first + body)
        if keeps_times:
            began_unix_s = time.time() - 3600 * (number + 1)
            os.utime(paths.journal_path(runs, run_id, 0), (began_unix_s + job.t_ns / 1e9,) * 2)
            os.utime(runs / run_id, (began_unix_s,) * 2)


def command(runs: Path, label: str, *words: str) -> bytes:
    with contextlib.closing(Viewing(runs, *words)) as view:
        seconds, cpu_s, mib = view.finish()
    print(f"  {label:22}{seconds:5.2f} s, {cpu_s:.2f} s of CPU, {mib:.0f} MiB")
    return view.output


def share_of_a_core(view: Viewing, seconds: float) -> float:
    before_s, deadline = view.cpu_s(), time.monotonic() + seconds
    while (left_s := deadline - time.monotonic()) > 0:
        view.read(left_s)
    return (view.cpu_s() - before_s) / seconds


def first_frame(runs: Path, rest_s: float = 0) -> None:
    with contextlib.closing(Viewing(runs)) as view:
        seconds = view.until(lambda: "simulated" in view.row(0)) - view.began
        print(f"  {'first frame':22}{seconds:5.2f} s, {view.cpu_s():.2f} s of CPU")
        while share_of_a_core(view, 1) >= 0.15:  # the history is in once the viewer is idle
            if (seconds := time.monotonic() - view.began) > PATIENCE_S:
                sys.exit(f"the viewer is still busy after {PATIENCE_S} s")
        cpu_s, mib = view.cpu_s(), view.memory_mib("VmHWM")
        print(f"  {'idle again within':22}{seconds:5.2f} s, {cpu_s:.2f} s of CPU, {mib:.0f} MiB")
        if rest_s:
            print(f"  {'then at rest':22}{share_of_a_core(view, rest_s):5.1%} of a core")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--runs", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs, began = Path(folder), time.monotonic()
        write_long_run(runs, options.steps, options.ranks)
        mib = sum(path.stat().st_size for path in (runs / RUN_ID).iterdir()) / 2**20
        print(
            f"{options.steps:,} steps of {options.ranks} ranks: {mib:,.0f} MiB, "
            f"written in {time.monotonic() - began:.0f} s, and read from the page cache"
        )
        first_frame(runs)
        output = command(runs, "report", "report")
        print(f"  {'progress':22}{'shown' if b'Reading' in output else 'not shown'}")
        command(runs, "compare", "compare", RUN_ID)
        words = [sys.executable, "-m", "gpuwatch_tui", "report", "--json"]
        variables = os.environ | {"GPUWATCH_DIR": folder}
        report = json.loads(subprocess.check_output(words, env=variables))
        totals = (report["steps"], report["samples"])
        is_exact = totals == (options.steps, 32 * options.steps * options.ranks)
        print(f"  {'steps and samples':22}{'exact' if is_exact else f'WRONG: {totals}'}")
    with tempfile.TemporaryDirectory() as folder:
        write_old_runs(Path(folder), options.runs)
        print(f"{options.runs:,} old runs")
        command(Path(folder), "runs", "runs")
        first_frame(Path(folder), REST_S)
    return 0 if is_exact else 1


if __name__ == "__main__":
    sys.exit(main())
