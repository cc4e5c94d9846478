"""Times garbage collection. On whichever thread it runs, it holds the GIL against training."""

import gc
from time import perf_counter_ns

from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded

_began_ns = 0


def install() -> None:
    gc.callbacks.append(_on_collection)


def uninstall() -> None:
    """At exit, before the modules that the callback needs are torn down."""
    if _on_collection in gc.callbacks:
        gc.callbacks.remove(_on_collection)


@guarded("the garbage collection probe")
def _on_collection(stage: str, details: dict[str, int]) -> None:
    global _began_ns
    if stage == "start":
        _began_ns = perf_counter_ns()
    elif _began_ns:
        guard.session.detector.collected(perf_counter_ns() - _began_ns)
