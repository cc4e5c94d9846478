"""`step`, `batches`, `phase` and `log`, with no torch at all."""

import math

import pytest

from gpuwatch_tui.sources.live.follower import load

PRELUDE = "import sys, time, gpuwatch, numpy as np\n"


def test_without_watch_they_do_nothing_and_load_nothing(box):
    script = """
        source = [1, 2]
        assert gpuwatch.batches(source) is source
        with gpuwatch.phase("a"): gpuwatch.log(loss=1); gpuwatch.step(samples=3)
        assert gpuwatch.phase("b")(lambda x: x + 1)(1) == 2
        assert not {"zmq", "msgspec", "psutil", "pynvml", "torch", "textual"} & set(sys.modules)
    """
    result = box.python(script, prelude=PRELUDE)
    assert (result.returncode, result.stderr, box.runs.exists()) == (0, "", False)


@pytest.mark.parametrize("value", ["0", "false", " OFF "])
def test_the_variable_turns_it_off(box, value):
    result = box.python("gpuwatch.watch(); gpuwatch.step()", prelude=PRELUDE, GPUWATCH=value)
    assert (result.returncode, result.stderr, box.runs.exists()) == (0, "", False)


def test_a_loop_by_hand(box):
    script = """
        gpuwatch.watch(name="by hand")
        def source(count):
            for _ in range(count):
                time.sleep(0.02)
                yield {"input_ids": np.ones((4, 10))}
        @gpuwatch.phase("rollout")
        def rollout(): time.sleep(0.01)
        for batch in gpuwatch.batches(source(10)):
            rollout()
            gpuwatch.log(loss=np.float32(2.5), diverged=float("nan"))
            gpuwatch.step()
        with gpuwatch.phase("eval"):
            for batch in gpuwatch.batches(source(5)): pass
        assert "torch" not in sys.modules
    """
    result = box.python(script, prelude=PRELUDE)
    assert result.returncode == 0, result.stderr
    report = box.report("by hand")
    assert (report["steps"], report["samples"], report["tokens"]) == (10, 40, 400)
    times = report["time_s"]
    assert times["data"] >= 0.2 and times["rollout"] >= 0.1 and times["eval"] >= 0.1
    assert sum(times.values()) == pytest.approx(report["wall_s"])
    metrics = load(next(box.runs.iterdir())).metrics()
    assert metrics["loss"].last == 2.5 and math.isnan(metrics["diverged"].last)
    assert list(metrics["loss"].steps) == list(range(1, 11))


def test_set_up_is_not_taken_for_the_first_step(box):
    script = """
        gpuwatch.watch()
        time.sleep(1)
        for _ in range(5): gpuwatch.step(samples=np.int64(3), tokens=7.0)
    """
    box.python(script, prelude=PRELUDE)
    report = box.report()
    assert (report["steps"], report["samples"], report["tokens"]) == (5, 15, 35)
    assert report["time_s"]["startup"] >= 1 > report["step_s"]["max"]


def test_bad_arguments_are_named_once_and_raise_nothing(box):
    script = """
        gpuwatch.watch(name="lone \\udcff surrogate"); gpuwatch.watch()
        for number in range(100):
            with gpuwatch.phase(number): gpuwatch.log(loss="high")
            gpuwatch.step(samples=-1, tokens=2**70)
    """
    result = box.python(script, prelude=PRELUDE, GPUWATCH_JOURNAL_MIB="lots")
    assert result.returncode == 0
    for cause in ("log(loss=", "step(samples=", "step(tokens=", "GPUWATCH_JOURNAL_MIB='lots'"):
        assert result.stderr.count(cause) == 1
    report = box.report()
    assert (report["steps"], report["samples"]) == (100, None)
    assert report["run"]["name"] == "lone ? surrogate"


def test_the_two_lines_say_how_to_look_and_give_the_totals(box):
    result = box.python("gpuwatch.watch(); gpuwatch.step(samples=1200)", prelude=PRELUDE)
    run_id = box.report()["run"]["id"]
    first, last = result.stderr.splitlines()
    assert first == f"gpuwatch: watching train; to look, run: gpuwatch {run_id}"
    assert last.startswith("gpuwatch: train finished after 1 step, 1,200 samples in ")
    assert last.endswith(f"gpuwatch report {run_id}")


def test_the_environment_is_recorded(box):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    box.run("git", "init")
    box.run("git", *identity, "commit", "--allow-empty", "-m", "first")
    box.run("git", "pack-refs", "--all")
    report = box.train("""
        for x, y in DataLoader(rows(8), batch_size=4, num_workers=1, multiprocessing_context="fork"): loss_on(x, y).backward()
    """)
    environment = report["environment"]
    assert environment["git_commit"] == box.run("git", "rev-parse", "HEAD").stdout.strip()
    assert {"python", "torch", "gpuwatch"} <= set(environment["versions"])
    assert [(seen["batch_size"], seen["num_workers"]) for seen in environment["loaders"]] == [
        (4, 1)
    ]
