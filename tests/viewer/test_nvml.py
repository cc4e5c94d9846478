"""The faults that users of GPU monitors report, through the real pynvml and the NVML stand-in."""

import os
import sys
from collections import Counter

import psutil
import pytest

from gpuwatch.sampling.gpu.nvidia.nvml import bare_uuid, is_local_pid
from gpuwatch.sampling.host import processes
from gpuwatch_tui.model.machine import memory_bytes
from gpuwatch_tui.sources.journal.catalog import Catalog
from support.box import is_gone, wait_for

MIB = 1 << 20
LOWERED = {"POWER_LIMIT_W": 300, "POWER_LIMIT_MAX_W": 700}
# Its slow readings come at every sample. `{}` is the UUID that CUDA would give, or nothing.
JOB = """
import gpuwatch.sampling.gpu.nvidia.card
gpuwatch.sampling.gpu.nvidia.card.SLOW_PERIOD_S = 0
gpuwatch.watch(); gpuwatch.step()
from support.watched import session
import time
while session().claim is None: time.sleep(0.01)
session().claim.ids = set("{}".split())
input()
"""
CARD, SECOND_SLICE = (f"000{s}fa4e-0000-4000-8000-000000000000" for s in (0, 2))
METRICS = """
from gpuwatch_tui.outputs import prometheus
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.diagnosis.verdict import judge_now
from gpuwatch_tui.sources.live.local import LocalSampler
from gpuwatch.records import paths
machine, catalog = LocalSampler().snapshot(), Catalog(paths.runs_folder())
samples = list(prometheus.of_machine(machine))
if catalog.entries():
    run = catalog.open(None)
    samples += prometheus.of_run(run, judge_now(run), machine)
for sample in samples: print(sample.name, sample.value)
"""
READINGS = (
    "utilization_pct",
    "memory_used_bytes",
    "memory_total_bytes",
    "power_w",
    "temperature_c",
)


def healthy(index):
    values = (
        11 * (index + 1),
        4096 * (index + 1) * MIB,
        81920 * MIB,
        100 + 25 * index,
        40 + 3 * index,
    )
    return dict(zip(READINGS, values, strict=True)) | {"state": "ok"}


def readings(gpu):
    return {key: gpu[key] for key in (*READINGS, "state")}


def test_memory_leaves_out_the_drivers_reserve_and_order_is_nvmls(box, driver):
    driver(GPUS=3)
    snapshot = box.json("--once")
    assert [readings(gpu) for gpu in snapshot["gpus"]] == [healthy(index) for index in range(3)]
    assert [gpu["uuid"][:8] for gpu in snapshot["gpus"]] == ["GPU-0000", "GPU-0100", "GPU-0200"]
    assert snapshot["gpu_error"] is None


@pytest.mark.parametrize(
    ("setting", "state"),
    [
        ({"FAIL": "*@1=GPU_IS_LOST"}, "lost"),
        ({"FAIL": "*@1=UNKNOWN"}, "lost"),
        ({"FAIL": "*HandleByIndex@1=NO_PERMISSION"}, "denied"),
        ({"DELAY_MS": "*@1=hang"}, "unresponsive"),
    ],
)
def test_one_bad_gpu_leaves_the_others_right(box, driver, setting, state):
    driver(GPUS=3, **setting)
    first, bad, last = map(readings, box.json("--once")["gpus"])
    assert (first, last) == (healthy(0), healthy(2))
    assert bad == dict.fromkeys(READINGS) | {"state": state}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"INIT_ERROR": 18}, "versions differ: reboot"),
        ({"INIT_ERROR": 9}, "not loaded"),
        ({"INIT_ERROR": 12}, "No NVIDIA driver"),
        ({"GPUS": 0}, "no GPU"),
        pytest.param({"DELAY_MS": "hang"}, "not answering", marks=pytest.mark.system),
    ],
)
def test_a_driver_that_does_not_start_is_named_and_the_host_remains(box, driver, setting, words):
    driver(**setting)
    snapshot = box.json("--once")
    assert snapshot["gpus"] == [] and words in snapshot["gpu_error"]
    assert snapshot["host"]["memory_total_bytes"] > 0


def test_under_mig_utilisation_is_unknown_and_slices_are_shown(box, driver):
    driver(MIG="2,0", PROCS=f"0.1:{os.getpid()}:700")
    gpu = box.json("--once")["gpus"][0]
    assert gpu["utilization_pct"] is None
    assert gpu["processes"] == [{"pid": os.getpid(), "memory_bytes": 700 * MIB}]
    terminal = box.terminal()
    terminal.wait_for("MIG, 2 slices")
    terminal.press("2")
    terminal.wait_for(
        "slice 1g.10gb   memory 2.0/10 GiB   SM 8%", "utilisation, NVLink: not supported"
    )


