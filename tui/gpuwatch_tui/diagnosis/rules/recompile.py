from gpuwatch_tui.diagnosis.finding import Finding, at, culprit
from gpuwatch_tui.diagnosis.rule import Case, Scope, rule

# A second graph for the last, short batch and a third for validation are usual.
_FEWEST_RECOMPILES = 3


@rule("recompile", scope=Scope.ONE_RANK_WITH_PAUSES)
def check(case: Case) -> Finding | None:
    window = case.window
    already_s = window.first.time_ns.get("compile", 0) / 1e9
    first_s = max(0.0, window.process.steps.first_compile_ns / 1e9 - already_s)
    lost_s = window.time_s["compile"] - first_s
    again = [event for event in window.events("compile") if event.step > 1]
    if len(again) < _FEWEST_RECOMPILES or not case.matters(lost_s):
        return None
    totals = window.sites(["compile"])
    blame = culprit(totals)
    summary = f"Recompiling takes {case.part(lost_s)} of the time{at(blame, totals)}"
    advice = "Run with TORCH_LOGS=recompiles to see why. If shapes vary, try dynamic=True."
    evidence = [
        case.timed(lost_s, "compiling, after the first step"),
        f"At least {len(again)} steps compiled, among them step {again[-1].step:,}."
        if window.is_sampled
        else f"{len(again)} steps compiled, the last of them step {again[-1].step:,}.",
        "Padding inputs to a fixed shape also stops it, but may cost more than it saves.",
    ]
    return Finding(summary, advice, lost_s, phase="compile", blame=blame, evidence=evidence)
