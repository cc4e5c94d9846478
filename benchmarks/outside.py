"""Looking into a script that never imported gpuwatch: how soon, how right, and at what cost."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from gpuwatch_tui.model.outside import MAIN, line_shares
from gpuwatch_tui.sources.outside import py_spy
from viewing import Viewing

STACK_S = 3.0
WORST_POINTS = 5.0
ROUNDS, ROUND_S = 5, 2
STUCK = """\
import time, torch, warnings; warnings.simplefilter("ignore")
class Remote(torch.utils.data.Dataset):
    def __len__(self): return 100
    def __getitem__(self, index):
        print(flush=True); time.sleep(600)
for batch in torch.utils.data.DataLoader(Remote(), num_workers=4): pass
"""
# It times three of its own lines, and on each signal prints the totals and its steps.
TIMED = """\
import json, signal, time, torch
torch.set_num_threads(1)
model, x = torch.nn.Sequential(*[torch.nn.Linear(128, 128) for _ in range(8)]), torch.randn(256, 128)
spent, steps = {7: 0.0, 8: 0.0, 9: 0.0}, 0
signal.signal(signal.SIGUSR1, lambda *_: print(json.dumps([spent, steps]), flush=True)); print(flush=True)
while a := time.perf_counter():
    time.sleep(0.002); b = time.perf_counter()
    loss = model(x).sum(); c = time.perf_counter()
    loss.backward(); d = time.perf_counter()
    spent[7] += b - a; spent[8] += c - b; spent[9] += d - c; steps += 1
"""  # noqa: E501


@contextlib.contextmanager
def running(script: Path, text: str) -> Iterator[subprocess.Popen[bytes]]:
    script.write_text(text)
    job = subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, start_new_session=True)
    try:
        job.stdout.readline()
        yield job
    finally:
        os.killpg(job.pid, signal.SIGKILL)


def time_to_stacks(folder: Path) -> bool:
    with running(folder / "stuck.py", STUCK) as job:
        began = time.monotonic()
        py_spy.dump(job.pid)
        alone_s = time.monotonic() - began
        with contextlib.closing(Viewing(folder, "stacks", str(job.pid))) as view:
            seconds = view.until(lambda: b"stuck.py:5" in view.output) - view.began
    print(f"a stuck script with 4 workers: its stacks in {seconds:.2f} s")
    print(f"  py-spy alone, without the workers: {alone_s:.2f} s")
    return seconds <= STACK_S


def totals(job: subprocess.Popen[bytes]) -> tuple[dict[str, float], int, float]:
    job.send_signal(signal.SIGUSR1)
    return (*json.loads(job.stdout.readline()), time.monotonic())


def shares_and_cost(folder: Path) -> bool:
    """Rounds with and without sampling take turns, so that a drift of the machine hits both."""
    taken, spent_s, paces = [], Counter(), {True: [], False: []}
    with running(folder / "timed.py", TIMED) as job:
        for is_sampled in ROUNDS * (True, False):
            before, steps_before, began = totals(job)
            if is_sampled:
                taken += py_spy.record(job.pid, ROUND_S)
            else:
                time.sleep(ROUND_S)
            after, steps, ended = totals(job)
            paces[is_sampled].append((steps - steps_before) / (ended - began))
            spent_s.update({int(line): is_sampled * (after[line] - before[line]) for line in after})
    seen = {each.place.line: each.share for each in line_shares(job.pid, taken) if each.who == MAIN}
    errors = []
    for line, seconds in spent_s.items():
        share, true_share = seen.get(line, 0.0), seconds / spent_s.total()
        errors.append(100 * abs(share - true_share))
        print(f"line {line}: sampled {share:.1%}, by its own clock {true_share:.1%}")
    ratio = statistics.median(paces[True]) / statistics.median(paces[False])
    print(f"its pace while sampled: {ratio:.3f} of that without")
    return max(errors) <= WORST_POINTS


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        is_met = time_to_stacks(Path(folder)) & shares_and_cost(Path(folder))
    print("The targets are met." if is_met else "A target is missed.")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
