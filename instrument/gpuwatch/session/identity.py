"""Tells a run's ranks from the processes around them, and names the run."""

import hashlib
import os
import socket
import sys
import time
from pathlib import Path
from typing import Final

from gpuwatch.records.structs import Start, clean_text
from gpuwatch.sampling.host import processes

_LAUNCHERS: Final = frozenset(
    {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"}
)


def is_multiprocessing_child() -> bool:
    """Tells a child from its first import on, before it is known what the child is for."""
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        return True
    return _was_spawned()


def _was_spawned() -> bool:
    return any(argument.startswith("from multiprocessing.") for argument in sys.orig_argv)


def is_being_spawned() -> bool:
    """Tells whether a child is importing the script again. Nothing done there is training."""
    process = sys.modules.get("multiprocessing.process")
    return process is not None and getattr(process.current_process(), "_inheriting", False)


def is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def is_launcher() -> bool:
    return program() in _LAUNCHERS


def command() -> list[str]:
    """Returns the command line. For a spawned child, that is its parent's script and options."""
    has_parents_arguments = _was_spawned() and sys.argv[:1] != ["-c"]
    return [*sys.orig_argv[:1], *map(str, sys.argv)] if has_parents_arguments else sys.orig_argv


def program() -> str:
    """Returns the script or module that Python was asked to run."""
    arguments = iter(command()[1:])
    for argument in arguments:
        if argument in ("-W", "-X"):
            next(arguments, None)
        elif argument == "-m":
            return next(arguments, "python")
        elif argument in ("-c", "-"):
            break
        elif not argument.startswith("-"):
            return Path(argument).name.removesuffix(".py")
    return "python"


def describe(now_ns: int) -> Start:
    """Describes this process as a run of its own."""
    process = processes.identify(os.getpid())
    seed = repr((process, time.monotonic_ns()))  # A process keeps its identity through `exec`.
    run_id = hashlib.blake2s(seed.encode(), digest_size=5).hexdigest()
    began_unix_s, began_ns = time.time() - now_ns / 1e9, time.monotonic_ns() - now_ns
    return Start(run_id, 0, 1, clean_text(socket.gethostname()), process, began_unix_s, began_ns)
