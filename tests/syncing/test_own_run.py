"""In the script's own W&B run, with the real SDK."""

import json
import sys
import time

import pytest

from gpuwatch_tui.sources.journal.catalog import Catalog
from support.box import wait_for
from support.metrics import assert_equals_stored
from support.wandb_files import column, offline_runs

LOOP = """\
import os, sys, threading, time
import gpuwatch, wandb
def steps(count, seconds=0.01):
    for number in range(count):
        time.sleep(seconds)
        gpuwatch.step(samples=4)
        yield number
def until_told():
    threading.Thread(target=lambda: (sys.stdin.readline(), told.set()), daemon=True).start()
    for number in steps(10**9):
        yield number
        if told.is_set(): return
told = threading.Event()
"""

# The patterns run side by side in one loop where they can, since each needs a second or two.
PATTERNS = """
    import numpy
    def new(name): return wandb.init(id=name, reinit="create_new")
    def no_step(run, i): run.log({"loss": i})
    def with_step(run, i): run.log({"loss": i}, step=i)
    def sparse_step(run, i): run.log({"loss": i}, step=10 * i + 5)
    def same_step_twice(run, i): run.log({"a": i}, step=i); run.log({"b": i}, step=i)
    def step_committed(run, i): run.log({"loss": i}, step=2 * i, commit=True)
    def uncommitted_first(run, i): run.log({"a": i}, commit=False); run.log({"b": i})
    def uncommitted_last(run, i): run.log({"a": i}); run.log({"b": i}, commit=False)
    def empty_commit(run, i): run.log({"a": i}, commit=False); run.log({})
    def by_keyword(run, i): run.log(data={"nested": {"a": i}, "text": "x", "n": numpy.float32(i)})
    def kept_dict(run, i, row={}): row["a"] = i; run.log(row); assert list(row) == ["a"]
    def from_a_thread(run, i):
        thread = threading.Thread(target=run.log, args=({"a": i},)); thread.start(); thread.join()
    def step_metrics(run, i):
        if i == 0:
            run.define_metric("*", step_metric="global_step")
            run.define_metric("epoch"); run.define_metric("accuracy", step_metric="epoch")
            run.log({"global_step": 7})
        run.log({"accuracy": i, "epoch": i})
    patterns = [no_step, with_step, sparse_step, same_step_twice, step_committed, uncommitted_first,
                uncommitted_last, empty_commit, by_keyword, kept_dict, from_a_thread, step_metrics]
    given, counts = list(map(int, sys.argv[1:])), []
    def enough(*runs):
        # Watched, it goes on until each run has had our figures. Unwatched, it takes as many steps.
        for i in steps(given.pop(0), 0) if given else steps(10**9, 0.03):
            yield i
            if not sys.argv[1:] and i % 10 == 9:
                if all("gpuwatch/samples_per_s" in run.summary.keys() for run in runs): break
        counts.append(i + 1)

    wandb.init(id="init_before_watch")
    alias = wandb.log
    gpuwatch.watch()
    runs = {pattern: new(pattern.__name__) for pattern in patterns}
    for i in enough(wandb.run, *runs.values()):
        alias({"loss": i})
        for pattern, run in runs.items(): pattern(run, i)
    print([run.step for run in runs.values()])
    for run in runs.values(): run.finish()
    wandb.finish()
    with wandb.init(id="with_block") as run:
        for i in enough(run): run.log({"loss": i})
    wandb.init(id="second_never_finished")
    for i in enough(wandb.run): wandb.log({"loss": i}, step=i)
    print(*counts)
"""


def theirs(rows):
    ignored = ("gpuwatch/", "_timestamp", "_runtime")
    return [{k: v for k, v in row.items() if not k.startswith(ignored)} for row in rows]


@pytest.mark.system
def test_the_scripts_rows_are_those_of_a_run_without_gpuwatch(box):
    found, printed, counts = {}, {}, []
    for switch in "10":
        (folder := box.folder / switch).mkdir()
        result = box.python(PATTERNS, *counts, prelude=LOOP, GPUWATCH=switch, WANDB_DIR=str(folder))
        assert result.returncode == 0 and " is off" not in result.stderr, result.stderr
        found[switch] = {run.heading.run_id: run for run in offline_runs(folder)}
        printed[switch] = result.stdout.splitlines()[:2]
        counts = printed[switch][1].split()
        assert "gpuwatch/" not in result.stderr  # W&B's closing list has room for only ten keys
    assert printed["0"] == printed["1"]
    assert len(found["0"]) == 15
    for name, plain in found["0"].items():
        watched = found["1"][name]
        steps = int(counts[{"with_block": 1, "second_never_finished": 2}.get(name, 0)])
        assert len(plain.rows) >= steps
        assert theirs(watched.rows) == theirs(plain.rows), name
        assert column(watched.rows, "gpuwatch/samples_per_s"), name
        assert not column(plain.rows, "gpuwatch/step")
        # Each run has its own steps, and not those of the process.
        assert watched.summary["gpuwatch/total/steps"] == steps, name
        assert watched.summary["gpuwatch/total/samples"] == 4 * steps, name


