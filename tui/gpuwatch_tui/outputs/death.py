"""What to say first of a job that has died: the cause, the script's own line, and the work lost."""

from typing import Final, NamedTuple

from gpuwatch.records import tracebacks
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import saves
from gpuwatch_tui.diagnosis.finding import Finding, Severity, where
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import phrases
from gpuwatch_tui.outputs.printing import clipped

_LONGEST_ERROR: Final = 480


class Death(NamedTuple):
    headline: str
    details: list[str]  # sentences, the most useful first
    finding: Finding | None  # It gave the headline, so it need not be listed again.


def of(run: Run, verdict: Verdict) -> Death | None:
    if run.error is None:
        return None
    process, lost = run.culprit, lost_work(run)
    causes = (f for f in verdict.findings if f.severity is Severity.DEATH)
    if (cause := next((f for f in causes if f.rank in (None, process.rank)), None)) is not None:
        return Death(phrases.summary(cause, run), [cause.advice, *filter(None, [lost])], cause)
    place = tracebacks.own_place(process.last_words or "")
    at = f"It happened at {where(place)}." if place else None
    # A job that was ended from outside may have been using too much.
    memory = None if process.end else phrases.last_memory(process)
    return Death(_in_brief(run.error), list(filter(None, [at, lost, memory])), None)


def _in_brief(error: str) -> str:
    """A worker's error holds its whole traceback, whose last line says most."""
    first, *rest = error.splitlines() or [""]
    if any(entry.place for entry in tracebacks.entries(error)):
        return clipped(f"{first} {rest[-1]}", _LONGEST_ERROR)
    return clipped(error, _LONGEST_ERROR)


def other_findings(death: Death | None, verdict: Verdict) -> list[Finding]:
    return [found for found in verdict.findings if death is None or found is not death.finding]


def lost_work(run: Run) -> str | None:
    steps, process = run.steps(), run.culprit
    if not steps or process.progress.items[-1].only_infers:
        return None
    for last in saves.of(run.ranks)[-1:]:
        if last.step >= steps:
            return f"No work was lost: {last.path} was saved after the last step."
        lost = f"{units.count(steps - last.step, 'step')} and {_since(run, last.t_ns)}"
        return f"Lost: {lost} since {last.path} was saved, at step {last.step:,}."
    if any(each.progress.items[-1].time_ns.get("checkpoint") for each in run.ranks):
        return None  # It saved something, and where is not on record.
    lost = f"{units.count(steps, 'step')} and {_since(run, process.steps.training_began_ns or 0)}"
    return f"No checkpoint was seen, so {lost} may be lost."


def _since(run: Run, t_ns: int) -> str:
    return units.duration(max(0, run.culprit.t_ns - t_ns) / 1e9)