def test_slices_are_read_where_their_parent_is_off_limits(box, driver):
    driver(MIG=2, PROCS=f"0.0:{os.getpid()}", FAIL="*UtilizationRates=4,*PowerUsage=4")
    terminal = box.terminal()
    terminal.press("2")
    terminal.wait_for("memory 1.0/10 GiB", "no permission")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"PROCS": "0:7:-1"}, [(7, None)]),
        (
            {"PROCS": "0:7:1,0:8:2,0:9:3", "WIDE_PROC_ROWS": 1},
            [(7, MIB), (8, 2 * MIB), (9, 3 * MIB)],
        ),
        ({"PROCS": "0:7:1", "FAIL": "*Processes_v3=FUNCTION_NOT_FOUND"}, [(7, MIB)]),
        ({"PROCS": "0:7:1", "GRAPHICS_PROCS": "0:7:1,0:8:2"}, [(7, MIB), (8, 2 * MIB)]),
    ],
    ids=["no memory figure", "wide rows", "old driver", "in two lists"],
)
def test_process_lists(box, driver, setting, expected):
    driver(**setting)
    listed = box.json("--once")["gpus"][0]["processes"]
    assert [(process["pid"], process["memory_bytes"]) for process in listed] == expected


def test_processes_that_cannot_be_read_keep_their_rows(box, driver):
    zombie = box.start("true")
    wait_for(lambda: is_gone(zombie.pid))
    other = box.start(sys.executable, "-c", "input()", "--token", "hunter22", "\x1b[2J")
    driver(PROCS=f"0:3999999,0:{zombie.pid},1:{other.pid}")
    text = box.gpuwatch("--once").stdout
    assert "not visible here" in text and "not yet reaped" in text
    terminal = box.terminal(size=(200, 30))
    terminal.wait_for(psutil.Process().username()[:9], "input() --token *** ?[2J")


def test_in_a_container_a_pid_is_trusted_only_if_it_has_the_driver_open(monkeypatch):
    monkeypatch.setattr(processes, "_pid_namespace", lambda: "pid:[1]")
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/nvidiactl")
    assert not is_local_pid(os.getppid())
    monkeypatch.setattr(os, "readlink", lambda path: "/dev/nvidia0")
    assert is_local_pid(os.getpid())


def test_a_name_that_is_not_utf8_costs_only_the_name(box, driver):
    driver(NAME="\udcff\udcfe,")
    first, second = box.json("--once")["gpus"]
    assert (first["name"], second["name"], readings(first)) == (None, "Stand-in GPU", healthy(0))


def test_older_calls_stand_in_for_those_that_an_old_driver_lacks(box, driver):
    driver(FAIL="*TemperatureV=13,*MemoryInfo_v2=13,*EventReasons=13")
    gpu = box.json("--once")["gpus"][0]
    assert readings(gpu) == healthy(0) | {"memory_used_bytes": (4096 + 512) * MIB}


def test_only_an_integrated_chip_shows_system_memory(box, driver):
    driver(NAME="NVIDIA GB10,NVIDIA A100", FAIL="nvmlDeviceGetMemoryInfo=3")
    shared, discrete = box.json("--once")["gpus"]
    assert shared["memory_total_bytes"] == psutil.virtual_memory().total
    assert discrete["memory_total_bytes"] is discrete["memory_used_bytes"] is None
    assert box.gpuwatch("--once").stdout.count("shared memory") == 1


def test_a_chip_that_supports_almost_nothing_shows_dashes_and_says_why_once(box, driver):
    driver(GPUS=1, FAIL="nvmlInit*=0,*Count=0,*HandleByIndex=0,*UUID=0,*Name=0,*=NOT_SUPPORTED")
    assert readings(box.json("--once")["gpus"][0]) == dict.fromkeys(READINGS) | {"state": "ok"}
    terminal = box.terminal(size=(250, 24))
    terminal.press("2")
    text = terminal.wait_for(
        "utilisation –", "power –", "temp –", "Xid –", "not supported by this GPU"
    )
    assert text.count("not supported by this GPU") == 1


def test_with_no_energy_counter_power_is_integrated_and_marked(box, driver):
    driver(FAIL="*Energy*@0=3", POWER_W=3600)
    terminal = box.terminal(size=(120, 40))
    terminal.press("2")
    terminal.wait_for("energy ~")
    wait_for(lambda: "energy ~0.0 Wh" not in terminal.read())
    terminal.press("j")
    assert "energy ~" not in terminal.wait_for("GPU-0100")


