"""Works out where a run of rounds that are not finite began, and whether it is there to stay.

A round is the backward passes before one update, whether or not that is then skipped.
"""

import math
from dataclasses import dataclass
from typing import Final

from gpuwatch.records.numerics import BatchIndices, Clue, NonFinite, Origin
from gpuwatch.sampling.number_readings import Detail, Kind, Reading

# A script may skip a bad batch, and a scaler does. So it takes this many bad rounds in a row.
_ROUNDS_TO_STAY: Final = 3
_ROUNDS_WITH_A_SCALER: Final = 10
_PASSES_TO_STAY: Final = 256  # for a script that makes no update while its loss is bad

Witnesses = dict[Kind, Reading]  # the looks at a pass's input and weights


@dataclass(slots=True)
class Round:
    ended: int  # the steps that had ended when it began
    loss: float = 0.0  # of all its passes
    passes: int = 0
    detail: Detail | None = None  # of its last loss
    norms: tuple[float, ...] = ()
    is_closing: bool = False  # Its gradients are complete, so the next loss begins another.
    is_bad: bool = False

    @property
    def has_unchecked_gradients(self) -> bool:
        return self.passes > 0 and not (self.norms and math.isfinite(self.norms[-1]))

    def sole_batch(self, detail: Detail | None) -> BatchIndices | None:
        """Gives its batch, unless the gradients came from several."""
        return _batch_of(detail or self.detail) if self.passes == 1 else None


@dataclass(slots=True)
class Streak:
    """The bad rounds in a row, up to now."""

    first: NonFinite
    rounds: int = 0
    passes: int = 0
    has_spoilt_weights: bool = False

    def add(self, bad: Round) -> None:
        self.rounds += not bad.is_bad
        bad.is_bad = True

    def is_lasting(self, has_scaler: bool, has_job_ended: bool) -> bool:
        if self.has_spoilt_weights or self.passes >= _PASSES_TO_STAY:
            return True
        if has_job_ended:
            return not has_scaler or self.rounds >= _ROUNDS_TO_STAY
        return self.rounds >= (_ROUNDS_WITH_A_SCALER if has_scaler else _ROUNDS_TO_STAY)


def is_bad(witness: Reading | None) -> bool:
    return witness is not None and not math.isfinite(witness[2])


def of_norm(norm: Reading, of: Round) -> NonFinite:
    _, ended, value, detail = norm
    clue, batch = _clue_of(detail), of.sole_batch(detail)
    return NonFinite(0, ended + 1, ("gradients",), math.isnan(value), clue, batch)


def of_weights(weights: Reading, earlier: Round) -> NonFinite:
    """Weights that are bad before a pass were spoilt by the round before it, if there was one."""
    _, ended, value, detail = weights
    origin: Origin = "gradients" if ended else "weights"
    clue, batch = _clue_of(detail), earlier.sole_batch(detail)
    return NonFinite(0, max(1, ended), (origin,), math.isnan(value), clue, batch)


def of_loss(loss: Reading, witnesses: Witnesses, may_be_gradients: bool) -> NonFinite:
    _, ended, value, detail = loss
    origins: tuple[Origin, ...]
    if is_bad(witnesses.get(Kind.INPUT)):
        origins, value = ("batch",), witnesses[Kind.INPUT][2]
    elif Kind.LOOKED in witnesses:
        origins = ("loss",)
    else:
        origins = ("loss",) if Kind.INPUT in witnesses else ("batch", "loss")
        origins += ("gradients",) if may_be_gradients else ()
    return NonFinite(0, ended + 1, origins, math.isnan(value), _clue_of(detail), _batch_of(detail))


def _clue_of(detail: Detail | None) -> Clue:
    return (detail.clue if detail else None) or Clue()


def _batch_of(detail: Detail | None) -> BatchIndices | None:
    return detail.batch() if detail else None
