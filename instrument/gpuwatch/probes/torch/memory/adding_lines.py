"""Finds the script's line that puts things into a variable, from the bytecode of running functions
and of the variable's owner. It reads no file, since a dying job may have no descriptor left."""

import dis
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Final

from gpuwatch.records.places import Place
from gpuwatch.sampling.stacks.origins import is_library
from gpuwatch.sampling.stacks.sites import place_at

_ADDING_METHODS: Final = ("append", "appendleft", "extend", "add", "insert", "update", "setdefault")
_MOST_FUNCTIONS: Final = 512


def where_added(variable: str, codes: Iterable[CodeType]) -> Place | None:
    """Returns the only such line in the first of these functions that has any."""
    name = variable.replace("[…]", "").rpartition(".")[2]
    own = (code for code in codes if not is_library(code.co_filename))
    for code in itertools.islice(_with_inner(list(dict.fromkeys(own))), _MOST_FUNCTIONS):
        if name not in (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars):
            continue
        if lines := [line for line, parts in _lines(code).items() if _adds_to(name, parts)]:
            return place_at(code.co_filename, lines[0], code.co_name) if len(lines) == 1 else None
    return None


def _with_inner(codes: list[CodeType]) -> Iterator[CodeType]:
    for code in codes:  # The list grows meanwhile.
        yield code
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]


def _lines(code: CodeType) -> dict[int, list[dis.Instruction]]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    lines: dict[int, list[dis.Instruction]] = {}
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        lines.setdefault(line, []).append(instruction)
    return lines


def _adds_to(name: str, line: list[dis.Instruction]) -> bool:
    """Knows `name.append(x)`, `name[key] = x`, `name += x` and `name = name + x`."""
    loads = [at for at, each in enumerate(line) if "LOAD" in each.opname and name in _names(each)]
    if not loads:
        return False
    later = line[loads[0] + 1 :]
    stores = [each for each in later if "STORE" in each.opname]
    if any(each.opname == "STORE_SUBSCR" for each in stores[:1]):
        # The container is loaded just before its key, so no call has taken it as an argument.
        return not any("CALL" in each.opname for each in line[loads[-1] :])
    if any(name in _names(each) for each in stores):
        return not any(each.argval in ("item", "cat", "stack") for each in later[:2])
    method = next((each for each in later if each.opname in ("LOAD_ATTR", "LOAD_METHOD")), None)
    before = line[: loads[0]]
    is_an_argument = any(each.argval in _ADDING_METHODS for each in before)
    return method is not None and method.argval in _ADDING_METHODS and not is_an_argument


def _names(instruction: dis.Instruction) -> tuple[object, ...]:
    """From Python 3.13 on, one instruction may load two variables."""
    if "CONST" in instruction.opname:
        return ()
    value = instruction.argval
    return value if type(value) is tuple else (value,)
