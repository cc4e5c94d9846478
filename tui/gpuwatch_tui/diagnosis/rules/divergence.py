from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import saves
from gpuwatch_tui.diagnosis.finding import Finding, Severity
from gpuwatch_tui.diagnosis.rule import Case, rule

_ADVICE = (
    "Resume from a checkpoint before that step, with a lower learning rate or clipped gradients."
)


@rule("divergence", severity=Severity.FAULT)
def check(case: Case) -> Finding | None:
    rise = case.window.process.troubles.divergence(case.window.end_ns)
    if rise is None:
        return None
    levels = f"from {units.number(rise.trend)} to {units.number(rise.level)}"
    evidence = [
        "These are medians of 20 steps, of the value that `backward` is called on.",
        saves.before(rise.step, [window.process for window in case.peers]),
    ]
    summary = f"The loss has risen {levels} since step {rise.step:,}, and stays there"
    return Finding(summary, _ADVICE, evidence=evidence, urgent=True, step=rise.step)
