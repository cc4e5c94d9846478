"""Journals from several nodes and several attempts read as one run."""

import contextlib
import resource
import shutil
import sys
import threading

import pytest
from msgspec.structs import replace

from gpuwatch.records import frames, journal, paths
from gpuwatch.records.journal import JournalWriter
from gpuwatch.records.structs import ProcessId
from gpuwatch_tui.model.window import Window
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.live.follower import Follower, load
from gpuwatch_tui.trackers.rows import Rows
from support.ranks import totals
from support.recordings import Recording

RUN = "0123456789"


def record(runs, rank, size=2, attempt=0, seconds=1, end="finished", error=None, run=RUN, line=41):
    """Steps take 10 ms, and each attempt begins 100 s after the one before."""
    recording = Recording(run_id=run, rank=rank)
    recording.sampled("data", 5, line=line)
    recording.train(seconds)
    if end:
        recording.finish(end, error)
    first = recording.frames[0].records
    first[0] = replace(
        first[0],
        world_size=size,
        attempt=attempt,
        process=ProcessId(100 * attempt + rank, 1, f"boot of node {rank}", ""),
        unix_s=1e9 + 100 * attempt,
        monotonic_ns=100 * attempt * 10**9,
    )
    writer = JournalWriter(paths.journal_path(runs, run, rank, attempt))
    writer.append(b"".join(map(frames.encode, recording.frames)))
    writer.close()
    return runs / run


@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        (f"runs/{RUN}", f"runs/{RUN}", RUN),
        (f"runs/{RUN}", f"runs/{RUN}/{RUN}", RUN),
        (f"runs/{RUN}", "runs/from-node-1", RUN[:4]),
        ("runs/node-0", "runs/node-1", RUN),
        ("copies/node-0", "copies/node-1", "copies/node-1"),
        (f"copies/node-0/{RUN}", f"copies/node-1/gpuwatch/{RUN}", "copies"),
    ],
)
def test_a_report_merges_folders_copied_from_several_nodes(box, first, second, wanted):
    for rank, target in enumerate((first, second)):
        original = record(box.folder / f"node-{rank}", rank)
        shutil.copytree(original, box.folder / target, dirs_exist_ok=True)
    another_job = record(box.folder / "node-1", 1, run="aaaaaaaaaa", seconds=2)
    shutil.copytree(another_job, box.runs / "another")
    report = box.report(wanted)
    assert totals(report) == (100, 1600, [0, 1]) and report["notes"] == []
    assert len(Catalog(box.runs).entries()) == 1 + first.startswith("runs")


def test_a_ranks_own_journal_is_preferred_to_a_viewers_copy(tmp_path):
    folder = record(tmp_path, 0, seconds=2)
    short = record(tmp_path / "early", 1, end=None) / "rank-1.journal"
    short.rename(folder / "rank-1.copy")
    assert load(folder).samples() == 2400
    shutil.copytree(record(tmp_path / "node-1", 1, seconds=2), folder / "node-1")
    assert (load(folder).state, load(folder).samples()) == ("finished", 3200)


def test_attempts_add_up_and_say_why_they_ended(box):
    record(box.runs, 0, seconds=2, end=None)
    paths.signal_path(box.runs / RUN / "rank-0.journal", "SIGTERM").write_text("a stack")
    record(box.runs, 1, seconds=2, end="failed", error="OSError: a bad shard")
    record(
        box.runs, 2, size=3, attempt=1, end="killed", error="KeyboardInterrupt"
    )  # it comes and goes
    for rank in range(2):
        record(box.runs, rank, size=3, attempt=1)
        record(box.runs, rank, attempt=2, seconds=3)
    report = box.report()
    assert totals(report) == (600, 8 * (2 * 200 + 3 * 100 + 2 * 300), [0, 1])
    assert (report["run"]["state"], report["run"]["error"]) == ("finished", None)
    assert [(restart["steps"], restart["error"]) for restart in report["restarts"]] == [
        (200, "Rank 1: OSError: a bad shard"),
        (300, "Rank 2: KeyboardInterrupt"),
    ]
    assert report["wall_s"] == pytest.approx(203) == sum(report["time_s"].values())
    assert report["time_s"]["startup"] == pytest.approx(197)
    assert report["samples_per_s"] == pytest.approx(report["samples"] / 6)
    assert report["step_s"]["max"] == pytest.approx(0.01)
    (listed,) = box.json("runs")["runs"]
    assert (listed["steps"], listed["wall_s"], listed["started_unix_s"]) == (600, 203, 1e9)


