import json
import os
import random
import subprocess

import pytest

from gpuwatch.records import profiles, structs
from gpuwatch_tui.cli import main
from support.box import GPUWATCH
from support.simulated import PHASES_MS, Simulated, noisy

GIB = 1 << 30
DLRM_MS = (1320, 1073, 351, 156)


class Bench:
    """Saves simulated runs, and compares them in this process."""

    def __init__(self, runs, capsys):
        self.runs, self.count, self._capsys = runs, 0, capsys

    def add(self, name, *arguments, **settings):
        self.count += 1
        return Simulated(*arguments, name=name, number=self.count, **settings).save(self.runs)

    def compare(self, *words, code=0):
        assert main(["compare", *words]) == code
        printed, self.errors = self._capsys.readouterr()
        return printed

    def json(self, *words):
        return json.loads(self.compare(*words, "--json"))

    def text(self, *words):
        printed = self.compare(*words)
        assert max(map(len, printed.splitlines())) <= 80
        return " ".join(printed.split())


@pytest.fixture
def bench(box, capsys, monkeypatch):
    monkeypatch.setenv("GPUWATCH_DIR", str(box.runs))
    return Bench(box.runs, capsys)


def ran(*words, commit="a" * 40, torch="2.5", **variables):
    command = ["python", "train.py", *words]
    return [structs.Environment(command, "/code", commit, {"torch": torch}, variables)]


def differences(found):
    return {(each["kind"], each["name"]): each["values"] for each in found["differences"]}


def test_a_change_that_helped(bench):
    for _ in range(3):
        bench.add("old", ranks=[PHASES_MS | {"data": 60}], records=ran("--workers", "2", "--lr=1"))
        after = ran("--lr", "1", "--workers=8", commit="b" * 40, torch="2.6", OMP_NUM_THREADS="1")
        bench.add("new", records=after)
    found = bench.json("old@all", "--vs", "new@3")
    assert (found["schema"], found["verdict"], found["interval_assumed"]) == (1, "faster", False)
    assert found["throughput_ratio"] == pytest.approx(1.5)
    assert 1.45 < found["throughput_interval"][0] < 1.5 < found["throughput_interval"][1] < 1.55
    assert found["phases"][0] == pytest.approx({"name": "data", "before_s": 0.06, "after_s": 0.01})
    assert [run["side"] for run in found["runs"]] == ["before"] * 3 + ["after"] * 3
    assert {key: values[2:4] for key, values in differences(found).items()} == {
        ("command", "--workers"): ["2", "8"],
        ("code", "commit"): ["a" * 40, "b" * 40],
        ("versions", "torch"): ["2.5", "2.6"],
        ("environment", "OMP_NUM_THREADS"): [None, "1"],
    }
    text = bench.text("old@all", "--vs", "new@all")
    assert "Faster: 1.50× the throughput" in text
    assert "gain is in data: from 60 ms to 10 ms a step" in text


def test_samples_are_compared_when_batch_sizes_differ(bench):
    bench.add("small", batch=64)
    bench.add("large", [4] * 100, batch=1024)
    found = bench.json("small", "--vs", "large")
    assert (found["verdict"], found["time_per"]) == ("faster", "sample")
    assert found["throughput_ratio"] == pytest.approx(4)
    assert differences(found) == {("work", "batch size"): ["64", "1024"]}
    assert "batch size, from 64 to 1024" in bench.text("small", "--vs", "large")


def test_uncounted_steps_of_unequal_size_get_no_verdict(bench):
    bench.add("small", batch=None, records=ran("--batch-size", "64"))
    bench.add("large", [4] * 100, batch=None, records=ran("--batch-size", "1024"))
    bench.add("slow", [4] * 100, batch=None, records=ran("--batch-size", "64"))
    found = bench.json("small", "--vs", "large")
    assert (found["verdict"], found["throughput_ratio"]) == ("unclear", None)
    bench.compare("small", "--vs", "large", "--fail-if-slower", "5", code=2)
    found = bench.json("small", "--vs", "slow")
    assert (found["verdict"], found["throughput_of"]) == ("slower", "steps")


def test_longer_samples_are_pointed_out(bench):
    bench.add("short", tokens=1000)
    bench.add("long", [2] * 100, tokens=6000)
    assert "In tokens a second it is 3.0×" in bench.text("short", "--vs", "long")


