from collections import Counter
from collections.abc import Callable

from gpuwatch.records.structs import GpuSample
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding, costliest
from gpuwatch_tui.diagnosis.rule import Case, Loss, rule
from gpuwatch_tui.model.machine import (
    POWER_CAP,
    clock_faults,
    is_amd,
    power_headroom,
    throttle_reasons,
)
from gpuwatch_tui.model.series import mean_over_time

# A healthy card under full load sits at its power cap, somewhat under its top clock.
_USUAL_CLOCK_AT_POWER_CAP = 0.65


@rule("gpu_throttled", loss=Loss.ELSEWHERE)
def check(case: Case) -> Finding | None:
    """Finds the costliest cause of a low clock. Each has its own advice, so is counted apart."""
    return costliest(
        _finding(case, samples, loss)
        for samples in case.window.gpus.values()
        if any(sample.clock_reasons for sample in samples)
        for loss in (_lost_to_a_fault, _lost_to_the_power_cap)
    )


def _finding(
    case: Case, samples: list[GpuSample], loss: Callable[[GpuSample], float]
) -> Finding | None:
    lost_s = (mean_over_time(samples, loss) or 0.0) * case.window.seconds
    if not case.matters(lost_s):
        return None
    slowed = [sample for sample in samples if loss(sample)]
    last = slowed[-1]
    assumption = "The gain assumes that kernels speed up in proportion to the clock"
    if faults := Counter(fault for sample in slowed for fault in clock_faults(sample)):
        reason = faults.most_common(1)[0][0]
        advice = "Have its cooling and power supply checked, or move the job to another GPU."
    else:
        reason = POWER_CAP
        limits = f"{last.power_limit_w:,.0f} W to {last.power_limit_max_w:,.0f} W"
        command = "amd-smi set --power-cap" if is_amd(last) else "nvidia-smi -pl"
        advice = f"Raise its power limit from {limits} with {command}, as root."
        assumption += ", and the clock at best in proportion to the power limit"
    clock = f"{last.sm_clock_mhz:,} of {last.sm_clock_max_mhz:,} MHz"
    heat, power = units.with_unit(last.temperature_c, "°C"), units.with_unit(last.power_w, " W")
    summary = f"GPU {last.index} is slowed to {clock}: {reason}"
    slow = f"It was slowed in {len(slowed)} of {len(samples)} readings, last at {heat} and {power}."
    return Finding(summary, advice, lost_s, evidence=[slow, f"{assumption}."], estimated=True)


def _lost_to_a_fault(sample: GpuSample) -> float:
    return _busy(sample) * (1 - _speed(sample)) if clock_faults(sample) else 0.0


def _lost_to_the_power_cap(sample: GpuSample) -> float:
    if throttle_reasons(sample) != [POWER_CAP] or _speed(sample) >= _USUAL_CLOCK_AT_POWER_CAP:
        return 0.0
    return _busy(sample) * (1 - max(_speed(sample), 1 / (power_headroom(sample) or 1)))


def _speed(sample: GpuSample) -> float:
    """Returns the clock as a share of the top clock."""
    if not sample.sm_clock_mhz or not sample.sm_clock_max_mhz:
        return 1.0
    return min(1.0, sample.sm_clock_mhz / sample.sm_clock_max_mhz)


def _busy(sample: GpuSample) -> float:
    """Returns the share of the time in which the GPU worked. A MIG slice has no utilisation, and is
    busy at least as long as its multiprocessors."""
    return (sample.utilization_pct or sample.sm_active_pct or 0) / 100
