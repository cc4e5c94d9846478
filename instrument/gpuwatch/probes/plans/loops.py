"""Tells how many loops the calling code is inside. What is made in a loop covers only one turn."""

import dis
import functools
import sys
from bisect import bisect_left
from operator import attrgetter
from threading import get_ident
from types import CodeType
from typing import Final

from gpuwatch.sampling.stacks.capture import stack_of
from gpuwatch.sampling.stacks.origins import OWN_FOLDER

_OUTERMOST: Final = ("<module>", "_bootstrap")  # The second starts a process or a thread.


def depth() -> int:
    """Counts outwards as far as the script's top level. Beyond lies what runs the script, such as a
    notebook's kernel, or the parent that a process was forked from."""
    count = 0
    for code, offset in stack_of(get_ident()):
        if not code.co_filename.startswith(OWN_FOLDER):
            count += sum(start <= offset <= end for start, end in _loops(code))
        if code.co_name in _OUTERMOST:
            break
    return count


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[tuple[int, int]]:
    """Returns the offsets of the first and last instruction in each loop's body."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    ends: dict[int, int] = {}
    for each in instructions:
        # From Python 3.12 on, exception handlers come last, and jump back though they are no loop.
        if each.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break
        is_jump = "JUMP" in each.opname and not each.opname.endswith("NO_INTERRUPT")
        if is_jump and each.argval < each.offset:
            head = bisect_left(instructions, each.argval, key=attrgetter("offset"))
            # A `for` draws its next item outside its body, and a loader's pass may begin there.
            first = head + 1 if instructions[head].opname == "FOR_ITER" else head
            ends[instructions[first].offset] = each.offset
    return list(ends.items())
