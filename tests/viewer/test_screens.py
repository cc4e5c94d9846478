"""Each page, drawn from a recording."""

import contextlib
import re
import sys
import threading
import tokenize
from itertools import pairwise

import pyte
import pytest
from msgspec.structs import replace
from rich.cells import cell_len
from rich.color import ColorSystem

from gpuwatch.records.frames import Frame
from gpuwatch.records.goals import Goal
from gpuwatch.records.structs import GpuProcess, Place, Scalars, Site, Stack, Stacks
from gpuwatch_tui.diagnosis.verdict import judge_now
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.live.this_machine import ThisMachine
from gpuwatch_tui.sources.live.watcher import Watcher
from gpuwatch_tui.view import pages as page_list
from gpuwatch_tui.view.components import phases
from gpuwatch_tui.view.navigation import Navigation
from gpuwatch_tui.view.render import changes
from gpuwatch_tui.view.render.text import TARGET
from support.box import wait_for
from support.contributing import examples
from support.recordings import Recording

PAGES = ["1", "2", "3", "4", "5", "6", "7", "8", "enter", "?"]


def text_of(lines):
    return "\n".join("".join(text for text, _ in line) for line in lines)


def frames(folder, size, keys):
    """The screen's lines after each key."""
    watcher = Watcher(ThisMachine(Catalog(folder.parent)), folder)
    pages, seen = Navigation(watcher), []
    with contextlib.ExitStack() as stack:
        stack.callback(watcher.stop)
        watcher.start()
        wait_for(lambda: watcher.has_looked)
        assert watcher.run is None or watcher.run.loaded == 1
        pages.draw(*size)
        for key in keys:
            pages.press(key, key if len(key) == 1 else None)
            seen.append(pages.draw(*size))
    return seen


def screens(folder, size, keys):
    return list(map(text_of, frames(folder, size, keys)))


def pages_of(run):
    watcher = Watcher(ThisMachine(Catalog()))
    watcher._run, watcher.verdict, watcher.is_pinned = run, judge_now(run), True
    return Navigation(watcher)


def after(pages, key, size=(80, 24)):
    pages.press(key, key if len(key) == 1 else None)
    return text_of(pages.draw(*size))


def job_that_is(state, gpus=0):
    recording = Recording()
    recording.gpus = [recording.gpu(index) for index in range(gpus)]
    recording.sampled("startup", 3000)
    recording.wait(3000)
    recording.beat()
    if state != "starting":
        recording.add(Goal(recording.now_ns, 5000, 5000))
        recording.train(5, lambda _: recording.sampled("forward", 90, 7, "model"), forward=93)
    if state == "stuck":
        for _ in range(90):
            recording.wait(1000)
            recording.beat()
        stack = Stack("training thread", [Place("/code/train.py", 88, "main")])
        tick, quiet = len(recording.frames) + 1, replace(recording.progress(), quiet_ns=90 * 10**9)
        recording.process.apply(Frame(tick, tick, [quiet, Stacks(recording.now_ns, [stack])]))
    return recording.finish("failed", "CUDA out of memory") if state == "failed" else recording


def input_bound(gpus, name="resnet"):
    recording = Recording(name)
    recording.gpus = [recording.gpu(index, utilization_pct=30 + index) for index in range(gpus)]
    recording.loader(workers=2)

    def each_step(step):
        recording.sampled("data", 200, in_worker=True)
        recording.sampled("forward", 30, line=7, role="model")
        if step % 400 == 0:
            recording.pause("checkpoint", 1000)
            recording.add(Scalars(recording.now_ns, step, {"loss": 400 / step}))

    return recording.train(200, each_step, data=60, forward=15, backward=20, optimizer=5).finish()


def test_eight_gpus_fit_at_80_by_24_under_the_finding(tmp_path):
    (screen,) = screens(input_bound(8).save(tmp_path), (80, 24), ["1"])
    lines = screen.splitlines()
    assert "resnet   finished 3m20s" in lines[0]
    assert "▲ Waiting for data 59% of the time, mostly at dataset.py:41 in decode" in lines[1]
    assert "Raise num_workers from 2 to 6: 14 cores are idle. About 2.4× faster." in lines[2]
    assert (
        re.search(r"step 102 ms   78.4 samples/s .*median 100 ms", screen) and "data 59%" in screen
    )
    for index in range(8):
        assert f"  {index}   {30 + index}% " in screen
    assert "CPU 2/16 cores   RAM 8.0/64 GiB" in lines[13] and "q quit" in lines[-1]
    assert "…" not in screen


