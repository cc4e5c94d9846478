"""`gpuwatch sync` and `gpuwatch --wandb`, with the real SDK."""

import gzip
import json
import signal
import socket

import pytest

from gpuwatch.records import structs
from support.box import GPUWATCH, wait_for
from support.jobs import Job
from support.recordings import GIB, Recording
from support.wandb_files import column, offline_runs

ID = "gpuwatch-0123456789"


def recorded(box, seconds=20, **end):
    recording = Recording("exp-7")
    recording.gpus = [recording.gpu(0, power_w=300.0), recording.gpu(1, utilization_pct=None)]
    recording.add(structs.Environment(["python", "train.py"], "/code", "ab" * 20, {}, {}))
    recording.loader(workers=0)
    recording.train(seconds, data=60, forward=15, backward=20, optimizer=5)
    recording.add(structs.Scalars(recording.now_ns, 1, {"loss": 2.5, "_step": 9e9}))
    return recording.finish(**end).save(box.runs)


def sync(box, *arguments, **variables):
    result = box.gpuwatch("sync", *arguments, "--json", **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def said(result):
    assert "Traceback" not in result.stderr
    return " ".join(result.stderr.split())


def test_a_recording_is_saved_offline_once(box):
    recorded(box, state="failed", error="ValueError: no")
    variables = {"WANDB_PROJECT": "vision", "WANDB_TAGS": "a,b", "WANDB_RUN_ID": "the-scripts"}
    first = sync(box, "exp-7", **variables)
    (run,) = offline_runs(box.folder)
    assert first["run"] == {"id": "0123456789", "name": "exp-7"}
    assert first["wandb"] == {"id": ID, "url": None, "folder": str(run.path.parent)}
    heading = run.heading
    assert (heading.project, heading.display_name, heading.host) == ("vision", "exp-7", "node-1")
    assert (list(heading.tags), heading.run_id, run.exit_code) == (["a", "b"], ID, 1)
    assert column(run.rows, "_step") == list(range(21)) and first["rows"] == 21
    assert all(int(row["_timestamp"] - 1e9) == row["_step"] for row in run.rows)
    row = run.rows[10]
    assert row["gpuwatch/samples_per_s"] == pytest.approx(80)
    assert row["gpuwatch/step_s"] == pytest.approx(0.1)
    assert row["gpuwatch/phase_pct/data"] == pytest.approx(60)
    assert (row["gpuwatch/gpu/0/power_w"], row["gpuwatch/gpu/1/memory_used_bytes"]) == (
        300,
        60 * GIB,
    )
    assert "gpuwatch/gpu/1/utilization_pct" not in row and "gpuwatch/tokens_per_s" not in row
    assert column(run.rows, "loss") == [2.5]
    assert run.config["command"] == ["python", "train.py"]
    assert run.config["gpus"] == ["Test GPU"] * 2 and run.config["loaders"][0]["batch_size"] == 8
    assert run.summary["gpuwatch/total/samples"] == 1600
    assert run.summary["gpuwatch/error"] == "ValueError: no"
    assert run.table("gpuwatch/findings")[0]["kind"] == "input_bound"
    assert sync(box, **variables) == first | {"rows": 0}
    assert len(offline_runs(box.folder)) == 1


def test_an_offline_upload_that_was_cut_short_is_carried_on(box):
    recorded(box, seconds=100)
    sync(box)
    (cut,) = offline_runs(box.folder)
    cut.path.write_bytes(cut.path.read_bytes()[:50_000])
    assert 0 < sync(box)["rows"] < 101
    rows = [row for run in offline_runs(box.folder) for row in run.rows]
    assert sorted(column(rows, "_step")) == list(range(101))


@pytest.mark.system
def test_a_running_job_is_followed_through_an_interruption_with_no_duplicates(box, server):
    job = Job(box, steps=20)
    box.wait_for_steps(20)
    first = box.start(*GPUWATCH, "sync", "--project", "vision")
    wait_for(lambda: server.runs and 20 in column(server.only_run().rows, "gpuwatch/step"))
    first.send_signal(signal.SIGINT)
    assert "Sent part of train" in first.communicate()[0] and first.returncode == 130
    run = server.only_run()
    assert (run.summary["gpuwatch/state"], run.fields["project"]) == ("running", "vision")
    earlier = run.rows
    job.take(30)
    second = box.start(*GPUWATCH, "sync", "--project", "vision", "--json")
    box.wait_for_steps(50)
    job.finish()
    answer = json.loads(second.communicate()[0])
    assert answer["rows"] == len(run.rows) - len(earlier) and run.rows[: len(earlier)] == earlier
    assert answer["wandb"]["url"].startswith(f"{server.url}/team/vision/runs/gpuwatch-")
    numbers = column(run.rows, "_step")
    assert numbers == sorted(set(numbers)) and run.rows[-1]["gpuwatch/step"] == 50
    assert (run.summary["gpuwatch/state"], run.exit_code) == ("finished", 0)


@pytest.mark.system
def test_tables_and_traces_are_sent_and_no_secret_or_anything_of_the_senders(box, server):
    secret, key = "hf_" + "Zq7" * 8, "key-" + "Xw3" * 6
    box.variables["HF_TOKEN"] = secret
    (box.folder / "config-defaults.yaml").write_text("stray:\n  value: not-the-jobs\n")
    box.train(
        f"""
        sys.orig_argv += ["--api-key", os.environ["HF_TOKEN"][:0] + {key!r}]
        gpuwatch.watch(profile=True)
        import glob
        optimizer = sgd()
        while not glob.glob("runs/*/*.pt.trace.json.gz"):
            for x, y in DataLoader(rows(80), batch_size=8): train_on(x, y, optimizer); time.sleep(0.01)
        raise RuntimeError(f"denied for {{os.environ['HF_TOKEN']}} and {{sys.orig_argv[-1]}}")
        """,
        code=1,
    )
    wait_for(lambda: box.report()["profiles"])
    sync(box, "--traces")
    run = server.only_run()
    assert run.config["command"][-2:] == ["--api-key", "***"]
    assert "denied for *** and ***" in run.summary["gpuwatch/error"]
    operators = json.loads(server.files[run.summary["gpuwatch/operators"]["path"]])
    assert "aten::addmm" in [row[operators["columns"].index("name")] for row in operators["data"]]
    (trace,) = box.runs.glob("*/*.pt.trace.json.gz")
    assert server.files[trace.name] == trace.read_bytes()
    assert f"{run.fields['name']}-traces" in server.committed
    assert not {"wandb-metadata.json", "output.log", "requirements.txt"} & set(server.files)
    kept = [path.read_bytes() for path in box.runs.glob("*/*")]
    everything = b"".join([*server.bodies, *kept, gzip.decompress(trace.read_bytes())])
    for text in (secret, key, box.variables["WANDB_API_KEY"], "not-the-jobs", "gpuwatch_tui"):
        assert text.encode() not in everything, text


def test_a_run_that_was_deleted_is_sent_again_whole_under_the_next_id(box, server):
    recorded(box)
    server.deleted.add(ID)
    sent = sync(box, WANDB_INIT_TIMEOUT="1000")  # the SDK would retry for that long
    assert sent["wandb"]["id"] == f"{ID}-copy2"
    assert column(server.runs[f"{ID}-copy2"].rows, "_step") == list(range(21))


@pytest.mark.system
def test_the_copy_is_carried_on_and_may_be_deleted_too(box, server):
    recorded(box)
    server.deleted_status = 410  # which the SDK does not retry
    for run_id in (ID, f"{ID}-copy2"):
        assert sync(box)["rows"] == 21
        server.delete(run_id)
    assert [sync(box)["rows"] for _ in range(2)] == [21, 0]
    assert list(server.runs) == [f"{ID}-copy3"]


@pytest.mark.system
def test_a_server_that_answers_with_an_error_is_quoted(box, server):
    recorded(box)
    server.refusals["UpsertBucket"] = 429, "rate limit exceeded"
    result = box.gpuwatch("sync", WANDB_INIT_TIMEOUT="10")
    assert result.returncode == 1 and "rate limit exceeded" in said(result)


@pytest.mark.parametrize(
    ("operation", "status", "message"),
    [
        ("CreateArtifact", 403, "storage is full"),
        pytest.param("CommitArtifact", 200, "storage is full", marks=pytest.mark.system),
        pytest.param("/upload/", 403, "took the rows, but not", marks=pytest.mark.system),
        pytest.param("/upload/", 503, "keeps failing", marks=pytest.mark.system),
    ],
)
def test_an_artifact_that_is_refused_is_not_called_sent(box, server, operation, status, message):
    recorded(box)
    (next(box.runs.iterdir()) / "rank-0.step-5.pt.trace.json.gz").write_bytes(gzip.compress(b"[]"))
    if operation.startswith("/"):
        server.status, server.failing_path = status, operation
    else:
        server.refusals[operation] = status, message
    result = box.gpuwatch("sync", "--traces", WANDB_FINISH_TIMEOUT="2")
    assert (result.returncode, result.stdout) == (1, "") and message in said(result)
    if status != 503:
        assert "not the table gpuwatch/findings or the traces" in said(result)
        assert len(server.only_run().rows) == 21
    server.status, server.refusals = 200, {}
    sync(box, "--traces")
    assert f"{ID}-traces" in server.committed and len(server.only_run().rows) == 21


def test_a_missing_package_or_login_is_named(box, server):
    recorded(box)
    box.write("raise ModuleNotFoundError(name='wandb')", "absent/wandb.py")
    result = box.gpuwatch("sync", PYTHONPATH=str(box.folder / "absent"))
    assert result.returncode == 2 and "is not installed: run `pip install wandb`" in said(result)
    del box.variables["WANDB_API_KEY"]
    view = box.terminal("exp-7", "--wandb")
    view.wait_for("W&B sync off", "W&B has no login: run `wandb login`")
    view.press("q")
    assert view.wait_for_exit() == 0 and not server.runs


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["sync", "--project", "team/vision"], {}, "WANDB_ENTITY sets the team"),
        (["--wandb", "a" * 129], {}, "at most 128 characters"),
        (["--wandb", "--once"], {}, "does not go with --once"),
        (["sync", "absent"], {}, "no run is called 'absent'"),
        (["sync"], {"WANDB_INIT_TIMEOUT": "soon"}, "is not a number of seconds"),
        pytest.param(["sync"], {"WANDB_MODE": "disabled"}, "is disabled", marks=pytest.mark.system),
    ],
)
def test_bad_input_is_refused(box, arguments, variables, message):
    recorded(box, seconds=1)
    result = box.gpuwatch(*arguments, **variables)
    assert result.returncode == 2 and message in said(result)


