"""Journals, traces, texts, scalars and variables that are not what they should be."""

import json
import math
import re

import msgspec
import pytest
from msgspec.structs import replace

from gpuwatch import settings
from gpuwatch.records import frames, paths, structs
from gpuwatch.records.profiles import Capture
from gpuwatch.traces.reading import TraceError
from gpuwatch.traces.summary import summarise_file
from gpuwatch_tui import cli
from gpuwatch_tui.sources.journal.catalog import Catalog
from support.recordings import Recording
from support.traces import TraceBuilder

HOSTILE = "../[b]<script>\x1b]0;x\x07\x1b[2J\x9b\r\u202e"
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.fixture
def ask(box, monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed."""
    monkeypatch.setenv("GPUWATCH_DIR", str(box.runs))

    def ask(*words):
        assert cli.main([*map(str, words)]) == 0
        printed = "".join(capsys.readouterr())
        assert not CONTROL.search(printed), printed
        return json.loads(printed, parse_constant=pytest.fail) if "--json" in words else printed

    return ask


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e308])
def test_a_reading_that_is_no_number_is_counted_as_damage(box, ask, value):
    recording = Recording().train(2)
    recording.add(
        replace(recording.host, t_ns=recording.now_ns, cores_busy=value),
        replace(recording.gpu(power_w=value), t_ns=recording.now_ns),
    )
    recording.train(1).finish().save(box.runs)
    report = ask("report", "--json")
    assert report["steps"] == 300 and report["host"]["cores_busy"] == 2
    assert "damaged" in " ".join(report["notes"])


def test_a_record_nested_without_end_costs_only_itself():
    nested = msgspec.Raw(b"\x94\x08\xa1a\xa1b" + b"\x91" * 5_000_000 + b"\x00")
    good = frames.Frame(2, 2, [structs.End("finished")])
    parser = frames.FrameParser()
    read = parser.feed(frames.encode(frames.Frame(1, 1, [nested])) + frames.encode(good))
    assert (read[-1], parser.damaged) == (good, 1)


def test_shapes_that_are_no_lists_leave_the_arithmetic_unknown(tmp_path):
    trace = TraceBuilder()
    trace.launch("aten::mm", 0, "gemm", 10, 10, **{"Input Dims": [[2, 3], {}]})
    summary = summarise_file(trace.save(tmp_path / "t.json"))
    assert (summary.flops, summary.gpu.busy_ns) == (None, 10_000)


@pytest.mark.parametrize("huge", [{"steps": 2**64}, {"rank": 2**64}, {"capability": (2**64, 0)}])
def test_a_number_too_large_for_a_record_is_refused(tmp_path, huge):
    trace = TraceBuilder(**huge)
    trace.launch("aten::mm", 0, "gemm", 10, 10)
    with pytest.raises(TraceError, match="not a profiler trace"):
        summarise_file(trace.save(tmp_path / "t.json"))


def test_hostile_texts_stay_text_in_every_printed_output(box, ask):
    trace = TraceBuilder(steps=1, device=HOSTILE)
    trace.launch(HOSTILE, 0, HOSTILE, 10, 10)
    path = trace.save(box.folder / "\x1b[2J.json")
    for run_id in ("0123456789", "abcdef0123"):
        recording = Recording(HOSTILE, run_id)
        recording.gpus = [replace(recording.gpu(), name=HOSTILE)]
        recording.add(
            structs.Environment([HOSTILE], HOSTILE, None, {HOSTILE: run_id}, {HOSTILE: HOSTILE}),
            structs.ProbeOff(HOSTILE, HOSTILE),
            structs.Loader(HOSTILE, 8, 0, None, False, False),
            structs.Scalars(0, 0, {HOSTILE: math.nan}),
            Capture(0, 1, "done", 1, 1, HOSTILE, None, summarise_file(path)),
        )
        recording.train(3, lambda _, r=recording: r.sampled("data", 50, call=HOSTILE), data=50)
        recording.pause(HOSTILE, 500)
        recording.train(1).add(structs.End("failed", HOSTILE, HOSTILE))
        recording.save(box.runs)
    compare = ["compare", "0123", "--vs", "abcd"]
    for words in (["runs"], ["report"], ["--once", "0123"], compare, ["trace", path]):
        assert "[b]" in ask(*words), words
        assert ask(*words, "--json")["schema"] == 1
    assert "[b]" in ask("--plain", "0123")
    ask("report", "--html", box.folder / "page.html")
    assert "<script>" not in (box.folder / "page.html").read_text()
    assert ask("report", "--json")["run"]["name"] == HOSTILE


def test_invalid_utf8_and_scalars_that_are_not_finite_in_a_real_job(box, ask):
    text = HOSTILE + "\udcff"
    script = """
        import sys, gpuwatch
        text = sys.argv[1]
        gpuwatch.watch(text)
        with gpuwatch.phase(text): gpuwatch.step()
        gpuwatch.log(loss=float("nan"), up=float("inf"), **{text: float("-inf")})
        gpuwatch.step()
        sys.excepthook = lambda *_: None
        raise ValueError(text)
    """
    said = box.python(script, text, OMP_PLACES=text).stderr
    assert "failed after 2 steps" in said and " is off" not in said and not CONTROL.search(said)
    assert [path.name for path in box.runs.glob("*/*")] == ["rank-0.journal"]
    metrics = Catalog(box.runs).open(None).metrics()
    assert [str(metric.last) for metric in metrics.values()] == ["nan", "inf", "-inf"]
    assert ask("report", "--json")["run"]["name"] == HOSTILE + "?"
    assert "ValueError" in ask("report", "--html", box.folder / "page.html")


@pytest.mark.parametrize("form", ["{}", "\ufeff{}", "{}\r\n", "  {}\t", '"{}"\r', "'{}'"])
def test_variables_as_people_save_them(monkeypatch, tmp_path, capfd, form):
    monkeypatch.setenv("HOME", str(tmp_path))
    values = {"": "Off", "_DIR": "~/My runs", "_JOURNAL_MIB": "1.5", "_PROFILE": "10 M"}
    for name, value in (values | {"_TOTAL_STEPS": "1,200,000"}).items():
        monkeypatch.setenv(f"GPUWATCH{name}", form.format(value))
    assert not settings.is_on("GPUWATCH")
    assert paths.runs_folder() == tmp_path / "My runs"
    assert settings.journal_budget_bytes() == 3 << 19
    assert (settings.profile_period_s(None), settings.total_steps(None)) == (600, 1_200_000)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("value", ["1,5", "1e308", "nan", "-1", "ten", "\x1b[2J"])
def test_a_number_that_cannot_be_read_is_named_and_ignored(monkeypatch, capfd, value):
    monkeypatch.setenv("GPUWATCH_JOURNAL_MIB", value)
    monkeypatch.setenv("GPUWATCH_TOTAL_STEPS", value)
    assert (settings.journal_budget_bytes(), settings.total_steps(None)) == (256 << 20, None)
    said = capfd.readouterr().err
    assert f"GPUWATCH_JOURNAL_MIB={value!a}" in said and f"GPUWATCH_TOTAL_STEPS={value!a}" in said
