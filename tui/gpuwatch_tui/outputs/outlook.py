"""The time left, the rate of arithmetic and what the GPUs have used, as words and as JSON."""

from collections.abc import Iterator
from typing import Any, Final

from gpuwatch.records.structs import GpuSample
from gpuwatch_tui import units
from gpuwatch_tui.model.flops import Flops, flops
from gpuwatch_tui.model.goal import Headway, headway
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.spending import spending
from gpuwatch_tui.outputs.documents.blocks import KeyFigure, Remark

# A briefer epoch is over before its time left can be read.
_SHORTEST_EPOCH_S: Final = 3


def as_object(run: Run) -> dict[str, Any]:
    rate, size = flops(run), run.lead.model_size
    return {
        "estimated_epoch_left_s": headway(run).epoch_left_s,
        "model": {
            "parameters": size and size.parameters,
            "trainable_parameters": size and size.trainable_parameters,
        },
        "flops_per_step": rate and rate.per_step,
        "flops_per_s": rate and rate.per_s,
        "flops_utilization_pct": rate and rate.utilization and 100 * rate.utilization,
        "flops_precision": rate and rate.precision,
        "flops_uncounted": rate and rate.uncounted,
        **spending(run)._asdict(),
    }


def nvlink_bytes_per_s(sample: GpuSample) -> float | None:
    """Returns the traffic out and in together."""
    return None if sample.nvlink_bytes_per_s is None else sum(sample.nvlink_bytes_per_s)


def time_left(ahead: Headway) -> KeyFigure | None:
    if ahead.left_s is not None:
        return KeyFigure(f"~{units.elapsed(ahead.left_s)}", "left")
    if ahead.epoch_left_s is not None and ahead.epoch_s >= _SHORTEST_EPOCH_S:
        return KeyFigure(f"~{units.elapsed(ahead.epoch_left_s)}", "left in this epoch")
    return None


def flops_rate(rate: Flops) -> KeyFigure:
    return _operations(rate, rate.per_s, "FLOP/s")


def _operations(rate: Flops, count: float, unit: str) -> KeyFigure:
    value, _, prefix = units.metric(count).partition(" ")
    return KeyFigure(f"{'≥' if rate.uncounted else ''}{value}", prefix + unit)


def utilization(rate: Flops) -> KeyFigure | None:
    if rate.utilization is None:
        return None
    share = f"{rate.utilization:.1%}" if rate.utilization < 0.0995 else f"{rate.utilization:.0%}"
    return KeyFigure(f"{'≥' if rate.uncounted else ''}{share}", name="MFU")


def key_figures(run: Run) -> dict[str, list[KeyFigure]]:
    """Returns the rows that a report has below its speed. An unknown one is left out."""
    rows: dict[str, list[KeyFigure | None]] = {}
    if (rate := flops(run)) is not None:
        per_step = _operations(rate, rate.per_step, "FLOP a step")
        rows["Work"] = [flops_rate(rate), utilization(rate), per_step]
    ahead, used = headway(run), spending(run)
    if left := time_left(ahead):
        total = KeyFigure(f"{ahead.total_steps:,}", "steps in all") if ahead.total_steps else None
        rows["Ahead"] = [left, total]
    if used.gpu_hours is not None:
        energy = _energy(used.energy_j, used.energy_estimated)
        rows["Used"] = [KeyFigure(units.number(used.gpu_hours), "GPU-hours"), energy]
    return {label: list(filter(None, figures)) for label, figures in rows.items()}


def _energy(energy_j: float | None, is_estimate: bool) -> KeyFigure | None:
    if energy_j is None:
        return None
    value, _, prefix = units.metric(energy_j / 3600).partition(" ")
    return KeyFigure(f"{'~' if is_estimate else ''}{value}", f"{prefix}Wh")


def remarks(run: Run) -> Iterator[Remark]:
    """Says what those figures mean."""
    if (rate := flops(run)) is not None:
        yield Remark(" ".join(_convention(rate)))
    if (ahead := headway(run)).left_s is not None and ahead.source:
        yield Remark(f"The total of steps is worked out from the script's {ahead.source}.")


def _convention(rate: Flops) -> Iterator[str]:
    yield (
        "FLOPs are the model's products, convolutions and unmasked attention, forward and "
        f"backward, mainly in {rate.precision}."
    )
    if rate.utilization is not None:
        yield "MFU is against the dense 16-bit peak."
    elif rate.cards:
        yield f"There is no MFU, since the peak of {' or '.join(rate.cards)} is not known."
    if rate.uncounted:
        yield f"They are a lower bound, and leave out {', '.join(rate.uncounted)}."
