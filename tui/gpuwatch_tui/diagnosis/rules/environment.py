"""An agent's environment is slow. Stepping it is part of the job, so only a large share counts."""

from typing import Final

from gpuwatch_tui.diagnosis import finding
from gpuwatch_tui.diagnosis.finding import Finding, at, culprit, sampled_lines
from gpuwatch_tui.diagnosis.rule import Case, rule
from gpuwatch_tui.model.sites import SiteTotal, seconds_in, shared_out

_SMALLEST_SHARE: Final = 0.2
_MOST_OF_A_ROLLOUT: Final = 0.5


@rule("host_code")
def check(case: Case) -> Finding | None:
    rollout_s = case.window.time_s["rollout"]
    if case.window.share("rollout") < _SMALLEST_SHARE:
        return None
    sampled = shared_out(case.window.sites(["rollout"]), rollout_s)
    totals = [total for total in sampled if total.site.role == "environment"]
    is_an_object = bool(totals)
    totals = totals or list(filter(_is_apart_from_the_agent, sampled))
    lost_s = min(seconds_in(totals), case.lost_s("rollout"))
    if lost_s < _MOST_OF_A_ROLLOUT * rollout_s or not case.matters(lost_s):
        return None
    if lost_s < _SMALLEST_SHARE * case.window.seconds or not finding.is_well_sampled(totals):
        return None
    blame = culprit(totals)
    subject = "The environment" if is_an_object else "Code between the agent's actions"
    target = finding.fix_at(blame) if blame else "each step of the environment"
    return Finding(
        f"{subject} takes {case.part(lost_s)} of the time{at(blame, totals)}",
        f"Make {target} cheaper, or step several environments at once, in other processes.",
        lost_s,
        "rollout",
        blame,
        [case.timed(rollout_s, "in rollouts"), *sampled_lines(totals, "the environment's time")],
        estimated=True,
    )


def _is_apart_from_the_agent(total: SiteTotal) -> bool:
    """An environment that is no object shows only as work beside torch's."""
    site = total.site
    return not site.role and not site.launches and site.scope != "loop"
