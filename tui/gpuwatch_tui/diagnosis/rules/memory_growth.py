from gpuwatch.records import growth_policy
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import growth
from gpuwatch_tui.diagnosis.finding import Finding, Severity
from gpuwatch_tui.diagnosis.memory import holders
from gpuwatch_tui.diagnosis.rule import Case, rule

_KEPT_GRAPHS = "Look for tensors kept from step to step, such as a total of loss, not loss.item()."
_ADVICE = {
    "job": _KEPT_GRAPHS,
    "gpu": _KEPT_GRAPHS,
    "workers": "Keep the dataset's index in arrays: a forked worker copies each object that it"
    " reads.",
    "shm": "Look for batches that are kept after their step, or raise --shm-size.",
}


@rule("memory_growth", severity=Severity.FAULT, is_about_speed=False)
def check(case: Case) -> Finding | None:
    found = growth_policy.soonest(*map(growth_policy.of, growth.memory_pools(case)))
    if found is None:
        return None
    pool, has_ended = found.pool, growth.has_ended(case)
    rate = f"{'grew' if has_ended else 'grows'} by {units.size(found.per_s * 60)} a minute"
    summary, advice, place = (
        f"{pool.name} {rate}{growth.outlook(case, found)}",
        _ADVICE[pool.resource],
        None,
    )
    first, last, free = map(units.size, (pool.used[0], pool.used[-1], pool.free))
    evidence = [
        f"It went from {first} to {last} in {units.duration(found.span_s)}, with {free} left."
    ]
    if pool.resource in ("job", "gpu"):
        is_on_gpu = pool.resource == "gpu"
        if holder := holders.seen_growing(case.window.process, case.window.end_ns, is_on_gpu):
            advice = f"{holders.holding(holder)}. {holders.advice(holder, is_on_gpu)}"
            place = holder.added_at
    urgent = found.is_urgent and not has_ended
    return Finding(summary, advice, evidence=evidence, place=place, estimated=True, urgent=urgent)
