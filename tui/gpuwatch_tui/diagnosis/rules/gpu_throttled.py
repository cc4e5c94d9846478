from collections import Counter

from gpuwatch.records.structs import GpuSample
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Case, Finding
from gpuwatch_tui.model.machine import throttle_reasons
from gpuwatch_tui.model.series import mean_over_time

# A healthy card under full load sits at its power cap, somewhat under its top clock.
_USUAL_CLOCK_AT_POWER_CAP = 0.65


def check(case: Case) -> Finding | None:
    losses = {i: mean_over_time(samples, _loss) or 0.0 for i, samples in case.window.gpus.items()}
    index = max(losses, key=losses.__getitem__, default=None)
    if index is None or not case.matters(lost_s := losses[index] * case.window.seconds):
        return None
    slowed = [sample for sample in case.window.gpus[index] if _loss(sample)]
    reason = Counter(r for sample in slowed for r in throttle_reasons(sample)).most_common(1)[0][0]
    last = slowed[-1]
    clock = f"{last.sm_clock_mhz:,} of {last.sm_clock_max_mhz:,} MHz"
    heat, power = units.with_unit(last.temperature_c, "°C"), units.with_unit(last.power_w, " W")
    return case.finding(
        "gpu_throttled",
        f"GPU {index} is slowed to {clock}: {reason}",
        f"Raise its power limit of {units.with_unit(last.power_limit_w, ' W')} with nvidia-smi -pl."
        if reason == "power cap"
        else "Have its cooling and power supply checked, or move the job to another GPU.",
        lost_s=lost_s,
        evidence=[
            f"It was slowed in {len(slowed)} of {len(case.window.gpus[index])} readings, last at "
            f"{heat} and {power}.",
            "The loss assumes that kernels speed up in step with the clock.",
        ],
        estimated=True,
    )


def _loss(sample: GpuSample) -> float:
    if not sample.clock_reasons or not sample.sm_clock_mhz or not sample.sm_clock_max_mhz:
        return 0.0
    speed = sample.sm_clock_mhz / sample.sm_clock_max_mhz
    if speed >= 1 or not throttle_reasons(sample, faults_only=speed >= _USUAL_CLOCK_AT_POWER_CAP):
        return 0.0
    return (1 - speed) * (sample.utilization_pct or 0) / 100