@pytest.mark.parametrize("gpus", [0, 1, 16])
@pytest.mark.parametrize("state", ["starting", "training", "stuck", "failed"])
def test_every_page_fills_every_size_exactly(state, gpus):
    pages = pages_of(job_that_is(state, gpus).run)
    for size in [(7, 40), (20, 5), (50, 12), (80, 24), (120, 40), (200, 55)]:
        for key in [*PAGES, "left", *PAGES, "end"]:
            lines = after(pages, key, size).splitlines()
            assert [len(line) for line in lines] == [size[0]] * size[1]
            assert "q quit" in lines[-1] or size[0] < 20
            if size[0] >= 80:
                assert sum(not line.strip() for line in lines) < size[1] * 0.45, "\n".join(lines)
                assert "…" not in "".join(lines)


def test_a_stuck_job_has_no_time_left_and_each_rank_says_where_it_is():
    assert " left" in after(pages_of(job_that_is("training").run), "1")
    pages = pages_of(job_that_is("stuck").run)
    assert "Stuck for" in after(pages, "1") and " left" not in after(pages, "1")
    assert re.search(
        r"0 node-1 +50  stuck  in code between steps, at train.py:88 in main", after(pages, "3")
    )


def test_a_failed_job_is_not_called_healthy_and_start_up_is_no_part_of_its_lines():
    screen = after(pages_of(job_that_is("failed").run), "enter")
    assert "out of memory" in screen and "Healthy" not in screen
    assert re.search(r"~\d+%  forward +dataset.py:7", screen) and "startup" not in screen


def test_a_process_is_read_only_while_its_page_is_shown():
    pages = pages_of(job_that_is("training").run)
    wanted = [after(pages, key) and pages.watcher.machine.wants_usage for key in "162"]
    assert wanted == [False, True, False]


def test_sixteen_gpus_all_show_and_leave_room_for_the_chart():
    pages = pages_of(input_bound(16).run)
    for screen in (after(pages, "1", size) for size in [(80, 24), (120, 40)]):
        assert all(re.search(rf" {index} .* {30 + index}% ", screen) for index in range(16))
        assert screen.count("│") >= 2 and "…" not in screen


def test_many_ranks_share_an_event_and_show_their_least_busy_gpus():
    first = Recording()
    for rank in range(64):
        recording = Recording(rank=rank, run=first.run) if rank else first
        gpu = recording.gpu(rank % 8, utilization_pct=7 if rank == 50 else 90)
        recording.gpus = [replace(gpu, uuid=f"GPU-of-{rank}")]
        recording.train(1, forward=100)
        recording.pause("checkpoint", 3000 if rank == 9 else 2000)
        recording.train(1, forward=100).finish()
    pages = pages_of(first.run)

    def text():
        return text_of(pages.draw(80, 24))

    assert re.search(r"least busy of 64 GPUs.*\n +r50 +7%", text())
    first.run.loaded = 0.426
    assert "history 42% read" in text()
    pages.press("5")
    assert text() == text()
    assert "checkpoint 1 time, 3 s in all" in text() and re.search("64 ranks +3 s", text())


def test_a_starting_job_shows_the_machine_and_no_empty_step_chart(tmp_path):
    recording = Recording()
    recording.now_ns += 3_000_000_000
    recording.beat()
    (screen,) = screens(recording.finish().save(tmp_path), (80, 24), ["1"])
    assert "startup 100%" in screen and "CPU cores busy" in screen and "step time" not in screen


def test_the_loss_is_charted_over_its_own_range(tmp_path):
    recording = Recording()

    def log(step):
        recording.add(Scalars(recording.now_ns, step, {"loss": 2.38 - step / 400}))

    (screen,) = screens(
        recording.train(5, log, forward=100).finish().save(tmp_path), (120, 40), "1"
    )
    assert "2.4 ┤" in screen and "2.25 ┴" in screen


def test_a_recorded_pid_cannot_be_signalled(tmp_path):
    recording = Recording()
    recording.gpus = [recording.gpu(processes=[GpuProcess(4242, None)])]
    screen = screens(recording.train(1).finish().save(tmp_path), (80, 24), ["6", "j", "K"])[-1]
    assert "Only your own processes" in screen


