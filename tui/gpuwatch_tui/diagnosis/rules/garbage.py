from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding, at, called_function, culprit
from gpuwatch_tui.diagnosis.rule import Case, rule
from gpuwatch_tui.diagnosis.rules import hot_spot
from gpuwatch_tui.model.sites import seconds_in


@rule("gc")
def check(case: Case) -> Finding | None:
    lost_s = case.window.time_s["gc"]
    if case.matters(lost_s) and (loop := case.once(hot_spot.check.check)) is not None:
        lost_s -= hot_spot.collecting_at(case, loop.lines)  # That finding counts them.
    if not case.matters(lost_s):
        return None
    # An automatic collection strikes at whichever line allocates, so only a call is to blame.
    calls = [t for t in case.window.sites() if called_function(t) == "collect"]
    blame = culprit(calls) if seconds_in(calls) > 0.3 * lost_s else None
    summary = f"Garbage collection takes {case.part(lost_s)} of the time{at(blame, calls)}"
    advice = "Call gc.freeze() after set-up, or gc.disable() and collect every 1,000 steps."
    if blame:
        advice = f"Remove the gc.collect() at {units.line_of(blame.site.place)}, or call it rarely."
    evidence = [case.timed(lost_s, "in Python's garbage collector"), *case.how_often("gc")]
    return Finding(summary, advice, lost_s, phase="gc", blame=blame, evidence=evidence)
