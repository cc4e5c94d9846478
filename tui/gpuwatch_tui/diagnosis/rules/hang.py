from enum import IntEnum, auto

from gpuwatch.records import hang_policy
from gpuwatch.records.hang_policy import SHORTEST_S
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import distributed_hang, waiting_ranks
from gpuwatch_tui.diagnosis.finding import Finding, Severity, where
from gpuwatch_tui.diagnosis.rule import Case, Loss, rule
from gpuwatch_tui.diagnosis.stacks import blamed_place, stacks_of
from gpuwatch_tui.diagnosis.waiting_ranks import Moment
from gpuwatch_tui.model.window import Window


class _Suspicion(IntEnum):
    """How likely a rank is to be the cause, since when one rank sticks, all do."""

    WAITING_FOR_PEERS = auto()
    IN_ITS_OWN_CODE = auto()
    FETCHING = auto()
    SILENT = auto()


def _suspicion(window: Window) -> _Suspicion:
    if window.process.overdue_s >= SHORTEST_S:
        return _Suspicion.SILENT
    if window.last.fetching:
        return _Suspicion.FETCHING
    is_waiting = window.last.activity in distributed_hang.WAITING_FOR_PEERS
    return _Suspicion.WAITING_FOR_PEERS if is_waiting else _Suspicion.IN_ITS_OWN_CODE


@rule(
    "hang",
    loss=Loss.ELSEWHERE,
    severity=Severity.STANDSTILL,
    suspicion=_suspicion,
    explain_across_ranks=distributed_hang.explain,
)
def check(case: Case) -> Finding | None:
    window, process, now = case.window, case.window.process, case.window.last
    if (fatal := waiting_ranks.fatal_wait(case.peers)) is not None:
        return _ended_waiting(fatal)
    if window.is_latest and process.state in ("finished", "failed"):
        return None
    is_live = window.is_latest and process.state == "running"
    silent_s = process.overdue_s if is_live else 0.0
    if process.liveness.status == "stopped" and silent_s >= SHORTEST_S:
        pid = process.start.process.pid if process.start else "PID"
        summary = f"Stopped for {units.elapsed(silent_s)}, by a signal or a debugger"
        return Finding(summary, f"Run: kill -CONT {pid}", silent_s, urgent=True)
    quiet_s = now.quiet_ns / 1e9 + silent_s
    if quiet_s < SHORTEST_S or not waiting_ranks.present(case.peers).job.is_stuck(process.rank):
        return None
    stacks, usual_ns = stacks_of(window), process.steps.usual_ns
    place = blamed_place(window)
    summary = f"Stuck for {units.elapsed(quiet_s)}{hang_policy.waiting_for(now)}"
    summary += f", at {where(place)}" if place else ""
    advice = "See what that line waits for." if place else "See where it is."
    if place and now.computing and not now.fetching:
        advice = "It is busy there, and not blocked: see whether that work will end."
    if silent_s >= SHORTEST_S:
        summary = f"No heartbeat for {units.elapsed(silent_s)}: a call is holding the GIL"
        if process.liveness.status == "unknown":
            summary = f"No heartbeat for {units.elapsed(silent_s)}: it is dead, stopped or cut off"
        advice = "On its machine, gpuwatch stacks PID can show where it is."
    elif is_live:
        advice += " gpuwatch stacks shows every thread."
    usual = units.duration(usual_ns and usual_ns / 1e9)
    evidence = [f"Nothing has moved since step {now.steps:,}. A usual step takes {usual}."]
    phase = now.activity
    return Finding(
        summary, advice, quiet_s, phase, place=place, evidence=evidence, stacks=stacks, urgent=True
    )


def _ended_waiting(moment: Moment) -> Finding:
    """Returns the bare facts, which `distributed_hang.explain` then puts down to a rank."""
    waited_s = max((moment.job.ranks[rank].quiet_s for rank in moment.job.waits.waiting), default=0)
    summary = f"Stuck for {units.elapsed(waited_s)} waiting for peers"
    if (timeout := moment.timeout) is not None:
        waited_s = (timeout.call.timeout_ns or 0) / 1e9
        summary = f"Rank {timeout.rank} timed out after {units.elapsed(waited_s)} waiting for peers"
    return Finding(summary, "See where each rank was.", waited_s, "communication", urgent=True)
