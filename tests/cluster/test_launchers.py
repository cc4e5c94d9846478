"""The processes of one job are one run under each launcher, and those of two jobs never are."""

import re
import shutil
import sys

import pytest

from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.sources.live.follower import Follower
from support.box import GPUWATCH, TORCH_PRELUDE, wait_for
from support.ranks import (
    ON_LOOPBACK,
    ONE_NODE,
    PRELUDE,
    TORCHRUN,
    free_port,
    srun_variables,
    succeed,
    totals,
)

TWO_RANKS = (5, 80, [0, 1])
SPAWNING = """
    {at_import}
    def rank(number):
        {before_init}
        dist.init_process_group("gloo", rank=number, world_size=2)
        {after_init}
        train(5)
        dist.destroy_process_group()
    if __name__ == "__main__":
        {in_parent}
        torch.multiprocessing.start_processes(rank, nprocs=2, start_method="{method}")
"""
TASK = """
    rank = int(os.environ.get("SLURM_PROCID") or os.environ["OMPI_COMM_WORLD_RANK"])
    if rank: gpuwatch.watch()
    dist.init_process_group("gloo", rank=rank, world_size=2)
    gpuwatch.watch()
    train(5)
"""


def system(*values):
    return pytest.param(*values, marks=pytest.mark.system)


def meeting():
    return ON_LOOPBACK | {"MASTER_PORT": free_port()}


def only_report(box):
    assert len(box.json("runs")["runs"]) == len(list(box.runs.iterdir())) == 1
    return box.report()


def printed_ids(errors):
    return re.findall(r"to look, run: gpuwatch (\w+)", errors)


def spawning(where, method):
    places = dict.fromkeys(("at_import", "before_init", "after_init", "in_parent"), "")
    return SPAWNING.format(**places | {where: "gpuwatch.watch('fit')"}, method=method)


@pytest.mark.system
@pytest.mark.parametrize(
    ("where", "method"),
    [
        ("after_init", "fork"),
        system("in_parent", "spawn"),
        system("in_parent", "fork"),
        system("at_import", "spawn"),
        system("before_init", "spawn"),
    ],
)
def test_spawned_ranks_are_one_run_and_their_parent_is_none(box, where, method):
    result = box.python(spawning(where, method), prelude=PRELUDE, **meeting())
    assert result.returncode == 0, result.stderr
    report = only_report(box)
    assert totals(report) == TWO_RANKS and report["notes"] == []
    assert (report["run"]["name"], report["run"]["state"]) == ("fit", "finished")
    assert result.stderr.count("finished after") == 1
    for printed in printed_ids(result.stderr):
        assert box.report(printed)["run"] == report["run"]


def test_a_spawned_run_has_the_name_and_options_of_its_script(box):
    script = """
        import gpuwatch, multiprocessing
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=gpuwatch.step).start()
    """
    command = [sys.executable, box.write(script), "--lr", "3", "--api-key", "hunter2hunter2"]
    succeed(box.start(*GPUWATCH, "run", "--", *command))
    text = " ".join(box.gpuwatch("report").stdout.split())
    assert text.startswith("train ") and "--lr 3" in text and "hunter2" not in text


def test_the_ranks_of_torchrun_are_one_run_with_no_edit(box):
    path = box.write("dist.init_process_group('gloo'); train(5)", prelude=PRELUDE)
    command = [*TORCHRUN, *ONE_NODE, "--nproc-per-node=2", path]
    errors = succeed(box.start(*GPUWATCH, "run", "--", *command, **ON_LOOPBACK))
    assert errors.count("gpuwatch:") == 2 and totals(only_report(box)) == TWO_RANKS


def test_a_forked_process_tells_its_own_group_from_its_parents_with_no_thread_names(box):
    script = """
        import pathlib
        from gpuwatch.cluster import groups
        def rank(number):
            dist.init_process_group("gloo", rank=number, world_size=2)
            for name in pathlib.Path("/proc/self/task").glob("*/comm"): name.write_text("python")
            assert not groups.is_inherited()
            for threads in (1, 2):
                if os.fork() == 0:
                    torch.set_num_threads(threads); torch.ones(1 << 20).sum()
                    os._exit(0 if groups.is_inherited() else 1)
                assert os.wait()[1] == 0
            dist.barrier()
        torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
    """
    result = box.python(script, prelude=PRELUDE, **meeting())
    assert result.returncode == 0, result.stderr


