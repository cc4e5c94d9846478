"""Reduces a stack to the innermost line of the user's code, and what it was doing there."""

import os
import sys
from itertools import pairwise
from types import CodeType
from typing import Final, NamedTuple

from gpuwatch.records.structs import LibraryCall, Place, Role, Scope, clean_text
from gpuwatch.sampling.stacks.calls import is_a_wrapper, is_passing_on, line_at, written_call
from gpuwatch.sampling.stacks.capture import RawStack
from gpuwatch.sampling.stacks.origins import OWN_FOLDER, is_library, module_name
from gpuwatch.sampling.stacks.roles import Doing, is_the_loaders_own

_MAX_LOOP_FUNCTIONS: Final = 1024
# `warnings` and `logging` leave a frame out of `stacklevel` if its file's name has these words.
UNCOUNTED: Final = "not counted, like importlib._bootstrap"
_OWN_FILES: Final = (OWN_FOLDER, f"<{UNCOUNTED}>")

_loop: set[CodeType] = set()
_backward_call: RawStack = ()


class Located(NamedTuple):
    """As in `Site`."""

    place: Place
    call: str | None
    role: Role
    scope: Scope = "line"
    launches: bool = False
    without_torch: bool = False
    draws_indices: bool = False
    inside: tuple[LibraryCall, ...] = ()
    written: str | None = None


def note_loop(stack: RawStack) -> None:
    """Takes the stack of a backward pass or an inference, whose functions are the loop itself."""
    global _backward_call
    _backward_call = without_ours(stack)
    if len(_loop) < _MAX_LOOP_FUNCTIONS:
        _loop.update(code for code, _ in stack)


def backward_call() -> RawStack:
    return _backward_call


def places(stack: RawStack) -> list[Place]:
    """Outermost first, as in a traceback."""
    return [_place(code, offset) for code, offset in reversed(without_ours(stack))]


def locate(stack: RawStack) -> Located | None:
    if any(_is_a_guard(code) for code, _ in stack):
        return None  # What a probe asks of torch is no work of the script's line.
    stack = without_ours(stack)
    if not stack:
        return None
    own_depth = _own_depth(stack)
    depth = own_depth or 0
    code, offset = stack[depth]
    callees = _shown(stack[:depth])
    written = _as_written(stack[depth:])
    call = _library_name(callees[0][0]) if callees else written
    scope: Scope = "line" if code in _loop else "function"
    library_frames = stack[:own_depth]
    driver_depth = _driver_depth(library_frames)
    if driver_depth is not None:
        scope = "loop"
    doing = Doing(stack, depth)
    # What the loop's own line launches is told by module, and would make too many sites here.
    has_inside = scope == "loop" or not doing.launches or doing.role == "fetch"
    return Located(
        _place(code, offset),
        call,
        doing.role,
        scope,
        doing.launches,
        doing.is_without_torch,
        doing.draws_indices,
        _library_calls(library_frames, driver_depth, doing.role) if has_inside else (),
        written,
    )


def locate_line(stack: RawStack) -> Located | None:
    """Finds the line alone. That is much quicker, where stacks are deep and never come twice."""
    stack = without_ours(stack)
    if (depth := _own_depth(stack)) is None:
        return None
    return Located(_place(*stack[depth]), None, "")


def _own_depth(stack: RawStack) -> int | None:
    files = [code.co_filename for code, _ in stack]
    own = next((file for file in dict.fromkeys(files) if not is_library(file)), None)
    return None if own is None else files.index(own)


def _as_written(stack: RawStack) -> str | None:
    """Names the innermost frame's call. A wrapper knows that only as `function` or the like, so
    the name then comes from the line that called the wrapper."""
    caller = next((frame for frame in stack if not is_passing_on(*frame)), stack[0])
    return written_call(*caller)


def _driver_depth(frames: RawStack) -> int | None:
    """Finds the innermost frame that only drives the work: a framework's loop, or a loader."""
    drives = (code in _loop or is_the_loaders_own(code) for code, _ in frames)
    return next((depth for depth, is_driving in enumerate(drives) if is_driving), None)


def _library_calls(
    frames: RawStack, driver_depth: int | None, role: Role
) -> tuple[LibraryCall, ...]:
    """Picks the calls that say most: the first under the driver, the first into another package,
    and the deepest."""
    below = _shown(frames[:driver_depth])  # A driver's own lines are no one call to mend.
    in_torch = [depth for depth, frame in enumerate(below) if _package(frame[0]) == "torch"]
    if role == "upkeep" and in_torch:  # Users know `Adam.step`, and not the functions under it.
        below = below[: in_torch[0] + 1]
    entries = [
        inner for outer, inner in pairwise(below) if _package(outer[0]) != _package(inner[0])
    ]
    # The standard library's own workings are no place for a fix.
    deepest = [frame for frame in below if _package(frame[0]) not in sys.stdlib_module_names][-1:]
    chosen = sorted({*below[:1], *entries[:1], *deepest}, key=below.index)
    return tuple(LibraryCall(_library_name(code), _place(code, at)) for code, at in chosen)


def _shown(frames: RawStack) -> RawStack:
    """Returns the frames that are worth naming, outermost first."""
    return tuple(frame for frame in reversed(frames) if not is_a_wrapper(frame[0]))


def _package(code: CodeType) -> str:
    return module_name(code.co_filename).partition(".")[0]


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OWN_FILES)


def _is_a_guard(code: CodeType) -> bool:
    """Whether it is the frame under which `guarded` runs a probe's handler."""
    return code.co_name == "guard" and is_ours(code)


def without_ours(stack: RawStack) -> RawStack:
    return tuple(entry for entry in stack if not is_ours(entry[0]))


def _place(code: CodeType, offset: int) -> Place:
    return place_at(code.co_filename, line_at(code, offset), _names(code)[-1])


def place_at(file: str, line: int, function: str) -> Place:
    path = file if file.startswith("<") else os.path.abspath(file)
    return Place(clean_text(path), line, clean_text(function), is_library(file))


def _names(code: CodeType) -> list[str]:
    """Splits a function's full name. A comprehension or a lambda goes by the function around it."""
    names = getattr(code, "co_qualname", code.co_name).split(".")
    return [name for name in names if not name.startswith("<")] or names[:1]


def _library_name(code: CodeType) -> str:
    return clean_text(".".join([module_name(code.co_filename), *_names(code)]), 200)
