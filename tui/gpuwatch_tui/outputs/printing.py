"""Writes to stdout and stderr: only harmless text, and only what its encoding can carry."""

import contextlib
import json
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from rich.cells import cell_len, chop_cells, set_cell_size

from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.units import printable

SCHEMA: Final = 1
WIDTH: Final = 80

# Each character becomes one, so that columns stay aligned.
ASCII: Final = str.maketrans(
    "–×µ°…▲●✓■›·│┤┴─█▓▒░━▏▎▍▌▋▊▉╭╮╰╯▁▂▃▄▅▆▇←→↑↓▸▾═≥",
    "-xu .!*+#>.|++-#%=:=   ####++++__.-==#<>^v>v#>",
)
# A line chart's braille dots become a mark at about their height in the cell.
ASCII.update(
    {
        0x2800 + dots: ord("-'.:"[bool(dots & 0x09) + 2 * bool(dots & 0xC0)])
        for dots in range(1, 256)
    }
)


_is_ascii_chosen = False


def choose_ascii() -> None:
    global _is_ascii_chosen
    _is_ascii_chosen = True


def can_draw_unicode() -> bool:
    # Python writes UTF-8 in the C locale too, but whoever sets that locale is asking for ASCII.
    if _is_ascii_chosen or os.environ.get("LC_ALL") in ("C", "POSIX"):
        return False
    return (getattr(sys.__stdout__, "encoding", None) or "").lower().replace("-", "") == "utf8"


def print_lines(lines: Iterable[str]) -> None:
    text = "".join(printable(line).rstrip() + "\n" for line in lines)
    if not can_draw_unicode():
        text = text.translate(ASCII).encode("ascii", "replace").decode()
    with writing_to_stdout():
        print(text, end="", flush=True)


@contextlib.contextmanager
def writing_to_stdout() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        discard_output()
        raise UsageError(f"cannot write to stdout: {error.strerror}") from error


def discard_output() -> None:
    """Points a stdout that has failed at nothing, or Python would try it at exit and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def tell(message: str) -> None:
    """Writes to stderr, so that stdout holds the result alone. In a log it is always one line."""
    line = f"gpuwatch: {printable(message)}"
    print("\n".join(unbroken(line)) if sys.stderr.isatty() else line, file=sys.stderr, flush=True)


def unbroken(sentence: str) -> list[str]:
    """Wraps a sentence, but never inside a link or a path."""
    return textwrap.wrap(sentence, WIDTH, break_long_words=False, break_on_hyphens=False)


def json_text(result: dict[str, Any], indent: int | None = None) -> str:
    return json.dumps({"schema": SCHEMA, **result}, indent=indent, allow_nan=False)


def print_json(result: dict[str, Any]) -> None:
    with writing_to_stdout():
        print(json_text(result, indent=2), flush=True)


def wrapped(text: str, first: str = "", rest: str | None = None, width: int = WIDTH) -> list[str]:
    indent = " " * len(first) if rest is None else rest
    wrapper = textwrap.TextWrapper(width, first, indent, break_on_hyphens=False)
    lines = []
    for line in wrapper.wrap(printable(text)):
        # textwrap counts characters, so a line with wide ones can still be too long.
        start, *overflow = chop_cells(line, width)
        room = max(1, width - len(indent))
        lines += [start, *(indent + part for part in chop_cells("".join(overflow), room) if part)]
    return lines


def clipped(text: str, width: int) -> str:
    """Cuts text to a width in a terminal's cells, of which a Chinese character takes two."""
    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """Lines up the columns. `align` has a < or a > for each."""

    def padded(cell: str, side: str, width: int) -> str:
        padding = " " * (width - cell_len(cell))
        return cell + padding if side == "<" else padding + cell

    rows = [[printable(cell) for cell in row] for row in rows]
    widths = column_widths(rows)
    return ["  ".join(map(padded, row, align, widths)).rstrip() for row in rows]
