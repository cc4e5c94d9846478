"""Looking into a process that never imported gpuwatch, through the real py-spy."""

import json
import os
import shutil
import signal

import psutil
import pytest

from gpuwatch.records.structs import Place
from gpuwatch.sampling.host import processes
from gpuwatch_tui.model.outside import MAIN, Samples, Thread, line_shares
from gpuwatch_tui.sources.outside import py_spy, refusals
from support.box import GPUWATCH, wait_for
from support.jobs import Job

STUCK = """
import ctypes, multiprocessing, subprocess, threading, time
def load(ready):
    ready.release(); time.sleep(600)  # worker
def save():
    time.sleep(600)  # thread
ready = multiprocessing.Semaphore(0)
for _ in range(2):
    multiprocessing.get_context("fork").Process(target=load, args=(ready,)).start()
    ready.acquire()
subprocess.Popen(["sleep", "600"])
threading.Thread(target=save, name="saver \\x1b[2J").start()
print(flush=True); ctypes.PyDLL(None).sleep(600)  # holds the GIL
"""
PRIVATE = "import ctypes; ctypes.CDLL(None).prctl(4, 0)\n"  # PR_SET_DUMPABLE: only root may read it
# Root gives up its own right to read any process.
AS_A_USER = ["setpriv", "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 else []


def start(box, script):
    process = box.start_python(script)
    process.stdout.readline()
    return process


@pytest.fixture
def stuck(box):
    """Many systems let only a parent read a process. This one allows its sibling, the viewer."""
    allows = f"import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong({os.getpid()}))"
    return start(
        box,
        f"{allows}; import os; os.register_at_fork(after_in_child=lambda: exec({allows!r})){STUCK}",
    )


def ends(answer):
    return [
        (stack["owner"], stack["frames"][-1]["line"])
        for stack in answer["stacks"]
        if stack["frames"]
    ]


def test_a_stuck_script_shows_its_threads_and_workers_even_when_stopped(box, stuck):
    workers = [
        child.pid for child in psutil.Process(stuck.pid).children() if child.name() != "sleep"
    ]
    expected = [
        (f"process {stuck.pid}, main thread", box.line("holds the GIL")),
        (f"process {stuck.pid}, thread saver \x1b[2J", box.line("# thread")),
        *((f"worker {pid}, main thread", box.line("# worker")) for pid in sorted(workers)),
    ]
    wait_for(lambda: ends(box.json("stacks", str(stuck.pid))["ranks"][0]) == expected, "stacks")
    stuck.send_signal(signal.SIGSTOP)
    text = box.gpuwatch("stacks", str(stuck.pid)).stdout
    assert f"› {box.folder}/train.py:{box.line('holds the GIL')} in <module>" in text
    assert "main thread, and 1 more like it" in text and "saver ?[2J" in text
    assert text.count("<module>") == 1  # A worker's frames from before its fork are left out.
    assert psutil.Process(stuck.pid).status() == psutil.STATUS_STOPPED


def test_spawned_workers_are_sampled_without_the_helpers_of_multiprocessing(box):
    script = """
        import multiprocessing, time
        def load():
            print(flush=True); time.sleep(600)  # worker
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=load).start()
    """
    pid = start(box, script).pid
    workers = [each for each in line_shares(pid, py_spy.record(pid, 1)) if each.who == "workers"]
    assert [(each.share, each.place.line) for each in workers] == [(1, box.line("# worker"))]


def test_what_is_no_python_process_gets_one_clear_line(box):
    other = box.start("sleep", "600")
    result = box.gpuwatch("stacks", str(other.pid))
    assert result.returncode == 1 and f"process {other.pid}" in result.stdout
    for pid in ("0", "9999999"):
        result = box.gpuwatch("stacks", pid)
        assert result.returncode == 2 and f"no process has the pid {pid}" in result.stderr


def test_a_running_jobs_name_comes_before_a_pid(box):
    Job(box, str(os.getpid()), 2)
    box.wait_for_steps(2)
    assert "training thread" in box.gpuwatch("stacks", str(os.getpid())).stdout


def test_without_py_spy_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(py_spy.CannotLookError, match="-m pip install py-spy"):
        py_spy.dump(os.getpid())


def test_a_refusal_is_explained_and_a_job_with_the_shim_answers_all_the_same(box):
    bare = start(box, f"{PRIVATE}print(flush=True); input()")
    result = box.run(*AS_A_USER, *GPUWATCH, "stacks", str(bare.pid), "--json")
    [answer] = json.loads(result.stdout)["ranks"]
    assert (result.returncode, answer["rank"], answer["stacks"]) == (1, None, [])
    assert "forbids ptrace" in answer["error"] and "under `gpuwatch run`" in answer["error"]

    job = box.start_python(f"{PRIVATE}import gpuwatch; gpuwatch.watch(); gpuwatch.step(); input()")
    box.wait_for_steps(1)
    result = box.run(*AS_A_USER, *GPUWATCH, "stacks", str(job.pid))
    assert result.returncode == 0 and "training thread" in result.stdout


@pytest.mark.parametrize(
    ("scope", "in_container", "said", "unsaid"),
    [
        ("1", False, "ptrace_scope is 1, which lets a process be read only", "container"),
        ("2", True, "--cap-add SYS_PTRACE", "security policy"),
        ("3", True, "until the machine is restarted", "sudo"),
        ("0", False, "a security policy does", "ptrace_scope"),
    ],
)
def test_the_choices_fit_the_cause(tmp_path, monkeypatch, scope, in_container, said, unsaid):
    monkeypatch.setattr(refusals, "YAMA", tmp_path / "scope")
    monkeypatch.setattr(processes, "has_the_hosts_pids", lambda: not in_container)
    refusals.YAMA.write_text(f"{scope}\n")
    text = refusals.explain(os.getpid())
    assert said in text and unsaid not in text


def test_each_line_has_its_share_of_its_own_threads_and_helpers_are_left_out():
    fetch, step, decode = (Place("train.py", line, "main") for line in (1, 2, 3))
    wrapper, forward, loop, wait = (
        Place("lib.py", 1, name, library=True)
        for name in ("Module._call_impl", "Linear.forward", "_worker_loop", "wait")
    )
    taken = [
        Samples(Thread(1, MAIN), [(fetch, wait)] * 3 + [(step, wrapper, forward)]),
        Samples(Thread(1, "thread monitor"), [(wait,)] * 4),
        Samples(Thread(2, MAIN), [(loop, decode)] * 3),
        Samples(Thread(3, MAIN), [(loop, wait)]),
        Samples(Thread(4, MAIN), [(wait,)] * 4),
    ]
    assert line_shares(1, taken) == [
        ("main", 0.75, fetch, wait),
        ("main", 0.25, step, forward),
        ("workers", 0.75, decode, None),
        ("workers", 0.25, wait, None),
    ]


@pytest.mark.system
def test_the_view_looks_into_a_chosen_process_until_it_is_left_or_ends(box, driver, stuck):
    driver(UTIL=38, PROCS=f"0:{stuck.pid}:2048,0:9999999")
    terminal = box.terminal()
    terminal.wait_for("press 6, choose it and press enter")
    terminal.press("6")
    terminal.wait_for("↑↓ choose")
    terminal.press("G\r")
    terminal.wait_for("Only your own processes")
    terminal.press("g\r")
    terminal.wait_for(
        "~100%  main",
        f"train.py:{box.line('holds the GIL')} in <module>",
        f"train.py:{box.line('# worker')} in load",
        "GPU 0 utilisation 38%",
        "latest stack",
        "gpuwatch.watch()",
    )
    terminal.press("K\x1b")  # The table's keys do nothing here.
    terminal.wait_for("enter look in")
    viewer = psutil.Process(terminal.process.pid)
    wait_for(lambda: not viewer.children(), "py-spy to end")
    terminal.press("\r")
    terminal.wait_for("of samples")
    stuck.kill()
    terminal.wait_for(f"Process {stuck.pid} has ended")
    terminal.press("q")
    assert terminal.wait_for_exit() == 0
