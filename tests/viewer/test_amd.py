"""AMD's cards, from trees of files: ones made here, and copies from real cards."""

import errno
import json
import os
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pytest

from gpuwatch.sampling.gpu import missing
from gpuwatch.sampling.gpu.amd import card as amd_card
from gpuwatch.sampling.gpu.backend import NoCardsError
from gpuwatch.sampling.gpu.claim import GpuClaim
from gpuwatch.sampling.host import kernel, processes
from gpuwatch_tui.diagnosis.verdict import judge_whole
from gpuwatch_tui.model import machine
from gpuwatch_tui.trackers.rows import Rows
from support.amd import GIB, HWMON, AmdMachine, write
from support.box import GPUWATCH, wait_for
from support.recordings import Recording

RECORDED = Path(__file__).parents[3] / "shared/recordings/amd_sysfs.tar.gz"
FIGURES = {
    "utilization_pct": "utilisation",
    "memory_used_bytes": "memory",
    "memory_total_bytes": "memory",
    "power_w": "power",
    "power_limit_w": "power limit",
    "temperature_c": "temperature",
    "sm_clock_mhz": "clock",
    "sm_clock_max_mhz": "top clock",
    "pcie_link": "PCIe link",
}
HELD = {
    "rx580": (11, 536870912, 4294967296, 41.045, 155, 44, 798, 1366, (3, 16)),
    "r7-240": (None, 495321088, 2147483648, None, None, 52, 400, None, (2, 4)),
    "vega56": (0, 16613376, 8573157376, 8, 260, 38, 26, 1590, (3, 16)),
    "rx6900xt": (3, 668274688, 17163091968, 36, 289, 56, 500, 2660, (4, 16)),
    "rx9070xt": (3, None, None, 55, 120, 42, 167, 1000, (4, 16)),
    "strixpoint": (3, 514580480 + 3946811392, 536870912 + 16441004032, 9.087, None, 38, 848, 2900, None),
}  # fmt: skip
INTEGRATED = {
    "gpu_metrics": "\x08\x01\x03\x00",
    "mem_info_gtt_used": GIB,
    "mem_info_gtt_total": 8 * GIB,
}


@pytest.fixture
def amd(tmp_path):
    return AmdMachine(tmp_path / "machine")


def figures(sample):
    return tuple(getattr(sample, field) for field in FIGURES)


def sample_of(amd, changes=None):
    amd.add_card(0, 0x1B, changes)
    return amd.cards()[0].read(0)


@pytest.mark.skipif(not RECORDED.exists(), reason="the copies from real cards are not here")
@pytest.mark.parametrize("tree", HELD)
def test_a_real_card_shows_what_its_files_hold_and_why_not_the_rest(amd, tree):
    with tarfile.open(RECORDED) as archive:
        for member in archive:
            if member.isfile() and f"{tree}/card" in member.name:
                path = amd.drm / member.name.partition(f"{tree}/")[2]
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())
    [card] = amd.cards()
    sample = card.read(0)
    assert figures(sample) == HELD[tree]
    assert all(
        (getattr(sample, f) is None) == (name in sample.missing) for f, name in FIGURES.items()
    )
    assert sample.memory_shared == (tree == "strixpoint")
    assert machine.troubles(sample) == machine.throttle_reasons(sample) == []


def test_cards_are_listed_by_address_without_connectors_partitions_or_other_makes(amd):
    with pytest.raises(NoCardsError, match="No AMD GPU found"):
        amd.cards()
    amd.add_card(1, 0xC1, {"unique_id": "946d7e1ef9b172dd"})
    amd.add_card(10, 0x1B)
    shutil.copytree(amd.drm / "card1", amd.drm / "card1-DP-1")
    write(amd.drm, {"card0/device/uevent": "DRIVER=ast\nPCI_SLOT_NAME=0000:03:00.0"})
    write(amd.drm, {"card2/device/uevent": "MODALIAS=platform:amdgpu_xcp_0"})
    first, second = (card.read(0) for card in amd.cards())
    assert first.uuid == f"AMD-{processes.boot_id()[:8]}-0000:1b:00.0"
    assert second.uuid == "AMD-946d7e1ef9b172dd-0000:c1:00.0"
    assert figures(first) == (97, 150 * GIB, 192 * GIB, 612, 750, 71, 2050, 2100, (5, 16))
    assert (first.dram_active_pct, first.ecc_errors, machine.is_throttled(first)) == (40, 0, False)


