"""Each page, drawn by the real application from a recording."""

import asyncio
import contextlib

import pytest
from msgspec.structs import replace

from gpuwatch.records.structs import Place, Scalars, Site
from gpuwatch_tui.screens.app import Viewer
from gpuwatch_tui.sources.catalog import Catalog
from gpuwatch_tui.sources.watcher import Watcher
from support.box import wait_for
from support.recordings import Recording

PAGES = ["1", "2", "3", "4", "5", "enter", "question_mark"]


def screens(folder, size, keys):
    """The screen after each key."""
    watcher = Watcher(Catalog(folder.parent), folder)

    async def drive():
        viewer, seen = Viewer(watcher), []
        async with viewer.run_test(size=size) as pilot:
            while not viewer.canvas.lines:
                await pilot.pause()
            for key in keys:
                await pilot.press(key)
                seen.append("\n".join(viewer.canvas.render_line(y).text for y in range(size[1])))
        return seen

    with contextlib.ExitStack() as stack:
        stack.callback(watcher.stop)
        watcher.start()
        wait_for(lambda: watcher.has_looked)
        return asyncio.run(drive())


def input_bound(gpus, name="resnet"):
    recording = Recording(name)
    recording.gpus = [recording.gpu(index, utilization_pct=30 + index) for index in range(gpus)]
    recording.loader(workers=2)

    def each_step(step):
        recording.sampled("data", 120, in_worker=True)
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
    assert "Raise num_workers from 2 to 6: 14 cores are idle. Up to 2.4× faster." in lines[2]
    assert "78.4 samples/s   step 100 ms" in screen and "data 59%" in screen
    for index in range(8):
        assert f"  {index}   {30 + index}% " in screen
    assert "CPU 2/16 cores   RAM 8.0/64 GiB" in lines[-2] and "q quit" in lines[-1]
    assert "…" not in screen


@pytest.mark.parametrize("size", [(7, 40), (20, 5), (50, 12), (80, 24), (120, 40), (200, 55)])
@pytest.mark.parametrize("gpus", [0, 1, 16])
def test_every_page_fills_every_size_exactly(tmp_path, size, gpus):
    for screen in screens(input_bound(gpus).save(tmp_path), size, [*PAGES, "left", *PAGES]):
        assert [len(line) for line in screen.splitlines()] == [size[0]] * size[1]
        assert "q quit" in screen or size[0] < 20


def test_with_no_gpu_training_gets_the_space(tmp_path):
    (screen,) = screens(input_bound(0).save(tmp_path), (80, 24), ["1"])
    assert screen.count("No GPU") == 1
    assert sum(not line.strip() for line in screen.splitlines()) <= 4


def test_pause_zoom_and_scroll_reach_the_whole_run(tmp_path):
    keys = ["plus", "plus", "left", "home", "minus", "end", "a"]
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
    rows = [line.split() for line in screen.splitlines()]
    assert rows[5][1:] == ["102", "2", "s", "checkpoint"]
    assert rows[6][1:] == ["101", "300", "ms", "waited", "for", "data"]
    assert rows[7] == []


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
    assert "loss nan   [/] inf" in screen


def test_an_unknown_reading_is_a_dash(tmp_path):
    recording = Recording()
    unknown = {"utilization_pct": None, "memory_used_bytes": None}
    recording.gpus = [recording.gpu(0, **unknown), replace(recording.gpu(1), state="lost")]
    (screen,) = screens(recording.train(5).finish().save(tmp_path), (80, 24), ["1"])
    row = next(line for line in screen.splitlines() if line.startswith("   0 ") and "┴" not in line)
    assert row.split()[1:7] == ["–", "not", "reported", "–", "–", "–"]
    assert "▲ lost" in screen
