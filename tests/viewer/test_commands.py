import json
import sys
import time
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from gpuwatch.records import frames
from gpuwatch.records.phases import PHASES
from gpuwatch_demo import SCENARIOS
from gpuwatch_tui.cli import main
from gpuwatch_tui.diagnosis.verdict import judge_now
from gpuwatch_tui.model.machine import Machine
from gpuwatch_tui.model.updates import Liveness, RankNews
from gpuwatch_tui.outputs import snapshot
from support.box import GPUWATCH
from support.inside import run_commands_inside
from support.recordings import Recording

PROJECT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def inside(box, capfd, monkeypatch):
    run_commands_inside(box, capfd, monkeypatch)


@pytest.fixture
def recorded(box):
    for name, run_id, age_days in (("old", "aa11", 40), ("exp", "ab22", 2), ("exp", "cc33", 1)):
        recording = Recording(name, run_id, time.time() - age_days * 86_400)
        recording.gpus = [recording.gpu(3, power_w=300.0, temperature_c=61)]
        recording.wait(500)
        recording.train(10, data=11).finish().save(box.runs)
    return box


def test_the_report_has_the_promised_keys_and_exact_figures(recorded):
    report = recorded.report()
    assert report["schema"] == 1
    assert report["run"] == {"id": "cc33", "name": "exp", "state": "finished", "error": None}
    assert (report["wall_s"], report["steps"], report["samples"]) == (10.5, 500, 4000)
    assert (report["tokens"], report["samples_per_s"], report["profiles"]) == (None, 400, [])
    assert report["step_s"] == pytest.approx(
        dict.fromkeys(["mean", "p50", "p95", "p99", "max"], 0.02), 1e-3
    )
    spent = {"startup": 0.5, "data": 5.5, "forward": 1.5, "backward": 2.5, "optimizer": 0.5}
    assert report["time_s"] == dict.fromkeys(PHASES, 0) | spent
    (rank,) = report["ranks"]
    assert (rank["rank"], rank["host"], rank["steps"], rank["time_s"]) == (
        0,
        "node-1",
        500,
        report["time_s"],
    )
    assert report["gpus"] == [
        {
            "index": 3,
            "uuid": "GPU-3",
            "name": "Test GPU",
            "state": "ok",
            "utilization_pct": 95,
            "memory_used_bytes": 60 << 30,
            "memory_total_bytes": 80 << 30,
            "power_w": 300,
            "nvlink_bytes_per_s": None,
            "temperature_c": 61,
            "processes": [],
        }
    ]
    (finding,) = report["findings"]
    assert (finding["kind"], finding["phase"], finding["lost_s"]) == ("input_bound", "data", 5.5)
    # Fetching ahead hides the work behind the loading. With no loading at all, only the work is left.
    assert (finding["speedup"], finding["speedup_ceiling"]) == pytest.approx((10 / 5.5, 10 / 4.5))
    assert {"summary", "advice", "rank", "file", "line"} < set(finding)


def test_text_fits_80_columns_and_holds_no_escape(box):
    recording = Recording("\x1b[31m" + "long " * 40)
    recording.gpus = [recording.gpu(0, xids=[79, 48, 63, 94], ecc_errors=12, power_w=1000.0)]
    recording.train(10, lambda _: recording.pause("x" * 40, 5)).finish(
        "failed", "\x1b[2J" + "e" * 300
    )
    recording.save(box.runs)
    for arguments in (["report"], ["runs"], ["--once", "0123"]):
        text = box.gpuwatch(*arguments).stdout
        assert "long" in text and "\x1b" not in text
        assert max(map(len, text.splitlines())) <= 80


