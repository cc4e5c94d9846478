"""The public functions. Until `watch()` is called they load nothing and do nothing."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from gpuwatch import settings, system
from gpuwatch.notices import say

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_probes: SimpleNamespace | None = None


def watch(
    name: str | None = None,
    *,
    profile: bool | float | None = None,
    wandb: bool | None = None,
    total_steps: int | None = None,
) -> None:
    """Publish this script's training, for the `gpuwatch` command to show.

    Call it once, before or after importing torch. It never raises, and a second call only changes
    the arguments that it gives. `GPUWATCH=0` turns it off. An argument that is left out is read
    from its variable, such as `GPUWATCH_NAME`.

    `name` defaults to the script's name. `profile=True` runs torch's profiler over five steps after
    warm-up, and a number of seconds repeats that. `wandb=False` leaves the script's W&B run alone.
    `total_steps` is how many steps this process will make, for a progress bar and the time left.
    """
    _watch(settings.Choices(name, profile, wandb, total_steps))


def _watch_child(choices: settings.Choices) -> None:
    """Watches a child that a watched process has spawned. It may call `watch()` itself later."""
    _watch(choices, is_inherited=True)


def _watch(choices: settings.Choices | None, is_inherited: bool = False) -> None:
    """With no choices, `gpuwatch run` is calling, in any Python process under its command."""
    global _probes
    if not settings.is_on("GPUWATCH"):
        return
    if not system.IS_LINUX:
        if "--multiprocessing-fork" not in sys.orig_argv:  # Each loader worker would say it again.
            say(f"not watching, and training goes on (it needs Linux, and this is {system.NAME})")
        return
    try:
        from gpuwatch.probes import explicit, guard, lifecycle
        from gpuwatch.probes.torch import loader, ranks
        from gpuwatch.sampling.stacks import origins
        from gpuwatch.session import identity

        if choices is not None and not is_inherited:
            origins.note_script(sys._getframe(2).f_code.co_filename)
        is_first = _probes is None
        if _probes is None:
            _probes = SimpleNamespace(
                session=lifecycle.start(), explicit=explicit, guard=guard, loader=loader
            )
            for function in (step, log, phase.__enter__, phase.__exit__):
                guard.uncompiled(function)
        _probes.session.choose(choices or settings.Choices())
        if is_first:
            ranks.install(_probes.session, _watch_child)
        # Workers, helpers and launchers come through here too. They stay dormant unless they train.
        is_the_command = settings.text(settings.LAUNCH_PID) == str(os.getpid())
        is_the_script = (is_the_command and not identity.is_launcher()) or choices is not None
        if is_the_script and not is_inherited and not identity.is_multiprocessing_child():
            guard.wake(_probes.session)
    except Exception as error:  # noqa: BLE001 - training comes first
        say(f"not watching, and training goes on ({type(error).__name__}: {error})")


def step(samples: int | None = None, tokens: int | None = None) -> None:
    """End a step by hand. From the first call on, steps are no longer detected.

    A count that is left out is taken from the batches fetched during the step.
    """
    if _probes is not None and not _probes.guard.is_being_traced():
        _probes.explicit.step(_probes.session, samples, tokens)


def log(**scalars: Any) -> None:
    """Record a point of each metric, such as `log(loss=loss)`. Never waits for a device."""
    if _probes is not None and not _probes.guard.is_being_traced():
        _probes.explicit.log(_probes.session, scalars)


def batches(source: Iterable[T]) -> Iterable[T]:
    """Time any iterable as the source of batches, and count their samples.

    The result stands for `source`: it has its attributes and methods, and is pickled as `source`.
    """
    if _probes is None or _probes.guard.is_being_traced():
        return source
    return cast(Iterable[T], _probes.loader.timed_source(source))


class phase:
    """Name a span of your own, as a `with` block or a decorator.

    The span keeps all the time inside it. The name of a built-in phase, such as `"eval"`, adds to
    that phase.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._counted: list[bool] = []

    def __enter__(self) -> None:
        if _probes is not None and not _probes.guard.is_being_traced():
            self._counted.append(_probes.explicit.phase_began(_probes.session, self._name))

    def __exit__(self, *exception: object) -> None:
        if _probes is None or _probes.guard.is_being_traced():
            return
        if self._counted and self._counted.pop():
            _probes.explicit.phase_ended(_probes.session)

    def __call__(self, function: F) -> F:
        name = self._name

        @functools.wraps(function)
        def in_phase(*arguments: Any, **options: Any) -> Any:
            with phase(name):
                return function(*arguments, **options)

        return cast(F, in_phase)
