"""Tells from outside whether a process lives, and what killed it."""

import contextlib
import re
import time
from pathlib import Path

from gpuwatch.records import paths
from gpuwatch.records.structs import Start
from gpuwatch.sampling.host import processes
from gpuwatch.sampling.host.cgroup import oom_kills
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.updates import KILLED_FOR_MEMORY, KILLED_OUTRIGHT, Liveness
from gpuwatch_tui.sources.journal.folders import is_copy

_CRASHES = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Aborted": "SIGABRT",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
_FRAME = re.compile(r'File "(.*)", line \S+ in (.*)')
_AROUND_A_WORKER = ("_bootstrap", "_exit_function", "_launch", "spawn_main")
_MOST_STACK_BYTES = 16_000
_LONGEST_RESTART_S = 120.0


def check_liveness(
    process: Process,
    journal: Path | None,
    heard_s: float | None = None,
    watched_s: float = 0.0,
    port_is_closed: bool = False,
) -> Liveness:
    """Looks at a process from outside. `heard_s` is how long ago it said something new, if it has
    in the last `watched_s`."""
    start = process.start
    if start is None:
        return Liveness()
    is_a_copy = is_copy(journal)
    silent_s = max(0.0, _silence_s(process, start, journal, heard_s, watched_s))
    status = "unknown" if is_a_copy or process.end else processes.status(start.process)
    if status in ("alive", "stopped"):
        return Liveness(status, silent_s)
    awaits = _awaits_restart(start, silent_s, is_a_copy)
    if process.end is not None:
        code = None
        if process.end.exit_code_follows and journal is not None and not is_a_copy:
            # The status is read first, since the process writes the code just before it goes.
            status, code = processes.status(start.process), _exit_code(journal)
            if code is None and status in ("alive", "stopped"):
                return Liveness(status)
        return Liveness(is_copy=is_a_copy, awaits_restart=awaits, exit_code=code)
    cause = stack = None
    if is_a_copy and port_is_closed:
        status, cause = "dead", f"it has ended, and only its own node, {start.host}, recorded how"
    elif not is_a_copy and journal is not None and (signalled := _signal(journal)) is not None:
        status, (cause, stack) = "dead", signalled
        if cause == "ended by SIGTERM" and _was_between_tasks(process, stack):
            return Liveness(status, silent_s, exit_code=0)
    elif status == "dead":
        cause = _unseen_cause(process, journal)
    return Liveness(status, silent_s, cause, stack, is_a_copy, awaits)


def _silence_s(
    process: Process, start: Start, journal: Path | None, heard_s: float | None, watched_s: float
) -> float:
    if start.process.boot and start.process.boot == processes.boot_id() and not is_copy(journal):
        return (time.monotonic_ns() - start.monotonic_ns - process.t_ns) / 1e9
    if heard_s is not None:
        return heard_s
    # Two machines' clocks, or the file server's, may each be off: trust the later. A copy was
    # written by this machine.
    heard = 0.0 if is_copy(journal) else start.unix_s + process.t_ns / 1e9
    with contextlib.suppress(OSError):
        heard = max(heard, journal.stat().st_mtime) if journal else heard
    return max(watched_s, time.time() - heard) if heard else watched_s


def _awaits_restart(start: Start, silent_s: float, is_a_copy: bool) -> bool:
    if start.launcher is None or is_a_copy:
        return False
    status = processes.status(start.launcher)
    if status == "unknown":
        return start.restarts_left > 0 and silent_s < _LONGEST_RESTART_S
    return status != "dead"


def _exit_code(journal: Path) -> int | None:
    with contextlib.suppress(OSError), paths.exit_code_path(journal).open("rb") as file:
        return next(iter(file.read(1)), None)
    return None


def _was_between_tasks(process: Process, stack: str) -> bool:
    """Says whether a pool's worker was idle. A pool ends those by SIGTERM when all went well."""
    if process.progress.latest is None or not process.progress.latest.saves_each_task:
        return False
    inner = ""
    for file, function in _FRAME.findall(stack):  # innermost first
        if function == "worker" and file.endswith("multiprocessing/pool.py"):
            return not inner or inner.endswith("multiprocessing/queues.py")
        if function in _AROUND_A_WORKER and "/multiprocessing/" in file:
            return True  # it had left its loop, and was on its way out
        inner = file
    return False


def _signal(journal: Path) -> tuple[str, str] | None:
    for name in paths.SIGNAL_NOTES:
        with contextlib.suppress(OSError), paths.signal_path(journal, name).open("rb") as file:
            if stack := file.read(_MOST_STACK_BYTES).decode(errors="replace").strip():
                if name == paths.CRASH:
                    what = re.sub(r"^Fatal Python error: ", "", stack.splitlines()[0])
                    return f"crashed with {_CRASHES.get(what, what)}", stack
                return f"ended by {name}", stack
    return None


def _unseen_cause(process: Process, journal: Path | None) -> str:
    if journal is None or not paths.signal_path(journal, "SIGTERM").exists():
        return "its recording stops here, so how it ended is unknown"
    host = process.host.latest
    kills = oom_kills(Path(process.cgroup.oom_file)) if process.cgroup else None
    if kills and host is not None and host.oom_kills is not None and kills > host.oom_kills:
        return KILLED_FOR_MEMORY
    return KILLED_OUTRIGHT
