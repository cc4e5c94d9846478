"""`gpuwatch --ssh` on the month-long run of history.py, over a real sshd and a slow link."""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from history import write_long_run
from slow_link import far_host, sent_bytes
from viewing import Viewing

FIRST_FRAME_S = 3.0
SLOWEST_KEY_S = 0.25
KEY_PERIOD_S = 0.5
PATIENCE_S = 600
LOADING = "history"  # The header has this word until all of it has come.


def plain_ssh_s() -> float:
    began = time.monotonic()
    subprocess.run(["ssh", "far", "true"], check=True, stdin=subprocess.DEVNULL)
    return time.monotonic() - began


def watch(home: Path, counts: Path) -> bool:
    """Opens the view, and turns its pages until the history is in. Returns whether it was quick."""
    login_s, before = plain_ssh_s(), sent_bytes(counts)

    def note(label: str, seconds: float) -> None:
        print(f"  {label:22}{seconds:6.2f} s, {(sent_bytes(counts) - before) / 1e3:,.0f} kB sent")

    print(f"  {'ssh far true':22}{login_s:6.2f} s")
    with contextlib.closing(Viewing(home / "no runs", "--ssh", "far")) as view:
        first_s = view.until(lambda: "simulated" in view.row(0)) - view.began
        note("first frame", first_s)
        keys_s = []
        for key in itertools.cycle("2351"):
            if LOADING not in view.row(0) or time.monotonic() - view.began > PATIENCE_S:
                break
            keys_s.append(view.press(key))
            view.read(KEY_PERIOD_S)
        note("history", time.monotonic() - view.began)
        if LOADING in view.row(0) or not keys_s:
            sys.exit(f"the history was not seen to fill in:\n{view.text}")
    print(
        f"  {len(keys_s)} keys meanwhile: median {1e3 * statistics.median(keys_s):.0f} ms", end=""
    )
    print(f", slowest {1e3 * max(keys_s):.0f} ms")
    return first_s <= FIRST_FRAME_S and max(keys_s) <= SLOWEST_KEY_S


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--mbit", type=float, default=1.0, help="each way, in a second")
    parser.add_argument("--round-trip-ms", type=float, default=100.0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        home, runs = Path(folder), Path(folder, "runs")
        runs.mkdir()
        write_long_run(runs, options.steps, options.ranks)
        link = f"{options.mbit:g} Mbit/s and {options.round_trip_ms:g} ms"
        print(f"{options.steps:,} steps of {options.ranks} ranks, over {link}")
        with far_host(home, runs, 1e6 * options.mbit, options.round_trip_ms / 1e3) as counts:
            os.environ["PATH"] = f"{home}:{os.environ['PATH']}"
            is_met = watch(home, counts)
    print("The targets are met." if is_met else "A target is missed.")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
