"""The blocks. All their strings are plain text, which each writer escapes in its own way."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, Literal, NamedTuple

Tone = Literal["good", "bad", "warning", "unclear", "plain"]
_BAR_WIDTH: Final = 36


class Answer(NamedTuple):
    tone: Tone
    headline: str
    details: Sequence[str] = ()
    evidence: Sequence[str] = ()


class Heading(NamedTuple):
    text: str


class Remark(NamedTuple):
    text: str


class TableBlock(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str  # It has a < or a > for each column.
    elastic: Sequence[int] = ()  # These columns give way when a terminal is too narrow.
    wraps: bool = False  # Those columns are then wrapped, and not cut.


class Verbatim(NamedTuple):
    """A command or a traceback, shown as it is."""

    label: str
    text: str
    brief: Sequence[str] = ()  # A terminal shows these lines instead, if there are any.


class Facts(NamedTuple):
    items: Sequence[tuple[str, str]]  # Each is a label and its text.


class KeyFigure(NamedTuple):
    """Reads as its name, value and unit: "p50 20 ms", or "400 samples/s"."""

    value: str
    unit: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.value} {self.unit}".strip()


class KeyFigures(NamedTuple):
    """Rows of headline figures, each under a label. A page shows them large."""

    rows: dict[str, list[KeyFigure]]


class Line(NamedTuple):
    label: str
    colour: int
    points: Sequence[tuple[float, float | None]]  # Each is seconds and a value; None is a gap.
    dashed: bool = False


class LineChart(NamedTuple):
    title: str  # It includes the unit.
    lines: Sequence[Line]
    end_s: float
    top: float | None = None
    in_steps: bool = False  # Its points and its end then count steps, and not seconds.


class LineCharts(NamedTuple):
    charts: Sequence[LineChart]


class Bar(NamedTuple):
    label: str
    parts: dict[str, float]
    figures: Sequence[str]


class BarChart(NamedTuple):
    title: str
    bars: Sequence[Bar]
    tick: Callable[[float], str]
    header: Sequence[str] = ()  # With this, its bars are shares, and text shows them as a table.


class IntervalChart(NamedTuple):
    title: str
    ratio: float
    interval: tuple[float, float]


class PageOnly(NamedTuple):
    """Holds a detail for which only a web page has room."""

    block: "Block"


TextBlock = Answer | Heading | Remark | Facts | TableBlock | Verbatim
Block = TextBlock | KeyFigures | LineCharts | BarChart | IntervalChart | PageOnly


def without_drawings(document: Iterable[Block]) -> Iterator[TextBlock]:
    """Yields what text and Markdown can show, with figures as facts and bars as tables."""
    for block in document:
        if isinstance(block, KeyFigures):
            yield Facts([(label, ", ".join(map(str, row))) for label, row in block.rows.items()])
        elif isinstance(block, BarChart) and block.header:
            rows = [
                (bar.label, *bar.figures, "█" * round(_BAR_WIDTH * sum(bar.parts.values())))
                for bar in block.bars
            ]
            align = "<" + ">" * (len(block.header) - 1) + "<"
            yield TableBlock((*block.header, ""), rows, align, elastic=[0])
        elif isinstance(block, TextBlock):
            yield block
