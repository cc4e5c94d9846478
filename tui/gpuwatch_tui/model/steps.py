"""The history of one process's steps, one by one and in blocks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from gpuwatch.records.hang_policy import UsualStep
from gpuwatch.records.phases import PAUSES
from gpuwatch.records.structs import RECOUNT, Steps
from gpuwatch_tui.model.events import Events, is_stall
from gpuwatch_tui.model.series import Series
from gpuwatch_tui.model.work_and_wait import WorkAndWait

_BLOCK_NS: Final = 250_000_000
_STEPS_BETWEEN_LOOKS: Final = 32
_BUCKETS_PER_E: Final = 500  # so each percentile is good to 0.2%


class Unread(Steps, frozen=True):
    """One row for the steps in a part of the journal that was passed over. Never recorded."""


class Stretch(NamedTuple):
    """One step, or several where the journal or our memory has merged them."""

    t_ns: int  # when it ended
    duration_ns: int
    steps: int
    samples: int
    tokens: int
    worst_ns: int


class Block(NamedTuple):
    """Whole steps over a quarter of a second or more, with their time by phase."""

    t_ns: int
    last_step: int
    steps: int
    work: int  # tokens where they are counted, else samples
    time_ns: Counter[str]


class StepTimes(NamedTuple):
    mean: float
    p50: float
    p95: float
    p99: float
    max: float


def _merge_stretches(earlier: Stretch, later: Stretch) -> Stretch:
    return Stretch(
        later.t_ns,
        earlier.duration_ns + later.duration_ns,
        earlier.steps + later.steps,
        earlier.samples + later.samples,
        earlier.tokens + later.tokens,
        max(earlier.worst_ns, later.worst_ns),
    )


def merge_blocks(earlier: Block, later: Block) -> Block:
    return Block(
        later.t_ns,
        later.last_step,
        earlier.steps + later.steps,
        earlier.work + later.work,
        _added(earlier.time_ns, later.time_ns.items()),
    )


def _added(start: Mapping[str, int], more: Iterable[tuple[str, int]]) -> Counter[str]:
    """Adds times by phase. A Counter's own constructor and sum take several times as long."""
    total: Counter[str] = Counter.__new__(Counter)
    dict.update(total, start)
    for phase, spent in more:
        if spent:
            total[phase] = total.get(phase, 0) + spent
    return total


class _Percentiles:
    """The spread of any number of step times, in bounded memory."""

    def __init__(self) -> None:
        self._weights: defaultdict[int, float] = defaultdict(float)
        self._examples: dict[int, int] = {}  # a real time from each bucket

    def add(self, time_ns: int, weight: float) -> None:
        bucket = round(math.log(max(1, time_ns)) * _BUCKETS_PER_E)
        self._weights[bucket] += weight
        self._examples[bucket] = time_ns

    def seconds_at(self, *shares: float) -> list[float]:
        """Returns the time at each of the rising `shares`, or nothing if none has been added."""
        found: list[float] = []
        seen, total = 0.0, sum(self._weights.values())
        for bucket, weight in sorted(self._weights.items()):
            seen += weight
            while len(found) < len(shares) and seen >= shares[len(found)] * total:
                found.append(self._examples[bucket] / 1e9)
        return found


