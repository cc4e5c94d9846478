"""A comparison as JSON. The keys are a public contract: add, but never rename or remove."""

from collections.abc import Sequence

from gpuwatch_tui.comparison.result import Comparison
from gpuwatch_tui.comparison.trial import Trial
from gpuwatch_tui.outputs.objects import Object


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
        "phases": [move._asdict() for move in comparison.phases],
        "families": [move._asdict() for move in comparison.families],
        "differences": [found._asdict() for found in comparison.differences],
        "runs": [
            _run(comparison, trial, "before" if number < len(comparison.before) else "after")
            for number, trial in enumerate(comparison.trials)
        ],
        "notes": list(notes),
    }


def _spread(comparison: Comparison) -> Object | None:
    steadiness, carrier = comparison.steadiness, comparison.carrier
    if steadiness is None:
        return None
    return {
        "verdict": steadiness.verdict,
        "between_runs_pct": _percent(steadiness.between),
        "within_runs_pct": _percent(comparison.within),
        "phase": carrier and carrier.phase,
        "rank": carrier and carrier.rank,
    }


def _run(comparison: Comparison, trial: Trial, side: str) -> Object:
    used = trial.used
    return {
        "id": trial.id,
        "name": trial.name,
        "state": trial.state,
        "side": side if comparison.after else None,
        "command": trial.command,
        "world_size": trial.ranks,
        "measured_steps": trial.steps,
        "sampled": trial.sampled,
        "warm_up_steps": trial.warm_up_steps,
        "samples_per_s": trial.rates.get("samples"),
        "tokens_per_s": trial.rates.get("tokens"),
        "steps_per_s": trial.rates["steps"],
        "time_per_step_s": trial.time_s("steps"),
        "scaling_efficiency_pct": _percent(comparison.scaling_efficiency(trial)),
        "cores_busy": used.cores_busy,
        "host_cores_busy": used.host_cores_busy,
        "memory_bytes": used.memory_bytes,
        "net_bytes_per_s": used.net_bytes_per_s,
        "gpu_utilization_pct": used.gpu_utilization_pct,
        "gpu_memory_used_bytes": used.gpu_memory_bytes,
        "energy_per_sample_j": trial.energy_per_sample_j,
        "energy_estimated": used.energy_estimated,
    }


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share
