from dataclasses import replace

from gpuwatch.records import tracebacks
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import growth
from gpuwatch_tui.diagnosis.finding import Finding, Severity
from gpuwatch_tui.diagnosis.memory import host, refusal
from gpuwatch_tui.diagnosis.rule import Case, rule
from gpuwatch_tui.model.window import Window

_LEAST_GROWTH_BYTES = 64 << 20


def _earliness(window: Window) -> int:
    return -int(1000 * window.process.ending().unix_s)


# It is why the other ranks hang, and with it the warnings about memory have come true.
@rule(
    "out_of_memory",
    severity=Severity.FAULT,
    supersedes=("memory_growth", "memory_pressure"),
    suspicion=_earliness,
)
def check(case: Case) -> Finding | None:
    process = case.window.process
    if not case.window.is_latest or process.error is None:
        return None
    death = process.end.out_of_memory if process.end else None
    found = host.explain(case) if death is None else refusal.explain(death, process)
    if found is None:
        return None
    evidence = list(found.evidence)
    wanted = ("gpu",) if death is not None and death.pool == "gpu" else ("job", "workers", "shm")
    for pool in growth.memory_pools(case):
        has_grown = pool.used and pool.used[-1] - pool.used[0] >= _LEAST_GROWTH_BYTES
        if (
            pool.resource in wanted
            and has_grown
            and (rate := growth.each_step(case, pool, units.size))
        ):
            evidence.append(f"{pool.name} grew by {rate}.")
    place = found.place or tracebacks.own_place(process.last_words or "")
    step = case.window.last.steps + 1 if process.end else None
    return replace(found, evidence=evidence, place=place, step=step, urgent=True, is_fatal=True)