def test_a_name_comes_from_the_card_or_libdrm_or_its_model_number(amd):
    assert sample_of(amd).name == "AMD Instinct MI300X OAM"
    nameless = {"product_name": "", "revision": "0xc1"}
    assert sample_of(amd, nameless).name == "AMD GPU 74A1"
    table = "# ids\n1.0.0\n74A1,\t00,\tAMD Other\n74A1,\tC1,\tAMD Radeon A, B"
    write(amd.root, {"usr/share/libdrm/amdgpu.ids": table})
    assert sample_of(amd, nameless).name == "AMD Radeon A, B"


@pytest.mark.parametrize("held", [None, "", "N/A", "\udcff", "-999999", "65535000" * 3])
def test_a_file_that_is_absent_or_garbled_is_unknown_with_a_reason(amd, held):
    device = amd.add_card(0, 0x1B)
    kept = ("uevent", "temp2_label")
    names = [p.relative_to(device) for p in device.rglob("*") if p.is_file() and p.name not in kept]
    write(device, dict.fromkeys(names, held))
    sample = amd.cards()[0].read(0)
    assert sample.state == "ok" and set(figures(sample)) == {None}
    code = missing.NO_FILE if held is None else missing.UNREADABLE
    assert {sample.missing[name] for name in FIGURES.values()} == {code}
    assert machine.is_throttled(sample) is None and "throttling" in sample.missing


@pytest.mark.parametrize(
    ("number", "state", "reason"),
    [
        (errno.EBUSY, "ok", "the GPU is asleep, or is being reset"),
        (errno.EINVAL, "ok", "not supported by this GPU"),
        (errno.EACCES, "denied", None),
        (errno.ENODEV, "lost", None),
    ],
)
def test_the_drivers_refusals(amd, monkeypatch, number, state, reason):
    def refuse(path):
        raise OSError(number, os.strerror(number))

    amd.add_card(0, 0x1B)
    [card] = amd.cards()
    monkeypatch.setattr(kernel, "head", refuse)
    sample = card.read(0)
    assert (sample.state, sample.power_w) == (state, None)
    assert reason is None or missing.reason(sample.missing["power"]) == reason


def test_a_card_sleeps_undisturbed_wakes_counts_errors_and_is_lost(amd, monkeypatch):
    monkeypatch.setattr(amd_card, "SLOW_PERIOD_S", 0)
    device = amd.add_card(0, 0x1B, {"power/runtime_status": "suspended"})
    [card] = amd.cards()
    asleep = card.read(0)
    assert (asleep.power_w, asleep.memory_used_bytes) == (None, 150 * GIB)
    assert missing.reason(asleep.missing["utilisation"]) == "the GPU is asleep"
    write(device, {"power/runtime_status": "active", "ras/umc_err_count": "ue: 2\nce: 9"})
    awake = card.read(0)
    assert (awake.power_w, machine.faults(awake)) == (612, []) and "power" not in awake.missing
    write(device, {"ras/umc_err_count": "ue: 3\nce: 9"})
    later = card.read(0)
    assert machine.faults(later) == ["1 ECC"]
    assert later.energy_j > awake.energy_j and later.energy_estimated
    shutil.rmtree(device)
    assert card.read(0).state == "lost"


def test_processes_are_those_with_memory_or_a_queue_on_any_partition(amd):
    amd.add_card(0, 0x1B, gpu_ids=[501, 502])
    amd.add_card(1, 0x3D, gpu_ids=[600])
    amd.add_card(2, 0x5F, gpu_ids=[])  # A container is not shown this one's node.
    amd.add_process(41, {"vram_501": GIB, "vram_502": 2 * GIB, "vram_600": 0})
    amd.add_process(42, {"vram_501": 0, "vram_600": 0, "queues/0/gpuid": 600})
    samples = [card.read(0) for card in amd.cards()]
    listed = [[(p.pid, p.memory_bytes) for p in sample.processes] for sample in samples]
    assert listed == [[(41, 3 * GIB)], [(42, None)], []]
    assert ["processes" in sample.missing for sample in samples] == [False, False, True]


def test_in_a_container_a_pid_is_believed_only_of_a_process_that_uses_rocm(amd, monkeypatch):
    monkeypatch.setattr(processes, "has_the_hosts_pids", lambda: False)
    amd.add_card(0, 0x1B)
    [card] = amd.cards()
    assert not card.is_local_pid(os.getpid())
    with open(amd.root / "dev/kfd"):
        assert card.is_local_pid(os.getpid())


