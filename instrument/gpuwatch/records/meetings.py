"""Sets the ranks' unfinished calls side by side, to see who is in each and who is awaited."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final

from gpuwatch.records.collectives import Call, Collectives, is_for_messages, is_gloos

# Every rank must give these as many bytes. The others, such as all_to_all, may be uneven.
_EVEN: Final = frozenset(
    {"all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor"}
)


@dataclass(eq=False)
class Meeting:
    """One collective or message. Each rank that should take part is in one of these fields."""

    calls: dict[int, Call]  # of the ranks that have entered it and not finished
    absent: set[int] = field(default_factory=set)
    passed: set[int] = field(default_factory=set)  # they have entered it, and gone on
    unseen: set[int] = field(default_factory=set)
    # Of `calls`, the ranks whose devices have an earlier call to finish.
    queued: set[int] = field(default_factory=set)

    @property
    def call(self) -> Call:
        return next(iter(self.calls.values()))

    @property
    def is_guessed(self) -> bool:
        """Whether only the ranks' counts show it, with no record of the call."""
        return not self.call.operation

    @property
    def delayed(self) -> set[int]:
        """The ranks that have entered it, and may still be what holds it up."""
        return self.queued if self.call.on_device else self.passed

    def versions(self) -> list[list[int]]:
        """Groups its ranks by what they have called. Two groups or more are a mismatch."""
        ranks: defaultdict[object, list[int]] = defaultdict(list)
        for rank, call in self.calls.items():
            size = call.size_bytes if call.operation in _EVEN else None
            ranks[None if call.is_message else (call.operation, size)].append(rank)
        return list(ranks.values())


def meetings_of(ranks: Mapping[int, Collectives | None]) -> list[Meeting]:
    """Returns them oldest first. A rank with `None` is on the move, or can say nothing."""
    read = {rank: own for rank, own in sorted(ranks.items()) if own is not None and own.entered}
    found: dict[tuple[str, int], Meeting] = {}
    for rank, own in read.items():
        first_ns = max((call.age_ns for call in own.unfinished if call.on_device), default=0)
        for call in own.unfinished:
            meeting = found.setdefault((call.channel, call.number), Meeting({}))
            meeting.calls[rank] = call
            if call.on_device and call.age_ns < first_ns:
                meeting.queued.add(rank)
    for (channel, number), meeting in found.items():
        for rank in set(meeting.call.ranks) - meeting.calls.keys():
            if rank not in ranks:
                meeting.unseen.add(rank)
            elif rank in read and _has_passed(read[rank], channel, number):
                meeting.passed.add(rank)
            else:
                meeting.absent.add(rank)

    def age_ns(meeting: Meeting) -> int:
        return max(call.age_ns + read[rank].still_ns for rank, call in meeting.calls.items())

    return [*sorted(found.values(), key=age_ns, reverse=True), *_guessed(read)]


def _has_passed(own: Collectives, channel: str, number: int) -> bool:
    is_behind = any(call.channel == channel and call.number < number for call in own.unfinished)
    return own.entered.get(channel, 0) >= number and not is_behind


def _guessed(ranks: Mapping[int, Collectives]) -> Iterator[Meeting]:
    """Where torch has no record of a call, a rank is taken to wait for those that are behind it."""
    counts: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for rank, own in ranks.items():
        for channel, count in own.entered.items():
            counts[channel][rank] = count
    blind = {rank for rank, own in ranks.items() if own.waits and not own.unfinished}
    for channel, entered in counts.items():
        fewest = min(entered.values())
        ahead = [rank for rank, count in entered.items() if count > fewest and rank in blind]
        behind = {rank for rank, count in entered.items() if count == fewest}
        if is_gloos(channel):  # A rank that waits there is in some call, which may be this one.
            behind -= blind
        if ahead and behind and not is_for_messages(channel):
            call = Call(channel, fewest + 1, "", list(entered))
            yield Meeting(dict.fromkeys(ahead, call), behind)
