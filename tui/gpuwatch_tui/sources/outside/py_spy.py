"""Runs py-spy, which reads a Python process's stacks out of its memory.

It always runs with --nonblocking, so the process is never paused, signalled or written to. The
price is that a stack may change while it is read, and that reading then fails.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Final, TypeVar

import msgspec

from gpuwatch.records.structs import Place
from gpuwatch.sampling.stacks import origins
from gpuwatch_tui.model.outside import MAIN, Frames, Samples, Thread
from gpuwatch_tui.sources.outside import refusals

T = TypeVar("T")

_SAMPLES_PER_S: Final = 50
_PATIENCE_S: Final = 10.0
_DUMP_TRIES: Final = 5
_DENIED: Final = re.compile(r"permission denied|operation not permitted", re.IGNORECASE)
_NOT_PYTHON: Final = re.compile(r"Failed to find python version|No python processes", re.IGNORECASE)
_PROFILE_NAME: Final = re.compile(r'Process (\d+) Thread (\S+) "(.*)"', re.DOTALL)
_ANY_STANDARD_LIBRARY: Final = re.compile(r"/lib(64)?/python\d\.\d+t?/")


class CannotLookError(Exception):
    """Its text tells the user why, and what to do."""


class NotPythonError(CannotLookError):
    pass


class FailedReadError(CannotLookError):
    """Another try may succeed."""


class _DumpedFrame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _DumpedThread(msgspec.Struct):
    thread_id: int
    thread_name: str | None
    os_thread_id: int | None
    frames: list[_DumpedFrame]  # innermost first


class _RecordedFrame(msgspec.Struct):
    name: str
    file: str | None = None
    line: int | None = None


class _RecordedThread(msgspec.Struct):
    name: str
    samples: list[list[int]]  # each is a stack of indices into the frames, outermost first


class _SharedPart(msgspec.Struct):
    frames: list[_RecordedFrame]


class _Recording(msgspec.Struct):
    """In speedscope's format."""

    profiles: list[_RecordedThread]
    shared: _SharedPart


def dump(pid: int) -> list[Samples]:
    """Returns one stack of each of a process's threads, the main thread first."""
    for tries_left in reversed(range(_DUMP_TRIES)):
        try:
            threads = _decode(_run(pid, "dump", "--json"), list[_DumpedThread])
            break
        except FailedReadError:
            if not tries_left:
                raise
    found = []
    for each in threads:
        places = (_place(frame.filename, frame.line, frame.name) for frame in each.frames[::-1])
        thread = _thread(pid, str(each.os_thread_id or each.thread_id), each.thread_name)
        found.append(Samples(thread, [_since_the_fork(places)]))
    return sorted(found, key=lambda samples: samples.thread.name != MAIN)


def record(pid: int, seconds: int) -> list[Samples]:
    """Samples every thread of a process and of its descendants, whether it works or waits."""
    with tempfile.TemporaryDirectory(prefix="gpuwatch-") as folder:
        output = Path(folder, "samples.json")
        what = ("--idle", "--threads", "--subprocesses", f"--rate={_SAMPLES_PER_S}")
        where = ("--format=speedscope", f"--output={output}")
        _run(pid, "record", *what, *where, f"--duration={seconds}", seconds=seconds)
        recording = _decode(output.read_bytes() if output.exists() else b"", _Recording)
    # A frame with no file is py-spy's label for a process or a thread.
    places = [f.file and _place(f.file, f.line or 0, f.name) for f in recording.shared.frames]

    @functools.cache
    def stack_of(indices: tuple[int, ...]) -> Frames:
        return _since_the_fork(place for at in indices if isinstance(place := places[at], Place))

    found = []
    for profile in recording.profiles:
        stacks = list(filter(None, (stack_of(tuple(sample)) for sample in profile.samples)))
        if stacks and (named := _PROFILE_NAME.fullmatch(profile.name)):
            found.append(Samples(_thread(int(named[1]), named[2], named[3]), stacks))
    return found


def _thread(pid: int, number: str, name: str | None) -> Thread:
    is_main = number == str(pid) or name == "MainThread"
    return Thread(pid, MAIN if is_main else f"thread {name or number}")


def _place(file: str, line: int, function: str) -> Place:
    is_library = origins.is_installed(file) or bool(_ANY_STANDARD_LIBRARY.search(file))
    # multiprocessing starts its helpers with `python -c`.
    return Place(file, line, function, is_library or file == "<string>")


def _since_the_fork(places: Iterable[Place]) -> Frames:
    """A forked worker still has its parent's frames, which it will never return to."""
    kept: list[Place] = []
    for place in places:
        if place.file.endswith("multiprocessing/process.py") and "_bootstrap" in place.function:
            kept.clear()
        kept.append(place)
    return tuple(kept)


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FailedReadError(f"py-spy's answer could not be read: {error}.") from error


def _run(pid: int, command: str, *options: str, seconds: int = 0) -> bytes:
    # Its own environment comes first, which need not be on the PATH.
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (program := shutil.which("py-spy", path=folders)) is None:
        raise CannotLookError(
            "Looking into a process from outside needs py-spy. "
            f"Install it with: {sys.executable} -m pip install py-spy"
        )
    words = [program, command, "--nonblocking", "--full-filenames", f"--pid={pid}", *options]
    try:
        done = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds + _PATIENCE_S
        )
    except subprocess.TimeoutExpired:
        raise CannotLookError(f"py-spy could not read process {pid} in time.") from None
    except OSError as error:
        raise CannotLookError(f"Cannot run {program}: {error.strerror}.") from error
    if done.returncode:
        raise _failure(pid, done.stderr.decode(errors="replace"))
    return done.stdout


def _failure(pid: int, said: str) -> CannotLookError:
    if _DENIED.search(said) or refusals.is_refused(pid):
        return CannotLookError(refusals.explain(pid))
    if _NOT_PYTHON.search(said):
        return NotPythonError(
            f"py-spy finds no Python in process {pid}, or one that is too new for it."
        )
    reason = said.strip().partition("\n")[0].removeprefix("Error: ").rstrip(".")
    advice = " A newer py-spy may know its Python." if "version" in reason.lower() else ""
    return FailedReadError(f"py-spy could not read process {pid}: {reason or 'it failed'}.{advice}")