class StepHistory:
    def __init__(self) -> None:
        self.training_began_ns: int | None = None
        self.first_compile_ns = 0
        self.unread_until_ns = 0  # the end of the last part of the journal that was passed over
        self.events = Events()
        self._thinning = 1
        self._unread_steps = self._records_since_unread = 0
        self._forget_steps()

    def thin(self, by: int) -> None:
        """Keeps less, for one of many ranks, whose percentiles are never shown. Call it first."""
        self._thinning = by
        self.events.thin(by)
        self._forget_steps()

    def begin_again(self) -> None:
        """Forgets all so far, which was start-up after all."""
        self.training_began_ns, self.first_compile_ns, self.events = None, 0, Events()
        self.thin(self._thinning)

    def _forget_steps(self) -> None:
        self.stretches = Series(_merge_stretches, limit=16_384).thin(self._thinning)
        self.blocks = Series(merge_blocks, limit=512).thin(self._thinning)
        self.whole = Stretch(0, 0, 0, 0, 0, 0)
        self.usual_ns: float | None = None
        self.work_and_wait = WorkAndWait()
        self.unevenness: Counter[str] = Counter()  # each phase's changes from step to step
        self.has_groups = False  # of steps that were recorded as one
        self._percentiles = _Percentiles()
        self._usual = UsualStep()

    def add(self, record: Steps) -> None:
        if isinstance(record, Unread):
            self._add_unread(record)
            return
        if self._thinning > 1 and self._add_as_one(record):
            return
        weight = self._weight(record) if self._unread_steps else 1.0
        names = list(record.time_ns)
        columns = [*record.time_ns.values()] or [[0] * len(record.counts)]
        rows = list(zip(*columns, strict=False))
        profiling = names.index("profiling") if "profiling" in names else None
        rollout = names.index("rollout") if "rollout" in names else None
        self._usual.add(record)
        usual_ns = self._usual.median_ns()
        has_pauses = not record.time_ns.keys().isdisjoint(PAUSES)
        worker_starts = record.worker_start_ns or [0] * len(rows)
        if "communication" in names:
            self._add_work_and_wait(record, names, rows)
        t_ns, step = record.start_ns, record.first_step - 1
        block: list[tuple[int, int, tuple[int, ...]]] = []
        block_ns = 0
        for count, samples, tokens, row, worker_start_ns in zip(
            record.counts, record.samples, record.tokens, rows, worker_starts, strict=False
        ):
            duration_ns = sum(row)
            t_ns += duration_ns
            if count == RECOUNT:
                self._forget_steps()
                step, block, block_ns = 0, [], 0
            profiled_ns = 0 if profiling is None else row[profiling]
            if profiled_ns and (not count or profiled_ns == duration_ns):
                step += max(0, count)  # profiled steps count as steps, and for nothing else
                self.events.add_profiled(t_ns, step, duration_ns)
                if block:
                    self._add_block(t_ns - duration_ns, step - count, names, block)
                    block, block_ns = [], 0
                continue
            if count <= 0:
                continue
            if self.training_began_ns is None:
                self.training_began_ns = t_ns - duration_ns
                self.first_compile_ns = dict(zip(names, row, strict=False)).get("compile", 0)
            step += count
            if duration_ns <= 0:
                continue  # nothing showed where this first step began
            each_ns = duration_ns // count
            self._add_stretch(Stretch(t_ns, duration_ns, count, samples, tokens, each_ns))
            if self._thinning == 1:
                self._percentiles.add(each_ns, count * weight)
                self.has_groups |= count > 1
            # A rollout comes before a burst of updates, and is no stall of the first of them.
            own_ns = duration_ns if rollout is None else duration_ns - row[rollout]
            if has_pauses or worker_start_ns or is_stall(own_ns - usual_ns * count, usual_ns):
                own = row if rollout is None else (*row[:rollout], 0, *row[rollout + 1 :])
                self.events.look_into(t_ns, step, count, (names, own), worker_start_ns, usual_ns)
            elif count == 1:
                self.events.typical = names, row
            block.append((count, tokens or samples, row))
            block_ns += duration_ns
            if block_ns >= _BLOCK_NS * self._thinning:
                self._add_block(t_ns, step, names, block)
                block, block_ns = [], 0
        if block:
            self._add_block(t_ns, step, names, block)
        self.usual_ns = usual_ns or None

    def _add_stretch(self, stretch: Stretch) -> None:
        self.stretches.add(stretch)
        self.whole = _merge_stretches(self.whole, stretch)

    def _add_as_one(self, record: Steps) -> bool:
        """Adds ordinary steps of one rank among many as one row. Says whether it could."""
        times, count, usual_ns = record.time_ns, len(record.counts), self.usual_ns
        if not usual_ns or record.worker_start_ns or record.counts.count(1) != count:
            return False
        durations = list(map(sum, zip(*times.values(), strict=False)))
        if len(durations) != count or not count or not times.keys().isdisjoint(PAUSES):
            return False
        worst_ns, duration_ns = max(durations), sum(durations)
        if is_stall(worst_ns - usual_ns, usual_ns) or min(durations) <= 0:
            return False
        t_ns, step = record.start_ns + duration_ns, record.first_step - 1 + count
        samples, tokens = sum(record.samples), sum(record.tokens)
        totals = dict(zip(times, map(sum, times.values()), strict=True))
        self._add_stretch(Stretch(t_ns, duration_ns, count, samples, tokens, worst_ns))
        self._keep(Block(t_ns, step, count, tokens or samples, _added(totals, ())))
        if waits := times.get("communication"):
            self.work_and_wait.extend(record.first_step, durations, waits)
        self._usual.recent_ns.extend(durations)
        if step // _STEPS_BETWEEN_LOOKS != (step - count) // _STEPS_BETWEEN_LOOKS:
            self.usual_ns = self._usual.median_ns()
            self._add_unevenness(record)
        return True

    def _add_unread(self, record: Unread) -> None:
        time_ns = Counter({phase: column[0] for phase, column in record.time_ns.items()})
        count, samples, tokens = record.counts[0], record.samples[0], record.tokens[0]
        duration_ns = time_ns.total()
        t_ns = self.unread_until_ns = record.start_ns + duration_ns
        if not count or duration_ns <= 0:
            return
        if self.training_began_ns is None:
            self.training_began_ns, self.first_compile_ns = record.start_ns, time_ns["compile"]
        self._add_stretch(Stretch(t_ns, duration_ns, count, samples, tokens, duration_ns // count))
        last_step = record.first_step - 1 + count
        self.blocks.add(Block(t_ns, last_step, count, tokens or samples, time_ns))
        self._unread_steps += count
        self._records_since_unread = 0
        self.events.add_unread(t_ns, last_step, time_ns, record.worker_start_ns[0])

    def _weight(self, record: Steps) -> float:
        """Returns a record's weight in percentiles. The second after an unread part stands for that
        part, since the first is likelier to hold a long step than a short one."""
        self._records_since_unread += 1
        if self._records_since_unread < 2 or (count := sum(record.counts)) <= 0:
            return 1.0
        unread, self._unread_steps = self._unread_steps, 0
        return 1 + unread / count

    def _add_work_and_wait(
        self, record: Steps, names: list[str], rows: list[tuple[int, ...]]
    ) -> None:
        waiting = names.index("communication")
        paused = [at for at, name in enumerate(names) if name in PAUSES]
        step = record.first_step - 1
        for count, row in zip(record.counts, rows, strict=False):
            step = 0 if count == RECOUNT else step + count
            if count == 1:
                # Peers wait through a rank's pause, so such a step says nothing of who is slow.
                if paused and any(row[at] for at in paused):
                    self.work_and_wait.add(step, 0, 0)
                else:
                    self.work_and_wait.add(step, sum(row) - row[waiting], row[waiting])
        if len(rows) > 1:
            self._add_unevenness(record)

    def _add_unevenness(self, record: Steps) -> None:
        for name, column in record.time_ns.items():
            self.unevenness[name] += sum(map(abs, map(int.__sub__, column, column[1:])))

    def _add_block(
        self, t_ns: int, step: int, names: list[str], rows: list[tuple[int, int, tuple[int, ...]]]
    ) -> None:
        counts, work, times = zip(*rows, strict=True)
        totals = _added({}, zip(names, map(sum, zip(*times, strict=True)), strict=False))
        self._keep(Block(t_ns, step, sum(counts), sum(work), totals))

    def _keep(self, block: Block) -> None:
        last = self.blocks.latest
        if last is not None and last.time_ns.total() < _BLOCK_NS * min(8, self._thinning):
            block = merge_blocks(self.blocks.items.pop(), block)
        self.blocks.add(block)

    def times(self) -> StepTimes | None:
        """Returns the step times of the whole run, in seconds."""
        if not (percentiles := self._percentiles.seconds_at(0.5, 0.95, 0.99)):
            return None
        whole, (p50, p95, p99) = self.whole, percentiles
        return StepTimes(whole.duration_ns / whole.steps / 1e9, p50, p95, p99, whole.worst_ns / 1e9)
