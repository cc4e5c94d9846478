"""Viewers come and go on a real terminal, beside a real job."""

import os
import shutil
import signal

import psutil
import pytest
import zmq

from gpuwatch.publishing import server
from gpuwatch.records import frames, places
from gpuwatch.records.requests import Follow
from gpuwatch.records.structs import ProbeOff
from gpuwatch_tui.sources.job_socket import JobSocket
from support.box import is_gone, wait_for
from support.jobs import JOB


def more(job, steps):
    print(steps, file=job.stdin, flush=True)


def test_a_viewer_started_first_says_how_then_finds_the_job_and_sees_it_end(box):
    terminal = box.terminal()
    terminal.wait_for("import gpuwatch; gpuwatch.watch()", "CPU ")
    job = box.start_python(JOB)
    more(job, 40)
    terminal.wait_for("step 40", "samples/s")
    job.communicate()
    terminal.wait_for("finished", "Waiting for data")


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


@pytest.mark.parametrize("how", ["q", "SIGKILL", "SIGTERM", "hang-up", "hang-up with no SIGHUP"])
def test_however_a_viewer_goes_the_job_goes_on_and_nothing_is_left(box, how):
    job = box.start_python(JOB)
    more(job, 3)
    terminal = box.terminal(controlling=how != "hang-up with no SIGHUP")
    terminal.wait_for("step 3")
    assert psutil.Process(terminal.process.pid).children() == []
    if how.startswith("hang-up"):
        terminal.hang_up()
        terminal.process.wait()
    else:
        terminal.press("q") if how == "q" else terminal.process.send_signal(signal.Signals[how])
        terminal.wait_for_exit()
        assert (b"\x1b[?1049l" in terminal.output) == (how != "SIGKILL")  # the screen is restored
    more(job, 4)
    job.communicate()
    assert (job.returncode, box.report()["steps"]) == (0, 7)


def test_tab_switches_between_jobs(box):
    for name, steps in (("first.py", 11), ("second.py", 22)):
        more(box.start_python(JOB, name), steps)
        box.wait_for_steps(steps)
    terminal = box.terminal()
    terminal.wait_for("second", "step 22", "1/2")
    terminal.press("\t")
    terminal.wait_for("first", "step 11", "2/2")
    terminal.press("\t")
    terminal.wait_for("No job")


@pytest.mark.parametrize("missing", ["journal", "run folder, later", "socket"])
def test_the_journal_or_the_socket_alone_is_enough(box, missing):
    if missing == "journal":
        box.runs.write_text("not a folder")
    job = box.start_python(JOB)
    more(job, 20)
    box.wait_for_steps(20)
    if missing == "socket":
        places.find_sockets(box.runs)[0][2].unlink()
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
    address = places.find_sockets(box.runs)[0][2]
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
    assert places.find_sockets(box.runs) == []


def test_a_viewer_from_before_the_backlog_gets_the_runs_description_first(
    monkeypatch, tmp_path_factory
):
    monkeypatch.setattr(server, "BACKLOG_BYTES", 100)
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
            places.require_private(tmp_path / name)


@pytest.mark.parametrize("how", ["q", "SIGKILL"])
def test_the_demo_shows_a_real_bottleneck_and_stops_with_the_view(box, how):
    terminal = box.terminal("demo")
    terminal.wait_for("demo-slow-data", "Waiting for data", "in decode")
    (job,) = psutil.Process(terminal.process.pid).children()
    terminal.press("q") if how == "q" else os.kill(terminal.process.pid, signal.SIGKILL)
    terminal.wait_for_exit()
    wait_for(lambda: is_gone(job.pid))
    assert box.report()["findings"][0]["file"].endswith("slow_data.py")
