"""The history of one process's steps: their times, their spread, and the stalls among them."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Sequence
from typing import Final, NamedTuple

from gpuwatch.records.structs import PAUSES, RECOUNT, Steps
from gpuwatch_tui.model.efforts import Efforts
from gpuwatch_tui.model.series import Series

_BUCKETS_PER_E: Final = 500  # percentiles are good to 0.2%
_BLOCK_NS: Final = 250_000_000
_SHORTEST_EVENT_NS: Final = 20_000_000
MAX_EVENTS: Final = 1000  # of each cause, so that many small stalls do not push out the pauses
WORKER_START: Final = "worker start"


class Stretch(NamedTuple):
    """One step, or several where the journal or our memory has merged them."""

    t_ns: int  # when it ended
    duration_ns: int
    steps: int
    samples: int
    tokens: int
    worst_ns: int
    worst_phase: str  # where the slowest step spent most


class Block(NamedTuple):
    """Whole steps over a quarter of a second or more, with their time by phase."""

    t_ns: int
    last_step: int
    steps: int
    work: int  # tokens where they are counted, else samples
    time_ns: Counter[str]


class Event(NamedTuple):
    """A pause, or a step that took far longer than its neighbours."""

    t_ns: int  # the end of the step that held it
    step: int
    duration_ns: int
    cause: str
    step_ns: int


class StepTimes(NamedTuple):
    mean: float
    p50: float
    p95: float
    p99: float
    max: float


def _merge_stretches(earlier: Stretch, later: Stretch) -> Stretch:
    worst = max(earlier, later, key=lambda stretch: stretch.worst_ns)
    return Stretch(
        later.t_ns,
        earlier.duration_ns + later.duration_ns,
        earlier.steps + later.steps,
        earlier.samples + later.samples,
        earlier.tokens + later.tokens,
        worst.worst_ns,
        worst.worst_phase,
    )


def merge_blocks(earlier: Block, later: Block) -> Block:
    return Block(
        later.t_ns,
        later.last_step,
        earlier.steps + later.steps,
        earlier.work + later.work,
        earlier.time_ns + later.time_ns,
    )


class StepHistory:
    def __init__(self) -> None:
        self.training_began_ns: int | None = None
        self.first_compile_ns = 0
        self.profiled_until_ns = 0
        self.unread_until_ns = 0  # the end of the last part of the journal that was passed over
        self.events: dict[str, deque[Event]] = {}
        self.worker_starts: Series[Event] = Series()  # `step` holds how many there have been
        self._forget_steps()

    def _forget_steps(self) -> None:
        self.stretches: Series[Stretch] = Series(_merge_stretches, limit=16_384)
        self.blocks: Series[Block] = Series(merge_blocks, limit=512)
        self.whole = Stretch(0, 0, 0, 0, 0, 0, "other")
        self.usual_ns: float | None = None
        self.efforts = Efforts()
        self.unevenness: Counter[str] = Counter()  # each phase's changes from step to step
        self._buckets: Counter[int] = Counter()
        self._examples: dict[int, int] = {}  # a step's time from each bucket
        self._recent_ns: deque[float] = deque(maxlen=101)
        self._typical: Sequence[tuple[str, int]] = ()

    def add(self, record: Steps) -> None:
        names = list(record.time_ns)
        columns = [*record.time_ns.values()] or [[0] * len(record.counts)]
        rows = list(zip(*columns, strict=False))
        profiling = names.index("profiling") if "profiling" in names else None
        self._recent_ns.extend(
            sum(row) / count
            for count, row in zip(record.counts[-101:], rows[-101:], strict=False)
            if count > 0 and sum(row) > (0 if profiling is None else row[profiling])
        )
        usual_ns = statistics.median_low(self._recent_ns) if self._recent_ns else 0
        worker_starts = record.worker_start_ns or [0] * len(rows)
        if "communication" in names:
            self._add_efforts(record, names, rows)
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
            if (
                profiling is not None
                and row[profiling]
                and (not count or row[profiling] == duration_ns)
            ):
                step += max(0, count)
                self._add_profiled(Event(t_ns, step, duration_ns, "profiling", duration_ns))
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
            worst_phase = names[row.index(max(row))]
            stretch = Stretch(t_ns, duration_ns, count, samples, tokens, each_ns, worst_phase)
            self.stretches.add(stretch)
            self.whole = _merge_stretches(self.whole, stretch)
            bucket = round(math.log(max(1, each_ns)) * _BUCKETS_PER_E)
            self._buckets[bucket] += count
            self._examples[bucket] = each_ns
            if duration_ns >= _SHORTEST_EVENT_NS or not self._typical or worker_start_ns:
                times = list(zip(names, row, strict=False))
                self._find_events(stretch, step, times, worker_start_ns, usual_ns)
            block.append((count, tokens or samples, row))
            block_ns += duration_ns
            if block_ns >= _BLOCK_NS:
                self._add_block(t_ns, step, names, block)
                block, block_ns = [], 0
        if block:
            self._add_block(t_ns, step, names, block)
        self.usual_ns = usual_ns or None

    def _add_efforts(self, record: Steps, names: list[str], rows: list[tuple[int, ...]]) -> None:
        waiting = names.index("communication")
        paused = [at for at, name in enumerate(names) if name in PAUSES]
        step = record.first_step - 1
        for count, row in zip(record.counts, rows, strict=False):
            step = 0 if count == RECOUNT else step + count
            if count == 1:
                # Peers wait through a rank's pause, so such a step says nothing of who is slow.
                is_plain = not paused or not any(row[at] for at in paused)
                self.efforts.add(
                    step, (sum(row) - row[waiting]) * is_plain, row[waiting] * is_plain
                )
        for name, column in record.time_ns.items():
            self.unevenness[name] += sum(map(abs, map(int.__sub__, column, column[1:])))

    def _add_profiled(self, event: Event) -> None:
        """Profiled steps count as steps, and for nothing else. One capture is one event."""
        events = self.events.setdefault("profiling", deque(maxlen=MAX_EVENTS))
        if events and events[-1].t_ns == event.t_ns - event.duration_ns:
            length_ns = events[-1].duration_ns + event.duration_ns
            event = Event(event.t_ns, events.pop().step, length_ns, "profiling", length_ns)
        events.append(event)
        self.profiled_until_ns = event.t_ns

    def _add_block(
        self, t_ns: int, step: int, names: list[str], rows: list[tuple[int, int, tuple[int, ...]]]
    ) -> None:
        counts, work, times = zip(*rows, strict=True)
        totals = Counter(dict(zip(names, map(sum, zip(*times, strict=True)), strict=False)))
        block = Block(t_ns, step, sum(counts), sum(work), totals)
        last = self.blocks.latest
        if last is not None and last.time_ns.total() < _BLOCK_NS:
            block = merge_blocks(self.blocks.items.pop(), block)
        self.blocks.add(block)

    def _find_events(
        self,
        stretch: Stretch,
        step: int,
        times: list[tuple[str, int]],
        worker_start_ns: int,
        usual_ns: float,
    ) -> None:
        spent = dict(times)
        pauses = {name: spent.pop(name, 0) for name in PAUSES} | {WORKER_START: worker_start_ns}
        if worker_start_ns:
            spent["data"] = spent.get("data", 0) - worker_start_ns
            so_far = self.worker_starts.latest.step if self.worker_starts.latest else 0
            self.worker_starts.add(Event(stretch.t_ns, so_far + 1, worker_start_ns, "", 0))
        extra_ns = sum(spent.values()) - usual_ns * stretch.steps
        if stretch.steps == 1 and extra_ns >= max(usual_ns, _SHORTEST_EVENT_NS):
            typical = dict(self._typical)
            pauses[max(spent, key=lambda name: spent[name] - typical.get(name, 0))] = int(extra_ns)
        elif stretch.steps == 1:
            self._typical = times
        for cause, length_ns in pauses.items():
            if length_ns >= _SHORTEST_EVENT_NS:
                event = Event(stretch.t_ns, step, length_ns, cause, stretch.duration_ns)
                self.events.setdefault(cause, deque(maxlen=MAX_EVENTS)).append(event)

    def times(self) -> StepTimes | None:
        """In seconds, over the whole run."""
        whole = self.whole
        if not whole.steps:
            return None
        percentiles = []
        wanted = [0.5, 0.95, 0.99]
        seen = 0
        for bucket, count in sorted(self._buckets.items()):
            seen += count
            while wanted and seen >= wanted[0] * whole.steps:
                wanted.pop(0)
                percentiles.append(self._examples[bucket] / 1e9)
        p50, p95, p99 = percentiles
        return StepTimes(whole.duration_ns / whole.steps / 1e9, p50, p95, p99, whole.worst_ns / 1e9)
