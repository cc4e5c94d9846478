from gpuwatch_tui.diagnosis.finding import Case, Finding, at, culprit, rhythm, sampled_lines, timed


def check(case: Case) -> Finding | None:
    lost_s = case.window.time_s["checkpoint"]
    if not case.matters(lost_s):
        return None
    totals = case.window.sites(["checkpoint"])
    blame = culprit(totals)
    return case.finding(
        "checkpoint",
        f"Saving checkpoints takes {case.part(lost_s)} of the time{at(blame, totals)}",
        "Save less often, or in the background with dcp.async_save.",
        lost_s=lost_s,
        phase="checkpoint",
        blame=blame,
        evidence=[
            timed(case, lost_s, "saving"),
            *rhythm(case.window.unbroken_events("checkpoint")),
            *sampled_lines(totals, "it"),
        ],
    )
