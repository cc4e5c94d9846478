"""Watch a training script live: `import gpuwatch; gpuwatch.watch()`, then run `gpuwatch`.

Only the names in `__all__` are public. Every submodule is private, and may change in any release.
"""

from gpuwatch.api import batches, log, phase, step, watch

__all__ = ["batches", "log", "phase", "step", "watch"]
__version__ = "0.1.0"


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
