"""Sees the process join a group, and carries `watch()` into the children that it spawns."""

import functools
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any, Final

from gpuwatch import settings
from gpuwatch.cluster import groups
from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded, uncompiled
from gpuwatch.probes.imports import when_imported
from gpuwatch.session.session import Session

PROBE: Final = "the process group probe"
SPAWN_PROBE: Final = "the spawn probe"


def install(session: Session, watch_child: Callable[[settings.Choices], None]) -> None:
    when_imported(groups.MODULE, functools.partial(_hook_groups, session))
    when_imported(
        "multiprocessing.process", functools.partial(_watch_spawned_children, session, watch_child)
    )


@guarded(PROBE)
def _hook_groups(session: Session, c10d: Any) -> None:
    # Not init_process_group itself, which the script may have imported by name already.
    original = c10d._update_default_pg

    @functools.wraps(original)
    @uncompiled
    def update(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        _group_changed(session)
        return result

    c10d._update_default_pg = update
    if groups.current() is not None and not groups.is_inherited():
        _group_changed(session)


@guarded(PROBE)
def _group_changed(session: Session) -> None:
    group = groups.current()
    session.group_changed(group)
    if group is not None and group.size > 1:
        guard.wake(session)
        # Imported here, so that a job of one process loads none of it.
        from gpuwatch.probes.torch.collectives import standstill

        standstill.install(session)


class _WatchWhenUnpickled:
    """Unpickling it in a child calls `watch_child` there."""

    def __init__(self, session: Session, watch_child: Callable[[settings.Choices], None]) -> None:
        self._session = session
        self._watch_child = watch_child

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        choices = _choices_for_child(self._session)
        return (tuple, ()) if choices is None else (self._watch_child, (choices,))


@guarded(SPAWN_PROBE)
def _choices_for_child(session: Session) -> settings.Choices | None:
    if PathFinder.find_spec("gpuwatch") is None:  # the child gets our path, and would fail
        return None
    return session.choices.plain()


@guarded(SPAWN_PROBE)
def _watch_spawned_children(
    session: Session, watch_child: Callable[[settings.Choices], None], process: Any
) -> None:
    """A spawned child skips a `watch()` under `if __name__ == "__main__"`. But it is sent a copy
    of this mapping, with or without torch.multiprocessing."""
    process.current_process()._config["gpuwatch"] = _WatchWhenUnpickled(session, watch_child)
