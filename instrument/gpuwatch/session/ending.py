"""Finds out how the process ends, without changing how it ends."""

import contextlib
import ctypes
import dis
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Final

from gpuwatch.descriptors import libc
from gpuwatch.records import paths, redaction, tracebacks
from gpuwatch.records.structs import End, clean_text
from gpuwatch.session import environment

_TRACEBACK_CHARACTERS: Final = 16_000
_MOST_FRAMES: Final = 48
_LONGEST_LINE: Final = 2000
_MOST_START_UP_EVENTS: Final = 100_000  # A program that embeds Python may have no script.


class UnseenExit(SystemExit):
    """Stands for a `raise SystemExit(...)`, of which the interpreter keeps nothing."""


class ExitWatch:
    """Works out the exit code, which the interpreter has forgotten by `atexit`. The script's
    outermost frame shows whether it ran to its end, and if not, the last request to exit counts."""

    def __init__(self) -> None:
        self._earlier_exception = uncaught_exception()
        self._printed: BaseException | None = None  # multiprocessing catches and prints this.
        self._request: tuple[SystemExit, int] | None = None  # The number is the steps so far.
        self._outermost: FrameType | None = None
        self._find_script()

    def await_script(self) -> None:
        """Looks for the script again as it begins, since under `gpuwatch run` we start first."""
        events = itertools.count()

        def look(frame: FrameType, event: str, _: object) -> None:
            is_found = frame.f_back is None and event == "call" and self._find_script()
            if is_found or next(events) > _MOST_START_UP_EVENTS:
                sys.setprofile(None)

        callers = list(traceback.walk_stack(sys._getframe()))
        is_starting = any(frame.f_globals.get("__name__") == "site" for frame, _ in callers)
        if not self._find_script() and is_starting and sys.getprofile() is None:
            sys.setprofile(look)

    def _find_script(self) -> bool:
        """Tells whether the caller runs under the script, unlike other threads and start-up."""
        *_, (frame, _) = traceback.walk_stack(sys._getframe())
        is_script = frame.f_globals.get("__name__") in ("__main__", "runpy")
        if is_script:
            self._outermost = frame
        return is_script

    def note_request(self, status: object, steps: int) -> None:
        if self._find_script():  # On another thread, it ends only that thread.
            self._request = (SystemExit(status), steps)

    def follow_child(self, finish: Callable[[], None]) -> None:
        """Hooks a `multiprocessing` child, which may skip `atexit` and only prints its error."""
        from multiprocessing.util import Finalize

        print_exc = traceback.print_exc

        # From Python 3.12.4 on, finalizers run after that, with no exception in flight any more.
        @functools.wraps(print_exc)
        def noting(*arguments: Any, **options: Any) -> None:
            if sys._getframe(1).f_code.co_name == "_bootstrap":
                self._printed = sys.exc_info()[1]
            print_exc(*arguments, **options)

        traceback.print_exc = noting
        Finalize(None, finish, exitpriority=100)

    def final_error(self, steps: int) -> BaseException | None:
        outermost, self._outermost = self._outermost, None
        if self._printed is not None:
            return self._printed
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if str(frame.f_globals.get("__name__")).startswith("multiprocessing."):
                if frame.f_code.co_name == "_bootstrap":
                    return sys.exc_info()[1]
                if "code" in frame.f_locals:  # It is about to hand this to os._exit().
                    return SystemExit(frame.f_locals["code"])
        if (error := uncaught_exception()) is not self._earlier_exception:
            return error
        if outermost is not None and _has_returned(outermost):
            return None
        if self._request is not None and self._request[1] == steps:
            return self._request[0]
        return UnseenExit()


def _has_returned(frame: FrameType) -> bool:
    return "RETURN_" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


def uncaught_exception() -> BaseException | None:
    """Returns what the interpreter has kept, whoever has replaced `sys.excepthook`."""
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    return None if is_interactive else getattr(sys, "last_value", None)


def leave_exit_code(journal: Path) -> None:
    """Has the C library write the exit code beside the journal, as one byte, once Python is gone.
    `on_exit` calls a function with the code and a pointer, which is just what `fputc` takes."""
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        on_exit, fopen = libc.on_exit, libc.fopen
        fopen.restype = ctypes.c_void_p
        if stream := fopen(os.fsencode(paths.exit_code_path(journal)), b"we"):
            on_exit(libc.fputc, ctypes.c_void_p(stream))


def describe(error: BaseException | None) -> End:
    if isinstance(error, UnseenExit):
        return End("finished", exit_code_follows=True)
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return End("finished")
    if isinstance(error, SystemExit):
        return End("failed", _clean(f"sys.exit({error.code!r})"))
    trace = _clean("".join(traceback.format_exception(error)))
    if isinstance(error, KeyboardInterrupt):
        return End("killed", "KeyboardInterrupt", trace)
    return End("failed", _clean("".join(traceback.format_exception_only(error))), trace)


def describe_abrupt_exit(status: int) -> End:
    """Returns an end with the caller's stack, since other ranks may now wait for this one."""
    stack = _clean("".join(["Stack (most recent call last):\n", *traceback.format_stack()]))
    if status & 0xFF == 0:
        return End("finished", None, stack)
    return End("killed", f"ended by os._exit({status})", stack)


def _clean(text: str) -> str:
    """Takes out secrets and our own frames. A long text loses whole frames, and then its middle."""
    # The cuts come after the redaction, since a secret that is cut in two is not recognised.
    text = redaction.redact_text(
        _without_middle(text, 64 * _TRACEBACK_CHARACTERS), environment.secrets()
    )
    lines = tracebacks.shortened(text, _MOST_FRAMES).strip().splitlines()
    text = "\n".join(_without_middle(line, _LONGEST_LINE) for line in lines)
    return clean_text(_without_middle(text, _TRACEBACK_CHARACTERS), _TRACEBACK_CHARACTERS)


def _without_middle(text: str, most: int) -> str:
    half = most // 2 - 2
    return text if len(text) <= most else f"{text[:half]} … {text[-half:]}"