@pytest.mark.parametrize("name", ["resnet", "训练"])
def test_sending_only_changes_gives_the_same_screen_as_sending_all(tmp_path, name):
    shown = frames(input_bound(8, name).save(tmp_path), (80, 24), ["1", "left", "left", *PAGES])
    shown = [[[(t, s.partition(TARGET)[0]) for t, s in line] for line in f] for f in shown]

    def cells(*sent):
        screen = pyte.Screen(80, 24)
        pyte.Stream(screen).feed("".join(sent))
        found = [screen.buffer[y][x] for y in range(24) for x in range(80)]
        return [(c.reverse, c.underscore) if c.data == " " else c for c in found]

    sent = []
    for earlier, later in pairwise([[[]] * 24, *shown]):
        sent.append(changes.between(earlier, later, ColorSystem.STANDARD))
        assert cells(*sent) == cells(changes.between([[]] * 24, later, ColorSystem.STANDARD))
    assert len(sent[2]) < len(sent[0]) / 4


def test_with_no_gpu_training_gets_the_space(tmp_path):
    (screen,) = screens(input_bound(0).save(tmp_path), (80, 24), ["1"])
    assert screen.count("No GPU") == 1
    assert sum(not line.strip() for line in screen.splitlines()) <= 4


def test_pause_zoom_and_scroll_reach_the_whole_run(tmp_path):
    keys = ["+", "+", "left", "home", "-", "end", "a"]
    shown = screens(input_bound(1).save(tmp_path), (80, 24), keys)
    axes = [next(line for line in screen.splitlines() if "┴" in line).split() for screen in shown]
    assert [(axis[2], axis[-1]) for axis in axes] == [
        ("1m20s", "3m20s"),
        ("2m20s", "3m20s"),
        ("2m05s", "3m05s"),
        ("0s", "1m"),
        ("0s", "2m"),
        ("1m20s", "3m20s"),
        ("0s", "3m20s"),
    ]
    assert ["PAUSED" in screen for screen in shown] == [
        False,
        False,
        True,
        True,
        True,
        False,
        False,
    ]
    assert "step 590" in shown[3]


def test_events_list_each_stall_and_pause_with_its_step_length_and_cause(tmp_path):
    recording = Recording().train(1)
    recording.step(data=301)
    recording.pause("checkpoint", 2000)
    recording.train(1).finish()
    (screen,) = screens(recording.save(tmp_path), (80, 24), ["5"])
    rows = [line.split() for line in screen.partition("cause")[2].splitlines()]
    assert rows[1][1:] == ["102", "2", "s", "checkpoint"]
    assert rows[2][1:] == ["101", "300", "ms", "waited", "for", "data"]
    assert rows[3] == [] and "mean step by phase" in screen


def test_enter_shows_the_evidence_and_the_source(tmp_path):
    source = tmp_path / "dataset.py"
    source.write_bytes(b"\xef\xbb\xbf" + "".join(f"line_{n}()\r\n" for n in range(1, 60)).encode())
    recording = input_bound(0)
    recording.add(Site(0, Place(str(source), 41, "decode"), "PIL.Image.open", ""))
    (screen,) = screens(recording.save(tmp_path), (80, 30), ["enter"])
    assert "›   41 │ line_41()" in screen and "37 │ line_37()" in screen
    assert "calling PIL.Image.open" in screen and "has changed since the job started" in screen


def test_text_from_the_job_stays_text_and_odd_scalars_are_shown(tmp_path):
    recording = Recording("[red]a\x1b[2J\nb").train(5)
    recording.add(Scalars(recording.now_ns, 1, {"loss": float("nan"), "[/]": float("inf")}))
    recording.finish("failed", "\x1b]0;title\x07[bold]")
    (screen,) = screens(recording.save(tmp_path), (120, 40), ["1"])
    assert "[red]a?[2J b" in screen and "?]0;title?[bold]" in screen
    assert "loss nan" in screen and "[/] inf" in screen


@pytest.mark.parametrize("loss", [-1.7e308, 5e-324, float("nan")])
def test_no_text_or_scalar_harms_any_page(tmp_path, loss):
    odd = "[/b]@q\x1b[2J\x9b\u202e\r训"
    recording = Recording(odd)
    recording.gpus = [replace(recording.gpu(processes=[GpuProcess(1, 1)]), name=odd, uuid=odd)]
    recording.sampled("data", 500, call=odd)
    recording.add(Site(0, Place(odd, 1, odd), odd, ""))
    recording.train(
        5, lambda step: recording.add(Scalars(recording.now_ns, step, {odd: loss})), data=90
    )
    shown = screens(recording.finish("failed", odd).save(tmp_path), (200, 55), PAGES)
    for screen in shown:
        assert "[/b]@q?[2J???训" in screen and screen.replace("\n", "").isprintable()
    assert f"训 {loss:.3g}" in shown[0]


