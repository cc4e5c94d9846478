"""The list of runs, and what keeps the first frame and the keys quick."""

import os
import re
import threading
import time

import pytest

from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import brief
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.live.this_machine import ThisMachine
from gpuwatch_tui.sources.live.watcher import Watcher
from gpuwatch_tui.view.components.frame_cache import FrameNotWantedError
from gpuwatch_tui.view.navigation import Navigation
from support import hosts
from support.box import wait_for
from support.jobs import Job
from support.recordings import Recording

OLD_RUNS = 40
SLOW_TO_LOAD_TEXTUAL = """
import pathlib, sys, time

class Waits:
    def find_spec(self, name, *_):
        while name == "textual" and not pathlib.Path(__file__).with_name("go").exists():
            time.sleep(0.01)

sys.meta_path.insert(0, Waits())
"""


def save_old_runs(runs, keeps_times=True):
    """Number 0 is the newest, and is written first."""
    for number in range(OLD_RUNS):
        began = time.time() - 3600 * (number + 1)
        job = Recording(f"old-{number:02}", run_id=f"{number:010x}", started_unix_s=began)
        for journal in job.train(1, data=60).finish().save(runs).iterdir():
            if keeps_times:
                os.utime(journal, (began + 1,) * 2)


@pytest.fixture
def reads(monkeypatch):
    """The ids of the runs that a catalog has read."""
    seen, read = set(), Catalog._read
    monkeypatch.setattr(Catalog, "_read", lambda c, f, *a: seen.add(f.name) or read(c, f, *a))
    return seen


def test_the_list_gives_state_pace_and_finding_and_a_click_or_the_filter_chooses(box):
    hour_ago = time.time() - 3600
    slow = Recording("slow", run_id="a" * 10, started_unix_s=hour_ago)
    slow.train(5, data=60).finish().save(box.runs)
    dead = Recording("dead", run_id="b" * 10, started_unix_s=hour_ago + 60)
    dead.train(5, data=60).finish("failed", "KeyError: 'label'").save(box.runs)
    Job(box, "live", 20)
    terminal = box.terminal(size=(80, 24))
    terminal.wait_for("live", "step 20")
    terminal.press("\t")
    rows = r"● live +running .*/s .*\n.* machine .*\n +dead +failed .*/s +KeyError: 'label'.*\n"
    wait_for(lambda: re.search(rows + r" +slow +finished .*/s +Waiting for data", terminal.read()))
    terminal.click("dead")
    terminal.wait_for("failed", "may be lost", "+1 running")
    terminal.press("\t/nothing")
    terminal.wait_for("Nothing matches")
    terminal.press("\r\r/" + "\x7f" * 7 + "FINISHED aaa\r\r")
    assert terminal.wait_for("a" * 10, "+1 running", "1 Overview").split()[0] == "slow"


def test_only_rows_in_sight_are_judged_without_the_lock_and_a_dash_stands_meanwhile(
    box, monkeypatch
):
    save_old_runs(box.runs)
    watcher = Watcher(ThisMachine(Catalog(box.runs)))
    judged, may_judge, describe = set(), threading.Event(), brief.of

    def slowly(run, verdict=None):
        if verdict is None:
            may_judge.wait()
            judged.add(run.name)
        return describe(run, verdict)

    def rows():
        lines = ("".join(text for text, _ in line) for line in pages.draw(80, 14))
        return [line for line in lines if re.match(r" +old-\d\d +finished +(–|\d.*/s)", line)]

    monkeypatch.setattr(brief, "of", slowly)
    pages = Navigation(watcher)
    watcher.start()
    try:
        wait_for(lambda: len(watcher.entries) == OLD_RUNS)
        pages.press("tab")
        pages.press("G", "G")
        assert [row.split()[2:] for row in rows() + rows()] == [["–", "–"]] * 2 * len(rows())
        may_judge.set()
        wait_for(lambda: all("Waiting for data" in row for row in rows()))
        assert "old-39" in judged and judged == {row.split()[0] for row in rows()}
    finally:
        may_judge.set()
        watcher.stop()


