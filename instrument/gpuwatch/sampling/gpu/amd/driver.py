"""The backend for AMD's cards."""

import os
import re
from pathlib import Path

from gpuwatch.sampling.gpu.amd.card import AmdCard
from gpuwatch.sampling.gpu.amd.files import names_in
from gpuwatch.sampling.gpu.amd.identity import identify
from gpuwatch.sampling.gpu.backend import Backend, CardOptions, NoCardsError


class AmdBackend(Backend):
    name = "the AMD backend"
    maker = "AMD"
    no_cards_advice = "AMD's figures need the amdgpu driver, and its files in /sys/class/drm."
    memory_errors_advice = f"{Backend.memory_errors_advice} See amd-smi metric --ecc."

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def cards(self, options: CardOptions) -> list[AmdCard]:
        drm = self._root / "sys/class/drm"
        devices = [
            drm / name / "device" for name in names_in(drm) if re.fullmatch(r"card\d+", name)
        ]
        found = [(who, device) for device in devices if (who := identify(self._root, device))]
        if not found and self.is_driver_loaded():
            raise NoCardsError(
                "The AMD driver is loaded, but /sys/class/drm shows none of its GPUs"
            )
        if not found:
            raise NoCardsError("No AMD GPU found")
        # By PCI address, since the kernel's numbers can change from boot to boot.
        return [AmdCard(self._root, device, identity) for identity, device in sorted(found)]

    def is_driver_loaded(self) -> bool:
        return os.path.exists(self._root / "dev/kfd")