def test_a_run_is_found_by_name_id_prefix_or_folder(recorded, tmp_path):
    moved = (recorded.runs / "aa11").rename(tmp_path / "copied from a node")
    wanted = {"exp": "cc33", "ab": "ab22", str(moved): "aa11", moved.name: "aa11"}
    wanted[str(moved / "rank-0.journal")] = "aa11"
    assert {text: recorded.report(text)["run"]["id"] for text in wanted} == wanted


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["report", "a"], "the start of 2 runs' ids"),
        (["report", "nothing"], "no run is called 'nothing'"),
        (["nothing"], "no run is called 'nothing'"),
        (["stacks"], "exp is finished"),
        (["runs", "--prune", "-1"], "not a number of days"),
        (["--json"], "goes with --once"),
        (["--on-alert", "true"], "goes with --plain"),
        (["demo", "nothing"], "Try: slow-data"),
        (["report", "--js"], "--js. See `gpuwatch report --help`."),
        (["reprot"], "Did you mean `gpuwatch report`?"),
        (["help", "runs"], "Did you mean `gpuwatch runs --help`?"),
        (["--json", "report"], "Did you mean `gpuwatch report --json`?"),
        (["train.py", "--lr", "1"], "Did you mean `gpuwatch run -- python train.py --lr 1`?"),
    ],
)
def test_bad_usage_names_its_cause(recorded, capfd, monkeypatch, arguments, words):
    monkeypatch.setenv("GPUWATCH_DIR", str(recorded.runs))
    assert main(arguments) == 2
    printed, said = capfd.readouterr()
    assert (printed, said.count("\n"), words in said) == ("", 1, True), said


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        (
            "report --json >/dev/full",
            2,
            "gpuwatch: cannot write to stdout: No space left on device\n",
        ),
        ("runs >&-", 0, ""),
        ("report nothing --json 2>&-", 2, ""),
    ],
)
def test_streams_that_are_full_or_closed(recorded, line, code, said):
    result = recorded.run("sh", "-c", f'exec "$@" {line}', "sh", *GPUWATCH)
    assert (result.returncode, result.stdout, result.stderr) == (code, "", said)


@pytest.mark.parametrize("command", ["report", "--plain"])
def test_an_empty_journal_is_named(box, command):
    box.write("", name="copy/rank-0.journal")
    result = box.gpuwatch(command, "copy")
    assert (result.returncode, "empty or damaged" in result.stderr) == (2, True)


def test_the_demos_are_listed_in_80_columns(box):
    lines = box.gpuwatch("demo", "--list").stdout.splitlines()
    assert [line.split()[0] for line in lines[:-2]] == list(SCENARIOS)
    assert max(map(len, lines)) <= 80


def test_no_runs(box):
    assert box.json("runs") == {"schema": 1, "runs": []}
    assert "gpuwatch.watch()" in box.gpuwatch("report").stderr


def test_runs_are_listed_newest_first_and_pruned_only_when_asked(recorded):
    (recorded.runs / "notes.txt").write_text("the user's own")
    (recorded.runs / "empty").mkdir()
    (recorded.runs / "empty/rank-0.journal").touch()
    assert [run["id"] for run in recorded.json("runs")["runs"]] == ["cc33", "ab22", "aa11"]
    assert [run["id"] for run in recorded.json("runs", "--prune", "30")["runs"]] == ["cc33", "ab22"]
    assert {path.name for path in recorded.runs.iterdir()} == {"cc33", "ab22", "notes.txt", "empty"}


def test_pruning_spares_a_running_job(box):
    box.start_python("import gpuwatch; gpuwatch.watch(); gpuwatch.step(); input()")
    box.wait_for_steps(1)
    assert [run["state"] for run in box.json("runs", "--prune", "0")["runs"]] == ["running"]