def test_the_gpus_page_shows_links_activity_throttling_and_errors(box, driver):
    driver(NVLINKS=4, PCIE_WIDTH=8, REASONS="0x44", SM_MHZ=900, ECC=2, XID=79, UTIL=50, **LOWERED)
    terminal = box.terminal(size=(120, 40))
    terminal.press("2")
    terminal.wait_for(
        "SM 40%   tensor 20%   DRAM 15%",
        "clock 900/1,980 MHz",
        "throttled power cap, too hot",
        "ECC errors 2, none new",
        "Xid 79",
        "gen 5 ×8 of gen 5 ×16, 105 MB/s out, 210 MB/s in",
        "NVLink 1.0 GB/s out, 2.1 GB/s in",
    )


def test_counters_can_be_switched_off_for_dcgm(box, driver):
    driver(LOG=box.folder / "calls")
    box.gpuwatch("--once", GPUWATCH_GPM="0")
    assert "Gpm" not in (box.folder / "calls").read_text()


def test_the_driver_is_started_once_and_costly_calls_are_rare(box, driver):
    log = box.folder / "calls"
    log.touch()
    driver(GPUS=1, LOG=log)
    box.start(sys.executable, "-m", "gpuwatch_tui", "--plain")
    wait_for(lambda: log.read_text().count("UtilizationRates") >= 6)
    calls = Counter(line.split()[2] for line in log.read_text().splitlines())
    assert calls["nvmlInitWithFlags"] == 1 and calls["nvmlDeviceGetPcieThroughput"] == 0
    assert calls["nvmlDeviceGetComputeRunningProcesses_v3"] < calls["nvmlDeviceGetUtilizationRates"]
    for absent in ("MigMode", "FieldValues", "GraphicsRunningProcesses_v3"):
        assert calls[f"nvmlDeviceGet{absent}"] < calls["nvmlDeviceGetComputeRunningProcesses_v3"]


def test_a_gpu_that_hangs_in_mid_run_says_so_and_q_still_works(box, driver):
    driver(GPUS=2)
    terminal = box.terminal()
    terminal.wait_for("11%", "22%")
    driver(GPUS=2, DELAY_MS="*@0=hang", UTIL="11,77")
    assert "11%" not in terminal.wait_for("unresponsive: the driver is not answering", "77%")
    terminal.press("q")
    assert terminal.wait_for_exit() == 0


@pytest.mark.system
def test_q_works_while_the_driver_hangs_at_start(box, driver):
    driver(DELAY_MS="hang")
    terminal = box.terminal()
    terminal.wait_for("NVIDIA driver")
    terminal.press("q")
    assert terminal.wait_for_exit() == 0


@pytest.mark.parametrize("place", ["1", "1.1"], ids=["card", "MIG slice"])
def test_a_job_records_its_own_gpu_whatever_the_visible_devices_say(box, driver, place):
    driver(GPUS=3)
    script = "import gpuwatch; gpuwatch.watch(); gpuwatch.step(); input()"
    job = box.start_python(script, CUDA_VISIBLE_DEVICES="MIG-0102fa4e,0")
    driver(GPUS=3, PROCS=f"{place}:{job.pid},0:3999999", MIG=",2" if "." in place else 0)
    box.wait_for_steps(1)
    assert [gpu["index"] for gpu in wait_for(lambda: box.report()["gpus"])] == [1]
    terminal = box.terminal(size=(120, 30))
    terminal.press("2")
    terminal.wait_for("● train")


def test_uuids_compare_as_cuda_spells_them():
    assert bare_uuid("GPU-00AB-1") == bare_uuid("MIG-00ab-1") == "00ab-1"


def metrics(box):
    result = box.python(METRICS)
    assert result.returncode == 0, result.stderr
    return dict(line.split() for line in result.stdout.splitlines())


def recorded_gpu(box, condition=lambda sample: True):
    """Waits until the job's latest sample of GPU 0 meets the condition."""

    def latest():
        series = Catalog(box.runs).open(None).lead.gpus.get(0)
        return series and condition(series.latest) and series.latest

    box.wait_for_steps(1)
    return wait_for(latest, "a sample")


@pytest.mark.parametrize(
    ("setting", "words", "metric"),
    [
        ({"POWER_LIMIT_W": 70}, "no, at its highest power limit", "False"),
        (LOWERED, "power cap", "True"),
        (LOWERED | {"CHASSIS_LIMIT_W": 250}, "no, at its highest power limit", "False"),
        (LOWERED | {"FAIL": "*Constraints=3"}, "–, at a limit that may be its highest", "None"),
        ({"REASONS": "0x24"}, "too hot", "True"),
    ],
)
def test_the_view_the_snapshot_and_prometheus_agree_on_throttling(
    box, driver, setting, words, metric
):
    driver(**{"GPUS": 1, "REASONS": "0x4", "SM_MHZ": 900} | setting)
    assert metrics(box)["gpu_throttled"] == metric
    text = box.gpuwatch("--once").stdout
    assert ("too hot" in text) == (words == "too hot") and "power cap" not in text
    terminal = box.terminal(size=(120, 40))
    terminal.press("2")
    terminal.wait_for(f"throttled {words}")


