"""Where journals and sockets live, so that a viewer finds what a job made."""

import hashlib
import os
import re
import stat
from pathlib import Path

from gpuwatch import system
from gpuwatch.records import variables

JOURNAL_SUFFIX = ".journal"
COPY_SUFFIX = ".copy"  # a viewer's copy of the journal of a rank on another node
SPAWNED_SUFFIX = ".spawned"
SOCKET_SUFFIX = ".sock"
INBOX_SUFFIX = ".workers"
TRACE_SUFFIX = ".pt.trace.json.gz"
CRASH = "crash"  # in place of a signal's name: any of SIGSEGV, SIGBUS, SIGABRT, SIGFPE and SIGILL
SIGNAL_NOTES = (CRASH, "SIGTERM", "SIGHUP")

_SOCKET_FOLDER = "/tmp/gpuwatch-{}"
_NUMBERED = re.compile(r"(?:rank|\w+-\w+)-(\d{1,9})(?:\.attempt-(\d{1,9}))?\.\w+")


def runs_folder() -> Path:
    if chosen := variables.text("GPUWATCH_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    return Path(state, "gpuwatch")


def journal_path(runs: Path, run_id: str, rank: int, attempt: int = 0) -> Path:
    return runs / run_id / f"rank-{_numbered(rank, attempt)}{JOURNAL_SUFFIX}"


def _numbered(rank: int, attempt: int) -> str:
    return f"{rank}.attempt-{attempt}" if attempt else str(rank)


def attempt_and_rank(name: str) -> tuple[int, int] | None:
    """Reads both numbers from the file name of a journal or a socket."""
    found = _NUMBERED.fullmatch(name)
    return (int(found[2] or 0), int(found[1])) if found else None


def parent_journal(named: str) -> Path | None:
    """Finds the journal that a process has named to its children, as RUN/JOURNAL."""
    run_id, _, name = named.partition("/")
    return runs_folder() / run_id / name if run_id.isalnum() and attempt_and_rank(name) else None


def spawned_path(journal: Path) -> Path:
    """Names an empty file, made by a child of that process once the child is a run."""
    return journal.with_suffix(SPAWNED_SUFFIX)


def signal_path(journal: Path, signal_name: str) -> Path:
    """Names a file that is empty unless that signal ends the process; then it holds the stack."""
    return journal.with_suffix(f".{signal_name}")


def exit_code_path(journal: Path) -> Path:
    """Names a file of one byte, where the journal's `End` says that the exit code follows."""
    return journal.with_suffix(".exit-code")


def trace_path(journal: Path, number: int) -> Path:
    return journal.with_suffix(f".profile-{number}{TRACE_SUFFIX}")


def outcome_path(trace: Path) -> Path:
    """Names the file for a trace's summary, if the job ended before it could record that."""
    return trace.with_name(trace.name.removesuffix(TRACE_SUFFIX) + ".summary")


def socket_folder() -> Path:
    """Makes the user's private folder for sockets, or raises OSError if it cannot be trusted.

    XDG_RUNTIME_DIR would be removed at logout. TMPDIR differs between a batch job and a shell, and
    can pass the 107 bytes that a socket's path may have.
    """
    system.require_linux()
    folder = Path(_SOCKET_FOLDER.format(os.geteuid()))
    folder.mkdir(mode=0o700, exist_ok=True)
    require_private(folder)
    return folder


def require_private(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is not a folder of yours")
    if status.st_mode & 0o077:
        raise PermissionError(f"{folder} is open to other users; run chmod 700 on it")


def socket_path(runs: Path, run_id: str, rank: int, attempt: int = 0) -> Path:
    return socket_folder() / f"{scope(runs)}-{run_id}-{_numbered(rank, attempt)}{SOCKET_SUFFIX}"


def inbox_path(socket: Path) -> Path:
    """Where a process's loader workers send their stack samples."""
    return socket.with_suffix(INBOX_SUFFIX)


def find_sockets(runs: Path) -> list[tuple[str, int, Path]]:
    """Lists the run id, rank and socket of each process that records into `runs`, dead or not."""
    folder, prefix, found = socket_folder(), scope(runs) + "-", []
    for name in os.listdir(folder):
        is_ours = name.startswith(prefix) and name.endswith(SOCKET_SUFFIX)
        if is_ours and (numbers := attempt_and_rank(name)):
            found.append((numbers, name))
    return [(name.split("-")[1], rank, folder / name) for (_, rank), name in sorted(found)]


def scope(runs: Path) -> str:
    return hashlib.blake2s(os.fsencode(runs), digest_size=4).hexdigest()
