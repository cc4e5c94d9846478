"""Recordings made by a released version open, whole, in every later one. Never re-record these."""

from pathlib import Path

from gpuwatch_tui.sources.follower import load

FORMAT_1 = Path(__file__).with_name("format-1")


def test_format_1(box):
    report = box.report(str(FORMAT_1))
    assert report["run"] == {
        "id": "0a007bfc5d",
        "name": "format-1",
        "state": "finished",
        "error": None,
    }
    assert (report["steps"], report["samples"], report["tokens"]) == (60, 120, 480)
    assert (report["wall_s"], report["time_s"]["data"]) == (3.366954281, 1.264726393)
    assert report["step_s"]["max"] == 0.027310152
    assert [(gpu["index"], gpu["utilization_pct"]) for gpu in report["gpus"]] == [(0, 11)]
    assert report["host"]["cores"] == 2
    assert report["environment"]["command"] == ["python", "train.py"]
    assert report["environment"]["loaders"][0]["dataset"] == "Texts"
    first = report["findings"][0]
    assert (first["kind"], first["line"], first["call"]) == ("input_bound", 6, "time.sleep")
    assert report["notes"] == []
    assert list(load(FORMAT_1).lead.scalars.latest.values) == ["loss"]
