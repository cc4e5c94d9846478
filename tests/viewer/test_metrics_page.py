"""The Metrics page, its line charts, and metrics that were thinned or sampled on their way."""

import json
import math
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from rich.cells import cell_len

from gpuwatch.publishing.recorder import Recorder
from gpuwatch.records import frames
from gpuwatch.records.metrics import Metrics, Points
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.verdict import judge_whole
from gpuwatch_tui.model.machine import Machine
from gpuwatch_tui.model.metrics import MetricHistory
from gpuwatch_tui.outputs import prometheus, snapshot
from gpuwatch_tui.outputs.printing import ASCII
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.journal.sampling import Depth
from gpuwatch_tui.sources.live.follower import load
from gpuwatch_tui.sources.live.this_machine import ThisMachine
from gpuwatch_tui.sources.live.watcher import Watcher
from gpuwatch_tui.view.navigation import Navigation
from gpuwatch_tui.view.render import lines
from support import hosts
from support.box import wait_for
from support.recordings import Recording


def text_of(drawn):
    return "\n".join("".join(text for text, _ in line) for line in drawn)


def logging(recording, seconds, values_at):
    """Trains at ten steps a second, and logs after each."""

    def log(step):
        series = [Points(name, [0], [0], [value]) for name, value in values_at(step).items()]
        recording.add(Metrics(recording.now_ns, step, series))

    return recording.train(seconds, log, forward=93).finish()


def usual(step):
    values = {"loss": math.nan if step == 150 else 100 / step, "train/acc": step / 200}
    values |= {"train/norm": 1.0, **{f"layers/{n}": float(n) for n in range(30)}}
    return values | ({"val/acc": step / 400, "val/f1": 0.5} if step % 50 == 0 else {})


@pytest.fixture
def press(tmp_path):
    logging(Recording("earlier", "aaaaaaaaaa"), 10, lambda step: {"loss": 7.0}).save(tmp_path)
    watcher = Watcher(
        ThisMachine(Catalog(tmp_path)), logging(Recording(), 20, usual).save(tmp_path)
    )
    pages = Navigation(watcher)
    watcher.start()
    wait_for(lambda: watcher.has_looked and watcher.entries)

    def press(*keys, size=(80, 24)):
        for key in keys:
            pages.press(key, key if len(key) == 1 else None)
            pages.draw(*size)
        return text_of(pages.draw(*size))

    press("8")
    yield press
    watcher.stop()


def test_charts_are_grouped_scrolled_filtered_and_enlarged(press):
    first = press(size=(160, 48))
    assert re.findall(r"── (\w+) ─", first) == ["train", "layers"] and "35 metrics" in first
    assert re.search(r"▸ loss +0\.5", first) and first.count("×") == 1
    assert "▸ acc" in press("down") and "▸ norm" in press("]")
    assert "▸ f1" in press("G") and "more" not in press()
    filtered = press("/", *"acc", "enter")
    assert "2 of 35 metrics" in filtered and "layers" not in filtered and "val/acc" in filtered
    assert "No metric has" in press("/", "z", "enter")
    large = press("/", "escape", "g", "enter")
    assert "last 0.5   min 0.5   max 100   first not finite at step 150" in large
    assert "train" not in large and "── train" in press("escape")


def test_the_cursor_reads_each_chart_and_the_zoom_follows_it(press):
    press("/", *"acc", "enter")
    screen = press("left", "left", "left")
    assert "at step 190" in screen
    assert re.search(r"train/acc +0\.95 .*val/acc +0\.375 at 150", screen)
    assert re.search(r"┴ 18\d ─+ 19\d", press("+", "+", "+", "+"))
    assert "at step 189" in press("left") and re.search(r"┴ 1 ─+ 14", press("home"))
    assert re.search(r"┴ 0 ─+ 200", screen := press("end", "a")) and "at step" not in screen
    assert re.search(r"┴ 0s ─+ 20s", press("x"))


def test_log_scale_smoothing_and_another_run(press):
    plain = press("enter")
    assert " log " in (logged := press("y")).splitlines()[-3] and " 0.5 ┴" in logged
    assert "smooth: light" in (smooth := press("y", "s"))
    assert smooth.splitlines()[4:-3] != plain.splitlines()[4:-3]
    press("o")
    assert "vs earlier aaaaaaaaaa" in wait_for(lambda: "0.5 vs 7" in press() and press())
    assert " vs " not in press("o")


@pytest.mark.system
def test_the_page_and_another_run_over_ssh(box):
    hosts.use_standin(box)
    logging(Recording("earlier", "aaaaaaaaaa"), 5, lambda step: {"loss": 7.0}).save(
        box.folder / "a/runs"
    )
    logging(Recording(), 20, usual).save(box.folder / "a/runs")
    terminal = box.terminal("--ssh", "a", "test")
    terminal.wait_for("loss 0.5", "8 Metrics")
    terminal.press("8")
    terminal.wait_for("35 metrics")
    terminal.press("o")
    terminal.wait_for("0.5 vs 7")


def drawn(ys, is_log=False, smoothing=0.0, size=(19, 2)):
    axes = lines.Axes(0, max(1, len(ys) - 1), ("a", "z"), units.compact, is_log)
    return lines.chart([lines.Trace(range(len(ys)), ys, "", smoothing)], axes, *size)


