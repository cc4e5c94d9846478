"""Puts a run's pace and its first finding in one line."""

from gpuwatch.records.structs import clean_text
from gpuwatch_tui.diagnosis.verdict import Verdict, judge_now
from gpuwatch_tui.model.brief import Brief, Tone
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import all_clear, death, phrases


def of(run: Run, verdict: Verdict | None = None) -> Brief:
    """Describes a running job by its recent past, and one that has ended as a whole."""
    finding, tone = _first_finding(run, verdict or judge_now(run))
    pace = run.pace(run.t_ns if run.state == "running" else None)
    rate = None if pace.steps_per_s is None else phrases.rates(pace)[0]
    return Brief(clean_text(" ".join(finding.split())), tone, rate)


def _first_finding(run: Run, verdict: Verdict) -> tuple[str, Tone]:
    if (ending := death.of(run, verdict)) is not None:
        return ending.headline, "trouble"
    if verdict.findings:
        first = verdict.findings[0]
        return phrases.summary(first, run), "trouble" if first.urgent else "advice"
    clear = all_clear.of(verdict, run)
    return clear.headline, "healthy" if clear.standing is all_clear.Standing.HEALTHY else "neutral"
