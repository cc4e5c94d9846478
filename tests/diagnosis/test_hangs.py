import json
import shlex
import signal

import pytest
from msgspec.structs import replace

from gpuwatch.records import hang_policy
from gpuwatch_tui.diagnosis.verdict import judge_now
from gpuwatch_tui.model.machine import Machine
from gpuwatch_tui.outputs.alerts import Alerts
from gpuwatch_tui.sources.live.follower import load
from support.box import GPUWATCH, TORCH_PRELUDE, wait_for
from support.recordings import Recording

STUCK = """
    class Items(Dataset):
        def __len__(self): return 100
        def __getitem__(self, index):
            if index == {index}:
                threading.Event().wait()  # here
            return torch.randn(4), torch.randn(1)
    for x, y in DataLoader(Items(), num_workers={workers}, multiprocessing_context="fork" if {workers} else None): loss_on(x, y).backward()
"""
STEPS = "import gpuwatch\ngpuwatch.watch()\nfor _ in range(9): gpuwatch.step()\n"


@pytest.mark.parametrize(
    ("workers", "index"),
    [
        (2, 21),
        pytest.param(0, 20, marks=pytest.mark.system),
        pytest.param(1, 0, marks=pytest.mark.system),
    ],
)
def test_a_stuck_getitem_is_reported_with_its_line_live_on_request_and_after_a_kill(
    box, workers, index
):
    job = box.start_python(STUCK.format(workers=workers, index=index), prelude=TORCH_PRELUDE)
    line = box.line("# here")
    wait_for(lambda: box.wait_for_finding("hang")["line"] == line)
    box.terminal().wait_for("stuck", f"waiting for a batch, at train.py:{line} in __getitem__")
    text = box.gpuwatch("stacks").stdout
    assert f"train.py:{line} in __getitem__" in text and text.count("worker ") == workers
    assert box.json("stacks")["ranks"][0]["stacks"][0]["owner"] == "training thread"
    job.kill()
    job.wait()
    report = box.report()
    assert (report["run"]["state"], report["steps"]) == ("killed", index)
    assert (report["findings"][0]["kind"], report["findings"][0]["line"]) == ("hang", line)


@pytest.mark.system
def test_a_stopped_job_is_noticed_and_so_is_its_return(box):
    job = box.start_python(STEPS + "import time\nwhile True: gpuwatch.step(); time.sleep(0.01)")
    box.wait_for_steps(9)
    job.send_signal(signal.SIGSTOP)
    assert f"kill -CONT {job.pid}" in box.wait_for_finding("hang")["advice"]
    result = box.gpuwatch("stacks")
    assert (result.returncode, "no answer" in result.stdout) == (1, True)
    job.send_signal(signal.SIGCONT)
    wait_for(lambda: "hang" not in [finding["kind"] for finding in box.report()["findings"]])


@pytest.mark.system
def test_a_call_that_holds_the_gil_is_noticed(box):
    job = box.start_python(STEPS + "input(); import ctypes; ctypes.PyDLL(None).sleep(9999)")
    box.wait_for_steps(9)
    print(file=job.stdin, flush=True)
    wait_for(lambda: "holding the GIL" in box.wait_for_finding("hang")["summary"])


@pytest.mark.system
def test_alerts_run_the_command_once_each_with_the_details_on_its_input(box, driver):
    driver(GPUS=1)
    log = box.folder / "alerts"
    log.touch()

    def alerts(count):
        def read():
            lines = log.read_text().splitlines(keepends=True)
            return len(lines) >= count and lines[-1].endswith("\n") and [*map(json.loads, lines)]

        return wait_for(read, f"{count} alerts")

    viewer = box.start(*GPUWATCH, "--plain", "--on-alert", f"cat >> {shlex.quote(str(log))}")
    assert "no job" in viewer.stdout.readline()
    job = box.start_python(STEPS + "input()", GPUWATCH_NAME="$(touch injected)")
    assert alerts(1)[0]["finding"]["line"] == 4
    job.kill()
    assert alerts(2)[1]["run"]["name"] == "$(touch injected)"
    driver(GPUS=1, FAIL="*@0=GPU_IS_LOST")
    assert [alert["kind"] for alert in alerts(3)] == ["hang", "death", "gpu_fault"]
    assert not (box.folder / "injected").exists()


def test_a_gpu_that_comes_back_raises_no_second_alert(tmp_path):
    log, job = tmp_path / "alerts", Recording()
    alerts = Alerts(f"cat >> {shlex.quote(str(log))}")
    for state in ("unresponsive", "ok"):
        job.gpus = [job.gpu(state=state)]
        alerts.check(Machine("here", ""), [(job.train(2).run, judge_now(job.run))])
        alerts.wait()
    assert json.loads(log.read_text())["summary"] == "GPU 0 is not answering the driver"


@pytest.mark.parametrize(
    ("computing", "quiet_s", "is_a_hang"), [(False, 7, True), (True, 7, False), (True, 31, True)]
)
def test_busy_work_between_steps_gets_longer_than_a_wait(computing, quiet_s, is_a_hang):
    job = Recording().train(3)
    job.wait(1000 * quiet_s)
    now = replace(job.progress(), computing=computing)
    assert hang_policy.Job({0: hang_policy.RankState(now, 1e7)}).is_stuck(0) == is_a_hang


def test_the_heartbeat_tells_a_thread_that_computes_from_one_that_waits(box):
    script = "import threading, sys\nreading = threading.Thread(target=input); reading.start()\n"
    job = box.start_python(STEPS + script + "while reading.is_alive(): pass\ninput()")
    box.wait_for_steps(9)

    def heartbeat():
        return load(next(box.runs.iterdir())).lead.progress.latest

    wait_for(lambda: heartbeat().computing)
    print(file=job.stdin, flush=True)
    wait_for(lambda: not heartbeat().computing)
