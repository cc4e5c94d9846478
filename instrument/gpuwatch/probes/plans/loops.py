"""Tells how many loops the calling code is inside. What is made in a loop covers only one turn."""

import dis
import functools
import sys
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
            count += sum(start < offset <= end for start, end in _loops(code))
        if code.co_name in _OUTERMOST:
            break
    return count


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[tuple[int, int]]:
    """Returns the offsets of each loop's first and last instruction."""
    ends: dict[int, int] = {}
    is_in_handlers = False
    for each in dis.get_instructions(code):
        # From Python 3.12 on, exception handlers come last, and jump back though they are no loop.
        is_in_handlers |= each.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12)
        is_jump = "JUMP" in each.opname and not each.opname.endswith("NO_INTERRUPT")
        if is_jump and each.argval < each.offset and not is_in_handlers:
            ends[each.argval] = each.offset
    return list(ends.items())