def test_figures_profile_and_scalars_of_real_training(box):
    report = box.train("""
        import numpy, wandb
        gpuwatch.watch(profile=True)
        run = wandb.init(name="mine")
        optimizer, began = sgd(), time.monotonic()
        awaited = {"gpuwatch/profile/steps", "gpuwatch/step_s", "gpuwatch/host/memory_used_bytes"}
        while not awaited <= set(run.summary.keys()):
            for x, y in DataLoader(rows(80), batch_size=8):
                train_on(x, y, optimizer)
                time.sleep(0.01)
                many = {f"layer{n}": n for n in range(100)}
                run.log({"lr": numpy.float32(0.5), "text": "7", "weights": torch.ones(3),
                         "histogram": wandb.Histogram([1, 2]), "val": {"accuracy": 0.75}, **many,
                         "loss": torch.tensor(0.25, requires_grad=True)})
        gpuwatch.log(own=3)
    """)
    (run,) = offline_runs(box.folder)
    assert report["notes"] == []
    for row in (row for row in run.rows if "gpuwatch/step_s" in row):
        assert row["gpuwatch/samples_per_s"] == pytest.approx(8 / row["gpuwatch/step_s"])
        assert sum(v for k, v in row.items() if "phase_pct/" in k) == pytest.approx(100)
    assert column(run.rows, "gpuwatch/phase_pct/backward")
    assert column(run.rows, "gpuwatch/host/memory_used_bytes")
    assert run.summary["gpuwatch/total/steps"] == report["steps"]
    assert run.summary["gpuwatch/total/samples"] == report["samples"]
    assert run.summary["gpuwatch/total/samples_per_s"] == pytest.approx(
        report["samples_per_s"], 0.2
    )
    assert run.summary["gpuwatch/profile/family_pct/matrix multiply"] > 0
    logged = {"loss": 0.25, "lr": 0.5, "val.accuracy": 0.75, "own": 3}
    logged |= {f"layer{n}": n for n in range(100)}
    assert report["scalars"] == {n: {"last": v, "min": v, "max": v} for n, v in logged.items()}
    box.terminal().wait_for("W&B offline", "loss 0.25")


def test_each_metric_is_what_wandb_stored_and_no_tensor_is_read_again(box):
    box.train("""
        import wandb
        class Counted(torch.Tensor):
            reads = 0
            def detach(self): Counted.reads += 1; return super().detach().as_subclass(torch.Tensor)
        Counted.__module__, Counted.__name__ = "torch", "Tensor"  # W&B goes by the name.
        run, optimizer = wandb.init(), sgd()
        for step, (x, y) in enumerate(DataLoader(rows(80), batch_size=2), 100):
            train_on(x, y, optimizer); time.sleep(0.03)
            odd = float("nan") if step == 110 else step
            run.log({"loss": loss_on(x, y).as_subclass(Counted), "val": {"odd": odd}}, step=step)
        assert Counted.reads == 40, Counted.reads
    """)
    (run,) = offline_runs(box.folder)
    assert column(run.rows, "gpuwatch/step")
    stored = {name: [(row["_step"], row[name]) for row in run.rows] for name in ("loss", "val.odd")}
    assert_equals_stored(box, stored)


@pytest.mark.parametrize(
    ("call", "variables"),
    [("wandb=False", {}), pytest.param("", {"GPUWATCH_WANDB": "0"}, marks=pytest.mark.system)],
)
def test_it_can_be_turned_off(box, call, variables):
    script = f"""
        wandb.init()
        gpuwatch.watch({call})
        for i in steps(25, 0.04): wandb.log({{"loss": i}})
    """
    assert box.python(script, prelude=LOOP, **variables).returncode == 0
    (run,) = offline_runs(box.folder)
    assert len(run.rows) == 25 and "gpuwatch/" not in json.dumps([run.rows, run.summary])
    lead = Catalog(box.runs).open(None).lead
    assert lead.wandb is None and not lead.metrics


def test_wandb_is_not_imported_for_the_script(box):
    script = (
        "import gpuwatch, sys; gpuwatch.watch(); gpuwatch.step(); print('wandb' in sys.modules)"
    )
    assert box.python(script).stdout == "False\n"


def test_a_disabled_run_a_fork_and_the_sdks_own_errors_are_left_alone(box):
    script = """
        gpuwatch.watch()
        with wandb.init(mode="disabled") as run:
            for i in steps(3): run.log({"loss": i})
        run = wandb.init()
        for bad in ([1], {1: 2}):
            try: run.log(bad)
            except TypeError: print("refused")
        if (child := os.fork()) == 0: os._exit(0)
        os.waitpid(child, 0)
        run.finish()
        try: run.log({"loss": 1})
        except wandb.errors.UsageError: print("finished")
    """
    result = box.python(script, prelude=LOOP)
    assert result.stdout.split() == ["refused", "refused", "finished"], result.stderr
    assert box.report()["notes"] == []


