"""The processes that compute on a card, as KFD lists them. That is the part of the driver that ROCm
uses. It knows a card by ids of its own, one for each partition."""

import os
from pathlib import Path

from gpuwatch.records.structs import GpuProcess
from gpuwatch.sampling.gpu.amd.files import names_in, text_of
from gpuwatch.sampling.host import kernel, processes


class Compute:
    def __init__(self, root: Path, address: str) -> None:
        self._folder = root / "sys/class/kfd/kfd"
        self._control_file = root / "dev/kfd"
        self._ids = self._ids_at(address)

    @property
    def is_listed(self) -> bool:
        """Whether KFD shows the card. It hides one that this container or job may not use."""
        return bool(self._ids)

    def is_usable(self) -> bool:
        return self.is_listed and os.access(self._control_file, os.R_OK | os.W_OK)

    def is_local_pid(self, pid: int) -> bool:
        """KFD always gives the host's pids. In a container, the same number may be a stranger's."""
        return processes.has_the_hosts_pids() or (
            str(self._control_file) in processes.open_files(pid)
        )

    def processes(self) -> list[GpuProcess]:
        pids = sorted(int(name) for name in names_in(self._folder / "proc") if name.isdecimal())
        return [process for pid in pids if (process := self._process(pid))]

    def _process(self, pid: int) -> GpuProcess | None:
        """A process has files for every card that it can see. It uses those that hold its memory
        or one of its queues."""
        folder = self._folder / "proc" / str(pid)
        sizes = [text_of(folder / f"vram_{each}") for each in self._ids]
        if held_bytes := sum(int(size) for size in sizes if size.isdecimal()):
            return GpuProcess(pid, held_bytes)
        queues = (folder / "queues" / name for name in names_in(folder / "queues"))
        if any(text_of(queue / "gpuid") in self._ids for queue in queues):
            return GpuProcess(pid, None)  # On an integrated chip, its memory is the system's.
        return None

    def _ids_at(self, address: str) -> set[str]:
        nodes, ids = self._folder / "topology/nodes", set()
        for name in names_in(nodes):
            properties = kernel.head_or_empty(nodes / name / "properties")
            domain = kernel.counter(properties, b"domain") or 0
            location = kernel.counter(properties, b"location_id") or 0
            # The last three bits are the PCI function, in whose place a partition has its number.
            if f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 0x1F:02x}" == address:
                ids.add(text_of(nodes / name / "gpu_id"))
        return ids - {"", "0"}  # A CPU's node has the id 0.
