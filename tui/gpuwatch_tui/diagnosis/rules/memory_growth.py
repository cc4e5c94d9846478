import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Case, Finding

_HORIZON_NS = 30 * 60 * 1_000_000_000
_PARTS = 4
_SHORTEST_NS = 2_400_000_000
_SMALLEST_GROWTH_BYTES = 64 << 20
_LONGEST_WORTH_SAYING_S = 7 * 86_400
_URGENT_S = 3600
_KEPT_GRAPHS = "Look for tensors kept from step to step, such as a total of loss, not loss.item()."

_Readings = list[tuple[int, int | None]]


class _Pool(NamedTuple):
    name: str
    used: _Readings
    free_bytes: int | None
    advice: str


def check(case: Case) -> Finding | None:
    growing = []
    for pool in _pools(case):
        known = [(t_ns, used) for t_ns, used in pool.used if used is not None]
        rate, pool = _steady_growth(known), pool._replace(used=[*known])
        if rate is not None and pool.free_bytes is not None:
            growing.append((max(0, pool.free_bytes) / rate, rate, pool))
    if not growing:
        return None
    left_s, rate, pool = min(growing, key=lambda found: found[0])
    if left_s > _LONGEST_WORTH_SAYING_S:
        return None
    span_s = (pool.used[-1][0] - pool.used[0][0]) / 1e9
    return case.finding(
        "memory_growth",
        f"{pool.name} grows by {units.size(rate * 60)} a minute: "
        f"at this rate, full in {units.elapsed(left_s)}",
        pool.advice,
        evidence=[
            f"It went from {units.size(pool.used[0][1])} to {units.size(pool.used[-1][1])} "
            f"in {units.duration(span_s)}, "
            f"and {units.size(pool.free_bytes)} is left."
        ],
        estimated=True,
        urgent=left_s < min(_URGENT_S, 30 * span_s),
    )


def _pools(case: Case) -> Iterator[_Pool]:
    process, end_ns = case.window.process, case.window.end_ns
    start_ns = max(process.steps.training_began_ns or 0, end_ns - _HORIZON_NS)
    jobs = process.job.between(start_ns, end_ns)
    hosts = case.node.process.host.between(start_ns, end_ns)
    if hosts:
        host = hosts[-1]
        free = _free(host.memory_used_bytes, host.memory_total_bytes)
        yield _Pool(
            "The job's memory", [(s.t_ns, s.memory_bytes) for s in jobs], free, _KEPT_GRAPHS
        )
        yield _Pool(
            "The workers' memory",
            [
                *{
                    s.workers_memory_t_ns or s.t_ns: s.workers_memory_bytes or None for s in jobs
                }.items()
            ],
            free,
            "Keep the dataset's index in arrays: a forked worker copies each object that it reads.",
        )
        yield _Pool(
            "/dev/shm",
            [(sample.t_ns, sample.shm_used_bytes) for sample in hosts],
            _free(host.shm_used_bytes, host.shm_total_bytes),
            "Look for batches that are kept after their step, or raise --shm-size.",
        )
    allocated: _Readings = [
        (s.t_ns, s.allocated_bytes) for s in process.allocator.between(start_ns, end_ns)
    ]
    for index, series in process.gpus.items():
        if samples := series.between(start_ns, end_ns):
            # torch's cache grows and then levels off, so its count of live tensors is the better.
            used = allocated or [(s.t_ns, s.memory_used_bytes) for s in samples]
            free = _free(samples[-1].memory_used_bytes, samples[-1].memory_total_bytes)
            yield _Pool(f"GPU {index}'s memory", used, free, _KEPT_GRAPHS)


def _free(used: int | None, total: int | None) -> int | None:
    return None if used is None or total is None else total - used


def _steady_growth(used: list[tuple[int, int]]) -> float | None:
    """Bytes a second, if the low point of each quarter is well above that of the one before.
    Warm-up levels off, and a cache that fills and empties returns to its low point."""
    if len(used) <= _PARTS or used[-1][0] - used[0][0] < _SHORTEST_NS:
        return None
    used = used[1:]
    edges = [len(used) * part // _PARTS for part in range(_PARTS + 1)]
    lows = [
        min(used[start:end], key=lambda reading: reading[1])
        for start, end in itertools.pairwise(edges)
    ]
    rates = [
        (later[1] - earlier[1]) * 1e9 / max(1, later[0] - earlier[0])
        for earlier, later in itertools.pairwise(lows)
    ]
    grown = lows[-1][1] - lows[0][1]
    overall = grown * 1e9 / max(1, lows[-1][0] - lows[0][0])
    return overall if grown >= _SMALLEST_GROWTH_BYTES and min(rates) > overall / 3 else None
