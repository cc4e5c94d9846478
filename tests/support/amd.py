"""Makes the files that the kernel shows for AMD's cards, with invented readings."""

import os

from gpuwatch.sampling.gpu.amd.driver import AmdBackend
from gpuwatch.sampling.gpu.backend import CardOptions

GIB = 1 << 30
HWMON = "hwmon/hwmon3"
# As on an MI300: no edge temperature, and the power of the instant.
INSTINCT = {
    "product_name": "AMD Instinct MI300X OAM",
    "gpu_busy_percent": 97,
    "mem_busy_percent": 40,
    "mem_info_vram_used": 150 * GIB,
    "mem_info_vram_total": 192 * GIB,
    "pp_dpm_sclk": "0: 500Mhz\n1: 2100Mhz *",
    "current_link_speed": "32.0 GT/s PCIe",
    "current_link_width": 16,
    "ras/umc_err_count": "ue: 0\nce: 7",
    "power/runtime_status": "active",
    f"{HWMON}/power1_input": 612_000_000,
    f"{HWMON}/power1_cap": 750_000_000,
    f"{HWMON}/power1_cap_max": 750_000_000,
    f"{HWMON}/freq1_input": 2_050_000_000,
    f"{HWMON}/temp2_label": "junction",
    f"{HWMON}/temp2_input": 71_000,
    f"{HWMON}/temp2_crit": 100_000,
    f"{HWMON}/temp3_label": "mem",
    f"{HWMON}/temp3_input": 60_000,
    f"{HWMON}/temp3_crit": 94_000,
}
_LISTING = """
from pathlib import Path
from gpuwatch.sampling.gpu import BACKENDS, AmdBackend
BACKENDS[1] = AmdBackend(Path({!r}))
"""


def write(folder, files):
    """Replaces each file in one go, since a job may be reading it. None removes it."""
    for name, value in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if value is None:
            path.unlink(missing_ok=True)
        else:
            path.with_suffix(".new").write_bytes(os.fsencode(f"{value}\n"))
            path.with_suffix(".new").rename(path)


class AmdMachine:
    def __init__(self, root):
        self.root = root
        self.drm = root / "sys/class/drm"
        self.kfd = root / "sys/class/kfd/kfd"

    def add_card(self, number, bus, changes=None, gpu_ids=None):
        """Returns its folder. KFD knows it by its bus, or each of its partitions by `gpu_ids`."""
        device = self.drm / f"card{number}/device"
        uevent = f"DRIVER=amdgpu\nPCI_ID=1002:74A1\nPCI_SLOT_NAME=0000:{bus:02x}:00.0"
        write(device, {"uevent": uevent} | INSTINCT | (changes or {}))
        write(self.root, {"dev/kfd": ""})
        for partition, gpu_id in enumerate([bus] if gpu_ids is None else gpu_ids):
            properties = f"simd_count 152\nlocation_id {bus << 8 | partition}\ndomain 0"
            write(
                self.kfd / f"topology/nodes/{gpu_id}", {"properties": properties, "gpu_id": gpu_id}
            )
        return device

    def add_process(self, pid, files):
        write(self.kfd / f"proc/{pid}", files)

    def cards(self):
        return AmdBackend(self.root).cards(CardOptions(counters=True, job_ids=None))

    def show_to(self, box):
        box.write(_LISTING.format(str(self.root)), "site/sitecustomize.py")
        box.variables["PYTHONPATH"] = f"{box.folder / 'site'}:{box.environment()['PYTHONPATH']}"
