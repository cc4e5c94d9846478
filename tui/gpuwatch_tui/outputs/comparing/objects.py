"""A comparison as JSON. The keys are a public contract: add, but never rename or remove."""

import math
from collections.abc import Sequence

from gpuwatch_tui.comparison.measured_run import MeasuredRun
from gpuwatch_tui.comparison.result import Comparison
from gpuwatch_tui.outputs.objects import Object, picked


def as_object(comparison: Comparison, notes: Sequence[str]) -> Object:
    change, steadiness = comparison.change, comparison.steadiness
    judged = change or steadiness
    return {
        "verdict": comparison.verdict,
        "throughput_ratio": change and change.ratio,
        "throughput_interval": change and change.interval,
        "interval_assumed": change and change.assumed,
        "throughput_of": comparison.unit,
        "repeats_needed": judged and judged.repeats,
        "spread": _spread(comparison),
        "time_per": comparison.per[:-1],
        "phases": [part._asdict() for part in comparison.phases],
        "families": [part._asdict() for part in comparison.families],
        "differences": [found._asdict() for found in comparison.differences],
        "runs": [_run(comparison, run, side) for side, run in comparison.sided_runs],
        "notes": list(notes),
    }


def _spread(comparison: Comparison) -> Object | None:
    if (steadiness := comparison.steadiness) is None:
        return None
    return {
        "verdict": steadiness.verdict,
        "between_runs_pct": _percent(steadiness.between),
        "within_runs_pct": _percent(comparison.within),
        **picked(comparison.spread_source, "phase", "rank"),
    }


def _run(comparison: Comparison, run: MeasuredRun, side: str) -> Object:
    used = run.used
    return {
        **picked(run, "id", "name", "state"),
        "side": side or None,
        "command": run.command,
        "world_size": run.ranks,
        "measured_steps": run.steps,
        **picked(run, "sampled", "warm_up_steps"),
        "steps": run.total_steps,
        "final_metrics": {n: v if math.isfinite(v) else None for n, v in run.metrics.items()},
        "samples_per_s": run.rates.get("samples"),
        "tokens_per_s": run.rates.get("tokens"),
        "steps_per_s": run.rates["steps"],
        "time_per_step_s": run.time_s("steps"),
        "scaling_efficiency_pct": _percent(comparison.scaling_efficiency(run)),
        **picked(used, "cores_busy", "host_cores_busy", "memory_bytes", "net_bytes_per_s"),
        "gpu_utilization_pct": used.gpu_utilization_pct,
        "gpu_memory_used_bytes": used.gpu_memory_bytes,
        "energy_per_sample_j": run.energy_per_sample_j,
        "energy_estimated": used.energy_estimated,
    }


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share
