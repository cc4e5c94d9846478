"""Recordings made by a released version open, whole, in every later one. Never re-record these."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpuwatch
from gpuwatch.records import frames, structs
from gpuwatch_tui.sources.journal.sampling import Depth
from gpuwatch_tui.sources.journal.searching import find_said_once
from gpuwatch_tui.sources.live.follower import load

FORMAT_1 = Path(__file__).with_name("format-1")
FORMAT_1_LONG = Path(__file__).with_name("format-1-long")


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
    assert list(load(FORMAT_1).metrics()) == ["loss"]


def test_format_1_when_a_long_journal_is_sampled():
    check_that_it_opens_whole(FORMAT_1_LONG)


def check_that_it_opens_whole(folder):
    """It was written by that release's own structs, with invented figures. It holds every kind of
    record, and those that are said only once lie far from either end."""
    run = load(folder, Depth(4096, 0, 4096, searches_lead=True))
    lead = run.lead
    assert run.is_sampled and run.state == "finished"
    assert (run.steps(), run.samples()) == (4000, 128_000)
    assert [site.call for site in lead.sites.values()] == ["PIL.Image.resize"]
    assert lead.off == {"the compile probe": "TypeError: made up"}
    assert [loader.dataset for loader in lead.loaders] == ["Photos"]
    assert lead.wandb.name == "rosy-dawn-7"
    assert [capture.state for capture in lead.captures.values()] == ["failed"]
    assert lead.goals.latest.total_steps == 4000
    assert (lead.environment.directory, lead.settings.threads) == ("/code", 4)
    assert lead.gpus[0].latest.utilization_pct == 90
    assert lead.allocator.latest.peak_bytes == lead.job.latest.memory_bytes == 1 << 30
    assert lead.stacks.latest.stacks[0].places[0].line == 41
    assert (lead.metrics["loss"].last, lead.unused_gpus.latest.indices) == (0.0025, [1])


LATER_RELEASE = """
import sys
from pathlib import Path
from gpuwatch.records import frames, structs
from gpuwatch.records.journal import JournalReader
from test_formats import FORMAT_1_LONG, check_that_it_opens_whole

assert structs.Site(0, structs.Place("", 0, ""), None, "").place.added_0 == 0
check_that_it_opens_whole(FORMAT_1_LONG)
released = JournalReader(FORMAT_1_LONG / "rank-0.journal").new_frames()
Path(sys.argv[1], "rank-0.journal").write_bytes(b"".join(map(frames.encode, released)))
check_that_it_opens_whole(Path(sys.argv[1]))
"""


@pytest.mark.parametrize("added", [1, 16])  # from 16 on, MessagePack starts an array another way
def test_a_sampled_journal_opens_whole_after_fields_are_added_to_every_struct(tmp_path, added):
    """A later release reads the released journal and its own, and this one reads the later's."""
    package, rewritten = tmp_path / "later/gpuwatch", tmp_path / "runs/rewritten"
    shutil.copytree(Path(gpuwatch.__file__).parent, package)
    rewritten.mkdir(parents=True)
    fields = ast.parse("\n".join(f"added_{number}: int = 0" for number in range(added))).body
    for path in set(package.glob("records/*.py")) - {package / "records/base.py"}:
        module = ast.parse(path.read_text())
        for node in (node for node in module.body if isinstance(node, ast.ClassDef)):
            if {"Record", "Part"} & set(map(ast.unparse, node.bases)):
                node.body += fields
        path.write_text(ast.unparse(module))
    variables = os.environ | {"PYTHONPATH": f"{package.parent}{os.pathsep}{FORMAT_1.parent}"}
    subprocess.run([sys.executable, "-c", LATER_RELEASE, rewritten], env=variables, check=True)
    sizes = [(each / "rank-0.journal").stat().st_size for each in (FORMAT_1_LONG, rewritten)]
    assert sizes[0] < sizes[1]
    check_that_it_opens_whole(rewritten)


def test_bytes_that_only_look_like_a_rare_record_do_not_crowd_it_out(tmp_path):
    loader = frames.encode(frames.Frame(1, 1, [structs.Loader("Photos", 8, 2, 2, True, True)]))
    times = [structs.SiteTime(site, "data", False, 1, 10**6, 0) for site in range(32)]
    column = [7, 21, 0x10009415, 10**8, 10**8, 10**8]  # the third ends as a Goal begins
    lookalikes = [structs.Lines(10**9, times), structs.Steps(0, 1, [], [], [], {"data": column})]
    path = tmp_path / "journal"
    path.write_bytes(loader + 600 * frames.encode(frames.Frame(2, 2, lookalikes)))
    with path.open("rb") as file:
        by_kind = find_said_once(file.fileno(), 0, path.stat().st_size, lambda _: None)
    (found,) = (offset for offsets in by_kind.values() for offset in offsets)
    assert found < len(loader)
