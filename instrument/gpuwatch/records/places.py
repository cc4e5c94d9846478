"""Where journals and sockets live, so that a viewer finds what a job made."""

import hashlib
import os
import stat
from pathlib import Path

JOURNAL_SUFFIX = ".journal"
SOCKET_SUFFIX = ".sock"
TRACE_SUFFIX = ".pt.trace.json.gz"
CRASH = "crash"  # in place of a signal's name: any of SIGSEGV, SIGBUS, SIGABRT, SIGFPE and SIGILL


def runs_folder() -> Path:
    if chosen := os.environ.get("GPUWATCH_DIR", "").strip():
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    return Path(state, "gpuwatch")


def journal_path(runs: Path, run_id: str, rank: int) -> Path:
    return runs / run_id / f"rank-{rank}{JOURNAL_SUFFIX}"


def signal_path(journal: Path, signal_name: str) -> Path:
    """A file that stays empty unless that signal ends the process; then it holds the stack."""
    return journal.with_suffix(f".{signal_name}")


def trace_path(journal: Path, number: int) -> Path:
    return journal.with_suffix(f".profile-{number}{TRACE_SUFFIX}")


def outcome_path(trace: Path) -> Path:
    """Holds a trace's summary, if the job ended before it could record that."""
    return trace.with_name(trace.name.removesuffix(TRACE_SUFFIX) + ".summary")


def socket_folder() -> Path:
    """Makes the user's private folder for sockets, or raises OSError if it cannot be trusted.

    Not XDG_RUNTIME_DIR, which is removed at logout; nor TMPDIR, which differs between a batch job
    and a shell, and can pass the 107 bytes that a socket's path may have.
    """
    folder = Path(f"/tmp/gpuwatch-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    require_private(folder)
    return folder


def require_private(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is not a folder of yours")
    if status.st_mode & 0o077:
        raise PermissionError(f"{folder} is open to other users; run chmod 700 on it")


def socket_path(runs: Path, run_id: str, rank: int) -> Path:
    return socket_folder() / f"{_scope(runs)}-{run_id}-{rank}{SOCKET_SUFFIX}"


def inbox_path(socket: Path) -> Path:
    """Where a process's loader workers send their stack samples."""
    return socket.with_suffix(".workers")


def find_sockets(runs: Path) -> list[tuple[str, int, Path]]:
    """The run id, rank and socket of each process that records into `runs`, dead ones included."""
    found = []
    for path in socket_folder().glob(f"{_scope(runs)}-*-*{SOCKET_SUFFIX}"):
        _, run_id, rank = path.stem.split("-", 2)
        if rank.isdecimal():
            found.append((run_id, int(rank), path))
    return found


def _scope(runs: Path) -> str:
    return hashlib.blake2s(os.fsencode(runs), digest_size=4).hexdigest()