def test_old_ecc_errors_and_clean_up_mark_no_gpu(box, driver):
    driver(GPUS=1, ECC=2, XID=45)
    text = box.gpuwatch("--once").stdout
    assert "ECC" not in text and "Xid" not in text
    assert "▲" not in box.terminal().wait_for("11%")


def test_a_job_counts_the_ecc_errors_that_come_while_it_runs(box, driver):
    driver(ECC=2)
    box.start_python(JOB.format(CARD))
    assert recorded_gpu(box).new_ecc_errors == 0
    report = box.report()
    assert (
        report["findings"] == [] and "had 2 uncorrected memory errors before" in report["notes"][0]
    )
    for count, new in ((5, 3), (1, 4)):  # a count that falls has been reset
        driver(ECC=count)
        assert recorded_gpu(box, lambda s, n=count: s.ecc_errors == n).new_ecc_errors == new
    assert "has had 4 uncorrected" in box.wait_for_finding("gpu_fault")["summary"]


def test_a_view_that_opens_after_the_errors_came_still_marks_the_gpu(box, driver):
    driver(ECC=0)
    box.start_python(JOB.format(CARD))
    recorded_gpu(box)
    driver(ECC="2,0")
    recorded_gpu(box, lambda sample: sample.ecc_errors)
    box.terminal(size=(100, 30)).wait_for("▲ 2 ECC", "has had 2 uncorrected memory errors")


@pytest.mark.parametrize(
    ("events", "kept"),
    [
        ([79, *[45] * 40, 31], [79, 45, 31]),
        ([79, *[13] * 20, 45, 43], [79, *[13] * 6, 43]),
    ],
)
def test_a_burst_of_later_xids_does_not_evict_the_fault(box, driver, events, kept):
    driver(XID="+".join(map(str, events)))
    box.start_python(JOB.format(CARD))
    assert recorded_gpu(box).xids == kept


@pytest.mark.system
@pytest.mark.parametrize("clue", ["UUID", "pid", "variable"])
def test_a_mig_job_is_measured_against_its_slice(box, driver, clue):
    settings = {"MIG": 3, "BUSY_SLICE": 1, "UTIL": 90, "XID": 31, "XID_SLICE": 0}
    driver(**settings)
    visible = f"MIG-{SECOND_SLICE}" if clue == "variable" else "0"
    script = JOB.format(SECOND_SLICE if clue == "UUID" else CARD)
    job = box.start_python(script, CUDA_VISIBLE_DEVICES=visible)
    pid = job.pid if clue == "pid" else 3999998  # as a container sees it
    driver(**settings | {"PROCS": f"0.0:3999999,0.1:{pid}:700"})
    sample = recorded_gpu(box, lambda sample: sample.sm_active_pct and sample.processes)
    assert (sample.sm_active_pct, sample.tensor_active_pct, sample.power_w) == (72, 36, 100)
    [gpu] = box.report()["gpus"]
    assert (gpu["uuid"], gpu["name"]) == (f"MIG-{SECOND_SLICE}", "Stand-in GPU MIG 1g.10gb")
    assert (gpu["memory_used_bytes"], gpu["memory_total_bytes"]) == (2000 * MIB, 10240 * MIB)
    assert gpu["processes"] == [{"pid": pid, "memory_bytes": 700 * MIB}]
    assert sample.xids == []  # it was a neighbour's
    assert metrics(box)["run_gpu_info"] == "1"
    assert "3 slices" not in box.terminal(size=(100, 30)).wait_for("2.0/10 GiB", "8.0/80 GiB")
    driver(**settings | {"XID": 43, "XID_SLICE": 1})
    assert recorded_gpu(box, lambda sample: sample.xids).xids == [43]


@pytest.mark.parametrize(("slices", "total_bytes"), [(1, 10240 * MIB), (2, None)])
def test_a_slice_with_no_clue_is_the_only_one_or_unknown(box, driver, slices, total_bytes):
    driver(MIG=slices)
    box.start_python(JOB.format(CARD))
    assert recorded_gpu(box).memory_total_bytes == total_bytes


def test_slices_of_one_instance_share_its_memory_and_have_no_activity_of_their_own(box, driver):
    driver(GPUS=1, MIG=3, SHARED_SLICES=2)
    box.start_python(JOB.format(CARD))  # with no clue to its slice, it records them all
    assert memory_bytes(recorded_gpu(box)) == (4000 * MIB, 2 * 10240 * MIB)
    terminal = box.terminal(size=(120, 40))
    terminal.press("2")
    terminal.wait_for(
        "1c.2g.10gb   memory 1.0/10 GiB   SM –", "1g.10gb   memory 2.9/10 GiB   SM 8%"
    )
