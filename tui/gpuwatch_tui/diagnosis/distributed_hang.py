"""When one rank sticks, all do. This names the one at fault: by the calls that they wait in, or
where those are unknown, as the one whose stack differs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Final, NamedTuple

from msgspec.structs import replace as replace_field

from gpuwatch.records import blockage_words
from gpuwatch.records.blockage_words import has, named
from gpuwatch.records.blockages import Blockage, Cause
from gpuwatch.records.collectives import DDP
from gpuwatch.records.hang_policy import SHORTEST_S, is_in_the_model, is_slow_by_nature
from gpuwatch.records.structs import Place
from gpuwatch.sampling.stacks.origins import is_installed
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import waiting_ranks
from gpuwatch_tui.diagnosis.finding import Finding, in_phase, rank_and_host, where
from gpuwatch_tui.diagnosis.stacks import blamed_place, stacks_of
from gpuwatch_tui.diagnosis.waiting_ranks import Moment
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.sites import site_totals
from gpuwatch_tui.model.window import Window

# A rank in a backward pass is likely waiting for the others' gradients.
WAITING_FOR_PEERS: Final = ("communication", "backward")
_MOST_GROUPS: Final = 6
_MOST_CALLS: Final = 4
_LATELY_NS: Final = 2_000_000_000
_FRAME: Final = re.compile(r'File "(.+)", line (\d+),? in (\S+)')

_SAME_CALLS: Final = "Every rank must make the same collective calls, in the same order."
_UNEVEN: Final = (
    "If a rank left the loop early, give each the same number of batches, or use DDP's join(). "
    "If not, check that every rank makes the same collective calls."
)
_ADVICE: Final = {
    Cause.LAG: "Its GPU may have failed: see its log, and dmesg on its host.",
    Cause.UNDERWAY: "Check the network and the GPUs. NCCL_DEBUG=WARN shows NCCL's errors.",
}


class _Position(NamedTuple):
    state: str | None = None  # It is set for a rank whose stack says nothing.
    lines: tuple[tuple[str, int], ...] = ()
    waits_for_peers: bool = False
    is_at_fault: bool = False
    is_fetching: bool = False


def explain(stuck: Finding, windows: Sequence[Window]) -> Finding:
    """Rewrites `stuck`, the hang of the rank that looks worst by itself, in the light of all."""
    moment = waiting_ranks.moment_of_hang(windows)
    blockage = moment.blockage
    by_position: defaultdict[_Position, list[Window]] = defaultdict(list)
    for window in moment.windows.values():
        by_position[_position(window, moment, blockage)].append(window)
    oddness = {position: _oddness(position, group) for position, group in by_position.items()}
    groups = dict(sorted(by_position.items(), key=lambda each: oddness[each[0]], reverse=True))
    shown = list(groups.items())[:_MOST_GROUPS]
    stacks = [
        replace_field(stack, owner=f"{named(_ranks(group))}, {stack.owner}")
        for number, (_, group) in enumerate(shown)
        for stack in stacks_of(group[0])[: 1 if number else None]
    ]
    evidence = [*stuck.evidence, *_calls(moment), *(_describe(*each) for each in shown)]
    found = replace(stuck, evidence=evidence, stacks=stacks)
    lasted = units.elapsed(stuck.lost_s or 0)
    if blockage is not None and blockage.cause is not Cause.ABSENCE:
        return _among_calls(found, moment, blockage)
    if blockage is not None and blockage.at_fault:
        return _awaited(found, moment, shown[0][1], blockage.held, blockage)
    if len(groups) == 1:
        return replace(found, summary=f"Every rank: {stuck.summary}", rank=None)
    (first, odd), (second, _), *_ = shown
    if oddness[first] == oddness[second]:
        summary = f"Stuck for {lasted}, with ranks on different lines"
        return replace(found, summary=summary, advice=_UNEVEN, rank=None, place=None)
    waiting = [w for each in list(groups)[1:] if each.waits_for_peers for w in groups[each]]
    if waiting and (_is_outside_the_step(odd[0]) or odd[0].process.rank != stuck.rank):
        return _awaited(found, moment, odd, set(_ranks(waiting)), None)
    return found


def _among_calls(found: Finding, moment: Moment, blockage: Blockage) -> Finding:
    """Words a hang in which the ranks at fault, if any, are themselves in a call."""
    rank = next(iter(blockage.at_fault), None)
    call = blockage.sides[0].call if blockage.sides else blockage.meetings[0].call
    title = "Deadlock" if blockage.sides else "Stuck"
    lasted = f"{title} for {units.elapsed(found.lost_s or 0)}"
    lasted += ", until the timeout" if moment.timeout else ""
    now = moment.windows[min(blockage.inside) if rank is None else rank].last
    return replace(
        found,
        summary=f"{lasted}: {blockage_words.what_holds(blockage)}",
        advice=_ADVICE.get(blockage.cause) or _deadlock_advice(moment, blockage),
        place=call.place,
        phase=now.activity,
        rank=rank,
        names_rank=True,
    )


def _deadlock_advice(moment: Moment, blockage: Blockage) -> str:
    calls = [side.call for side in blockage.sides]
    states = [moment.job.ranks[side.ranks[0]] for side in blockage.sides]
    if all(call.is_message for call in calls):
        return "Have one side send first and the other receive, or use batch_isend_irecv."
    if blockage.cause is Cause.CROSSED:
        return (
            "A GPU runs these calls one after another. Make them in the same order on every rank."
        )
    if calls[0].made_by == DDP and states[0].now.activity == "eval":
        return "DDP shares its buffers in a forward pass. To validate alone, call model.module."
    if len({state.steps_so_far for state in states}) > 1:
        return _UNEVEN
    if blockage.cause is Cause.MISMATCH and len({call.operation for call in calls}) == 1:
        return "Every rank must give this collective the same number and type of elements."
    return _SAME_CALLS


def _awaited(
    found: Finding, moment: Moment, odd: list[Window], waiting: set[int], blockage: Blockage | None
) -> Finding:
    """Words a hang in which some ranks wait for others, which wait for nobody."""
    window, process = odd[0], odd[0].process
    state, place = moment.job.ranks[process.rank], blamed_place(window) or _latest_line(window)
    if state.has_ended:
        # With no end on record, it may have held the GIL until the whole job was killed.
        is_outlived = not all(each.process.is_over for each in moment.windows.values())
        what = "died first" if process.end is not None or is_outlived else "fell silent"
        what = "left the loop and finished" if process.state == "finished" else what
        # With no last word, its count is that of its last heartbeat.
        what += f" after {units.count(window.last.steps, 'step')}"
        what += " or more" if process.end is None else ""
        place = _last_line(process)
        advice = _UNEVEN if process.state == "finished" else f"{process.error}"
    elif state.silent_s >= SHORTEST_S:
        what, place = "has fallen silent", None
        advice = f"{found.summary}. {found.advice}" if found.rank == process.rank else found.advice
    elif blockage is None:
        what = "is outside the step" if _is_outside_the_step(window) else "differs"
        advice = _UNEVEN
    else:
        what = f"{has(_ranks(odd))} not {blockage_words.missed(blockage, process.rank)}"
        advice = _absence_advice(window, moment)
    what += f", at {where(place)}" if place else ""
    who = rank_and_host(process) if len(odd) == 1 else named(_ranks(odd)).capitalize()
    waited_s = max(moment.job.ranks[rank].quiet_s for rank in waiting)
    waited = f"{named(waiting)} {has(waiting)} waited {units.elapsed(waited_s)}"
    if moment.timeout is not None:
        waited = f"rank {moment.timeout.rank} timed out after {units.elapsed(found.lost_s or 0)}"
    found = replace(found, summary=f"{who} {what}; {waited}", advice=advice, place=place)
    return replace(found, phase=window.last.activity, rank=process.rank, names_rank=True)


def _absence_advice(window: Window, moment: Moment) -> str:
    now = window.last
    if moment.timeout and (is_slow_by_nature(now) or now.quiet_ns < _LATELY_NS):
        return (
            "It was still at work. Share that work among the ranks, or give init_process_group "
            "a longer timeout."
        )
    if now.fetching:
        return "It is waiting for a batch. See what that line waits for."
    doing = "whether that work will end" if now.computing else "what that line waits for"
    return f"See {doing}. {_UNEVEN}" if _is_outside_the_step(window) else f"See {doing}."


def _calls(moment: Moment) -> list[str]:
    """Words the calls that are waited in, with those at the root first."""
    first = moment.blockage.meetings if moment.blockage else []
    recorded = [m for m in dict.fromkeys([*first, *moment.job.waits.meetings]) if not m.is_guessed]
    lines = list(map(blockage_words.describe, recorded[:_MOST_CALLS]))
    if more := len(recorded[_MOST_CALLS:]):
        lines.append(f"Ranks wait in {units.count(more, 'other call')} too.")
    return lines


def _last_line(process: Process) -> Place | None:
    """Returns the script's innermost line in the traceback that the process left."""
    words = process.last_words or ""
    frames = [Place(file, int(line), function) for file, line, function in _FRAME.findall(words)]
    innermost_first = frames if "most recent call first" in words else reversed(frames)
    return next((place for place in innermost_first if not is_installed(place.file)), None)


