"""torch.distributed's default group: the last word on a process's rank."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any, Final, NamedTuple

MODULE: Final = "torch.distributed.distributed_c10d"
_FORKED_WITHOUT_EXEC: Final = 0x40


class Group(NamedTuple):
    rank: int
    size: int


def current() -> Group | None:
    c10d = sys.modules.get(MODULE)
    if c10d is None or not c10d.is_initialized() or c10d.get_backend() == "fake":
        return None
    return Group(c10d.get_rank(), c10d.get_world_size())


def store() -> Any:
    """None once the group is destroyed, and for a store that may not be safe on our thread.

    Keep it only briefly. It keeps rank 0's server alive, and a later group on the same port would
    find the keys of this one.
    """
    c10d, kinds = sys.modules[MODULE], sys.modules["torch.distributed"]
    try:
        found = c10d._get_default_store()
    except (ValueError, KeyError):
        return None
    is_safe = type(_innermost(found)) in (kinds.TCPStore, kinds.FileStore, kinds.HashStore)
    return found if is_safe else None


def store_host() -> str | None:
    host: str | None = getattr(_innermost(store()), "host", None)
    return host or os.environ.get("MASTER_ADDR")


def _innermost(wrapped: Any) -> Any:
    while hasattr(wrapped, "underlying_store"):
        wrapped = wrapped.underlying_store
    return wrapped


def is_inherited() -> bool:
    """Whether the group is a parent's, whose connection to the store we must not speak on. Its
    threads do not come through a fork."""
    with contextlib.suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if not flags & _FORKED_WITHOUT_EXEC:
            return False
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_bytes().startswith((b"pt_gloo", b"pt_nccl", b"gloo_")):
                return False
    return True
