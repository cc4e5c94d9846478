from dataclasses import replace

from gpuwatch_tui.diagnosis import pauses
from gpuwatch_tui.diagnosis.finding import Finding, at, culprit, sampled_lines
from gpuwatch_tui.diagnosis.fix import Fix, advised
from gpuwatch_tui.diagnosis.loading import fixes
from gpuwatch_tui.diagnosis.loading.feed import Feed
from gpuwatch_tui.diagnosis.rule import Case, Loss, Scope, rule

# Validating less tells the user less, so a fix that gives up nothing leads with this much of it.
_LESS_VALIDATION = 0.6


@rule("eval", scope=Scope.ONE_RANK_WITH_PAUSES, loss=Loss.ELSEWHERE)
def check(case: Case) -> Finding | None:
    lost_s = case.window.time_s["eval"]
    repeats = pauses.repeats_of(case, "eval")
    if not case.matters(lost_s) or pauses.follows_training(case, repeats):
        return None
    totals = case.window.sites(["eval"])
    evidence = [case.timed(lost_s, "running the model without training it")]
    evidence += pauses.frequency(repeats)
    options: list[Fix | None] = []
    if rarer := pauses.less_often(case, "Validate", repeats, lost_s):
        options.append(replace(rarer, preference=_LESS_VALIDATION))
    if (feed := Feed.of(case, "eval")) is not None and case.matters(feed.wait_s):
        evidence += [case.timed(feed.wait_s, "waiting for validation batches"), *feed.evidence()]
        found = [*fixes.settings_fixes(feed), fixes.cheaper_loading(feed)]
        options += map(_for_its_loader, filter(None, found))
        if feed.workers and feed.wait_s - feed.starting_s > lost_s / 2:
            totals = feed.loading_sites or totals
    blame = culprit(totals)
    finding = Finding(
        f"Validation takes {case.part(lost_s)} of the time{at(blame, totals)}",
        "",
        lost_s=lost_s,
        phase="eval",
        blame=blame,
        evidence=[*evidence, *sampled_lines(totals)],
    )
    return advised(case, finding, options, Fix("Validate on half as many samples.", lost_s / 2))


def _for_its_loader(fix: Fix) -> Fix:
    advice = f"In the validation loader, {fix.advice[0].lower()}{fix.advice[1:]}"
    return replace(fix, advice=advice)
