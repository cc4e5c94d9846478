"""The stacks of a process and of its workers, as they stand now."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psutil

from gpuwatch.records.structs import Stack
from gpuwatch_tui.model.outside import MAIN, Samples
from gpuwatch_tui.sources.outside import py_spy


def of_process(pid: int) -> list[Stack]:
    return [_stack(f"process {pid}", samples) for samples in py_spy.dump(pid)]


def of_descendants(pid: int) -> list[Stack]:
    """Passes over those that do not run Python. One that cannot be read has no frames."""
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []
    with ThreadPoolExecutor() as pool:
        found = pool.map(_of_worker, sorted(descendants, key=lambda process: process.pid))
        return [stack for stacks in found for stack in stacks]


def _of_worker(process: psutil.Process) -> list[Stack]:
    owner = f"worker {process.pid}"
    try:
        return [_stack(owner, samples) for samples in py_spy.dump(process.pid)]
    except py_spy.NotPythonError:
        return []
    except py_spy.CannotLookError:
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                return [Stack(f"{owner}, which could not be read", [])]
        return []


def _stack(owner: str, samples: Samples) -> Stack:
    name = samples.thread.name
    return Stack(f"{owner}, {'main thread' if name == MAIN else name}", list(samples.stacks[0]))