def test_operator_families_that_moved(bench):
    def profiled(convolution_ms):
        spent = {"convolution": convolution_ms, "copies": 10}
        families = [profiles.Family(name, ms * 5_000_000, 0) for name, ms in spent.items()]
        summary = profiles.TraceSummary(0, 5, 10**9, None, None, None, False, [], families, None)
        return [profiles.Capture(0, 1, "done", 5, 10, summary=summary)]

    bench.add("old", records=profiled(70))
    bench.add("new", records=profiled(30))
    bench.add("bare")
    moved = bench.json("old", "--vs", "new")["families"][0]
    assert moved == pytest.approx({"name": "convolution", "before_s": 0.07, "after_s": 0.03})
    assert "convolution 70 ms 30 ms -40 ms -57%" in bench.text("old", "--vs", "new")
    assert bench.json("old", "--vs", "bare")["families"] == []


@pytest.mark.parametrize(
    ("slower_by", "limit", "code", "said"),
    [
        (2, "10", 1, "fell by 50.0%"),
        (2, "60%", 0, "cannot rule out"),
        (1.08, "5", 0, "cannot rule out"),
        (0.5, "0", 0, ""),
    ],
)
def test_the_gate_with_one_run_a_side(bench, slower_by, limit, code, said):
    bench.add("old")
    bench.add("new", [slower_by] * 100)
    printed = bench.compare("old", "--vs", "new", "--fail-if-slower", limit, "--json", code=code)
    assert json.loads(printed)["throughput_ratio"] == pytest.approx(1 / slower_by)
    assert said in bench.errors
    assert bool(said) == bool(bench.errors)


def test_a_closed_pipe_does_not_open_the_gate(bench, box):
    bench.add("old")
    bench.add("new", [2] * 100)
    reading, writing = os.pipe()
    os.close(reading)
    command = [*GPUWATCH, "compare", "old", "--vs", "new", "--fail-if-slower", "5"]
    assert subprocess.run(command, stdout=writing, env=box.environment()).returncode == 1
    os.close(writing)


def test_thin_evidence_asks_for_repeats(bench):
    bench.add("old")
    bench.add("new", [1.08] * 100)
    bench.add("brief", [3, 3])
    found = bench.json("old", "--vs", "new")
    assert (found["verdict"], found["repeats_needed"]) == ("unclear", 3)
    assert "About 3 runs a side" in bench.text("old", "--vs", "new")
    assert "one run cannot show" in bench.text("old")
    assert "Let it train for longer" in bench.text("old", "--vs", "brief")


@pytest.mark.parametrize(
    ("ranks", "phase", "rank"),
    [
        (lambda ms: [PHASES_MS | {"data": ms}], "data", None),
        (lambda ms: [PHASES_MS | {"communication": ms}] * 4, "communication", None),
        (lambda ms: [PHASES_MS | {"communication": ms}, PHASES_MS | {"data": 10 + ms}], "data", 1),
        (lambda ms: [PHASES_MS | {"data": 10 + ms}, PHASES_MS | {"backward": 50 + ms}], "data", 0),
        (
            lambda ms: (
                [PHASES_MS | {"communication": ms}] * 2 + [PHASES_MS | {"backward": 50 + ms}]
            ),
            "backward",
            2,
        ),
    ],
)
def test_the_dlrm_pattern_is_unsteady_in_the_phase_that_carries_it(bench, ranks, phase, rank):
    chance = random.Random(0)
    for step_ms in DLRM_MS:
        bench.add("dlrm", noisy(chance, between=0, steps=100), ranks(step_ms - 100))
    found = bench.json("dlrm@all")
    spread = found["spread"]
    assert (spread["verdict"], spread["phase"], spread["rank"]) == ("unsteady", phase, rank)
    assert spread["between_runs_pct"] > 10 * spread["within_runs_pct"]
    assert (found["verdict"], found["throughput_ratio"]) == ("unclear", None)
    text = bench.text("dlrm@all")
    assert "Unsteady" in text
    assert f"is in {phase}" + ("" if rank is None else f" on rank {rank}") in text


def test_a_steady_baseline(bench):
    for factor in (0.99, 1, 1.01):
        bench.add("base", [factor] * 100, records=ran(SLURM_JOB_ID=str(factor)))
    found = bench.json("base@all")
    assert (found["verdict"], found["spread"]["verdict"]) == ("same", "steady")
    assert found["differences"] == []
    assert "steady enough to tune against" in bench.text("base@all")