@pytest.mark.system
def test_launches_in_turn_from_one_process_are_runs_of_their_own(box):
    script = """
        from torch.distributed.launcher.api import LaunchConfig, elastic_launch
        def fit(steps):
            gpuwatch.watch()
            for _ in range(steps): gpuwatch.step(samples=1)
        for steps, name in enumerate(["one", "another", "another"], 1):
            meeting = dict(rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1")
            config = LaunchConfig(1, 1, 2, run_id=name, start_method="fork", **meeting)
            elastic_launch(config, fit)(steps)
    """
    result = box.python(script, prelude=PRELUDE, **ON_LOOPBACK)
    assert result.returncode == 0, result.stderr
    runs = sorted((run.steps, len(run.pids), run.state) for run in Catalog(box.runs).entries())
    assert runs == [(steps, 2, "finished") for steps in (1, 2, 3)]


def test_a_viewer_of_the_parent_goes_on_to_the_run_that_it_spawns(box):
    script = """
        import gpuwatch, multiprocessing, sys, time
        def fit():
            gpuwatch.step(samples=3); time.sleep(600)
        if __name__ == "__main__":
            gpuwatch.watch(); sys.stdin.readline()
            multiprocessing.get_context("spawn").Process(target=fit).start()
    """
    job = box.start_python(script)
    (parent,) = box.wait_for_steps(0)
    follower = Follower(box.runs / parent["id"], onward=True)
    follower.poll()
    print(file=job.stdin, flush=True)
    wait_for(lambda: follower.poll() or follower.run.samples() == 3)
    follower.close()
    assert [run["id"] for run in box.json("runs")["runs"]] == [follower.run.id] != [parent["id"]]


def test_a_viewer_that_went_on_to_a_child_returns_when_that_joins_its_parent(box):
    script = """
        import torch.distributed as dist
        from pathlib import Path
        def wait_for(name):
            while not Path(name).exists(): time.sleep(0.05)
        wait_for("fork")
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", "file://" + os.path.abspath("group"), rank=rank, world_size=2)
        wait_for("train")
        gpuwatch.step(samples=3); time.sleep(600)
    """
    # Their meeting is held up, so that the child has a run of its own for long enough.
    slow_meeting = """
from gpuwatch.cluster.membership import Membership
def agree(*arguments, agree=Membership._agree):
    wait_for("train")
    return agree(*arguments)
Membership._agree = agree
"""
    box.start_python(script, prelude=TORCH_PRELUDE + slow_meeting, **ON_LOOPBACK)
    (parent,) = box.wait_for_steps(0)
    follower = Follower(box.runs / parent["id"], onward=True)
    (box.folder / "fork").touch()
    wait_for(lambda: follower.poll() or (follower.run.ranks and follower.run.lead.rank == 1))
    (box.folder / "train").touch()
    wait_for(lambda: follower.poll() or follower.run.samples() == 6)
    follower.close()
    assert follower.run.id == parent["id"]


@pytest.mark.system
def test_the_tasks_of_srun_are_one_run_once_they_form_a_group(box):
    path, variables = box.write(TASK, prelude=PRELUDE), meeting()
    errors = succeed(
        *(box.start(sys.executable, path, **variables, **srun_variables(r)) for r in (0, 1))
    )
    report = only_report(box)
    assert totals(report) == TWO_RANKS
    assert printed_ids(errors) == [report["run"]["id"]]


def test_independent_tasks_of_srun_are_runs_of_their_own(box):
    path = box.write("import gpuwatch; gpuwatch.watch(); input(); gpuwatch.step(samples=4)")
    tasks = [box.start(sys.executable, path, **srun_variables(rank)) for rank in (0, 1)]
    wait_for(lambda: box.json("runs")["runs"] and len(box.report()["ranks"]) == 2, "one start-up")
    (together,) = box.json("runs")["runs"]
    follower = Follower(box.runs / together["id"])
    follower.poll()
    for task in tasks:
        print(file=task.stdin, flush=True)
    succeed(*tasks)
    runs = box.json("runs")["runs"]
    assert [totals(box.report(run["id"])) for run in runs] == [(1, 4, [0])] * 2
    assert sorted(path.name for path in box.runs.glob("*/*")) == ["rank-0.journal"] * 2
    follower.poll()
    follower.close()
    assert follower.run.ranks == []


def test_a_job_with_the_variables_of_an_earlier_one_does_not_join_it(box):
    script = "import gpuwatch, sys; gpuwatch.watch(); input(); sys.exit(3)"
    first = box.start_python(script, **srun_variables(0))
    first.communicate("\n")
    second = box.start_python(script, **srun_variables(0))
    box.wait_for_steps(0, runs=2)
    second.communicate("\n")
    assert [run["state"] for run in box.json("runs")["runs"]] == ["failed"] * 2


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "7"},  # a batch script
        srun_variables("many"),
        srun_variables(5, tasks=2),
    ],
)
def test_variables_that_name_no_rank_leave_a_plain_run(box, variables):
    box.python("import gpuwatch; gpuwatch.watch(); raise OSError", **variables)
    assert box.report()["notes"] == []


