from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from gpuwatch.records.numerics import BatchIndices, Clue, NonFinite, Origin
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import saves
from gpuwatch_tui.diagnosis.finding import Finding, Severity
from gpuwatch_tui.diagnosis.rule import Case, rule
from gpuwatch_tui.model.window import Window

_IN_ORDER: Final[tuple[Origin, ...]] = ("weights", "batch", "loss", "gradients")
_ADVICE: Final[dict[Origin, str]] = {
    "weights": "Check how the model is initialised, and the checkpoint that it loads.",
    "batch": "Fix or drop the bad samples, and resume from a checkpoint before that step.",
    "loss": "Look for log(0), a root of a negative, a division by 0 or an overflow. If the loss"
    " rose first, lower the learning rate.",
    "gradients": "Look for sqrt or norm of 0, where the gradient is infinite. Clip the gradients,"
    " or lower the learning rate.",
}
_UNKNOWN: Final = "Check that batch, and run the step again under torch.autograd.detect_anomaly()."
_WITH_A_SCALER: Final = "Find what overflows in fp16: run that part in fp32, or use bf16."


def _first_across_ranks(finding: Finding, windows: Sequence[Window]) -> Finding:
    """The ranks share their gradients, so only the one that was first shows where it began."""
    found = [(w, bad) for w in windows if (bad := w.process.troubles.non_finite(w.end_ns))]
    window, first = min(found, key=lambda pair: _order(pair[1]))
    alike = [each.process.rank for each, bad in found if _order(bad) == _order(first)]
    is_alone = len(alike) == 1
    described = _describe(first, windows)
    notes = []
    if not is_alone:
        notes = [
            f"{len(alike):,} ranks saw it at the same step. These details are rank {alike[0]}'s."
        ]
    elif len(found) > 1:
        notes = ["The other ranks got it from this one, with the gradients."]
    return replace(
        described,
        evidence=[*described.evidence, *notes],
        rank=window.process.rank if is_alone else None,
        kind=finding.kind,
        severity=finding.severity,
    )


def _order(bad: NonFinite) -> tuple[int, int]:
    return bad.step, _IN_ORDER.index(bad.origins[0])


@rule(
    "non_finite",
    severity=Severity.FAULT,
    supersedes=("divergence",),
    explain_across_ranks=_first_across_ranks,
)
def check(case: Case) -> Finding | None:
    bad = case.window.process.troubles.non_finite(case.window.end_ns)
    return None if bad is None else _describe(bad, [case.window])


def _describe(bad: NonFinite, windows: Sequence[Window]) -> Finding:
    advice = _ADVICE[bad.origins[0]] if len(bad.origins) == 1 else _UNKNOWN
    if bad.scales is not None and bad.origins == ("gradients",):
        advice = _WITH_A_SCALER
    evidence = [*_evidence(bad), saves.before(bad.step, [window.process for window in windows])]
    return Finding(
        _summary(bad), advice, evidence=evidence, urgent=True, step=bad.step, module=bad.clue.module
    )


def _summary(bad: NonFinite) -> str:
    what, since = "NaN" if bad.is_nan else "infinite", f"since step {bad.step:,}"
    module = bad.clue.module
    match bad.origins:
        case ("weights",):
            return f"The weights{_of(module)} were {what} before the first step"
        case ("batch",):
            held = "NaN" if bad.is_nan else "an infinity"
            if bad.clue == Clue():  # On a GPU only the sum is known, and infinities can add to NaN.
                held = "NaN or an infinity"
            return f"The loss is not finite {since}, whose batch held {held}"
        case ("gradients",) if bad.scales is not None:
            skipped = units.count(bad.skipped_updates, "update")
            return f"The gradients overflow {since}: the scaler has skipped {skipped}"
        case ("gradients",):
            first = "" if module is None else f", first in {_named(module)}"
            return f"The gradients are not finite {since}{first}"
        case ("loss",) if module is not None:
            return (
                f"The loss is {what} {since}: it began in the forward pass, before {_named(module)}"
            )
    return f"The loss is {what} {since}"


def _named(module: str) -> str:
    return f"module `{module}`" if module else "the model itself"


def _of(module: str | None) -> str:
    return "" if module is None else f" of {_named(module)}"


def _evidence(bad: NonFinite) -> Iterator[str]:
    clue = bad.clue
    if len(bad.origins) > 1:
        places = {
            "batch": "in that step's batch",
            "loss": "in its forward pass or loss",
            "gradients": "in the gradients of the step before",
        }
        yield f"It began {', or '.join(places[each] for each in bad.origins)}."
    elif bad.origins == ("batch",):
        if clue.variable is not None:
            yield f"{clue.bad:,} of the {clue.among:,} values in `{clue.variable}` were not finite."
        if clue.module is not None:
            yield f"They first went into {_named(clue.module)}."
    elif bad.origins == ("loss",):
        yield "The model's input was finite, so it began in the model or in the loss."
        if clue.after_module is not None:
            yield f"Values were still finite on the way into {_named(clue.after_module)}."
    elif clue.among:
        finite = "" if bad.origins == ("weights",) else "That step's loss was finite. "
        yield f"{finite}{clue.bad:,} of {units.count(clue.among, 'weight tensor')} were affected."
    if bad.scales is not None:
        yield "The loss scale has gone from {:,g} to {:,g}.".format(*bad.scales)
    if bad.batch is not None:
        yield _indices(bad.batch)


def _indices(batch: BatchIndices) -> str:
    first, more = batch.first, batch.count - len(batch.first)
    listed = ", ".join(map(str, first)) + (f" and {more:,} more" if more else "")
    if len(first) > 2 and not more and first == list(range(first[0], first[0] + len(first))):
        listed = f"{first[0]} to {first[-1]}"
    noun = "index" if batch.count == 1 else "indices"
    return f"That batch had the {noun} {listed} of its {batch.dataset}."
