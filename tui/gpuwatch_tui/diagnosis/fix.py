"""A change that would help, and the choice of the one that a finding names."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.rule import Case

# A setting's gain is sure and a rewrite's is only a bound, so a setting leads with this much of it.
_WORTH_OF_A_BOUND: Final = 0.75


@dataclass(frozen=True)
class Fix:
    advice: str
    saved_s: float
    is_forecast: bool = False  # It changes a setting. Otherwise, the gain is a bound.
    # This is under 1 for a fix that gives something up, or that changes more than is needed.
    preference: float = 1.0

    @property
    def worth_s(self) -> float:
        return self.saved_s * self.preference * (1 if self.is_forecast else _WORTH_OF_A_BOUND)


def advised(case: Case, finding: Finding, fixes: Iterable[Fix | None], otherwise: Fix) -> Finding:
    """Gives the finding the fix that buys most for certain, and lists the others as evidence."""
    helpful = [fix for fix in fixes if fix is not None and fix.saved_s > 0]
    chosen, *others = sorted(helpful, key=lambda fix: -fix.worth_s) or [otherwise]
    alternatives = [
        f"Another fix, {'about' if fix.is_forecast else 'up to'} {units.speedup(gain)} faster: "
        f"{fix.advice}"
        for fix in others
        if case.matters(fix.saved_s) and (gain := case.speedup(fix.saved_s))
    ]
    return replace(
        finding,
        advice=chosen.advice,
        saved_s=chosen.saved_s,
        is_forecast=chosen.is_forecast,
        evidence=[*finding.evidence, *alternatives],
    )
