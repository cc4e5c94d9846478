"""Follows who waits for whom, to what holds the ranks up. `hang_policy` says if that is a hang."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gpuwatch.records.collectives import Call, Collectives
from gpuwatch.records.meetings import Meeting, meetings_of

Awaited = Callable[[Meeting], set[int]]


class Cause(Enum):
    MISMATCH = auto()  # Ranks have made different calls at the same place in a channel.
    CYCLE = auto()  # Each waits in a call that the next has not entered.
    CROSSED = auto()  # Each waits in a call that the next has entered, but put behind another.
    LAG = auto()  # A rank's device has not finished a call that its peers have.
    ABSENCE = auto()  # A rank that is awaited waits for nobody.
    UNDERWAY = auto()  # All have entered the same call, which may only be long.


class Side(NamedTuple):
    ranks: list[int]
    call: Call


@dataclass(frozen=True)
class Blockage:
    cause: Cause
    at_fault: list[int]  # It is empty if no rank stands out.
    held: set[int]  # These wait because of it, at first or second hand.
    meetings: list[Meeting]  # where it is, with the one to name first
    sides: tuple[Side, ...] = ()  # of a mismatch, or of a cycle in its order; the oddest leads

    @property
    def is_deadlock(self) -> bool:
        """Whether no amount of time can end it."""
        return self.cause in (Cause.MISMATCH, Cause.CYCLE)

    @property
    def inside(self) -> set[int]:
        return {rank for meeting in self.meetings for rank in meeting.calls}


def _absent(meeting: Meeting) -> set[int]:
    return meeting.absent | meeting.unseen


def _absent_or_delayed(meeting: Meeting) -> set[int]:
    return _absent(meeting) or meeting.delayed


class Waits:
    """The calls in which a job's ranks wait. `progress` says how far a rank has trained, which
    tells the side of a deadlock that has left the loop."""

    def __init__(
        self, ranks: Mapping[int, Collectives | None], progress: Callable[[int], float]
    ) -> None:
        self._progress = progress
        self._ranks = ranks
        blocked = {rank for rank, own in ranks.items() if own is not None and own.waits}
        self.meetings = [each for each in meetings_of(ranks) if not blocked.isdisjoint(each.calls)]
        self.waiting = {rank for each in self.meetings for rank in each.calls} & blocked

    def blockages(self) -> Iterator[Blockage]:
        """Yields them with the surest first."""
        if mismatched := [each for each in self.meetings if len(each.versions()) > 1]:
            oldest = mismatched[0]
            sides = [Side(ranks, oldest.calls[ranks[0]]) for ranks in oldest.versions()]
            yield self._between(Cause.MISMATCH, sides, [oldest])
        if cycle := self._cycle(Cause.CYCLE, _absent):
            yield cycle
        elif crossed := self._cycle(Cause.CROSSED, _absent_or_delayed):
            yield crossed
        unhindered = [each for each in self.meetings if not _absent_or_delayed(each)]
        if lagging := [each for each in unhindered if each.passed]:
            late = sorted({rank for each in lagging for rank in each.calls})
            yield Blockage(Cause.LAG, late, self._held_by(late), lagging)
        if absence := self._absence():
            yield absence
        if underway := [each for each in unhindered if not each.passed and each not in mismatched]:
            inside = (rank for each in underway for rank in each.calls)
            yield Blockage(Cause.UNDERWAY, [], self._held_by(inside), underway)

    def _held_by(self, ranks: Iterable[int], awaited: Awaited = _absent_or_delayed) -> set[int]:
        """Returns the waiting ranks among these, and all that wait for one of them in the end."""
        reached, left = set(ranks), self.meetings
        while near := {each for each in left if not reached.isdisjoint(awaited(each))}:
            reached.update(rank for each in near for rank in each.calls if rank in self.waiting)
            left = [each for each in left if each not in near]
        return reached & self.waiting

    def _absence(self) -> Blockage | None:
        outside = {each: _absent_or_delayed(each) - self.waiting for each in self.meetings}
        missed = {each: ranks for each, ranks in outside.items() if ranks}
        if not missed:
            return None
        awaited = set[int]().union(*missed.values())
        seen = sorted(awaited & self._ranks.keys())
        return Blockage(Cause.ABSENCE, seen, self._held_by(awaited), list(missed))

    def _cycle(self, cause: Cause, awaited: Awaited) -> Blockage | None:
        """Finds one among the ranks that can hope for nothing: no call of theirs has all its
        ranks, and none leads to a rank that is free to come."""
        free = {rank for each in self.meetings for rank in awaited(each)} - self.waiting
        for meeting in self.meetings:
            if meeting.is_guessed or not awaited(meeting):
                free.update(meeting.calls)
        if not (trapped := self.waiting - free - self._held_by(free, awaited)):
            return None
        path: list[Meeting] = []
        meeting = self._oldest_of(min(trapped))
        while meeting not in path:
            path.append(meeting)
            meeting = self._oldest_of(min(awaited(meeting)))
        cycle = path[path.index(meeting) :]
        at_the_front = [sorted(each.calls.keys() - each.queued) for each in cycle]
        sides = [Side(r, each.calls[r[0]]) for each, r in zip(cycle, at_the_front, strict=True)]
        return self._between(cause, sides, cycle)

    def _oldest_of(self, rank: int) -> Meeting:
        own = (each for each in self.meetings if rank in each.calls)
        return max(own, key=lambda each: each.calls[rank].age_ns)

    def _between(self, cause: Cause, sides: list[Side], meetings: list[Meeting]) -> Blockage:
        """Blames the side with fewest ranks, then the least trained, then not in a barrier."""

        def usualness(side: Side) -> tuple[int, float, bool]:
            ranks, call = side
            return len(ranks), self._progress(ranks[0]), call.operation == "barrier"

        keys = list(map(usualness, sides))
        odd = keys.index(min(keys))
        at_fault = sides[odd].ranks if keys.count(keys[odd]) == 1 else []
        held = self._held_by(rank for side in sides for rank in side.ranks)
        return Blockage(cause, at_fault, held, meetings, (*sides[odd:], *sides[:odd]))
