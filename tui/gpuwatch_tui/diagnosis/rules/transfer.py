from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding, at, called_function, culprit, where
from gpuwatch_tui.diagnosis.rule import Case, rule
from gpuwatch_tui.model.sites import by_line


@rule("transfer")
def check(case: Case) -> Finding | None:
    if case.exposure is None or not case.matters(lost_s := case.exposure.in_phase_s("transfer")):
        return None
    totals = case.exposure.sites(["transfer"])
    blame = case.costly(culprit(totals))
    summary = f"The GPU waits for copies to or from the host {case.part(lost_s)} of the time"
    summary += at(blame, totals)
    advice = "Copy ahead on a second stream, from pinned memory with non_blocking=True. "
    advice += "Or copy less, such as uint8 in place of float32."
    if blame is not None and called_function(blame) == "cpu":
        advice = "Keep the tensor on the GPU, or reduce it there before copying it back."
    evidence = [case.timed(lost_s, "copying")]
    for line in by_line(totals)[:4]:
        times, each = units.count(line.samples, "time"), units.duration(line.seconds / line.samples)
        evidence.append(f"{where(line.site.place)} copied {times}, for {each} each.")
    evidence.append(
        "Pinned memory shortens a copy. To overlap it with kernels, use a second stream."
    )
    return Finding(summary, advice, lost_s, phase="transfer", blame=blame, evidence=evidence)
