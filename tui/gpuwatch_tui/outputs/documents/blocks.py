"""The blocks. All their strings are plain text, which each writer escapes in its own way."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

Tone = Literal["good", "bad", "warning", "plain"]


class Answer(NamedTuple):
    tone: Tone
    headline: str
    details: Sequence[str] = ()
    evidence: Sequence[str] = ()


class Heading(NamedTuple):
    text: str


class Remark(NamedTuple):
    text: str


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str  # a < or a > for each column
    elastic: Sequence[int] = ()  # the columns that give way when a terminal is too narrow
    wraps: bool = False  # those are wrapped there, and not cut


class Listing(NamedTuple):
    """A command or a traceback, shown as it is."""

    label: str
    text: str


class Figures(NamedTuple):
    """Only a page shows these, and the charts below."""

    items: Sequence[tuple[str, str]]  # value, label


class Line(NamedTuple):
    label: str
    colour: int
    points: Sequence[tuple[float, float | None]]  # seconds, value; None is a gap
    dashed: bool = False


class LineChart(NamedTuple):
    title: str  # with the unit
    lines: Sequence[Line]
    end_s: float
    top: float | None = None


class LineCharts(NamedTuple):
    charts: Sequence[LineChart]


class Bar(NamedTuple):
    label: str
    parts: dict[str, float]
    text: str


class BarChart(NamedTuple):
    title: str
    bars: Sequence[Bar]
    tick: Callable[[float], str]


class IntervalChart(NamedTuple):
    title: str
    ratio: float
    interval: tuple[float, float]


Block = (
    Answer | Heading | Remark | Table | Listing | Figures | LineCharts | BarChart | IntervalChart
)
