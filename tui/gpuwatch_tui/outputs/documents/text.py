"""A document in 80 columns."""

import itertools
import textwrap
from collections.abc import Iterable, Iterator
from typing import Final

from gpuwatch_tui.outputs.documents.blocks import Answer, Block, Heading, Listing, Remark, Table
from gpuwatch_tui.outputs.printing import WIDTH, clipped, table, wrapped
from gpuwatch_tui.units import printable

_MARKS: Final = {"good": "✓ ", "bad": "▲ ", "warning": "? ", "plain": "  "}
_NARROWEST: Final = 10


def lines(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Answer():
                yield from wrapped(block.headline, _MARKS[block.tone])
                for detail in (*block.details, *block.evidence):
                    yield from wrapped(detail, "  ")
            case Heading():
                yield ""
                yield from wrapped(block.text)
            case Remark():
                yield from wrapped(block.text, "  ")
            case Listing():
                yield from wrapped(block.label, "  ")
                yield from wrapped(block.text, "     ")
            case Table():
                yield from ("  " + line for line in _table(block, WIDTH - 2))


def _table(block: Table, width: int) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in (block.header, *block.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    elastic = block.elastic or range(len(widths))
    while (excess := sum(widths) + 2 * (len(widths) - 1) - width) > 0:
        widest = max(elastic, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST:
            return _in_two(block, width)
        widths[widest] -= max(1, min(excess, widths[widest]) // 8)
    fitted: list[tuple[str, ...]] = []
    for row in rows:
        cells = [
            textwrap.wrap(cell, room or 1, break_on_hyphens=False)
            if block.wraps
            else [clipped(cell, room)]
            for cell, room in zip(row, widths, strict=True)
        ]
        fitted += itertools.zip_longest(*cells, fillvalue="")
    return table(fitted, block.align)


def _in_two(block: Table, width: int) -> list[str]:
    """Figures are never cut. The later columns go below, beside the first column again."""
    middle = (len(block.header) + 1) // 2
    halves = (range(middle), [0, *range(middle, len(block.header))])
    first, second = (
        block._replace(
            header=[block.header[index] for index in half],
            rows=[[row[index] for index in half] for row in block.rows],
            align="".join(block.align[index] for index in half),
            elastic=[place for place, index in enumerate(half) if index in block.elastic],
        )
        for half in halves
    )
    return [*_table(first, width), "", *_table(second, width)]