@pytest.mark.parametrize("keeps_times", [True, False])
def test_the_newest_of_many_runs_is_found_by_reading_a_few(box, reads, keeps_times):
    save_old_runs(box.runs, keeps_times)
    assert Catalog(box.runs).first_entries()[0].name == "old-00"
    assert len(reads) < 10


def test_a_live_job_or_a_whole_id_needs_no_old_run_read(box, reads):
    save_old_runs(box.runs)
    assert Catalog(box.runs).find("0000000021").name == "0000000021"
    assert reads == {"0000000021"}
    Job(box, "live", 3)
    wait_for(lambda: Catalog(box.runs).first_entries(with_ended=False))
    reads.clear()
    assert [entry.name for entry in Catalog(box.runs).first_entries()] == ["live"]
    assert len(reads) == 1


def test_a_job_on_another_machine_comes_first_though_many_began_after_it(box):
    save_old_runs(box.runs)
    job = Recording("far", run_id="f" * 10, started_unix_s=time.time() - 4000)
    job.wait(3999_000)
    job.train(1).save(box.runs)
    first = Catalog(box.runs).first_entries()
    assert [entry.name for entry in first if entry.state == "running"] == ["far"]


def test_over_ssh_the_newest_of_many_is_shown_and_the_host_judges_the_rest(box):
    hosts.use_standin(box)
    save_old_runs(box.folder / "a/runs")
    terminal = box.terminal("--ssh", "a")
    terminal.wait_for("old-00", "on a")
    terminal.press("\t")
    terminal.wait_for(f"of {OLD_RUNS + 1}")
    terminal.press("G")
    wait_for(lambda: re.search(r"old-39 +finished .*/s +Waiting for data", terminal.read()))
    terminal.press("\r")
    terminal.wait_for("old-39", "step ", "on a")
    terminal.press("\tg\r")
    terminal.wait_for("No job")


def test_keys_and_a_signal_that_come_before_textual_are_not_lost(box):
    Recording("only").train(5).finish().save(box.runs)
    box.write(SLOW_TO_LOAD_TEXTUAL, "site/sitecustomize.py")
    early, ended = (box.terminal(PYTHONPATH=str(box.folder / "site")) for _ in range(2))
    for terminal in (early, ended):
        terminal.wait_for("only", "finished", "q quit")
    early.press("\tg\r")
    ended.process.terminate()
    (box.folder / "site/go").touch()
    early.wait_for("No job")
    assert early.output.count(b"\x1b[?1049h") == 1  # A second would clear the screen.
    assert ended.wait_for_exit() == 0 and ended.modes == ended.first_modes


def test_a_frame_of_many_ranks_is_given_up_for_a_key(box, monkeypatch):
    monkeypatch.setattr(Run, "has_many_ranks", True)
    box.start_python("import gpuwatch, time; gpuwatch.watch(); gpuwatch.step(); time.sleep(600)")
    watcher = Watcher(ThisMachine(Catalog(box.runs)))
    pages = Navigation(watcher)
    watcher.start()
    wait_for(lambda: watcher.verdict)
    pages.is_frame_wanted = lambda: False
    with pytest.raises(FrameNotWantedError):
        pages.draw(80, 24)
    pages.is_frame_wanted = lambda: True
    assert len(pages.draw(80, 24)) == 24
    watcher.stop()


def test_the_past_of_many_ranks_is_judged_in_the_background(box, monkeypatch):
    monkeypatch.setattr(Run, "has_many_ranks", True)
    folder = Recording().train(60, data=60).train(60, forward=60).finish().save(box.runs)
    watcher = Watcher(ThisMachine(Catalog(box.runs)), folder)
    pages = Navigation(watcher)

    def screen():
        return "\n".join("".join(text for text, _ in line) for line in pages.draw(120, 24))

    watcher.start()
    try:
        wait_for(lambda: "finished" in screen())
        for key in ("+", "+", "home"):
            pages.press(key)
        assert re.search(r"2m00s of 2m00s.*moving…", screen())
        wait_for(lambda: "moving…" not in screen())
        assert "2m00s of" not in screen() and "Waiting for data" in screen()
    finally:
        watcher.stop()
