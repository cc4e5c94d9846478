"""Charts as HTML and inline SVG. Positions are percentages, so text keeps its size at any width."""

import html
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Final

from gpuwatch.records.phases import PHASES
from gpuwatch_tui import units
from gpuwatch_tui.outputs.documents.blocks import BarChart, IntervalChart, Line, LineChart

_COLOURS: Final = 8  # The style sheet has .c0 to .c7.
_TIME_UNITS: Final = ((86_400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds"))
_STEP_UNITS: Final = ((10**6, "million steps"), (1000, "thousand steps"), (1, "steps"))
_RATIO_MARKS: Final = (
    (0.96, 0.98, 1, 1.02, 1.04),
    (0.9, 0.95, 1, 1.05, 1.1),
    (0.8, 0.9, 1, 1.1, 1.25),
    (0.5, 0.7, 1, 1.5, 2),
    (0.25, 0.5, 1, 2, 4),
    (0.1, 0.3, 1, 3, 10),
)

Tick = tuple[float, str]  # It is a percentage of the axis, and its label.


def escaped(text: str) -> str:
    return html.escape(units.printable(text))


def _round_marks(highest: float) -> list[float]:
    """Returns marks from 0 to `highest` or just past it, in at most five round steps."""
    highest = highest or 1.0
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * k for k in (1, 2, 2.5, 5, 10, 20) if power * k * 5 >= highest * 0.9999)
    return [step * number for number in range(math.ceil(highest / step * 0.9999) + 1)]


def _axis(ticks: Iterable[Tick]) -> str:
    labels = (f'<span style="left:{at:.2f}%">{escaped(text)}</span>' for at, text in ticks)
    return f'<div class="axis">{"".join(labels)}</div>'


def _legend(entries: Iterable[tuple[str, str]]) -> str:
    keys = (f'<span><i class="{style}"></i>{escaped(name)}</span>' for name, style in entries)
    return f'<div class="legend">{"".join(keys)}</div>'


def _figure(title: str, *parts: str) -> str:
    return f"<figure><figcaption>{escaped(title)}</figcaption>{''.join(parts)}</figure>"


def lines(chart: LineChart) -> str:
    values = [v for line in chart.lines for _, v in line.points if v and _can_draw(v)]
    low, high = min([0.0, *values]), chart.top or max([0.0, *values])
    step = _round_marks(high - low)[1]
    first = math.floor(low / step)
    marks = [step * n for n in range(first, max(first + 1, math.ceil(high / step * 0.9999)) + 1)]
    scale = "".join(
        f'<span style="bottom:{100 * number / (len(marks) - 1):.2f}%">'
        f"<b>{units.compact(mark)}</b></span>"
        for number, mark in enumerate(marks)
    )
    paths = "".join(
        f'<path class="{_style(line)}" d="{_path(line, chart.end_s, marks[0], marks[-1])}">'
        f"<title>{escaped(line.label)}</title></path>"
        for line in chart.lines
    )
    plot = (
        f'<div class="plot">{scale}<svg viewBox="0 0 1000 1000" preserveAspectRatio="none" '
        f'role="img" aria-label="{escaped(chart.title)}">{paths}</svg></div>'
    )
    scales = _STEP_UNITS if chart.in_steps else _TIME_UNITS
    unit_s, unit = next((pair for pair in scales if chart.end_s >= 3 * pair[0]), scales[-1])
    end = chart.end_s / unit_s
    axis = _axis((100 * mark / end, f"{mark:g}") for mark in _round_marks(end) if mark <= end)
    named = {line.label: _style(line) for line in chart.lines if line.label}
    drawing = f'<div class="lines">{plot}{axis}<p class="unit">{unit} since the start</p></div>'
    return _figure(chart.title, _legend(named.items()), drawing)


def _can_draw(value: float) -> bool:
    """Whether an axis can hold the value. A logged loss can be anything."""
    return value == 0 or 1e-100 < abs(value) < 1e100


def _style(line: Line) -> str:
    return f"c{line.colour % _COLOURS}" + (" dashed" if line.dashed else "")


def _path(line: Line, end_s: float, low: float, high: float) -> str:
    moves, pen_is_down = [], False
    for seconds, value in line.points:
        if value is None or not _can_draw(value):
            pen_is_down = False
            continue
        at = f"{1000 * seconds / end_s:.1f} {1000 * (high - value) / (high - low):.1f}"
        moves.append(f"L{at}" if pen_is_down else f"M{at}h0")  # A lone point shows as a dot.
        pen_is_down = True
    return "".join(moves)


def bars(chart: BarChart) -> str:
    marks = _round_marks(max(sum(bar.parts.values()) for bar in chart.bars))
    styles = _part_styles([name for bar in chart.bars for name, v in bar.parts.items() if v])
    rows = []
    for bar in chart.bars:
        parts = "".join(
            f'<i class="{style}" style="width:{100 * bar.parts[name] / marks[-1]:.2f}%" '
            f'title="{escaped(name or bar.label)}: {escaped(chart.tick(bar.parts[name]))}"></i>'
            for name, style in styles.items()
            if bar.parts.get(name)
        )
        rows.append(
            f'<span class="label">{escaped(bar.label)}</span>'
            f'<div class="bar" style="background-size:{100 / (len(marks) - 1):.3f}%">{parts}</div>'
            f'<span class="value">{escaped(" · ".join(filter(None, bar.figures)))}</span>'
        )
    axis = _axis((100 * mark / marks[-1], chart.tick(mark) if mark else "0") for mark in marks)
    is_named_by_rows = all(list(bar.parts) in ([bar.label], [""], []) for bar in chart.bars)
    legend = "" if is_named_by_rows else _legend(styles.items())
    drawing = f'<div class="bars">{"".join(rows)}<span></span>{axis}</div>'
    return _figure(chart.title, legend, drawing)


def _part_styles(names: Sequence[str]) -> dict[str, str]:
    """Gives each part a class. A phase has one colour everywhere, and the same order."""
    others = dict.fromkeys(name for name in names if name not in PHASES)
    spare = itertools.cycle(range(_COLOURS - 1, -1, -1))
    styles = {phase: phase for phase in PHASES if phase in names}
    return styles | {name: f"c{next(spare)} own" if name else "c0" for name in others}


def interval(chart: IntervalChart) -> str:
    """Draws it on a logarithmic scale, where half as fast is as far from 1 as twice as fast."""
    low, high = chart.interval
    reach = max(high, 1 / low)
    root = 10 ** math.ceil(math.log10(reach) / 2)
    wide = (root**-2, 1 / root, 1, root, root**2)
    marks = next((each for each in _RATIO_MARKS if each[-1] >= reach), wide)
    end = max(marks[-1], 1 / marks[0])

    def at(ratio: float) -> float:
        return 50 + 50 * math.log(ratio, end)

    return _figure(
        chart.title,
        '<div class="interval"><div class="range"><span>← slower</span><span>faster →</span>'
        f'<i style="left:{at(low):.2f}%;width:{at(high) - at(low):.2f}%"></i>'
        f'<b style="left:{at(chart.ratio):.2f}%"></b></div>'
        f"{_axis((at(mark), f'{mark:g}×') for mark in marks)}</div>",
    )