@pytest.mark.system
def test_a_server_that_is_dead_or_refuses_loses_nothing(box, server):
    recorded(box)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = box.gpuwatch("sync", WANDB_BASE_URL=url, WANDB_INIT_TIMEOUT="2")
    assert result.returncode == 1 and f"W&B at {url}" in said(result)
    server.status = 401
    result = box.gpuwatch("sync")
    assert result.returncode == 2 and "refused the login" in said(result)
    server.failing_path = "/files/"
    for server.status, message in ((503, "keeps failing"), (403, "refused the rows")):
        result = box.gpuwatch("sync", WANDB_FINISH_TIMEOUT="1", WANDB_SILENT="true")
        assert result.returncode == 1 and message in said(result) and not result.stdout
    server.status = 200
    assert sync(box)["rows"] == 21 and sync(box)["rows"] == 0
    assert column(server.only_run().rows, "_step") == list(range(21))


@pytest.mark.system
def test_the_view_sends_a_job_through_an_outage_and_leaves_old_runs_alone(box, server):
    recorded(box)
    view = box.terminal("--wandb", "vision", WANDB_X_FILE_STREAM_RETRY_WAIT_MAX_SECONDS="2")
    view.wait_for("exp-7", "W&B sync waiting")
    job = Job(box, steps=20)
    view.wait_for("W&B sync online", f"{server.url}/team/vision/runs/")
    server.status = 503
    view.wait_for("W&B sync failing", "503")
    job.take(30)
    view.wait_for("step 50")
    server.status = 200
    job.finish()
    view.wait_for("W&B sync done")
    view.press("q")
    assert view.wait_for_exit() == 0 and b"Sent train" in view.output
    assert server.only_run().rows[-1]["gpuwatch/step"] == 50


@pytest.mark.system
def test_plain_sends_to_the_end_and_a_second_upload_is_refused_meanwhile(box, server):
    job = Job(box, steps=20)
    box.wait_for_steps(20)
    plain = box.start(*GPUWATCH, "train", "--plain", "--wandb")
    wait_for(lambda: server.alerts, "the alert for a job that is stuck")
    result = box.gpuwatch("sync")
    assert result.returncode == 1 and "Another gpuwatch is sending" in said(result)
    job.finish()
    assert "Sent train" in plain.communicate()[0] and plain.returncode == 0
    assert server.only_run().fields["project"] == "gpuwatch"
