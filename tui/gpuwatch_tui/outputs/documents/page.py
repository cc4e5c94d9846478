"""A document as one web page, which has no script and loads nothing."""

from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Final

from gpuwatch import __version__
from gpuwatch.records.phases import DECLARED
from gpuwatch_tui.outputs.documents import blocks, charts
from gpuwatch_tui.outputs.documents.charts import escaped
from gpuwatch_tui.outputs.files import whole_file
from gpuwatch_tui.outputs.printing import tell

_MARKS: Final = {"good": "✓ ", "bad": "▲ "}
_LONG_CELL: Final = 32
_PAGE: Final = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · gpuwatch</title>
<style>
{phase_colours}
{style}</style>
</head>
<body>
<header><h1>{title}</h1><p>{subtitle}</p></header>
<main>
{body}
</main>
<footer>Made by gpuwatch {version}. A dash is unknown, and ~ marks an estimate.</footer>
</body>
</html>
"""


def write(name: str, title: str, subtitle: str, document: Iterable[blocks.Block]) -> None:
    page = _PAGE.format(
        title=escaped(title),
        subtitle=escaped(subtitle),
        phase_colours="".join(f".{p.name} {{ --colour: {p.colour}; }}" for p in DECLARED),
        style=resources.files(__package__).joinpath("page.css").read_text("utf-8"),
        body="\n".join(map(_html, document)),
        version=__version__,
    )
    with whole_file(name) as file:
        file.write(page.encode())
    tell(f"wrote {name}")


def _html(block: blocks.Block) -> str:
    match block:
        case blocks.Answer():
            details = "".join(f"<p>{escaped(text)}</p>" for text in block.details)
            evidence = "".join(f"<li>{escaped(text)}</li>" for text in block.evidence)
            return (
                f'<section class="answer {block.tone}">'
                f"<strong>{_MARKS.get(block.tone, '')}{escaped(block.headline)}</strong>"
                f"{details}{evidence and f'<ul>{evidence}</ul>'}</section>"
            )
        case blocks.Heading():
            return f"<h2>{escaped(block.text)}</h2>"
        case blocks.Remark():
            return f'<p class="remark">{escaped(block.text)}</p>'
        case blocks.Verbatim():
            text = "\n".join(map(escaped, block.text.splitlines()))
            return f'<p class="listing">{escaped(block.label)}</p><pre>{text}</pre>'
        case blocks.KeyFigures():
            items = (
                f"<div><b>{escaped(value)}</b>{escaped(unit or f'{label.lower()} {name}')}</div>"
                for label, row in block.rows.items()
                for value, unit, name in row
            )
            return f'<div class="figures">{"".join(items)}</div>'
        case blocks.Facts():
            return _table(_row("td", item, "<<") for item in block.items)
        case blocks.PageOnly():
            return _html(block.block)
        case blocks.TableBlock():
            rows = (_row("td", row, block.align) for row in block.rows)
            return _table([_row("th", block.header, block.align), *rows])
        case blocks.LineCharts():
            return f'<div class="charts">{"".join(map(charts.lines, block.charts))}</div>'
        case blocks.BarChart():
            return charts.bars(block)
        case blocks.IntervalChart():
            return charts.interval(block)


def _table(rows: Iterable[str]) -> str:
    return f'<div class="scroll"><table>{"".join(rows)}</table></div>'


def _row(tag: str, cells: Sequence[str], align: str) -> str:
    row = ""
    for cell, side in zip(cells, align, strict=True):
        style = ' class="long"' if len(cell) > _LONG_CELL else ""
        style = ' class="right"' if side == ">" else style
        row += f"<{tag}{style}>{escaped(cell)}</{tag}>"
    return f"<tr>{row}</tr>"