def test_a_call_into_wandb_that_never_returns_holds_up_nothing(box):
    script = """
        gpuwatch.watch()
        entered = threading.Event()
        type(wandb.init()).define_metric = lambda *_: (entered.set(), time.sleep(1000))
        for i in steps(10**9):
            wandb.log({"loss": i})
            if entered.is_set(): break
        for _ in steps(20): wandb.log({"loss": 0})
        wandb.finish()
        print(i + 21)
    """
    result = box.python(script, prelude=LOOP)
    report = box.report()
    assert (report["run"]["state"], report["steps"]) == ("finished", int(result.stdout))
    assert len(offline_runs(box.folder)[0].rows) == report["steps"]


@pytest.mark.system
def test_a_rank_does_not_pass_its_samples_off_as_the_jobs(box):
    script = """
        if is_logger := os.environ["RANK"] == "1": wandb.init()
        for i in steps(60, 0.04):
            if is_logger: wandb.log({"loss": i})
    """
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = box.gpuwatch("run", "--", *launcher, box.write(script, prelude=LOOP))
    assert result.returncode == 0, result.stderr
    (run,) = offline_runs(box.folder)
    assert column(run.rows, "gpuwatch/rank/1/samples_per_s") and column(run.rows, "gpuwatch/step_s")
    assert not column(run.rows, "gpuwatch/samples_per_s")
    assert run.summary["gpuwatch/rank/1/total/samples"] == 240
    assert "gpuwatch/total/samples" not in run.summary
    assert box.gpuwatch("sync").returncode == 0
    assert offline_runs(box.folder)[1].summary["gpuwatch/total/samples"] == 480


def test_the_jobs_gpu_is_in_its_rows(box, driver):
    script = """
        input()
        gpuwatch.watch()
        run = wandb.init()
        for i in steps(10**9):
            run.log({"loss": i})
            if "gpuwatch/gpu/1/utilization_pct" in run.summary.keys(): break
    """
    job = box.start_python(script, prelude=LOOP)
    driver(GPUS=2, UTIL=73, PROCS=f"1:{job.pid}")
    job.communicate("\n")
    (run,) = offline_runs(box.folder)
    assert set(column(run.rows, "gpuwatch/gpu/1/utilization_pct")) == {73}
    assert "gpuwatch/gpu/0/" not in json.dumps(run.rows)


ONLINE = """
    gpuwatch.watch()
    wandb.init(project="vision", id="mine")
    for i in until_told(): wandb.log({"loss": 2.5, "i": i})
    print(i + 1)
"""


@pytest.mark.system
def test_an_outage_shows_in_the_view_and_loses_nothing(box, server):
    job = box.start_python(ONLINE, prelude=LOOP, WANDB_X_FILE_STREAM_RETRY_WAIT_MAX_SECONDS="2")
    view = box.terminal()
    view.wait_for(f"W&B online: {server.url}/team/vision/runs/mine", "loss 2.5")
    server.status = 503
    view.wait_for("W&B failing")
    box.wait_for_steps(box.report()["steps"] + 50)
    server.status = 200
    view.wait_for("W&B online")
    steps = int(job.communicate("\n")[0].split()[0])
    view.wait_for("W&B finished")
    assert column(server.only_run().rows, "i") == list(range(steps))
    assert server.only_run().summary["gpuwatch/total/steps"] == steps


@pytest.mark.system
def test_a_server_that_refuses_for_good_shows_as_failing(box, server):
    server.status, server.failing_path = 403, "/files/"
    box.start_python(ONLINE, prelude=LOOP)
    assert "W&B failing" in box.terminal().wait_for("W&B failing", "loss 2.5")


@pytest.mark.system
def test_thirty_seconds_of_503(box, server):
    job = box.start_python(ONLINE, prelude=LOOP, WANDB_X_FILE_STREAM_RETRY_WAIT_MAX_SECONDS="4")
    box.wait_for_steps(300)
    ours = box.start(sys.executable, "-m", "gpuwatch_tui", "sync")
    wait_for(lambda: len(server.runs) == 2 and all(run.rows for run in server.runs.values()))
    server.status, began = 503, time.time()
    time.sleep(20)
    print(file=job.stdin, flush=True)  # so it also ends during the outage
    time.sleep(10)
    server.status = 200
    steps = int(job.communicate()[0].split()[0])
    assert ours.wait() == 0 and server.refused > 4
    mine, synced = server.runs.values()
    assert column(mine.rows, "i") == list(range(steps))
    assert column(synced.rows, "gpuwatch/step")[-1] == steps
    for run in (mine, synced):
        during = [row for row in run.rows if began < row["_timestamp"] < began + 20]
        assert len(column(during, "gpuwatch/samples_per_s")) >= 10


@pytest.mark.system
def test_a_hang_raises_one_alert(box, server):
    script = """
        gpuwatch.watch()
        wandb.init()
        for i in steps(20): pass
        sys.stdin.readline()  # stuck
    """
    job = box.start_python(script, prelude=LOOP)
    wait_for(lambda: server.alerts, "an alert")
    job.communicate("\n")
    (alert,) = server.alerts
    assert f"after step 20, at train.py:{box.line('# stuck')}" in alert["text"]
    assert alert["severity"] == "ERROR"
