"""Reads the variables of running functions, and leaves no trace that the script could see."""

import ctypes
import dis
import functools
import inspect
import itertools
import sys
import traceback
from types import CodeType, FrameType
from typing import Any, Final

from gpuwatch.sampling.stacks.origins import is_library
from gpuwatch.sampling.stacks.sites import is_ours

_MOST_VARIABLES: Final = 2000


def may_hold_its_locals(code: CodeType) -> bool:
    """Says whether a function asks for the dict of its variables, as `config = locals()` does.

    Before Python 3.13, that same dict is filled anew by a trace event or a look at `f_locals`.
    """
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return False
    names = code.co_names
    return "locals" in names or "f_locals" in names or ("vars" in names and _calls_bare_vars(code))


@functools.lru_cache(maxsize=256)
def _calls_bare_vars(code: CodeType) -> bool:
    return any(
        first.argval == "vars" and "CALL" in second.opname and second.arg == 0
        for first, second in itertools.pairwise(dis.get_instructions(code))
    )


def locals_of(frame: FrameType) -> list[tuple[str, Any]]:
    if may_hold_its_locals(frame.f_code):
        return []
    local = frame.f_locals
    found = list(itertools.islice(local.items(), _MOST_VARIABLES))
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    # Before Python 3.13 this is a copy that stays with the frame, and would keep its tensors alive.
    # With more references than the frame's and our two, the script is holding `locals()`.
    if is_function and type(local) is dict and sys.getrefcount(local) <= 3:
        local.clear()
        # This writes nothing back, but stops a later trace function from filling the copy again.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    return found


def of_frames(frames: list[FrameType]) -> list[tuple[str, Any]]:
    """Returns their variables, with the script's own first, so that its names are the ones used."""
    own = [frame for frame in frames if not is_library(frame.f_code.co_filename)]
    found = [variable for frame in own for variable in locals_of(frame)]
    for names in {id(frame.f_globals): frame.f_globals for frame in own}.values():
        found += itertools.islice(names.items(), _MOST_VARIABLES)
    others = (frame for frame in frames if frame not in own)
    return found + [variable for frame in others for variable in locals_of(frame)]


def callers() -> list[FrameType]:
    """Innermost first, without our own."""
    return [
        frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if not is_ours(frame.f_code)
    ]
