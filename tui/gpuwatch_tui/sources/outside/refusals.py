"""Explains why the system keeps us out of a process. The choices are the user's to make."""

import contextlib
import os
from pathlib import Path
from typing import Final

import psutil

from gpuwatch.sampling.host import kernel, processes

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")

_RESTART: Final = "Start the job again under `gpuwatch run`, which needs no ptrace."
_SUDO: Final = "If you have sudo, run this command with it."
_SCOPES: Final = {
    b"1": "lets a process be read only by those that started it",
    b"2": "lets only an administrator read a process",
    b"3": "lets nobody read a process, until the machine is restarted",
}


def is_refused(pid: int) -> bool:
    """Asks the kernel, which checks the right to ptrace as this file is opened. Nothing is read."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def explain(pid: int) -> str:
    """Gives the cause, and then the choices."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).uids().real != os.getuid():
            return f"Process {pid} is {process.username()}'s, and only they can look into it."
    forbids = f"The system forbids ptrace, which looking into process {pid} needs"
    scope = kernel.head_or_empty(YAMA).strip()
    if scope in _SCOPES:
        cause = f"{forbids}: kernel.yama.ptrace_scope is {scope.decode()}, which {_SCOPES[scope]}."
        others = [_SUDO, "An administrator can set it to 0."] if scope != b"3" else []
    else:
        cause = f"{forbids}: a security policy does, or the process has asked not to be read."
        others = [_SUDO]
    if scope != b"3" and not processes.has_the_hosts_pids():
        others.append("A container needs to be started with --cap-add SYS_PTRACE.")
    return " ".join([cause, _RESTART, *others])
