"""Describes this process's groups. Nothing here waits, or touches a device."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuwatch.cluster.groups import MODULE
from gpuwatch.records.collectives import GLOO
from gpuwatch.records.structs import clean_text


class Group(NamedTuple):
    description: str
    ranks: list[int]  # in the group's own order


def described() -> dict[str, Group]:
    """Returns the live groups, by the names that all their ranks know them by."""
    world = sys.modules[MODULE]._world
    members = dict(world.pg_group_ranks)
    return {
        str(name): Group(group.group_desc, sorted(members[group], key=members[group].get))
        for group, name in list(world.pg_names.items())
        if group in members
    }


def title(name: str, description: str) -> str:
    if description == "default_pg":
        return "the default group"
    return clean_text(f"group {name if description in ('', 'undefined') else description}", 100)


def counts() -> dict[tuple[str, str], int]:
    """Returns how many calls each backend of each group has begun. Only gloo counts messages."""
    found = {}
    for name, backend in _backends():
        # A backend need keep no count, and a group may be destroyed meanwhile.
        with contextlib.suppress(RuntimeError):
            found[backend.name(), name] = int(backend._get_sequence_number_for_group())
    return found


def host_timeout_ns(group: str) -> int | None:
    for name, backend in _backends():
        if name == group and backend.name() == GLOO and hasattr(backend, "options"):
            return int(backend.options._timeout.total_seconds() * 1e9)
    return None


def _backends() -> Iterator[tuple[str, Any]]:
    for group, name in list(sys.modules[MODULE]._world.pg_names.items()):
        for device in group._device_types:
            yield str(name), group._get_backend(device)
