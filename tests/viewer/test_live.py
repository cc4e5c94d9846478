"""Viewers come and go on a real terminal, beside a real job."""

import shutil

import psutil
import pytest
import zmq

from gpuwatch.publishing import backlog, server
from gpuwatch.records import frames, paths
from gpuwatch.records.requests import Follow
from gpuwatch.records.structs import ProbeOff
from gpuwatch_tui.sources.live.job_socket import JobSocket
from support.box import is_gone, wait_for
from support.jobs import JOB


def more(job, steps):
    print(steps, file=job.stdin, flush=True)


def test_a_viewer_started_first_says_how_finds_each_job_and_sees_one_end(box):
    terminal = box.terminal()
    terminal.wait_for("import gpuwatch; gpuwatch.watch()", "CPU ")
    job = box.start_python(JOB, "first.py")
    more(job, 40)
    terminal.wait_for("first", "step 40", "samples/s")
    more(box.start_python(JOB, "second.py"), 22)
    terminal.wait_for("first", "+1 running")
    terminal.press("\tG\r")
    terminal.wait_for("No job")
    terminal.press("\tg\r")
    terminal.wait_for("second", "step 22", "+1 running")
    terminal.press("\tj\r")
    job.communicate()
    terminal.wait_for("first", "finished", "Waiting for data")


@pytest.mark.system
def test_two_late_viewers_show_the_whole_history(box):
    job = box.start_python(JOB)
    more(job, 300)
    box.wait_for_steps(300)
    terminals = [box.terminal(), box.terminal()]
    for terminal in terminals:
        terminal.wait_for("step 300")
        terminal.press("++++\x1b[H")  # zoom in, then go to the start
        assert "step 300" not in terminal.wait_for("PAUSED", "┴ 0s")
        terminal.press("\x1b[F")
    more(job, 5)
    for terminal in terminals:
        assert "PAUSED" not in terminal.wait_for("step 305")


def test_however_a_viewer_goes_the_job_goes_on_and_nothing_is_left(box):
    job = box.start_python(JOB)
    for steps, how in enumerate(["q", "SIGKILL", "hang-up", "hang-up with no SIGHUP"], 1):
        more(job, 1)
        terminal = box.terminal(controlling=how != "hang-up with no SIGHUP")
        terminal.wait_for(f"step {steps}  ")
        assert psutil.Process(terminal.process.pid).children() == []
        if how.startswith("hang-up"):
            terminal.hang_up()
            terminal.process.wait()
        else:
            terminal.press("q") if how == "q" else terminal.process.kill()
            terminal.wait_for_exit()
            assert (b"\x1b[?1049l" in terminal.output) == (how == "q")  # the screen is restored
    more(job, 3)
    job.communicate()
    assert (job.returncode, box.report()["steps"]) == (0, 7)


@pytest.mark.parametrize(
    "missing", ["journal", pytest.param("run folder, later", marks=pytest.mark.system), "socket"]
)
def test_the_journal_or_the_socket_alone_is_enough(box, missing):
    if missing == "journal":
        box.runs.write_text("not a folder")
    job = box.start_python(JOB)
    more(job, 20)
    box.wait_for_steps(20)
    if missing == "socket":
        paths.find_sockets(box.runs)[0][2].unlink()
    elif missing != "journal":
        shutil.rmtree(box.runs)
    more(job, 5)
    box.terminal().wait_for("step 25")
    report = box.report()
    assert report["samples"] == 100 and report["time_s"]["data"] >= 0.25
    assert report["step_s"]["p50"] >= 0.01


def test_garbage_and_a_viewer_that_stops_reading_cost_the_job_nothing(box):
    job = box.start_python(JOB)
    more(job, 2)
    box.wait_for_steps(2)
    address = paths.find_sockets(box.runs)[0][2]
    deaf = JobSocket(address)
    deaf.ask(Follow(after=-(2**62)))
    with zmq.Context() as context, context.socket(zmq.DEALER) as rude:
        rude.linger = 1000
        rude.connect(f"ipc://{address}")
        for message in ([b""], [b"\x80\x04junk"], [b"a", b"b"], [b"\x91" * 1000], [b"x" * 100_000]):
            rude.send_multipart(message)
    more(job, 2)
    box.wait_for_steps(4)
    assert "training thread" in box.gpuwatch("stacks").stdout
    _, errors = job.communicate()
    deaf.close()
    assert (job.returncode, errors.count("\n")) == (0, 2)
    assert paths.find_sockets(box.runs) == []


def test_a_viewer_from_before_the_backlog_gets_the_runs_description_first(
    monkeypatch, tmp_path_factory
):
    monkeypatch.setattr(backlog, "BACKLOG_BYTES", 100)
    monkeypatch.setattr(backlog, "_BLOCK_BYTES", 1)
    description = [ProbeOff("a probe", "a reason")]
    address = tmp_path_factory.mktemp("s") / "s"
    job = server.Server(address, lambda: description, list, print)
    for tick in range(1, 51):
        job.publish(tick, frames.encode(frames.Frame(tick, tick, [])))
    viewer = JobSocket(address)
    viewer.ask(Follow(after=0))
    assert job.socket.poll(60_000)
    job.answer_request()
    received = viewer.receive(60)
    viewer.close()
    job.close()
    assert received[0].records == description
    assert [frame.last for frame in received] == [0, 46, 47, 48, 49, 50]


def test_a_socket_folder_that_is_not_private_is_refused(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o755)
    (tmp_path / "link").symlink_to(tmp_path)
    for name in ("open", "link"):
        with pytest.raises(PermissionError):
            paths.require_private(tmp_path / name)


def test_the_demo_shows_a_real_bottleneck_and_stops_with_the_view(box):
    terminal = box.terminal("demo")
    terminal.wait_for("demo-slow-data", "Waiting for data", "in decode")
    (job,) = psutil.Process(terminal.process.pid).children()
    terminal.press("q")
    terminal.wait_for_exit()
    wait_for(lambda: is_gone(job.pid))
    assert box.report()["findings"][0]["file"].endswith("slow_data.py")


@pytest.mark.system
def test_the_demo_stops_with_a_view_that_is_killed(box):
    terminal = box.terminal("demo")
    terminal.wait_for("demo-slow-data")
    (job,) = psutil.Process(terminal.process.pid).children()
    terminal.process.kill()
    wait_for(lambda: is_gone(job.pid))