def test_damage_is_counted_and_totals_survive_it(recorded):
    journal = recorded.runs / "cc33/rank-0.journal"
    data = bytearray(journal.read_bytes())
    data[len(data) // 2] ^= 0xFF
    journal.write_bytes(data)
    report = recorded.report()
    assert (report["steps"], report["notes"]) == (500, ["1 damaged part of the recording skipped"])


def test_a_pipe_gets_plain_lines(recorded):
    result = recorded.gpuwatch("exp")
    assert result.returncode == 0 and "\x1b" not in result.stdout
    assert "exp   finished 10s   step 500   400 samples/s" in result.stdout


def test_plain_lines_go_on_past_a_run_that_cannot_be_read(box):
    viewer = box.start(*GPUWATCH, "--plain", "--interval", "0.5")
    assert "no job" in viewer.stdout.readline()
    journal = (
        Recording("newer", started_unix_s=time.time()).train(1).save(box.runs) / "rank-0.journal"
    )
    next(line for line in viewer.stdout if "newer" in line)
    with journal.open("ab") as file, mock.patch.object(frames, "FORMAT", 99):
        file.write(frames.encode(frames.Frame(99, 99, [])))
    Recording("sound", "ab12", time.time()).train(1).finish().save(box.runs)
    assert any("sound   finished" in line for line in viewer.stdout)


def test_a_job_that_has_gone_silent_has_no_pace():
    run, machine = Recording().train(5, data=11).run, Machine("here", "")

    def printed():
        judged = [(run, judge_now(run))]
        (found,) = snapshot.as_object(machine, judged)["runs"]
        return found["samples_per_s"], "samples/s" in snapshot.one_line(machine, *judged[0])

    assert printed() == (400, True)
    run.apply(RankNews(0, Liveness("stopped", 40.0)))
    assert printed() == (None, False)


def test_a_report_of_one_rank_of_several_says_which(box):
    Recording(rank=2, size=4).train(5).finish().save(box.runs)
    assert "Rank 2 CPU 1.00 cores" in box.gpuwatch("report").stdout


@pytest.mark.parametrize("command", ["report", "compare exp", "export --output steps.csv"])
def test_progress_shows_on_a_terminal_only_and_is_wiped(recorded, monkeypatch, command):
    monkeypatch.setattr("gpuwatch_tui.outputs.progress._PERIOD_S", 0)
    assert "%" not in recorded.gpuwatch(*command.split()).stderr
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    *_, last, blank, _ = recorded.gpuwatch(*command.split()).stderr.split("\r")
    assert last.endswith(": 100%") and blank == " " * len(last)


@pytest.mark.system
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_demo_trains_in_its_fixed_form(box, scenario):
    report = box.train(f"""
        import importlib
        sys.argv += ["--fixed", "--batch-size", "16", "--seconds", "0.3"]
        if __name__ == "__main__":
            importlib.import_module("gpuwatch_demo.{scenario.replace("-", "_")}").main()
    """)
    assert report["run"]["state"] == "finished"
    assert report["samples"] == 16 * report["steps"] > 0


def test_the_wheel_holds_only_our_packages_and_its_viewer_needs_no_torch(recorded, tmp_path):
    built = recorded.run(
        sys.executable, "-m", "build", "-nw", "-o", str(tmp_path / "dist"), str(PROJECT)
    )
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next((tmp_path / "dist").iterdir())) as wheel:
        wheel.extractall(tmp_path / "site")
        names = wheel.namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {
        "gpuwatch",
        "gpuwatch_tui",
        "gpuwatch_demo",
        "gpuwatch_run.pth",
    }
    assert "gpuwatch/bootstrap/sitecustomize.py" in names
    script = """
        import sys
        sys.modules["torch"] = None
        import gpuwatch_tui.cli, gpuwatch_tui.view.app
        assert "/site/" in gpuwatch_tui.cli.__file__
        sys.exit(gpuwatch_tui.cli.main(sys.argv[1:]))
    """
    site = str(tmp_path / "site")
    assert (
        json.loads(recorded.python(script, "report", "--json", PYTHONPATH=site).stdout)["steps"]
        == 500
    )
    assert "needs PyTorch" in recorded.python(script, "demo", PYTHONPATH=site).stderr