def test_only_a_card_that_the_job_could_train_on_is_called_unused(amd):
    idle = {"gpu_busy_percent": 0}
    amd.add_card(0, 1, idle)
    amd.add_card(1, 2)
    amd.add_card(2, 3, idle | INTEGRATED)
    amd.add_card(3, 4, idle, gpu_ids=[])
    assert [card.is_idle() for card in amd.cards()] == [True, False, False, False]


@pytest.mark.parametrize(
    "properties",
    [
        {"uuid": "other", "pci_domain_id": 0, "pci_bus_id": 0x3D, "pci_device_id": 0},
        {"uuid": "39343664-3765-3165-6639-623137326464"},
    ],
    ids=["by address", "by serial number, with an older torch"],
)
def test_a_job_is_matched_to_its_card(amd, properties):
    amd.add_card(0, 0x1B)
    amd.add_card(1, 0x3D, {"unique_id": "946d7e1ef9b172dd"})
    claim = GpuClaim(is_alone=lambda: True)
    claim.note_device(SimpleNamespace(**properties))
    assert [claim.accepts(card) for card in amd.cards()] == [False, True]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"temp3_input": 93_000}, "1,000 of 2,100 MHz: too hot"),
        ({"power1_input": 298_000_000, "power1_cap": 300_000_000}, "300 W to 750 W with amd-smi"),
        ({"power1_input": 750_000_000}, None),  # It was built to work at its highest limit.
        ({}, None),
    ],
)
def test_a_low_clock_is_blamed_on_the_limit_that_the_card_stands_at(amd, changes, words):
    files = {f"{HWMON}/{name}": value for name, value in (changes | {"freq1_input": 10**9}).items()}
    recording = Recording()
    recording.gpus = [sample_of(amd, files)]
    findings = judge_whole(recording.train(200, forward=40, backward=60).finish().run).findings
    said = [f"{f.summary} {f.advice}" for f in findings if f.kind == "gpu_throttled"]
    assert words in said[0] if words else said == []


def test_a_clock_above_the_cards_table_has_no_limit_shown(amd):
    sample = sample_of(amd, {f"{HWMON}/freq1_input": 2_400_000_000})
    assert (sample.sm_clock_mhz, sample.sm_clock_max_mhz) == (2400, None)


def test_beside_nvidias_cards_it_is_in_the_view_the_report_the_rows_and_doctor(box, amd, driver):
    driver(GPUS=1)
    amd.add_card(0, 0x1B, {"mem_busy_percent": None})
    amd.show_to(box)
    holds = f"import gpuwatch; gpuwatch.watch(); held = open('{amd.root}/dev/kfd')"
    job = box.start_python(f"{holds}; import time\nwhile True: gpuwatch.step(); time.sleep(0.1)")
    amd.add_process(job.pid, {"vram_27": 9 * GIB})
    box.wait_for_steps(1)
    [gpu] = wait_for(lambda: box.report()["gpus"])
    assert (gpu["index"], gpu["name"], gpu["power_w"]) == (1, "AMD Instinct MI300X OAM", 612)
    assert gpu["processes"] == [{"pid": job.pid, "memory_bytes": 9 * GIB}]

    terminal = box.terminal(size=(130, 40))
    terminal.wait_for("Stand-in GPU", "Instinct MI300X", "150/192 GiB", "612 W", "71°C")
    terminal.press("2j")
    terminal.wait_for("612/750 W", "2,050/2,100 MHz", "DRAM: the driver has no file for it")

    [folder] = box.runs.iterdir()
    wait_for(lambda: any(r.get("gpuwatch/gpu/1/power_w") == 612 for _, r in Rows(folder).read()))
    checks = "from gpuwatch_tui.sources import checks; import json; print(json.dumps(list(checks._drivers())))"
    found = [detail for _, _, detail, _ in json.loads(box.python(checks).stdout)]
    assert found == ["1 GPU: Stand-in GPU", "1 GPU: AMD Instinct MI300X OAM"]
    exporter = box.start(*GPUWATCH, "exporter", "--port", "0")
    url, direct = exporter.stdout.readline().split()[-1], build_opener(ProxyHandler({}))
    wanted = [
        f'gpu_power_watts{{UUID="{gpu["uuid"]}",gpu="1"}} 612',
        f'run_gpu_info{{UUID="{gpu["uuid"]}"',
    ]
    wait_for(lambda: all(each in direct.open(url).read().decode() for each in wanted), "metrics")
