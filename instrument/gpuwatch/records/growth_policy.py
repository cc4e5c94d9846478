"""Says when something that a job uses up grows steadily, and when it will run out. The viewer's
findings and the job's own alerts both go by this."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter, sub
from typing import Any, Final, Literal, NamedTuple

from gpuwatch.records.incidents import Checkpoint
from gpuwatch.records.structs import AllocatorSample, GpuSample, HostSample, JobSample, Progress

HORIZON_NS: Final = 30 * 60 * 1_000_000_000
STEPS_OF_WARM_UP: Final = 3
_LONGEST_WARM_UP_NS: Final = 5 * 60 * 1_000_000_000
_PARTS: Final = 4
_SHORTEST_NS: Final = 2_400_000_000
_SWINGS: Final = 4  # Growth must be this many times the largest fall between readings.
_LEAST_BYTES: Final = 64 << 20
_LEAST_COUNT: Final = 128  # Workers that start, and pools of threads, add some dozens.
_LONGEST_WORTH_SAYING_S: Final = 7 * 86_400
_URGENT_S: Final = 3600
_URGENT_SPANS: Final = 30
# A script that keeps its last few checkpoints fills the disk only at first.
_FEWEST_SAVES: Final = 7
_LAST_SAVES: Final = 3

Resource = Literal["job", "workers", "shm", "gpu", "descriptors", "threads", "disk"]


class Pool(NamedTuple):
    """Readings as columns, since half an hour of them is judged every two seconds."""

    resource: Resource
    name: str
    t_ns: list[int]
    used: list[int]
    free: int | None


class Growth(NamedTuple):
    pool: Pool
    per_s: float
    left_s: float

    @property
    def span_s(self) -> float:
        return (self.pool.t_ns[-1] - self.pool.t_ns[0]) / 1e9

    @property
    def is_urgent(self) -> bool:
        """A forecast far beyond what has been seen wakes nobody."""
        return self.left_s < min(_URGENT_S, _URGENT_SPANS * self.span_s)


def has_warmed_up(now: Progress) -> bool:
    """Until then, a job grows because it loads its data and compiles its first steps."""
    return now.steps >= STEPS_OF_WARM_UP or now.t_ns >= _LONGEST_WARM_UP_NS


def memory_pools(
    jobs: Sequence[JobSample],
    hosts: Sequence[HostSample],
    allocator: Sequence[AllocatorSample],
    gpus: Mapping[int, Sequence[GpuSample]],
) -> Iterator[Pool]:
    for host in hosts[-1:]:
        free = _free(host.memory_used_bytes, host.memory_total_bytes)
        yield Pool("job", "The job's memory", *_columns(jobs, "memory_bytes"), free)
        # One reading of the workers is repeated until the next is taken.
        workers = {
            s.workers_memory_t_ns or s.t_ns: n for s in jobs if (n := s.workers_memory_bytes)
        }
        yield Pool("workers", "The workers' memory", list(workers), list(workers.values()), free)
        free = _free(host.shm_used_bytes, host.shm_total_bytes)
        yield Pool("shm", "/dev/shm", *_columns(hosts, "shm_used_bytes"), free)
    for index, samples in gpus.items():
        if samples:
            # torch's cache grows and then levels off, so its count of live tensors is the better.
            used = (
                _columns(allocator, "allocated_bytes")
                if allocator
                else _columns(samples, "memory_used_bytes")
            )
            free = _free(samples[-1].memory_used_bytes, samples[-1].memory_total_bytes)
            yield Pool("gpu", f"GPU {index}'s memory", *used, free)


def counted_pools(jobs: Sequence[JobSample]) -> Iterator[Pool]:
    for job in jobs[-1:]:
        free = _free(job.descriptors, job.most_descriptors)
        yield Pool("descriptors", "Open file descriptors", *_columns(jobs, "descriptors"), free)
        free = _free(job.threads, job.most_threads)
        yield Pool("threads", "Threads", *_columns(jobs, "threads"), free)


def _columns(samples: Sequence[Any], field: str) -> tuple[list[int], list[int]]:
    size = attrgetter(field)
    if None in (sizes := list(map(size, samples))):
        return _columns([sample for sample in samples if size(sample) is not None], field)
    return [sample.t_ns for sample in samples], sizes


def _free(used: int | None, total: int | None) -> int | None:
    return None if used is None or total is None else max(0, total - used)


def soonest(*growths: Growth | None) -> Growth | None:
    near = (each for each in growths if each and each.left_s <= _LONGEST_WORTH_SAYING_S)
    return min(near, key=lambda growth: growth.left_s, default=None)


def of(pool: Pool) -> Growth | None:
    """Finds growth if each quarter's low point is well above that of the one before, and all of it
    is far more than the readings swing. Warm-up levels off, and a cache empties again."""
    t_ns, used = pool.t_ns, pool.used
    if pool.free is None or len(used) <= _PARTS or t_ns[-1] - t_ns[0] < _SHORTEST_NS:
        return None
    edges = [1 + (len(used) - 1) * part // _PARTS for part in range(_PARTS + 1)]
    lowest = [used.index(min(used[start:end]), start) for start, end in itertools.pairwise(edges)]
    lows = [(t_ns[at], used[at]) for at in lowest]
    grown = lows[-1][1] - lows[0][1]
    if grown < (_LEAST_COUNT if pool.resource in ("descriptors", "threads") else _LEAST_BYTES):
        return None
    rates = [
        (later[1] - earlier[1]) * 1e9 / max(1, later[0] - earlier[0])
        for earlier, later in itertools.pairwise(lows)
    ]
    per_s = grown * 1e9 / max(1, lows[-1][0] - lows[0][0])
    swing = max(map(sub, itertools.accumulate(used[1:], max), used[1:]))
    # Each low point of many readings is the floor under the swings, and so is evidence by itself.
    has_floor = len(used) >= 100 * _PARTS and min(rates) > 2 * per_s / 3
    if min(rates) <= per_s / 3 or (grown < _SWINGS * swing and not has_floor):
        return None
    return Growth(pool, per_s, pool.free / per_s)


def of_the_disk(checkpoints: Sequence[Checkpoint]) -> Growth | None:
    """Finds growth if each of the last saves has left less room than the one before."""
    saves = [(c.t_ns, c.disk_free_bytes) for c in checkpoints if c.disk_free_bytes is not None]
    saves = saves[-_FEWEST_SAVES:]
    drops = [earlier[1] - later[1] for earlier, later in itertools.pairwise(saves)]
    if not drops or min(drops) < max(1 << 20, max(drops) // 4):
        return None
    free, span_ns = saves[-1][1], saves[-1][0] - saves[0][0]
    if len(saves) < _FEWEST_SAVES and free > _LAST_SAVES * min(drops):
        return None
    per_s = sum(drops) * 1e9 / max(1, span_ns)
    used = [saves[0][1] - room for _, room in saves]
    pool = Pool("disk", "The checkpoints' disk", [t_ns for t_ns, _ in saves], used, free)
    return Growth(pool, per_s, free / per_s)
