"""Words a blockage, for the viewer's finding and the job's own alert alike."""

import os
from collections.abc import Callable, Collection, Sequence
from typing import Final

from gpuwatch.records.blockages import Blockage, Cause, Side
from gpuwatch.records.collectives import RECEIVE, SEND, Call
from gpuwatch.records.meetings import Meeting
from gpuwatch.records.places import Place

_MOST_RANKS_LISTED: Final = 4
_MOST_SIDES: Final = 3


def named(ranks: Collection[int]) -> str:
    if len(ranks) > _MOST_RANKS_LISTED:
        return f"{len(ranks):,} ranks"
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, sorted(ranks)))}"


def has(ranks: Collection[int]) -> str:
    return "has" if len(ranks) == 1 else "have"


def name_of(call: Call) -> str:
    if call.operation == SEND:
        return f"a send to rank {call.ranks[1]}"
    if call.operation == RECEIVE:
        return f"a recv from rank {call.ranks[0]}"
    return call.operation or "a collective"


def missed(blockage: Blockage, rank: int) -> str:
    """Says what an awaited rank has yet to do, as in "joined all_reduce"."""
    meeting = next(each for each in blockage.meetings if rank in each.absent | each.delayed)
    call = meeting.call
    if call.is_message:
        sender, receiver = call.ranks
        task = f"send to rank {receiver}" if rank == sender else f"recv from rank {sender}"
        return f"{'begun' if rank in meeting.absent else 'finished'} its {task}"
    return f"{'joined' if rank in meeting.absent else 'finished'} {name_of(call)}"


def what_holds(blockage: Blockage) -> str:
    """Returns a clause, such as "rank 1 has not joined all_reduce"."""
    call, sides, at_fault = blockage.meetings[0].call, blockage.sides, blockage.at_fault
    match blockage.cause:
        case Cause.MISMATCH:
            first, *others = _told_apart(sides, _with_tensors)
            return f"{first}, but {' and '.join(others)}"
        case Cause.CYCLE | Cause.CROSSED:
            each = ", and ".join(_told_apart(sides, _with_group))
            more = f", with {len(sides) - _MOST_SIDES} more" if len(sides) > _MOST_SIDES else ""
            return f"{each}{more}; each waits for {'the other' if len(sides) == 2 else 'the next'}"
        case Cause.LAG:
            return f"{named(at_fault)} {has(at_fault)} not finished {name_of(call)}, unlike peers"
        case Cause.ABSENCE:
            return f"{named(at_fault)} {has(at_fault)} not {missed(blockage, at_fault[0])}"
        case Cause.UNDERWAY:
            what = "a message" if call.is_message else name_of(call)
            return f"{what}{_at(call.place)} does not end, although all its ranks are in it"


def describe(meeting: Meeting) -> str:
    """Says which call it is, who has entered it and where, and who has not."""
    call = meeting.call
    title = f"Collective {call.number:,} in {call.group}, of {named(call.ranks)}"
    if call.is_message:
        title = f"A message from rank {call.ranks[0]} to rank {call.ranks[1]} in {call.group}"
    alike: dict[tuple[str, Place | None], list[int]] = {}
    for rank, own in meeting.calls.items():
        alike.setdefault((own.operation, own.place), []).append(rank)
    # An uneven collective would have a side for each rank, were they told apart by their shapes.
    groups = meeting.versions() if len(meeting.versions()) > len(alike) else list(alike.values())
    parts = [_is_in(Side(r, meeting.calls[r[0]]), _with_tensors) for r in groups[:_MOST_SIDES]]
    for ranks, state in (
        (meeting.queued, "queued it behind another call"),
        (meeting.passed, "gone past it"),
        (meeting.absent, "not reached it"),
        (meeting.unseen, "not been heard from"),
    ):
        if ranks:
            parts.append(f"{named(ranks)} {has(ranks)} {state}")
    return f"{title}: {'; '.join(parts)}."


def _told_apart(sides: Sequence[Side], in_detail: Callable[[Call], str]) -> list[str]:
    """Words each side, in detail only if their calls have the same name."""
    are_alike = len({name_of(side.call) for side in sides}) < len(sides)
    return [_is_in(side, in_detail if are_alike else name_of) for side in sides[:_MOST_SIDES]]


def _is_in(side: Side, name: Callable[[Call], str]) -> str:
    ranks, call = side
    return f"{named(ranks)} {'is' if len(ranks) == 1 else 'are'} in {name(call)}{_at(call.place)}"


def _with_tensors(call: Call) -> str:
    text = f"{call.operation} of {call.tensors}" if call.tensors else call.operation
    return f"{call.made_by}'s {text}" if call.made_by else text


def _with_group(call: Call) -> str:
    return f"{name_of(call)} of {call.group}"


def _at(place: Place | None) -> str:
    return f" at {os.path.basename(place.file)}:{place.line}" if place else ""
