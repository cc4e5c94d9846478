"""Starts the session, installs the probes, and follows the process through fork and exit."""

import _sitebuiltins
import atexit
import faulthandler
import functools
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, Final

from gpuwatch.probes import collector, frameworks, guard, tracker_configs
from gpuwatch.probes.guard import guarded, uncompiled
from gpuwatch.probes.imports import when_imported
from gpuwatch.probes.plans import bars, schedulers
from gpuwatch.probes.torch import (
    backward,
    forward,
    graphs,
    loader,
    optimizer,
    pauses,
    peers,
    profiler,
)
from gpuwatch.probes.torch.arithmetic import observer as arithmetic
from gpuwatch.probes.torch.line_trace import observer as line_trace
from gpuwatch.probes.torch.memory import failure
from gpuwatch.probes.torch.numerics import probe as numerics
from gpuwatch.records.structs import End
from gpuwatch.sampling.stacks import switching
from gpuwatch.session import ending, signals
from gpuwatch.session.session import Session
from gpuwatch.trackers import listing

_TORCH_PROBES: Final = (
    loader,
    forward,
    backward,
    peers,
    optimizer,
    graphs,
    profiler,
    line_trace,
    numerics,
)


def start() -> Session:
    session = Session(collector.stamps)
    when_imported("torch", partial(_hook_torch, session))
    for module in pauses.SAVERS:
        when_imported(module, partial(pauses.install_savers, session))
    when_imported("torch._dynamo.callback", partial(pauses.install_compiler, session))
    when_imported("torch._dynamo.output_graph", partial(arithmetic.install_compiler, session))
    when_imported("tqdm.std", partial(bars.install, session))
    tracker_configs.install(session)
    listing.install(session)
    loader.install_sources(session)
    frameworks.install(session)
    collector.install()
    _hook_endings(session)
    atexit.register(_finish, session)
    os.register_at_fork(after_in_child=partial(_forked, session))
    return session


@guarded("every torch probe")
def _hook_torch(session: Session, torch: Any) -> None:
    # If this fails, no probe is installed: one that the compiler can see would harm the job.
    guard.meet_compiler(torch)
    for probe in (*_TORCH_PROBES, arithmetic, schedulers):
        probe.install(session, torch)
    session.explain_end = partial(failure.explain_end, session)


class _StandIn:
    """Takes a built-in function's place in its module. Like that, and unlike a Python function, it
    gets no `self` when a class holds it."""

    def __init__(
        self, session: Session, module: ModuleType, name: str, wrapper: Callable[..., object]
    ) -> None:
        self._original, self._name = getattr(module, name), name
        self._wrapper = partial(uncompiled(wrapper), session, self._original)
        functools.update_wrapper(self, self._original, updated=())
        self.__module__ = module.__name__  # where pickle will look for it
        setattr(module, name, self)

    @uncompiled
    def __call__(self, *arguments: Any, **options: Any) -> object:
        return self._wrapper(*arguments, **options)

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return repr(self._original)


def _hook_endings(session: Session) -> None:
    _StandIn(session, sys, "exit", _exit)
    _StandIn(session, os, "_exit", _exit_abruptly)
    _StandIn(session, os, "execv", _exec)  # every other os.exec* calls one of these two
    _StandIn(session, os, "execve", _exec)
    _StandIn(session, faulthandler, "is_enabled", _is_enabled_by_the_script)
    quitter: Any = _sitebuiltins.Quitter  # the class of the built-in exit() and quit()
    quit_ = quitter.__call__

    @functools.wraps(quit_)
    @uncompiled
    def noting(self: object, code: object = None) -> None:
        _exit_requested(session, code)
        quit_(self, code)

    quitter.__call__ = noting


def _exit(
    session: Session, original: Callable[..., object], *arguments: Any, **options: Any
) -> object:
    _exit_requested(session, arguments[0] if arguments else None)
    return original(*arguments, **options)


def _exit_abruptly(session: Session, original: Callable[..., object], status: Any) -> object:
    try:
        if isinstance(status, int):
            _leaving_abruptly(session, status)
    finally:  # whatever a signal's handler has raised meanwhile
        original(status)
    return None


def _exec(
    session: Session, original: Callable[..., object], *arguments: Any, **options: Any
) -> object:
    has_ended = _replacing_program(session, arguments[0] if arguments else options.get("path"))
    try:
        return original(*arguments, **options)
    finally:
        if has_ended:  # and yet it goes on, so any further steps are a new run
            _exec_failed(session)


def _is_enabled_by_the_script(session: Session, original: Callable[[], bool]) -> bool:
    """A script that is told yes would not enable it, and would lose its stack on stderr."""
    return original() and not signals.is_crash_handler_ours()


@guarded("the exit probe")
def _exit_requested(session: Session, status: Any) -> None:
    session.note_exit(status)


@guarded("the exit probe")
def _leaving_abruptly(session: Session, status: int) -> None:
    if session.is_publishing:
        session.finish_abruptly(ending.describe_abrupt_exit(status))


@guarded("the exit probe")
def _replacing_program(session: Session, path: Any) -> bool:
    # `execvp` tries each folder on the path in turn.
    if not session.is_publishing or not isinstance(path, (str, bytes, os.PathLike)):
        return False
    if is_program := os.path.isfile(path) and os.access(path, os.X_OK):
        session.finish_abruptly(End("finished"))
    return is_program


@guarded("the exit probe")
def _exec_failed(session: Session) -> None:
    session.renew()


@guarded("the fork probe")
def _forked(session: Session) -> None:
    signals.silence()
    try:
        profiler.forked(session)
    finally:
        session.renew()
    switching.restore()


@guarded("finishing")
def _finish(session: Session) -> None:
    session.finish_at_exit()
