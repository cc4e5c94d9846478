"""Where the time that differs between runs is spent: in which phase, operators and rank."""

import statistics
from collections.abc import Sequence
from typing import Final, NamedTuple

from gpuwatch_tui.comparison.steady import Unit
from gpuwatch_tui.comparison.trial import Trial

Times = dict[str, float]

_STANDS_OUT: Final = 0.4  # of the spread, over what the other ranks have in the same phase


class Move(NamedTuple):
    name: str
    before_s: float
    after_s: float


class Carrier(NamedTuple):
    phase: str
    share: float  # of the spread in time between runs
    rank: int | None  # None if no rank stands out


def moves(before: Sequence[Times], after: Sequence[Times]) -> list[Move]:
    """Each side's mean, with the largest change first."""
    found = [
        Move(name, *(statistics.fmean(t.get(name, 0) for t in side) for side in (before, after)))
        for name in _names([*before, *after])
    ]
    return sorted(found, key=lambda move: -abs(move.after_s - move.before_s))


def family_moves(before: Sequence[Trial], after: Sequence[Trial], per: Unit) -> list[Move]:
    """Empty unless each side has a profile, and all are of a GPU or all of the host."""
    on_gpu = {t.profile.summary.gpu is not None for t in (*before, *after) if t.profile}
    sides = [[_families(t, per) for t in side if t.profile] for side in (before, after)]
    return moves(*sides) if all(sides) and len(on_gpu) == 1 else []


def _families(trial: Trial, per: Unit) -> Times:
    assert trial.profile and trial.profile.summary.steps
    summary = trial.profile.summary
    done = trial.profile.summary.steps * trial.rates[per] / trial.rates["steps"]
    spent = {f.name: f.device_ns if summary.gpu else f.self_cpu_ns for f in summary.families}
    return {name: ns / 1e9 / done for name, ns in spent.items() if ns}


def carrier(trials: Sequence[Trial], per: Unit) -> Carrier | None:
    shares = _shares_of_spread([trial.time_s(per) for trial in trials])
    if not shares:
        return None
    ranks = sorted(set.intersection(*(set(trial.shares) for trial in trials)))
    by_rank = {rank: _shares_of_spread([t.time_s(per, rank) for t in trials]) for rank in ranks}
    # The other ranks wait for a slow one, in `communication` or else unseen in `backward`.
    own = [phase for phase in shares if phase not in ("communication", "backward")]
    for phases in (own, ["backward"]) if len(ranks) > 1 else ():
        if standing := [found for phase in phases if (found := _odd_rank(by_rank, phase))]:
            return max(standing, key=lambda found: found.share)
    phase = max(shares, key=shares.__getitem__)
    return Carrier(phase, shares[phase], None)


def _odd_rank(by_rank: dict[int, Times], phase: str) -> Carrier | None:
    *others, (share, rank) = sorted((shares.get(phase, 0), r) for r, shares in by_rank.items())
    usual = statistics.median(other for other, _ in others)
    return Carrier(phase, share, rank) if share - usual >= _STANDS_OUT else None


def _shares_of_spread(runs: Sequence[Times]) -> Times:
    """Each phase's covariance with the total, over the total's variance. They add up to 1."""
    totals = [sum(times.values()) for times in runs]
    if max(totals) <= min(totals) * 1.001:
        return {}
    variance = statistics.variance(totals)
    return {
        name: statistics.covariance([times.get(name, 0) for times in runs], totals) / variance
        for name in _names(runs)
    }


def _names(runs: Sequence[Times]) -> list[str]:
    return list(dict.fromkeys(name for times in runs for name in times))
