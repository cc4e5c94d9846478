"""The CPU and memory limits that a container or a scheduler has put on this process."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpuwatch.sampling.host import kernel
from gpuwatch.sampling.host.rates import optional

_UNLIMITED_V1 = 1 << 60


class CpuUse(NamedTuple):
    cores: float
    used_s: float | None
    periods: int | None
    throttled_periods: int | None


class CgroupReader:
    """Reads either version of the hierarchy. A limit on an ancestor binds too, and Slurm puts it
    there, so each figure comes from the folder with the tightest limit."""

    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        folders = _controller_folders(proc)
        unified = folders.get("", [])
        memory = folders.get("memory", unified)
        self._cpu = _tightest(folders.get("cpu", unified), _cpu_limit)
        self._memory = _tightest(memory, _memory_limit)
        self._v1_accounts = folders.get("cpuacct", [])
        oom_files = [f / name for f in memory for name in ("memory.events", "memory.oom_control")]
        self.oom_file = next((file for file in oom_files if oom_kills(file) is not None), None)

    def cpu(self) -> CpuUse | None:
        if self._cpu is None or (cores := _cpu_limit(self._cpu)) is None:
            return None
        stat = _read(self._cpu, "cpu.stat")
        used_us = kernel.counter(stat, b"usage_usec")
        used_s = None if used_us is None else used_us / 1e6
        for folder in self._v1_accounts:
            if len(folder.parts) == len(self._cpu.parts):
                used_ns = _number(folder, "cpuacct.usage")
                used_s = None if used_ns is None else used_ns / 1e9
        periods = kernel.counter(stat, b"nr_periods")
        return CpuUse(cores, used_s, periods, kernel.counter(stat, b"nr_throttled"))

    def memory(self) -> tuple[int, int] | None:
        """Returns used and allowed bytes. Page cache that the kernel can drop is not counted."""
        folder = self._memory
        if folder is None or (limit := _memory_limit(folder)) is None:
            return None
        used = _number(folder, "memory.current") or _number(folder, "memory.usage_in_bytes")
        if used is None:
            return None
        stat = _read(folder, "memory.stat")
        cache = sum(
            kernel.counter(stat, b"total_" + name) or kernel.counter(stat, name) or 0
            for name in (b"inactive_file", b"active_file")
        )
        return max(0, used - cache), limit


def most_tasks(proc: Path = Path("/proc/self")) -> int | None:
    """Returns how many threads and processes the job may have in all."""
    folders = _controller_folders(proc)
    limits = [_number(folder, "pids.max") for folder in folders.get("pids", folders.get("", []))]
    limits.append(_number(Path("/proc/sys/kernel"), "pid_max"))
    return min(filter(None, limits), default=None)


def oom_kills(file: Path) -> int | None:
    return kernel.counter(kernel.head_or_empty(file), b"oom_kill")


def _controller_folders(proc: Path) -> dict[str, list[Path]]:
    """Returns this process's folder and its ancestors, by controller. "" is version 2."""
    paths = {}
    for line in _lines(proc / "cgroup"):
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))
    folders = {}
    for line in _lines(proc / "mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        if not filesystem.startswith("cgroup"):
            continue
        root, point = mount.split()[3:5]
        names = [""] if filesystem.startswith("cgroup2") else filesystem.split()[-1].split(",")
        for name in paths.keys() & names:
            inside = paths[name].relative_to(root) if paths[name].is_relative_to(root) else Path()
            folders[name] = [point / part for part in (inside, *inside.parents)]
    return folders


def _tightest(folders: list[Path], limit_of: Callable[[Path], float | None]) -> Path | None:
    limited = [(limit, folder) for folder in folders if (limit := limit_of(folder)) is not None]
    return min(limited)[1] if limited else None


def _cpu_limit(folder: Path) -> float | None:
    words = _read(folder, "cpu.max").split() or [
        _read(folder, f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
        return int(words[0]) / int(words[1])
    return None


def _memory_limit(folder: Path) -> int | None:
    limit = _number(folder, "memory.max") or _number(folder, "memory.limit_in_bytes")
    return limit if limit and limit < _UNLIMITED_V1 else None


def _lines(file: Path) -> list[str]:
    return optional(lambda: file.read_text(errors="replace").splitlines()) or []


def _read(folder: Path, name: str) -> bytes:
    return kernel.head_or_empty(f"{folder}/{name}")


def _number(folder: Path, name: str) -> int | None:
    text = _read(folder, name).strip()
    return int(text) if text.isdigit() else None