def _latest_line(window: Window) -> Place | None:
    """A rank on the move sends no stacks, so its samples say where it is."""
    totals = site_totals(window.process, window.end_ns - _LATELY_NS, window.end_ns)
    return next((total.site.place for total in totals if not total.in_worker), None)


def _places(window: Window) -> list[Place]:
    return next((stack.places for stack in stacks_of(window)), [])


def _position(window: Window, moment: Moment, blockage: Blockage | None) -> _Position:
    rank = window.process.rank
    state, is_at_fault = moment.job.ranks[rank], blockage is not None and rank in blockage.at_fault
    if state.has_ended or state.silent_s >= SHORTEST_S:
        word = window.process.state if state.has_ended else "silent"
        return _Position(word, is_at_fault=is_at_fault)
    waits = window.last.activity in WAITING_FOR_PEERS or state.waits
    own = tuple((place.function, place.line) for place in _places(window) if not place.library)
    return _Position(None, own, waits, is_at_fault, window.last.fetching)


def _is_outside_the_step(window: Window) -> bool:
    """Whether it is neither in a fetch or the model, nor on a line that was ever sampled."""
    places, now = _places(window), window.last
    if not places or now.fetching or is_in_the_model(stacks_of(window)):
        return False
    place, totals = blamed_place(window), site_totals(window.process, -1, now.t_ns - now.quiet_ns)
    return all(total.site.place != place for total in totals)


def _oddness(position: _Position, group: list[Window]) -> tuple[int, ...]:
    """Returns a key that sorts ranks by how likely they are at fault, strongest sign first."""
    window = group[0]
    return (
        position.is_at_fault,
        position.state == "silent",
        position.state is not None,
        position.state is not None and bool(window.process.error),
        position.is_fetching,
        window.last.activity != "communication",
        _is_outside_the_step(window),
        -len(group),
    )


def _ranks(group: list[Window]) -> list[int]:
    return [window.process.rank for window in group]


def _describe(position: _Position, group: list[Window]) -> str:
    window = group[0]
    place = blamed_place(window)
    doing = in_phase(window.last.activity) + (f", at {where(place)}" if place else "")
    state = position.state or doing
    return f"{named(_ranks(group)).capitalize()}: {state}, after step {window.last.steps:,}."