def test_the_table_for_a_fair_benchmark(bench):
    def readings(rank, t_ns):
        used = (80.0, 41 * GIB, 80 * GIB)
        yield structs.GpuSample(t_ns, rank, f"GPU-{rank}", "H", "ok", *used, energy_j=t_ns * 320e-9)
        yield structs.JobSample(t_ns, 16, 2.5, 4 * GIB, 2, GIB)
        if rank == 0:
            yield structs.HostSample(t_ns, 64, 20.0, 92 * GIB, 512 * GIB, 0.0, 1.2e9)

    bench.add("one", readings=readings, records=ran("--note", "a b"))
    bench.add("four", ranks=[PHASES_MS | {"communication": 25}] * 4, readings=readings)
    bench.add("bare")
    found = bench.json("one", "four", "bare")
    one, four, bare = found["runs"]
    expected = {
        "samples_per_s": 1024,
        "scaling_efficiency_pct": 80,
        "cores_busy": 10,
        "host_cores_busy": 20,
        "memory_bytes": 20 * GIB,
        "net_bytes_per_s": 1.2e9,
        "gpu_utilization_pct": 80,
        "gpu_memory_used_bytes": 41 * GIB,
        "energy_per_sample_j": 1.25,
    }
    assert {key: four[key] for key in expected} == pytest.approx(expected)
    assert [bare[key] for key in list(expected)[2:]] == [None] * 7
    assert one["command"] == ["python", "train.py", "--note", "a b"]
    assert found["spread"] is None
    assert "python train.py --note 'a b'" in bench.text("one", "four", "bare")
    row = "| 2 | four | 1,024 | 4 | 80% | 10.0 | 20 GiB | 1.2 GB/s | 80% | 41 GiB | 1.25 |"
    assert row in bench.compare("one", "four", "--markdown")


def test_a_restarted_run_is_measured_from_its_last_restart(bench):
    Simulated([2] * 100, [PHASES_MS] * 4).save(bench.runs)
    Simulated([9] * 8 + [1] * 92, [PHASES_MS] * 2, attempt=1).save(bench.runs)
    found = bench.json("job")
    assert (found["runs"][0]["world_size"], found["runs"][0]["samples_per_s"]) == (
        2,
        pytest.approx(640),
    )
    assert "Run 1 is measured from its last restart on" in found["notes"]


def test_a_missing_node_is_no_slowdown(bench):
    bench.add("whole", ranks=[PHASES_MS] * 2)
    (bench.runs / bench.add("part", ranks=[PHASES_MS] * 2) / "rank-1.journal").unlink()
    assert bench.json("whole", "--vs", "part")["throughput_ratio"] == pytest.approx(1)
    assert "~640" in bench.text("whole", "--vs", "part")


def test_a_name_means_its_newest_run_and_says_so(bench):
    ids = [bench.add("exp") for _ in range(3)]
    odd = bench.add("exp@1")
    for wanted, meant in {"exp": ids[2:], "exp@2": ids[1:], "exp@all": ids, "exp@1": [odd]}.items():
        found = bench.json(wanted)
        assert [run["id"] for run in found["runs"]] == meant
        assert any("exp@all" in note for note in found["notes"]) == (wanted == "exp")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["exp", "--vs", "exp"], "given twice"),
        (["exp@2"], "has only 1 run"),
        (["nothing@all"], "no run is called 'nothing'"),
        (["exp", "--vs", ""], "is empty"),
        (["exp", "--fail-if-slower", "5"], "needs two sides"),
        (["exp", "--vs", "instant"], "no timed step"),
        (["instant", "--html", "/no/such/folder/page.html"], "No such file"),  # before the read
    ],
)
def test_bad_input(bench, words, cause):
    bench.add("exp")
    bench.add("instant", [0])
    assert bench.compare(*words, code=2) == ""
    assert cause in bench.errors
    assert bench.errors.count("\n") == 1


@pytest.mark.system
def test_real_runs_of_the_demo_name_the_batch_size(box):
    for size, seconds in (("64", "3"), ("1024", "8")):
        flags = ["--fixed", "--batch-size", size, "--seconds", seconds]
        assert box.gpuwatch("demo", "slow-data", *flags).returncode == 0
    large, small = (run["id"] for run in box.json("runs")["runs"])
    found = box.json("compare", small, "--vs", large)
    assert found["differences"][0] == {
        "kind": "work",
        "name": "batch size",
        "values": ["64", "1024"],
    }
    before, after = (run["samples_per_s"] for run in found["runs"])
    assert found["throughput_ratio"] == pytest.approx(after / before)
