"""The columns of charts, and the figures beside them."""

import random
import time

import pytest

from gpuwatch.records.structs import Scalars
from gpuwatch_tui import units
from gpuwatch_tui.model.series import Series
from gpuwatch_tui.view.components import history, step_chart
from gpuwatch_tui.view.components.frame_cache import FrameCache
from gpuwatch_tui.view.render import columns
from support.recordings import Recording

SECOND = 10**9


def copied(series):
    """No chart has been drawn of the copy."""
    copy = Series()
    copy.items = list(series.items)
    return copy


def charted(stretches, blocks, scalars, end_ns, span_ns):
    grid = columns.Grid.ending(end_ns, span_ns, 23)
    losses = columns.readings([(scalars, end_ns)], "loss", lambda s: s.values["loss"], span_ns, 23)
    steps = step_chart.worst_steps(stretches, grid), step_chart.mean_steps(blocks, grid)
    return steps, history.rates(blocks, False, grid) + losses


def test_columns_kept_from_earlier_frames_are_those_of_a_first_frame():
    chance, recording, losses = random.Random(0), Recording(), Series()
    for frame in range(150):
        recording.train(chance.choice([0.05, 0.2, 1]), forward=chance.choice([9, 40, 700]))
        losses.add(Scalars(recording.now_ns, frame, {"loss": chance.random()}))
        process = recording.process
        series = process.steps.stretches, process.steps.blocks, losses
        end_ns = recording.now_ns - chance.choice([0, 0, 0, 0, 3 * SECOND])
        span_ns = (10, 30)[frame // 50 % 2] * SECOND
        slowest, figures = charted(*series, end_ns, span_ns)
        first_slowest, first_figures = charted(*map(copied, series), end_ns, span_ns)
        assert slowest == first_slowest and figures == pytest.approx(first_figures)


def test_a_reading_covers_the_time_since_the_last_and_a_long_silence_is_a_gap():
    series = Series()
    for second in [*range(1, 21), *range(51, 61)]:
        series.add(Scalars(second * SECOND - 1, 0, {"loss": 1 if second < 30 else 2}))
    found = columns.readings(
        [(series, 60 * SECOND)], "loss", lambda s: s.values["loss"], 60 * SECOND, 6
    )
    assert found == [1, 1, None, None, 2, 2]


def test_old_results_over_many_ranks_are_renewed_one_at_a_time_and_not_in_a_frame(monkeypatch):
    clock, cache = [0.0], FrameCache()
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def ages_at(seconds):
        clock[0] = seconds
        return sorted(seconds - cache.get(name, time.monotonic) for name in "abc")

    assert ages_at(0) == [0, 0, 0] and ages_at(1) == [1, 1, 1] and not cache.renew_one()
    assert ages_at(2) == [2, 2, 2] and cache.renew_one()
    assert ages_at(2) == [0, 2, 2]
    assert [cache.renew_one() for _ in range(3)] == [True, True, False]
    assert ages_at(3) == [1, 1, 1] and ages_at(9) == [0, 0, 0]


def test_figures_are_rounded_to_be_read():
    assert units.size_of(92 << 30, 1 << 40) == "92/1024 GiB"
    assert units.compact(999.9) == "1k"
    column = [units.duration_beside(seconds, 0.176) for seconds in (0.176, 0.062, 1e-5, 0, None)]
    assert column == ["176.0 ms", "62.0 ms", "<0.1 ms", "0.0 ms", "–"]
