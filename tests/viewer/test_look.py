"""How the screen looks: its step chart, its colours and its frames."""

import itertools
import math
import re
from collections import Counter

import pytest
from rich.color import Color, ColorSystem

from gpuwatch.records.phases import DECLARED, SCRIPTS_OWN
from gpuwatch_tui.diagnosis.verdict import judge_now
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.live.this_machine import ThisMachine
from gpuwatch_tui.sources.live.watcher import Watcher
from gpuwatch_tui.view.components import colours
from gpuwatch_tui.view.navigation import Navigation
from support.recordings import Recording

COMMON = (
    "data",
    "forward",
    "backward",
    "optimizer",
    "communication",
    "eval",
    "checkpoint",
    "other",
)
# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
EYES = {
    "usual": [(1, 0, 0), (0, 1, 0), (0, 0, 1)],
    "protanopia": [(0.152, 1.053, -0.205), (0.115, 0.786, 0.099), (-0.004, -0.048, 1.052)],
    "deuteranopia": [(0.367, 0.861, -0.228), (0.280, 0.673, 0.047), (-0.012, 0.043, 0.969)],
    "tritanopia": [(1.256, -0.077, -0.179), (-0.078, 0.931, 0.148), (0.005, 0.691, 0.304)],
}
TO_XYZ = [(0.4339, 0.3762, 0.1899), (0.2126, 0.7152, 0.0722), (0.0177, 0.1095, 0.8728)]


def times(matrix, vector):
    return [max(0, min(1, sum(a * b for a, b in zip(row, vector, strict=True)))) for row in matrix]


def linear(colour):
    return [
        v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4
        for v in Color.parse(colour).triplet.normalized
    ]


def lab(colour, eyes):
    x, y, z = (v ** (1 / 3) for v in times(TO_XYZ, times(EYES[eyes], linear(colour))))
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


@pytest.mark.parametrize("eyes", EYES)
def test_phases_can_be_told_apart_by_all_eyes(eyes):
    phases = [
        each for each in (*DECLARED, SCRIPTS_OWN) if each.name not in ("startup", "profiling")
    ]
    for one, other in itertools.combinations(phases, 2):
        least = 15 if one.name in COMMON and other.name in COMMON else 8
        assert math.dist(lab(one.colour, eyes), lab(other.colour, eyes)) >= least, (
            one.name,
            other.name,
        )


def test_each_colour_shows_on_black_and_on_white_and_needs_only_256():
    for phase in (*DECLARED, SCRIPTS_OWN):
        lightness = times(TO_XYZ, linear(phase.colour))[1] + 0.05
        assert lightness / 0.05 >= 3 and 1.05 / lightness >= 2, phase.name
        exact = Color.parse(phase.colour)
        assert exact.downgrade(ColorSystem.EIGHT_BIT).get_truecolor() == exact.triplet, phase.name


@pytest.fixture
def palette():
    colours.choose_palette(True)
    yield
    colours.choose_palette(False)


def overview(job, size):
    watcher = Watcher(ThisMachine(Catalog()))
    watcher._run, watcher.verdict, watcher.is_pinned = job.run, judge_now(job.run), True
    return Navigation(watcher).draw(*size)


def saving_job(seconds):
    job = Recording()
    job.gpus = [job.gpu()]

    def save_now_and_then(step):
        if step % 25 == 0:
            job.detector.span_began("checkpoint")
            job.compute(200)
            job.detector.span_ended()

    return job.train(seconds, save_now_and_then, data=10, forward=15, backward=25, optimizer=2)


def chart_of(lines):
    """The rows between the step chart's top and its axis, and the seconds at its top."""
    texts = ["".join(text for text, _ in line) for line in lines]
    top = next(at for at, text in enumerate(texts) if re.search(r"\d ms ┤", text))
    axis = next(at for at, text in enumerate(texts) if "mean step by phase" in text)
    return lines[top:axis], float(re.search(r"(\d+) ms ┤", texts[top])[1]) / 1000, "\n".join(texts)


def test_the_chart_the_bar_and_the_headline_agree(palette):
    rows, top_s, screen = chart_of(overview(saving_job(100), (160, 48)))
    area = Counter()
    for text, style in itertools.chain.from_iterable(rows):
        lower, _, upper = style.partition(" on ")
        for cell in text:
            share = (" ▁▂▃▄▅▆▇█".find(cell) / 8) if cell in "▁▂▃▄▅▆▇█" else 0
            area[lower] += share
            area[upper] += (1 - share) * bool(upper)
    across = (
        len(
            "".join(text for text, _ in rows[-1])
            .partition("│ ")[2]
            .partition("│")[2]
            .rpartition("│")[0]
        )
        - 1
    )
    assert area.total() / across / len(rows) * top_s == pytest.approx(0.060, rel=0.05)
    assert re.search(r"step (59|60|61)(\.\d)? ms", screen) and "checkpoint 13%" in screen
    for phase, share in (("data", 10 / 60), ("backward", 25 / 60), ("checkpoint", 8 / 60)):
        assert area[colours.of_phase(phase)] / area.total() == pytest.approx(share, abs=0.04)
    assert "^" in "".join(text for text, _ in rows[0])  # The steps that saved took 252 ms.


@pytest.mark.parametrize("seconds", [3, 7, 13, 35, 70])
def test_a_young_run_fills_the_charts_width(palette, seconds):
    rows, _, _ = chart_of(overview(saving_job(seconds), (80, 24)))
    assert "".join(text for text, _ in rows[-1]).partition("│")[2].rstrip().count(" ") <= 1


def test_the_gpus_come_first_and_a_large_screen_has_frames():
    for size, has_frames in (((80, 24), False), ((160, 48), True)):
        _, _, screen = chart_of(overview(saving_job(5), size))
        assert screen.index("60/80 GiB") < screen.index("samples/s") and "[1 Overview]" in screen
        assert ("╭ GPUs ─" in screen) == has_frames
