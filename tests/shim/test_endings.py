import signal
import sys

import pytest
from msgspec.structs import replace

from gpuwatch.hardware import processes
from gpuwatch.records.structs import Cgroup
from gpuwatch_tui.sources.pulse import take_pulse
from support.box import wait_for
from support.recordings import Recording

STEPS = "import gpuwatch, os, signal, sys, time\ngpuwatch.watch()\nfor _ in range(500): gpuwatch.step(2)\n"


@pytest.mark.parametrize(
    ("ending", "code", "state", "error"),
    [
        ("pass", 0, "finished", None),
        ("sys.exit()", 0, "finished", None),
        ("sys.exit(7)", 7, "failed", "sys.exit(7)"),
        ("raise ValueError('bad [b]shape')", 1, "failed", "ValueError: bad [b]shape"),
        (
            "sys.excepthook = lambda *_: 0; 1 / 0",
            1,
            "failed",
            "ZeroDivisionError: division by zero",
        ),
        ("raise KeyboardInterrupt", -signal.SIGINT, "killed", "KeyboardInterrupt"),
    ],
)
def test_an_ending_that_python_sees_keeps_every_step(box, ending, code, state, error):
    assert box.python(STEPS + ending).returncode == code
    report = box.report()
    assert (report["run"]["state"], report["run"]["error"], report["steps"]) == (state, error, 500)
    assert [file.name for file in box.runs.glob("*/*")] == ["rank-0.journal"]


@pytest.mark.parametrize(
    ("number", "error"),
    [
        (signal.SIGKILL, "as by SIGKILL"),
        (signal.SIGTERM, "ended by SIGTERM"),
        (signal.SIGHUP, "ended by SIGHUP"),
        (signal.SIGSEGV, "crashed with SIGSEGV"),
    ],
)
def test_a_signal_kills_as_usual_and_is_named(box, number, error):
    script = STEPS + "input()"
    job = box.start_python(script)
    assert box.wait_for_steps(500)[0]["state"] == "running"
    job.send_signal(number)
    assert job.wait() == -number
    report = box.report()
    assert (report["run"]["state"], report["steps"]) == ("killed", 500)
    assert error in report["run"]["error"]
    assert "Last memory readings: job " in box.gpuwatch("report").stdout


def test_sigterm_ends_a_job_that_is_stuck_holding_the_gil(box):
    job = box.start_python(
        STEPS + "input(); print(flush=True); import ctypes; ctypes.PyDLL(None).sleep(9999)"
    )
    box.wait_for_steps(500)
    print(file=job.stdin, flush=True)
    job.stdout.readline()
    job.terminate()
    assert job.wait() == -signal.SIGTERM


@pytest.mark.parametrize("order", ["{handler}\n{steps}", "{steps}time.sleep(0.3); {handler}\n"])
def test_the_scripts_own_handler_still_runs(box, order):
    handler = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))"
    job = box.start_python(
        order.format(handler=handler, steps=STEPS)
        + "print(flush=True)\nwhile True: time.sleep(0.05)"
    )
    job.stdout.readline()
    job.terminate()
    assert job.wait() == 0
    assert box.report()["run"]["state"] == "finished"


def test_an_exception_in_a_forked_trainer_is_its_own_failed_run(box):
    script = """
        import gpuwatch, multiprocessing
        gpuwatch.watch()
        def fit():
            gpuwatch.step()
            raise ValueError("in the child")
        child = multiprocessing.get_context("fork").Process(target=fit)
        child.start(); child.join()
    """
    box.python(script)
    runs = sorted((run["steps"], run["state"]) for run in box.json("runs")["runs"])
    assert runs == [(1, "failed")]


def test_a_reused_pid_is_not_the_job(box):
    other = box.start(sys.executable, "-c", "input()")
    identity = processes.identify(other.pid)
    assert processes.status(identity) == "alive"
    assert processes.status(replace(identity, start_ticks=identity.start_ticks - 1)) == "dead"
    other.kill()
    wait_for(lambda: processes.status(identity) == "dead")  # though not yet reaped


def test_an_out_of_memory_kill_is_read_from_the_cgroup(tmp_path):
    recording = Recording()
    recording.host = replace(recording.host, oom_kills=2)
    recording.add(Cgroup(str(tmp_path / "memory.events")))
    process = recording.train(1).process
    process.start = replace(process.start, process=replace(processes.identify(1), start_ticks=-1))
    (tmp_path / "rank-0.SIGTERM").touch()
    for kills, is_oom in ((2, False), (3, True)):
        (tmp_path / "memory.events").write_text(f"oom 9\noom_kill {kills}\n")
        assert ("out of memory" in take_pulse(process, tmp_path / "rank-0.journal").cause) == is_oom
