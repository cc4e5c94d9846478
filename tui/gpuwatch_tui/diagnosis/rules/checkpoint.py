from gpuwatch_tui.diagnosis import pauses
from gpuwatch_tui.diagnosis.finding import Finding, at, culprit, sampled_lines
from gpuwatch_tui.diagnosis.fix import Fix, advised
from gpuwatch_tui.diagnosis.rule import Case, Scope, rule


@rule("checkpoint", scope=Scope.ONE_RANK_WITH_PAUSES)
def check(case: Case) -> Finding | None:
    lost_s = case.window.time_s["checkpoint"]
    repeats = pauses.repeats_of(case, "checkpoint")
    if not case.matters(lost_s) or pauses.follows_training(case, repeats):
        return None
    totals = case.window.sites(["checkpoint"])
    blame = culprit(totals)
    finding = Finding(
        f"Saving checkpoints takes {case.part(lost_s)} of the time{at(blame, totals)}",
        "",
        lost_s=lost_s,
        phase="checkpoint",
        blame=blame,
        evidence=[
            case.timed(lost_s, "saving"),
            *pauses.frequency(repeats),
            *sampled_lines(totals),
        ],
    )
    # Saving in the background hides no more than the rest of the job lasts.
    hidden_s = min(lost_s, case.window.seconds - lost_s)
    otherwise = Fix("Save in the background, with dcp.async_save.", hidden_s)
    if any("async_save" in (total.site.call or "") for total in totals):
        otherwise = Fix("Save half as much, say by leaving out frozen weights.", lost_s / 2)
    return advised(case, finding, [pauses.less_often(case, "Save", repeats, lost_s)], otherwise)
