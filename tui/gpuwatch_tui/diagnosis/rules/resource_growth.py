from gpuwatch.records import exhaustion, growth_policy
from gpuwatch.records.growth_policy import Growth
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import growth
from gpuwatch_tui.diagnosis.finding import Finding, Severity, where
from gpuwatch_tui.diagnosis.rule import Case, rule

_ADVICE = {
    "descriptors": "Close the files that each step opens, and keep a .clone() of a worker's tensor,"
    " since each holds a descriptor.",
    "threads": "Start one pool of threads, or one logger, and use it for every step.",
    "disk": "Keep only the last few checkpoints, or save them to a larger disk.",
}
_RAN_OUT = {
    "descriptors": "Out of file descriptors",
    "threads": "Out of threads",
    "disk": "Out of disk space",
}
_FEWEST_HELD = 64


@rule("resource_growth", severity=Severity.FAULT, is_about_speed=False)
def check(case: Case) -> Finding | None:
    process = case.window.process
    if growth.has_ended(case) and (lacking := exhaustion.of(process.last_words or "")) in _RAN_OUT:
        return _of_a_death(case, str(lacking)) if process.error else None
    saves = [save for save in process.troubles.checkpoints if save.t_ns <= case.window.end_ns]
    disk = None if growth.has_ended(case) else growth_policy.of_the_disk(saves)
    found = growth_policy.soonest(disk, *map(growth_policy.of, growth.counted_pools(case)))
    left_s = _seconds_to_go(case)
    if found is None or (left_s is not None and left_s < found.left_s):
        return None
    urgent = found.is_urgent and not growth.has_ended(case)
    summary, evidence = _words(case, found)
    advice = _ADVICE[found.pool.resource]
    return Finding(summary, advice, evidence=[evidence], estimated=True, urgent=urgent)


def _seconds_to_go(case: Case) -> float | None:
    goal, window = case.window.process.goals.at(case.window.end_ns), case.window
    if (
        goal is None
        or goal.last_step is None
        or goal.last_step <= window.last.steps
        or not window.steps
    ):
        return None
    return (goal.last_step - window.last.steps) * window.seconds / window.steps


def _words(case: Case, found: Growth) -> tuple[str, str]:
    pool, outlook = found.pool, growth.outlook(case, found)
    if pool.resource == "disk":
        each = units.size(pool.used[-1] / (len(pool.used) - 1))
        return (
            f"Each checkpoint takes {each} more of its disk{outlook}",
            f"{units.size(pool.free)} is free.",
        )
    grow = "grew" if growth.has_ended(case) else "grow"
    rate = f"{grow} by {units.number(found.per_s * 60)} a minute"
    counts = f"from {pool.used[0]:,} to {pool.used[-1]:,} in {units.duration(found.span_s)}"
    limit = pool.used[-1] + (pool.free or 0)
    return f"{pool.name} {rate}{outlook}", f"They went {counts}, and the limit is {limit:,}."


def _of_a_death(case: Case, lacking: str) -> Finding:
    process = case.window.process
    summary, advice, place, evidence = _RAN_OUT[lacking], _ADVICE[lacking], None, []
    for pool in growth.counted_pools(case):
        if pool.resource == lacking and pool.used and pool.free is not None:
            evidence.append(f"The limit is {pool.used[-1] + pool.free:,}.")
            if rate := growth.each_step(case, pool, lambda count: f"{count:.2g}"):
                summary += f": they grew by {rate}"
    for holder in process.end.shared_by[:1] if process.end and lacking == "descriptors" else ():
        if holder.tensors >= _FEWEST_HELD:
            added = f", added at {where(holder.added_at)}" if holder.added_at else ""
            advice = (
                f"`{holder.name}` keeps {holder.tensors:,} tensors from a loader's worker{added}."
                " Each holds a descriptor, so keep a .clone()."
            )
            place = holder.added_at
    if lacking == "disk" and not process.troubles.checkpoints:
        advice = "Free some room, or write to a larger disk."
    return Finding(summary, advice, evidence=evidence, place=place, urgent=True, is_fatal=True)
