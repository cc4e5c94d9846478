"""What a card is called, and what tells it from every other."""

import contextlib
from pathlib import Path
from typing import Final, NamedTuple

from gpuwatch.records.structs import clean_text
from gpuwatch.sampling.gpu.amd.files import text_of
from gpuwatch.sampling.host import kernel, processes

# libdrm's tables of names. ROCm's own is the newer.
_NAME_TABLES: Final = ("opt/amdgpu/share/libdrm/amdgpu.ids", "usr/share/libdrm/amdgpu.ids")
_FIRST_INTEGRATED_FORMAT: Final = b"\x02"  # of `gpu_metrics`, in its third byte


class Identity(NamedTuple):
    slot: str  # the PCI address, such as 0000:0c:00.0
    serial: str  # empty where the card has none
    name: str
    is_integrated: bool

    @property
    def address(self) -> str:
        """The PCI address without its function, as torch gives it."""
        return self.slot.partition(".")[0]

    @property
    def uuid(self) -> str:
        """Two nodes may have the same cards in the same slots, so a card with no serial number
        goes by its machine's boot. That is the same in every container."""
        return f"AMD-{self.serial or processes.boot_id()[:8]}-{self.slot}"

    def ids(self) -> set[str]:
        """ROCm makes a device's UUID of the characters of its serial number."""
        digits = self.serial.encode().hex()
        parts = (digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:])
        return {self.address, "-".join(parts)} if self.serial else {self.address}


def identify(root: Path, device: Path) -> Identity | None:
    """Returns None for a device that is not an AMD card, or is only a partition of one."""
    lines = text_of(device / "uevent").splitlines()
    facts = {key: value for key, _, value in (line.partition("=") for line in lines)}
    if facts.get("DRIVER") != "amdgpu" or not (slot := facts.get("PCI_SLOT_NAME")):
        return None
    model = facts.get("PCI_ID", "").partition(":")[2]
    revision = text_of(device / "revision").removeprefix("0x").upper()
    name = text_of(device / "product_name") or _listed_name(root, model, revision) or f"GPU {model}"
    serial = text_of(device / "unique_id").lower()
    return Identity(
        clean_text(slot.lower(), 32),
        clean_text(serial, 32) if serial.strip("0") else "",
        clean_text(f"AMD {name.removeprefix('AMD ')}", 96),
        kernel.head_or_empty(device / "gpu_metrics")[2:3] >= _FIRST_INTEGRATED_FORMAT,
    )


def _listed_name(root: Path, model: str, revision: str) -> str | None:
    for table in _NAME_TABLES:
        with contextlib.suppress(OSError):
            for row in kernel.table(str(root / table)):
                cells = [cell.strip() for cell in row.decode(errors="replace").split(",", 2)]
                if cells[:-1] == [model, revision]:
                    return cells[-1]
    return None
