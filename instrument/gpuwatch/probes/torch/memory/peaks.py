"""Works out the peak of each phase from readings of a GPU's allocator, which keeps only one."""

from gpuwatch.probes.torch.memory.allocator import Allocated


class Peaks:
    def __init__(self) -> None:
        self.latest = Allocated()
        self.by_phase: dict[str, int] = {}
        self.highest_bytes = 0
        self.highest_phase: str | None = None

    def add(self, now: Allocated, ended_phase: str | None) -> None:
        """If the allocator's peak has moved since the last reading, that phase holds it."""
        before, self.latest = self.latest, now
        has_moved = now.peak_bytes != before.peak_bytes  # It falls if the script resets it.
        if ended_phase is not None:
            reached = now.peak_bytes if has_moved else max(before.now_bytes, now.now_bytes)
            self.by_phase[ended_phase] = max(self.by_phase.get(ended_phase, 0), reached)
        if now.peak_bytes > self.highest_bytes:
            self.highest_bytes, self.highest_phase = now.peak_bytes, ended_phase
