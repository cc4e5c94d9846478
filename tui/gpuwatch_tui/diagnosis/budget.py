"""Findings about the host can share a cause, and together cannot gain more than the idle time."""

from collections import defaultdict
from dataclasses import replace
from typing import Final

from gpuwatch_tui.diagnosis.rule import Candidate, Loss

_ROUNDING: Final = 0.001
_SHARED: Final = "This gain leaves out the time that a finding above already counts."


def within_idle_time(candidates: list[Candidate]) -> list[Candidate]:
    """Trims the gains that exceed it. Earlier findings are served first, and symptoms last."""
    claimed: defaultdict[int, float] = defaultdict(float)  # This is a share of each rank's time.
    trimmed = {}
    for candidate in sorted(candidates, key=lambda each: each.rule.is_symptom):
        rule, case, finding = candidate
        if case.exposure is None or not finding.lost_s or not _is_on_the_host(candidate):
            continue
        rank, seconds = case.window.process.rank, case.window.seconds
        evidence = [*finding.evidence, _SHARED] if rank in claimed else finding.evidence
        left_s = case.exposure.total_s - claimed[rank] * seconds
        if finding.lost_s > left_s + _ROUNDING * seconds:
            lost_s = left_s if case.matters(left_s) else None
            # The summary's share was measured and stays true, but it must not pass for the gain.
            gain = f"only {case.part(lost_s)} of the time" if lost_s else "little"
            finding = replace(
                finding,
                summary=f"{finding.summary}; a fix would save {gain}",
                lost_s=lost_s,
                saved_s=finding.saved_s and lost_s and min(finding.saved_s, lost_s),
                evidence=evidence,
            )
            finding = case.with_gain(finding)
            trimmed[rule.kind] = Candidate(rule, case, finding)
        claimed[rank] += (finding.lost_s or 0.0) / seconds
    return [trimmed.get(candidate.rule.kind, candidate) for candidate in candidates]


def _is_on_the_host(candidate: Candidate) -> bool:
    rule, case, finding = candidate
    if rule.loss is not Loss.BY_PHASE:
        return rule.loss is Loss.HOST
    if finding.rank is None or not finding.phase or not finding.lost_s or not case.exposure:
        return False
    return case.exposure.in_phase_s(finding.phase) > finding.lost_s / 2
