"""Jupyter: from the end of a cell until training goes on, the kernel is idle and not stuck."""

from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.frameworks import name_of
from gpuwatch.probes.guard import guarded

PROBE: Final = name_of(__name__)


def install(module: Any) -> None:
    shell = module.ZMQInteractiveShell
    if shell.initialized():
        shell.instance().events.register("post_run_cell", _cell_ended)


@guarded(PROBE)
def _cell_ended(result: Any) -> None:
    guard.session.detector.rest()
