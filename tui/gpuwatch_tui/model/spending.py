"""What a run has used of its GPUs: their energy, and their time."""

from itertools import pairwise
from typing import NamedTuple

from gpuwatch.records.structs import GpuSample
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.run import Run


class Spending(NamedTuple):
    energy_j: float | None = None
    energy_estimated: bool = False  # A card has no counter, so its power was added up.
    gpu_hours: float | None = None


def spending(run: Run) -> Spending:
    """Counts each GPU once, from the run's start. With a rank unseen, both figures are unknown."""
    gpus: dict[object, tuple[Process, list[GpuSample]]] = {}
    for process in run.processes.values():
        for index, series in process.gpus.items():
            if series.latest is not None and process.start is not None:
                key = series.latest.uuid or (process.start.host, index)
                gpus.setdefault(key, (process, series.items))
    if not gpus or len(run.ranks) < run.world_size or run.cut_short:
        return Spending()
    energies = [_energy_j(samples) for _, samples in gpus.values()]
    return Spending(
        None if None in energies else sum(filter(None, energies), 0.0),
        any(samples[-1].energy_estimated for _, samples in gpus.values()),
        sum(process.t_ns for process, _ in gpus.values()) / 3.6e12,
    )


def _energy_j(samples: list[GpuSample]) -> float | None:
    readings = [sample.energy_j for sample in samples if sample.energy_j is not None]
    if not readings or samples[-1].card_uuid is not None:  # A MIG slice has only its card's.
        return None
    # The count begins again with each restart.
    return readings[-1] + sum(earlier for earlier, later in pairwise(readings) if later < earlier)
