"""Finds what an instruction calls. A function written in C leaves no frame to tell."""

import builtins
import functools
import inspect
import linecache
import re
from itertools import islice
from opcode import opname
from types import BuiltinFunctionType, CodeType
from typing import Final, NamedTuple

from gpuwatch.sampling.stacks.origins import globals_of, namespace_of

_CALLED_NAME: Final = re.compile(r"([A-Za-z_][\w.]*)\(")
_BRACKETS: Final = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")  # with no others inside
_CALL_MARK, _INDEX_MARK = "\0", "\1"  # Each stands for a pair of brackets and what they held.
_CHAIN: Final = re.compile(rf"[A-Za-z_][\w.{_CALL_MARK}{_INDEX_MARK}]*$")
_STARRED_CALL: Final = "CALL_FUNCTION_EX"


class Callee(NamedTuple):
    """The real function where a module holds it, or else the name of a value's method."""

    function: object = None
    module: str = ""
    method: str = ""


def line_at(code: CodeType, offset: int) -> int:
    return _cached_line(code, code.co_filename, offset)


@functools.lru_cache(maxsize=4096)
def _cached_line(code: CodeType, file: str, offset: int) -> int:
    del file  # part of the key: code objects compare equal across files
    # The jump at the foot of a loop, where a thread often stops, may have no line of its own.
    known = code.co_firstlineno
    for _, end, line in code.co_lines():
        known = line or known
        if offset < end:
            break
    return known


def called_name(code: CodeType, offset: int) -> str | None:
    """Returns the name of what is called, as the source spells it: `scale().backward`."""
    text = linecache.getline(code.co_filename, line_at(code, offset))
    if not hasattr(code, "co_positions"):  # Python 3.10
        found = _CALLED_NAME.search(text)
        return found[1] if found else None
    first, last, start, end = next(islice(code.co_positions(), max(0, offset) // 2, None))
    call = text.encode(errors="replace")[start : end if first == last else None]
    outside_brackets = call.decode(errors="replace").rstrip()
    if first == last and not outside_brackets.endswith(")"):
        return None
    # Only names are kept, since arguments may hold secrets.
    while (shorter := _BRACKETS.sub(_mark_for, outside_brackets)) != outside_brackets:
        outside_brackets = shorter
    found = _CHAIN.search(outside_brackets.split("(")[0].removesuffix(_CALL_MARK))
    return found[0].replace(_CALL_MARK, "()").replace(_INDEX_MARK, "[]") if found else None


def _mark_for(brackets: re.Match[str]) -> str:
    return _CALL_MARK if brackets[0].startswith("(") else _INDEX_MARK


def written_call(code: CodeType, offset: int) -> str | None:
    """Returns `called_name` if it is surely the call that is running. A `for` calls `next`."""
    if (operation := _operation_at(code, offset)) == "FOR_ITER":
        return "next"
    if not operation.startswith(("CALL", "PRECALL")):
        return None  # In `x + f(y)`, the sum ends with a call's bracket too.
    text = linecache.getline(code.co_filename, line_at(code, offset))
    if not hasattr(code, "co_positions") and len(_CALLED_NAME.findall(text)) > 1:
        return None  # Python 3.10 does not say which of a line's calls it is.
    name = called_name(code, offset)
    # The file may have been edited since it was loaded.
    known = (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
    return name if name and name.rpartition(".")[2].rstrip("()[]") in known else None


def is_a_wrapper(code: CodeType) -> bool:
    """Whether a function's name says nothing, since it is there to run another function.

    A decorator's wrapper is a nested function. An object that wraps has a `__call__` or a private
    method, which passes its `*args` on.
    """
    name = code.co_name
    if code.co_flags & inspect.CO_NESTED:
        return not name.startswith("<")
    is_private = name.startswith("_") and not name.endswith("__")
    if not (is_private or name == "__call__") or not code.co_flags & inspect.CO_VARARGS:
        return False
    return any(opname[operation] == _STARRED_CALL for operation in code.co_code[::2])


def is_passing_on(code: CodeType, offset: int) -> bool:
    """Whether it is a wrapper that is running what it wraps, as in `function(*args)`."""
    takes_any = bool(code.co_flags & inspect.CO_VARARGS)
    return takes_any and _operation_at(code, offset) == _STARRED_CALL and is_a_wrapper(code)


def _operation_at(code: CodeType, offset: int) -> str:
    # A frame that has called Python code may point at the cache that follows its instruction.
    names = (opname[operation] for operation in code.co_code[max(0, offset) :: -2])
    return next((name for name in names if name != "CACHE"), "")


def callee_at(code: CodeType, offset: int) -> Callee:
    """Looks the called name up, through modules alone, so that none of the script's code runs."""
    root, *attributes = (called_name(code, offset) or "").split(".")
    found, module = None, ""
    if root not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        found = globals_of(code.co_filename).get(root, vars(builtins).get(root))
    for attribute in attributes:
        if not (namespace := namespace_of(found)):
            return Callee(method=attributes[-1])
        found, module = namespace.get(attribute), str(namespace.get("__name__"))
    if type(found) is BuiltinFunctionType:
        module = found.__module__ or module
    return Callee(found, module) if module else Callee()
