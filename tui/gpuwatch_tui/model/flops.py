"""A run's rate of arithmetic: the operations of its counted steps, at the pace of all its steps."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Final, NamedTuple

from gpuwatch.records.arithmetic import Arithmetic
from gpuwatch.traces.peaks import peak_flop_per_s
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.run import Run, pace_of
from gpuwatch_tui.model.window import MOST_RANKS_READ

_COUNTS_AVERAGED: Final = 16
_ALIKE: Final = 0.01


class Flops(NamedTuple):
    """The job's figures, summed over its ranks."""

    per_s: float
    per_step: float
    precision: str  # that of most of the operations
    uncounted: list[str]  # With any, each figure is a lower bound.
    cards: list[str]  # the names of its GPUs
    utilization: float | None  # of their dense 16-bit peak


class _Rate(NamedTuple):
    per_s: float
    per_step: float


def flops(run: Run, t_ns: int | None = None) -> Flops | None:
    """Returns the rate over the whole run, or over the ten seconds before `t_ns`."""
    read = run.ranks[:: math.ceil(len(run.ranks) / MOST_RANKS_READ)]
    rates = [rate for process in read if (rate := _rate(process, t_ns)) is not None]
    if len(rates) < len(read) or not (read_per_s := sum(rate.per_s for rate in rates)):
        return None
    counts = [_standing(_counts(process, t_ns)) for process in read]
    by_precision: Counter[str] = Counter()
    for count in counts[0]:
        by_precision.update(count.flops)
    cards = {uuid: name for each in counts for uuid, name in each[-1].cards.items()}
    peaks = list(map(peak_flop_per_s, cards.values()))
    is_known = all(peaks) and all(each[-1].cards for each in counts)
    scale = run.world_size / len(read)  # Ranks that were not read count as these do.
    return Flops(
        scale * read_per_s,
        scale * sum(rate.per_step for rate in rates),
        max(by_precision, key=by_precision.__getitem__, default="unknown"),
        sorted({name for each in counts for count in each for name in count.uncounted}),
        sorted(set(cards.values())),
        read_per_s / sum(filter(None, peaks)) if is_known else None,
    )


def _rate(process: Process, t_ns: int | None) -> _Rate | None:
    if not (counts := _counts(process, t_ns)):
        return None
    unit = _unit(counts)
    each = _for_each(_standing(counts), unit) if t_ns else _mean_for_each(process, counts, unit)
    pace = pace_of(process, t_ns)
    if not pace.steps_per_s:
        return None
    per_s = each * getattr(pace, f"{unit}_per_s")
    return _Rate(per_s, per_s / pace.steps_per_s)


def _counts(process: Process, t_ns: int | None) -> list[Arithmetic]:
    only_infers = process.progress.items[-1].only_infers
    counts = process.arithmetic.items if t_ns is None else process.arithmetic.between(-1, t_ns)
    counts = [count for count in counts if count.only_infers == only_infers]
    return counts if t_ns is None else counts[-_COUNTS_AVERAGED:]


def _unit(counts: Sequence[Arithmetic]) -> str:
    """Names what the operations are taken to grow with, from one batch to another."""
    if all(count.tokens for count in counts):
        return "tokens"
    return "samples" if all(count.samples for count in counts) else "steps"


def _for_each(counts: Sequence[Arithmetic], unit: str) -> float:
    work: int = sum(1 if unit == "steps" else getattr(count, unit) for count in counts)
    return sum(sum(count.flops.values()) for count in counts) / work


def _standing(counts: Sequence[Arithmetic]) -> Sequence[Arithmetic]:
    """Returns the counts that stand for the present steps. One that has changed and stayed so
    replaces the earlier ones. Those that take turns, as a GAN's may, are averaged."""
    counts = counts[-_COUNTS_AVERAGED:]
    unit = _unit(counts)
    latest = _for_each(counts[-1:], unit)
    are_alike = [math.isclose(_for_each([each], unit), latest, rel_tol=_ALIKE) for each in counts]
    stayed = len(list(takewhile(bool, reversed(are_alike))))
    return counts[-stayed:] if 1 < stayed == sum(are_alike) else counts


def _mean_for_each(process: Process, counts: list[Arithmetic], unit: str) -> float:
    """Weighs what stood after each count by the work up to the next. If that next count shows a
    change to have stayed, the change holds from the first."""
    if len({_for_each([count], unit) for count in counts}) == 1:
        return _for_each(counts, unit)
    starts = [0, *(_done(process, count.t_ns, unit) for count in counts[1:])]
    ends = [*starts[1:], _done(process, process.t_ns, unit)]
    total = weight = 0.0
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        recent = counts[max(0, at + 2 - _COUNTS_AVERAGED) : at + 2]
        standing = _standing(recent)
        if len(standing) == len(recent) and len(before := _standing(recent[:-1] or recent)) > 1:
            standing = before
        total += _for_each(standing, unit) * max(0, end - start)
        weight += max(0, end - start)
    return total / weight if weight else _for_each(counts, unit)


def _done(process: Process, t_ns: int, unit: str) -> int:
    return getattr(process.progress.at(t_ns), unit, None) or 0