def test_an_unknown_reading_is_a_dash(tmp_path):
    recording = Recording()
    unknown = {"utilization_pct": None, "memory_used_bytes": None}
    recording.gpus = [recording.gpu(0, **unknown), replace(recording.gpu(1), state="lost")]
    (screen,) = screens(recording.train(5).finish().save(tmp_path), (80, 24), ["1"])
    row = next(line for line in screen.splitlines() if line.startswith("   0 ") and "┴" not in line)
    assert row.split()[1:7] == ["–", "not", "reported", "–", "–", "–"]
    assert "▲ lost" in screen


def test_a_source_file_on_a_dead_mount_holds_up_neither_the_page_nor_the_model(
    tmp_path, monkeypatch
):
    source, answers, real_open = tmp_path / "dataset.py", threading.Event(), tokenize.open
    source.write_text("decode()\n")
    recording = input_bound(0)
    recording.add(Site(0, Place(str(source), 1, "decode"), "PIL.Image.open", ""))
    pages, was_locked = pages_of(recording.run), []

    def open_slowly(path):
        was_locked.append(pages.watcher.lock.locked())
        return answers.wait() and real_open(path)

    monkeypatch.setattr(tokenize, "open", open_slowly)
    assert "has not answered" in after(pages, "enter")
    answers.set()
    wait_for(lambda: "1 │ decode()" in text_of(pages.draw(80, 24)))
    assert was_locked == [False]


[NEW_PAGE] = examples("Add a page")


@pytest.fixture
def new_page(tmp_path, monkeypatch):
    """One more module among the pages, and the line that lists it."""
    (tmp_path / "steps.py").write_text(NEW_PAGE)
    monkeypatch.setattr(page_list, "__path__", [*page_list.__path__, str(tmp_path)])
    monkeypatch.setattr(page_list, "PAGES", [*page_list.PAGES, "steps:StepsPage"])
    pages = pages_of(job_that_is("training").run)
    yield pages
    del sys.modules[f"{page_list.__name__}.steps"]


def test_a_page_is_one_module_and_the_line_that_lists_it(new_page):
    assert "9 Steps" in after(new_page, "x", (120, 24))
    assert "\n 50 steps" in after(new_page, "9")
    assert "\n 0x32 steps" in after(new_page, "x")
    new_page.click(new_page.draw(80, 24)[2][1][1].partition(TARGET)[2])
    assert "\n 50 steps" in text_of(new_page.draw(80, 24))
    shown = after(new_page, "?", (120, 40))
    assert re.search(r"1 to 9 .*Metrics, Steps", shown) and "in hexadecimal" in shown
    assert "9 Steps" not in text_of(Navigation(Watcher(ThisMachine(Catalog()))).draw(120, 24))


def test_a_page_can_take_a_key_that_otherwise_moves_in_time(new_page, monkeypatch):
    pressed, page_class = [], sys.modules[f"{page_list.__name__}.steps"].StepsPage
    monkeypatch.setattr(page_class, "overridden_keys", ("space",))
    monkeypatch.setattr(page_class, "press", lambda _, key: pressed.append(key))
    paused = ["PAUSED" in after(new_page, key) for key in ("9", "space", "1", "space")]
    assert paused == [False, False, False, True] and pressed == ["space"]


def test_wide_characters_keep_a_table_in_line():
    recording = Recording()
    for name in ("训练数据.py", "a_longer_name_than_that.py"):
        recording.sampled("data", 0, line=len(name), call="numpy.load")
        recording.add(Site(len(recording._sites) - 1, Place(name, 1, "f"), "numpy.load", ""))

    def each_step(_):
        for line in (7, 26):
            recording.sampled("data", 45, line=line, call="numpy.load")

    screen = after(pages_of(recording.train(5, each_step, data=90).finish().run), "1", (100, 40))
    rows = [line for line in screen.splitlines() if line.rstrip(" │").endswith("  numpy.load")]
    assert len(rows) == 2 and "训练数据.py:1" in "".join(rows)
    assert len({cell_len(row.rstrip(" │")) for row in rows}) == 1


def test_a_long_path_in_a_stack_loses_its_start_and_keeps_its_line():
    stack = Stack("training thread", [Place("/deep" * 30 + "/train.py", 41, "decode")])
    frame = text_of(phases.stack_of(stack, 50)).splitlines()[1]
    assert (len(frame), frame[:7], frame[-21:]) == (50, "    › …", "train.py:41 in decode")