def test_a_line_keeps_a_spike_breaks_at_a_nan_and_is_straight_on_a_log_scale():
    def plot(*arguments, **options):
        return [row[9:] for row in text_of(drawn(*arguments, **options)).splitlines()[:-1]]

    spike = [8.0 if at == 50_001 else 0.0 for at in range(100_000)]
    assert plot(spike) == ["     ⡇    ", "⣀⣀⣀⣀⣀⣇⣀⣀⣀⣀"]
    assert plot([0, 0, math.nan, 1, 1]) == ["     × ⠈⠉⠉", "⣀⣀⣀       "]
    assert plot([10.0**n for n in range(8)], is_log=True) == plot(list(range(8)))
    assert text_of(drawn(spike)).translate(ASCII).isascii()


@settings(max_examples=60, deadline=None)
@given(some.lists(some.floats(), max_size=30), some.booleans(), some.sampled_from([0, 0.2]))
def test_any_values_make_a_chart_of_its_size(ys, is_log, smoothing):
    rows = text_of(drawn(ys, is_log, smoothing, (30, 6))).splitlines()
    assert list(map(cell_len, rows)) == [30] * 7


ODD = {150: math.nan, 777: 50.0, 2222: -50.0}


def wave(step):
    return ODD.get(step, math.sin(step))


def assert_has_its_extremes(metric, last_step):
    kept = dict(zip(metric.steps, metric.values, strict=True))
    assert (kept[777], kept[2222], metric.first_non_finite_step) == (50, -50, 150)
    assert (metric.last, metric.min, metric.max) == (wave(last_step), -50, 50)
    assert math.isnan(kept[150]) and len(kept) == len(metric.steps)


def test_a_long_history_is_thinned_evenly_and_keeps_its_extremes():
    history = MetricHistory()
    for end in range(1000, 200_001, 1000):
        ago = list(range(999, -1, -1))
        history.add(
            Metrics(end * 10**6, end, [Points("x", ago, ago, [wave(end - n) for n in ago])])
        )
    metric = history["x"]
    assert_has_its_extremes(metric, 200_000)
    assert len(metric.steps) <= 8192 and sum(step < 20_000 for step in metric.steps) > 150


def test_steps_that_turn_out_to_be_warm_up_come_before_the_first():
    history = MetricHistory()
    history.add(Metrics(0, 3, [Points("x", [2, 1, 0, 2, 1], [0] * 5, [1.0, 2, 3, 4, 5])]))
    assert list(history["x"].steps) == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("budget_bytes", [1 << 30, 600_000])
def test_a_sampled_or_a_thinned_journal_has_the_extremes_and_the_rare_points(box, budget_bytes):
    def values_at(step):
        return {"x": wave(step)} | ({"rare": float(step)} if step % 700 == 0 else {})

    recording = logging(Recording(), 400, values_at)
    notes = SimpleNamespace(keep_beside=lambda _: None, remove=lambda: None)
    path = box.runs / "0123456789/rank-0.journal"
    recorder = Recorder(path, recording.process.start, budget_bytes, notes, pytest.fail)
    for frame in recording.frames:
        recorder.add(frame.last, frame.records, frames.encode(frame), frame is recording.frames[-1])
    recorder.close(60)
    run = load(path.parent, Depth(32 << 10, 0, 4096, searches_lead=True))
    assert run.is_sampled and run.steps() == 4000 and len(run.metrics()["x"].steps) < 2500
    assert_has_its_extremes(run.metrics()["x"], 4000)
    assert list(run.metrics()["rare"].values) == list(range(700, 4000, 700))
    rows = box.gpuwatch("export", "--table", "samples", "--format", "jsonl").stdout.splitlines()
    steps = [row["step"] for row in map(json.loads, rows) if row["name"] == "x"]
    assert (len(steps) < 4000) is (budget_bytes < 1 << 30)
    assert steps == sorted(set(steps)) and {*ODD, 4000} < set(steps)


def test_reports_snapshots_and_the_exporter_have_them(box):
    run = load(logging(Recording(), 15, usual).save(box.runs))
    text = box.gpuwatch("report", "--html", "page.html").stdout + box.gpuwatch("report").stdout
    assert re.search(r"loss +nan +0\.67114 +100 +not finite at step 150", text)
    assert "15 more are in the JSON" in text
    page = (box.folder / "page.html").read_text()
    assert 'aria-label="val/f1"' in page and "steps since the start" in page
    scalars = box.report()["scalars"]
    assert scalars["loss"] == {"last": None, "min": 100 / 149, "max": 100} and len(scalars) == 35
    machine, judged = Machine("here", ""), [(run, judge_whole(run))]
    assert snapshot.as_object(machine, judged)["runs"][0]["scalars"] == scalars
    assert "loss nan   train/acc 0.75" in "\n".join(snapshot.lines(machine, judged))
    samples = [s for s in prometheus.of_run(*judged[0], machine) if s.name == "run_scalar"]
    assert {s.labels["name"]: s.value for s in samples}["val/acc"] == 0.375
