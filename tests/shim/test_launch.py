"""`gpuwatch run -- COMMAND`"""

import signal
import sys

from support.box import GPUWATCH, TORCH_PRELUDE

UNEDITED = TORCH_PRELUDE.replace("import gpuwatch\ngpuwatch.watch()\n", "")


def test_an_unedited_script_is_watched_with_its_arguments_output_and_exit_code(box):
    script = """
        for x, y in DataLoader(rows(20), batch_size=8): loss_on(x, y).backward()
        print(sys.argv[1:]); sys.exit(5)
    """
    path = box.write(script, prelude=UNEDITED)
    result = box.gpuwatch(
        "run", "--name", "exp-7", "--", sys.executable, path, "--name", "--", "a b"
    )
    assert (result.returncode, result.stdout) == (5, "['--name', '--', 'a b']\n")
    report = box.report("exp-7")
    assert (report["steps"], report["samples"]) == (3, 20)


def test_under_a_shell_only_the_python_that_trains_is_a_run(box):
    path = box.write("import gpuwatch; gpuwatch.step()")
    commands = f'"{sys.executable}" -c pass && "{sys.executable}" {path}; exit 9'
    assert box.gpuwatch("run", "sh", "-c", commands).returncode == 9
    assert [(run["name"], run["steps"]) for run in box.json("runs")["runs"]] == [("train", 1)]


def test_a_script_with_the_line_is_one_run_with_its_own_name(box):
    path = box.write("import gpuwatch; gpuwatch.watch('mine'); gpuwatch.step()")
    box.gpuwatch("run", "--", sys.executable, path)
    assert [run["name"] for run in box.json("runs")["runs"]] == ["mine"]


def test_signals_reach_the_command(box):
    script = """
        import signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(42))
        print(flush=True)
        while True: time.sleep(0.05)
    """
    job = box.start(*GPUWATCH, "run", "--", sys.executable, box.write(script))
    job.stdout.readline()
    job.send_signal(signal.SIGUSR1)
    assert job.wait() == 42


def test_a_pipeline_still_gets_sigpipe(box):
    result = box.gpuwatch("run", "--", "sh", "-c", "yes | head -n 1")
    assert (result.stdout, result.stderr) == ("y\n", "")


def test_the_users_sitecustomize_still_runs(box):
    box.write("MARK = 'theirs'", name="site/sitecustomize.py")
    path = box.write(
        "import sitecustomize, sys; print(sitecustomize.MARK, 'bootstrap' in str(sys.path))"
    )
    result = box.gpuwatch("run", "--", sys.executable, path, PYTHONPATH=str(box.folder / "site"))
    assert result.stdout == "theirs False\n"
    assert len(box.json("runs")["runs"]) == 1


def test_a_missing_command_is_named(box):
    result = box.gpuwatch("run", "--", "train.py")
    assert result.returncode == 2
    assert "cannot run 'train.py'" in result.stderr and "python train.py" in result.stderr
    assert box.gpuwatch("run").returncode == 2
