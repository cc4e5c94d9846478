"""`gpuwatch run` puts this folder first on PYTHONPATH, so every Python under it starts here."""

import os
import sys


def _watch() -> None:
    try:
        from gpuwatch.api import _watch
    except (ImportError, SyntaxError):
        if os.environ.get("_GPUWATCH_LAUNCH_PID") == str(os.getpid()) and sys.stderr:
            sys.stderr.write(
                "gpuwatch: not watching: install gpuwatch for " + sys.executable + "\n"
            )
    else:
        _watch(None)


def _run_the_shadowed_module() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        # Afterwards, since theirs may be what puts gpuwatch on the path.
        _watch()


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
_run_the_shadowed_module()
