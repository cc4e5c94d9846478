"""The one way in which the shim starts a thread.

Ours are unknown to `threading`, since scripts count and join all the threads that it lists.
"""

import contextlib
import threading
from _thread import allocate_lock, get_ident, get_native_id, start_new_thread
from collections.abc import Callable
from typing import Final

from gpuwatch import system

_START_PATIENCE_S: Final = 1.0

_running: set["Thread"] = set()
system.after_fork(_running.clear)


class Flag:
    """Acts as a `threading.Event` that stays set. That class makes a new lock for each wait,
    which is a greenlet's lock once gevent or eventlet has patched it."""

    def __init__(self) -> None:
        self._is_set = False
        self._gate = allocate_lock()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            with contextlib.suppress(RuntimeError):  # Another thread has set it too.
                self._gate.release()

    def wait(self, timeout_s: float | None = None) -> bool:
        limit_s = -1 if timeout_s is None else max(0.0, timeout_s)
        if not self._is_set and self._gate.acquire(timeout=limit_s):
            with contextlib.suppress(RuntimeError):
                self._gate.release()  # This lets the next waiter through.
        return self._is_set


class Thread:
    def __init__(self, name: str) -> None:
        self.name = f"gpuwatch {name}"
        self.ident = self.native_id = 0
        self._started, self._ended = Flag(), Flag()

    def is_alive(self) -> bool:
        return not self._ended.is_set()

    def join(self, timeout_s: float | None = None) -> None:
        self._ended.wait(timeout_s)

    def _run(self, work: Callable[[], object]) -> None:
        try:
            self.ident, self.native_id = get_ident(), get_native_id()
            _running.add(self)
            system.block_signals()
            self._started.set()
            work()
        finally:
            # A library that logs from this thread has had `threading` list a dummy for it.
            vars(threading)["_active"].pop(self.ident, None)
            _running.discard(self)
            self._ended.set()


def start_daemon(name: str, work: Callable[[], object]) -> Thread:
    """Starts a thread that never holds up exit, and takes none of the script's signals."""
    thread = Thread(name)
    start_new_thread(thread._run, (work,))
    thread._started.wait(_START_PATIENCE_S)
    return thread


def listed() -> list[threading.Thread]:
    """Does as `threading.enumerate()`, without its lock, which gevent may have replaced. A thread
    of ours that has used a greenlet can crash the process as it exits."""
    ours = {thread.ident for thread in _running.copy()}  # One is listed once it has logged.
    return [each for ident, each in vars(threading)["_active"].copy().items() if ident not in ours]


def started_by_python() -> list[Thread | threading.Thread]:
    """Returns the script's threads and ours. One that C started is left out, though `threading`
    lists a dummy for it once it has logged."""
    scripts = [each for each in listed() if type(each).__name__ != "_DummyThread"]
    return [*scripts, *_running.copy()]