def test_a_trackers_rows_join_attempts_as_the_report_does(tmp_path):
    record(tmp_path, 0, size=1, seconds=2, end="failed", error="OSError")
    for rank in range(2):  # the second has made none of the earlier steps
        folder = record(tmp_path, rank, attempt=1)
    rows, run = Rows(folder), load(folder)
    assert list(rows.read())[-1][1]["gpuwatch/step"] == run.steps() == 300
    totals = [rows.totals()[f"gpuwatch/rank/{rank}/total/steps"] for rank in range(2)]
    assert totals == [process.progress.latest.steps for process in run.ranks] == [300, 100]


def test_the_views_lock_is_free_whenever_a_journal_is_read(tmp_path, monkeypatch):
    def read_bytes(*arguments, read=journal.read_bytes):
        held.append(lock.locked())
        return read(*arguments)

    lock, held = threading.Lock(), []
    monkeypatch.setattr(journal, "read_bytes", read_bytes)
    monkeypatch.setattr(journal, "_CHUNK_BYTES", 256)
    with contextlib.closing(Follower(record(tmp_path, 0, size=1), lock)) as follower:
        follower.poll()
    assert follower.run.steps() == 100 and len(held) > 5 and not any(held)


def test_a_viewer_follows_a_restart_and_keeps_each_attempts_lines_apart(tmp_path):
    folder = record(tmp_path, 0, size=1, end="failed", error="OSError", line=41)
    catalog = Catalog(tmp_path)
    with contextlib.closing(Follower(folder)) as follower:
        follower.poll()
        assert follower.run.state == catalog.entries()[0].state == "failed"
        record(tmp_path, 0, size=1, attempt=1, line=77)
        follower.poll()
    run = follower.run
    assert (run.state, run.steps(), catalog.entries()[0].steps) == ("finished", 200, 200)
    assert sorted(total.site.place.line for total in Window.whole(run.lead).sites()) == [41, 77]
    assert run.lead.missed_ticks == 0


def test_attempts_that_are_not_on_record_are_owned_up_to(box):
    record(box.runs, 0, size=1, attempt=2)
    assert "were not recorded here" in box.report()["notes"][0]


def test_more_ranks_than_descriptors_are_all_followed(box):
    script = """
        import resource, sys
        from pathlib import Path
        from gpuwatch_tui.sources.live.follower import Follower
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 200))
        follower = Follower(Path(sys.argv[1]))
        follower.poll()
        print(len(follower.run.ranks), follower.run.samples(), 0 < len(follower.reachable) < 120)
    """
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1024:
        pytest.skip("the ranks' own ends need a thousand descriptors")
    ranks = """
        import os, sys
        from gpuwatch.sampling.host.processes import identify
        from gpuwatch.publishing.server import Server
        from gpuwatch.records import frames, paths, structs
        from gpuwatch.records.journal import JournalWriter
        from gpuwatch.sampling.stacks.workers import Inbox
        runs, ends = paths.runs_folder(), []
        for rank in range(120):
            start = structs.Start("0123456789", rank, 120, "node", identify(os.getpid()), 0.0, 0)
            writer = JournalWriter(paths.journal_path(runs, start.run_id, rank))
            writer.append(frames.encode(frames.Frame(1, 1, [start, structs.Progress(1, "", 1, 8, None, {})])))
            writer.close()
            address = paths.socket_path(runs, start.run_id, rank)
            ends += [Inbox(paths.inbox_path(address)), Server(address, list, list, print)]
        print(flush=True); input()
        for end in ends: end.close()
    """
    job = box.start(sys.executable, box.write(ranks, "ranks.py"))
    job.stdout.readline()
    result = box.python(script, str(box.runs / RUN))
    job.communicate("\n")
    assert result.stdout == "120 960 True\n", result.stderr
