"""Tells from outside whether a process lives, and what killed it."""

import contextlib
import re
import time
from pathlib import Path

from gpuwatch.hardware import processes
from gpuwatch.hardware.cgroup import oom_kills
from gpuwatch.records import places
from gpuwatch_tui.model.process import Process, Pulse

_CRASHES = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Aborted": "SIGABRT",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
_MOST_STACK_BYTES = 16_000


def take_pulse(process: Process, journal: Path | None) -> Pulse:
    start = process.start
    if start is None or process.end is not None:
        return Pulse()
    status = processes.status(start.process)
    if start.process.boot and start.process.boot == processes.boot_id():
        silent_s = (time.monotonic_ns() - start.monotonic_ns - process.t_ns) / 1e9
    else:
        # Two machines' clocks, or the file server's, may each be off: trust the later.
        heard = start.unix_s + process.t_ns / 1e9
        with contextlib.suppress(OSError):
            heard = max(heard, journal.stat().st_mtime) if journal else heard
        silent_s = time.time() - heard
    if status in ("alive", "stopped"):
        return Pulse(status, max(0.0, silent_s))
    if journal is not None and (signalled := _signal(journal)) is not None:
        return Pulse("dead", max(0.0, silent_s), *signalled)
    return Pulse(
        status, max(0.0, silent_s), _unseen_cause(process, journal) if status == "dead" else None
    )


def _signal(journal: Path) -> tuple[str, str] | None:
    for name in (places.CRASH, "SIGTERM", "SIGHUP"):
        with contextlib.suppress(OSError), places.signal_path(journal, name).open("rb") as file:
            if stack := file.read(_MOST_STACK_BYTES).decode(errors="replace").strip():
                if name == places.CRASH:
                    what = re.sub(r"^Fatal Python error: ", "", stack.splitlines()[0])
                    return f"crashed with {_CRASHES.get(what, what)}", stack
                return f"ended by {name}", stack
    return None


def _unseen_cause(process: Process, journal: Path | None) -> str:
    if journal is None or not places.signal_path(journal, "SIGTERM").exists():
        return "its recording stops here, so how it ended is unknown"
    host = process.host.latest
    kills = oom_kills(Path(process.cgroup.oom_file)) if process.cgroup else None
    if kills and host is not None and host.oom_kills is not None and kills > host.oom_kills:
        return "out of memory, most likely: its cgroup has counted such a kill since"
    return "ended with no chance to say why, as by SIGKILL or os._exit()"
