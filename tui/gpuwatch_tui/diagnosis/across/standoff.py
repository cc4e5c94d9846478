"""When one rank sticks, all do. This groups them by stack, and names the one that differs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from msgspec.structs import replace as replace_field

from gpuwatch.records.patience import SHORTEST_S
from gpuwatch.records.structs import Place
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding, where, whereabouts
from gpuwatch_tui.diagnosis.rules import hang
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.window import Window, site_totals

_IN_A_STEP: Final = frozenset({"_engine_run_backward", "_call_impl"})
_MOST_GROUPS: Final = 6
_UNEVEN: Final = (
    "If it left the loop early, give each rank as many batches, or use DDP's join(). "
    "If not, see that every rank makes the same collective calls."
)


def explain(stuck: Finding, windows: Sequence[Window]) -> Finding:
    """`stuck` is the hang of the rank that looks worst by itself."""
    groups: defaultdict[object, list[Window]] = defaultdict(list)
    for window in windows:
        groups[_position(window)].append(window)
    ordered = sorted(groups.values(), key=_oddness, reverse=True)
    evidence = [*stuck.evidence, *map(_describe, ordered[:_MOST_GROUPS])]
    stacks = [
        replace_field(stack, owner=f"{_named(group)}, {stack.owner}")
        for group in ordered[:_MOST_GROUPS]
        for stack in hang.stacks_of(group[0])[: None if group is ordered[0] else 1]
    ]
    found = replace(stuck, evidence=evidence, stacks=stacks)
    if len(ordered) == 1 or _oddness(ordered[0]) == _oddness(ordered[1]):
        if len(ordered) == 1:
            return replace(found, summary=f"Every rank: {stuck.summary}", rank=None)
        summary = f"Stuck for {units.elapsed(stuck.lost_s or 0)}, with ranks on different lines"
        return replace(found, summary=summary, advice=_UNEVEN, rank=None, place=None)
    odd, others = ordered[0][0], [window for group in ordered[1:] for window in group]
    process, waiting = odd.process, [w for w in others if _waits_for_peers(w)]
    if not waiting or (process.rank == stuck.rank and not _is_outside_the_step(odd)):
        return found
    who = whereabouts(process) if len(ordered[0]) == 1 else _named(ordered[0]).capitalize()
    place, advice = hang.blamed_place(odd), _UNEVEN
    if _has_ended(odd):
        what = "left the loop and finished" if process.state == "finished" else "died first"
        what, place = f"{what} after {units.count(odd.last.steps, 'step')}", None
        advice = _UNEVEN if process.state == "finished" else f"{process.error}"
    else:
        what = "is outside the step" if _is_outside_the_step(odd) else "differs"
        what += f", at {where(place)}" if place else ""
    summary = f"{who} {what}; {_named(waiting)} {'has' if len(waiting) == 1 else 'have'} waited "
    return replace(
        found,
        summary=summary + units.elapsed(stuck.lost_s or 0),
        advice=advice,
        rank=process.rank,
        place=place,
        phase=odd.last.activity,
        names_rank=True,
    )


def _has_ended(window: Window) -> bool:
    return window.is_latest and window.process.state != "running" and not _was_stuck(window)


def _was_stuck(window: Window) -> bool:
    """When it was killed. Then its stack says more than its end does."""
    return window.process.state == "killed" and window.last.quiet_ns >= SHORTEST_S * 1e9 / 2


def _places(window: Window) -> list[Place]:
    return next((stack.places for stack in hang.stacks_of(window)), [])


def _position(window: Window) -> object:
    if _has_ended(window):
        return window.process.state
    if window.process.overdue_s >= SHORTEST_S and window.process.state == "running":
        return "silent"
    own = tuple((place.function, place.line) for place in _places(window) if not place.library)
    return own, _waits_for_peers(window), window.last.fetching


def _waits_for_peers(window: Window) -> bool:
    return not _has_ended(window) and window.last.activity in ("communication", "backward")


def _is_outside_the_step(window: Window) -> bool:
    """Neither in a fetch or the model, nor on a line that training was ever sampled on."""
    places, now = _places(window), window.last
    if not places or now.fetching or any(place.function in _IN_A_STEP for place in places):
        return False
    return not _was_sampled(window.process, hang.blamed_place(window), now.t_ns - now.quiet_ns)


def _was_sampled(process: Process, place: Place | None, before_ns: int) -> bool:
    return any(total.site.place == place for total in site_totals(process, -1, before_ns))


def _oddness(group: list[Window]) -> tuple[int, ...]:
    window = group[0]
    return (
        _position(window) == "silent",
        _has_ended(window) * (2 if window.process.error else 1),
        window.last.fetching,
        window.last.activity != "communication",
        _is_outside_the_step(window),
        -len(group),
    )


def _named(group: list[Window]) -> str:
    ranks = sorted(window.process.rank for window in group)
    if len(ranks) > 4:
        return f"{len(ranks):,} ranks"
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _describe(group: list[Window]) -> str:
    window, position = group[0], _position(group[0])
    place = hang.blamed_place(window)
    doing = f"in {window.last.activity}" + (f", at {where(place)}" if place else "")
    state = position if isinstance(position, str) else doing
    return f"{_named(group).capitalize()}: {state}, after step {window.last.steps:,}."