@pytest.mark.system
def test_a_script_that_relaunches_itself_as_lightning_does_is_one_run(box):
    script = """
        import subprocess
        gpuwatch.watch()
        rank = int(os.environ.get("LOCAL_RANK", 0))
        if not rank:
            other = subprocess.Popen([sys.executable, __file__], env=os.environ | {"LOCAL_RANK": "1"})
        dist.init_process_group("gloo", rank=rank, world_size=2)
        train(5)
        if not rank: other.wait()
    """
    result = box.python(script, prelude=PRELUDE, **meeting())
    report = only_report(box)
    assert totals(report) == TWO_RANKS
    assert printed_ids(result.stderr) == [report["run"]["id"]]


@pytest.mark.system
def test_jobs_at_once_and_in_turn_on_one_port_never_mix(box):
    script = """
        def rank(number, port, steps, watched):
            os.environ["MASTER_PORT"] = port
            if number in watched: gpuwatch.watch()
            dist.init_process_group("gloo", rank=number, world_size=2)
            train(steps)
            dist.barrier()
        def job(*arguments):
            return torch.multiprocessing.start_processes(rank, arguments, 2, False, start_method="fork")
        def finish(*jobs):
            for each in jobs:
                while not each.join(): pass
        finish(job(sys.argv[1], 3, (0, 1)), job(sys.argv[2], 4, (0, 1)))
        finish(job(sys.argv[1], 5, (0, 1)))
        finish(job(sys.argv[1], 6, (0,)))
    """
    result = box.python(script, free_port(), free_port(), prelude=PRELUDE, **ON_LOOPBACK)
    assert result.returncode == 0, result.stderr
    reports = sorted((box.report(run["id"]) for run in box.json("runs")["runs"]), key=totals)
    assert [totals(report) for report in reports] == [
        (3, 48, [0, 1]),
        (4, 64, [0, 1]),
        (5, 80, [0, 1]),
        (6, 48, [0]),
    ]
    assert reports[-1]["notes"] == ["Only 1 of 2 ranks are seen here"]


@pytest.mark.system
def test_ranks_meet_without_rank_0_open_no_port_and_leave_forked_children_out(box):
    script = """
        import psutil
        def rank(number):
            dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=number, world_size=3)
            listening = lambda: {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}
            before = listening()
            if number: gpuwatch.watch()
            train(5)
            if number == 1 and os.fork() == 0:
                gpuwatch.step(samples=1); until("go"); os._exit(0)
            until("go")
            assert listening() == before
        torch.multiprocessing.start_processes(rank, nprocs=3, start_method="fork")
    """
    job = box.start_python(script, prelude=PRELUDE, **ON_LOOPBACK)

    def seen():
        return sorted((e.steps, sorted(e.pids.values())) for e in Catalog(box.runs).entries())

    wait_for(lambda: seen()[1:] == [(5, [1, 2])] and seen()[0][1] == [0], "two runs")
    (box.folder / "go").touch()
    succeed(job)


@pytest.mark.system
def test_a_restart_by_torchrun_is_the_same_run_going_on(box):
    script = """
        gpuwatch.watch()
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=int(os.environ["RANK"]), world_size=2)
        train(5)
        if attempt == "0":
            until("fail" if dist.get_rank() else "never")
            raise ValueError("a bad batch")
    """
    path = box.write(script, prelude=PRELUDE)
    job = box.start(
        *TORCHRUN, *ONE_NODE, "--nproc-per-node=2", "--max-restarts=1", path, **ON_LOOPBACK
    )
    follower = Follower(box.runs / box.wait_for_steps(5)[0]["id"])
    wait_for(lambda: follower.poll() or follower.run.samples() == 80)
    (box.folder / "fail").touch()
    wait_for(lambda: follower.poll() or follower.run.state != "running")
    follower.close()
    succeed(job)
    assert (follower.run.state, follower.run.steps()) == ("finished", 10)
    report = only_report(box)
    assert totals(report) == (10, 160, [0, 1]) and box.json("runs")["runs"][0]["steps"] == 10
    assert report["notes"] == ["Restarted after step 5. Rank 1: ValueError: a bad batch"]


@pytest.mark.system
@pytest.mark.parametrize(
    "wrapper", [[], ["sh", "-c", '"$@"; true', "sh"]], ids=["bare", "in a shell"]
)
def test_the_ranks_of_mpirun_are_one_run(box, wrapper):
    if shutil.which("mpirun") is None:
        pytest.skip("it needs mpirun, from openmpi-bin")
    mpirun = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
    ]
    command = [*mpirun, "-n", "2", *wrapper, sys.executable, box.write(TASK, prelude=PRELUDE)]
    errors = succeed(box.start(*GPUWATCH, "run", "--", *command, **meeting()))
    report = only_report(box)
    assert totals(report) == TWO_RANKS
    assert printed_ids(errors) == [report["run"]["id"]]
