"""Gives the rules about growth their readings, and words how fast something has grown."""

from collections.abc import Callable

from gpuwatch.records import growth_policy
from gpuwatch.records.growth_policy import Growth, Pool
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.rule import Case


def _span(case: Case) -> tuple[int, int]:
    """Leaves out the warm-up, and what a finished job did after its last step, such as saving."""
    process, end_ns = case.window.process, case.window.end_ns
    progress = process.progress.items
    if has_ended(case) and process.error is None and progress and (steps := progress[-1].steps):
        end_ns = min(end_ns, next(now.t_ns for now in progress if now.steps == steps))
    began_ns = next((now.t_ns for now in progress if growth_policy.has_warmed_up(now)), end_ns)
    return max(began_ns - 1, end_ns - growth_policy.HORIZON_NS), end_ns


def memory_pools(case: Case) -> list[Pool]:
    process, span = case.window.process, _span(case)
    gpus = {index: series.between(*span) for index, series in process.gpus.items()}
    hosts = case.node.process.host.between(*span)
    jobs, allocator = process.job.between(*span), process.allocator.between(*span)
    return list(growth_policy.memory_pools(jobs, hosts, allocator, gpus))


def counted_pools(case: Case) -> list[Pool]:
    return list(growth_policy.counted_pools(case.window.process.job.between(*_span(case))))


def has_ended(case: Case) -> bool:
    return case.window.is_latest and case.window.process.is_over


def outlook(case: Case, growth: Growth) -> str:
    """Returns the end of a summary. A job that has ended gets no forecast."""
    return (
        "" if has_ended(case) else f": at this rate, none is left in {units.elapsed(growth.left_s)}"
    )


def each_step(case: Case, pool: Pool, amount: Callable[[float], str]) -> str | None:
    """Words the growth of a pool, as in "6.0 MiB a step from step 1"."""
    progress = case.window.process.progress
    readings = [
        (now.steps, used)
        for t_ns, used in zip(pool.t_ns, pool.used, strict=True)
        if (now := progress.at(t_ns)) is not None and now.steps >= growth_policy.STEPS_OF_WARM_UP
    ]
    if len(readings) < 2 or readings[-1][0] == readings[0][0] or readings[-1][1] <= readings[0][1]:
        return None
    (first_step, first), (last_step, last) = readings[0], readings[-1]
    per_step = (last - first) / (last_step - first_step)
    return f"{amount(per_step)} a step from step {first_step:,} to {last_step:,}"
