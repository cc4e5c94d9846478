"""Judges the readings of a job's losses, gradients and loss scale, on the publishing thread."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Final

from msgspec.structs import replace

from gpuwatch.records.incidents import Incident, IncidentKind
from gpuwatch.records.numerics import BatchIndices, Clue, Divergence, NonFinite, Origin
from gpuwatch.records.structs import AnyRecord
from gpuwatch.sampling.loss_scale import LossScale
from gpuwatch.sampling.loss_trend import LossTrend

# A script may skip a bad batch, and a scaler does. So it takes this many bad rounds in a row.
_ROUNDS_TO_STAY: Final = 3
_ROUNDS_WITH_A_SCALER: Final = 10
_PASSES_TO_STAY: Final = 256  # for a script that makes no update while its loss is bad
_MOST_INCIDENTS: Final = 8  # in one frame
_MOST_INDICES: Final = 256


class Kind(Enum):
    """What a reading is of."""

    INPUT = auto()  # the sum of what the model was called with
    WEIGHTS = auto()  # the sum of some weights, before the forward pass
    LOOKED = auto()  # All of both have been checked. It has no value.
    LOSS = auto()
    NORM = auto()  # of the gradients, before they are clipped
    SCALE = auto()  # the scale that a scaler has just used
    JOINED = auto()  # The last losses belong to the step that had ended. It has no value.
    NEW_OPTIMIZER = auto()  # The model may be new too. It has no value.


LOSS: Final = Kind.LOSS


@dataclass(slots=True)
class Detail:
    clue: Clue | None = None
    dataset: str = ""
    indices: Any = None  # as the loader's sampler gave them

    def batch(self) -> BatchIndices | None:
        indices = [self.indices] if type(self.indices) is int else self.indices
        if type(indices) is not list or not all(hasattr(each, "__index__") for each in indices):
            return None
        first = [int(each) for each in indices[:_MOST_INDICES] if not getattr(each, "is_cuda", 0)]
        return BatchIndices(self.dataset, first, len(indices)) if first else None


# Its kind, the steps that had ended, its value, and what else is known.
Reading = tuple[Kind, int, float, Detail | None]
Observe = Callable[[str, list[int], list[float]], None]


class NumericsLog:
    """A round is the backward passes before one update, whether or not that is then skipped."""

    def __init__(self, observe: Observe) -> None:
        self.is_one_loss = True  # It is not where two optimizers each have their own, as in a GAN.
        self.is_scale_known = True
        self.should_fall = True  # An agent's loss need not.
        self._observe = observe
        self._incidents: list[Incident] = []
        self._t_ns = 0
        self._steps: list[int] = []
        self._losses: list[float] = []
        self._sent_non_finite: NonFinite | None = None
        self._sent_divergence: Divergence | None = None
        self._trend, self._scale = LossTrend(), LossScale()
        self._ended = -1  # the steps that had ended when this round began
        self._loss, self._passes, self._round_scale = 0.0, 0, 1.0
        self._norms: list[float] = []  # this round's
        self._detail: Detail | None = None  # of the last loss
        self._is_closing = self._is_bad = self._norm_was_finite = False
        self._witnesses: dict[Kind, Reading] = {}  # taken since the last loss
        self._suspect: NonFinite | None = None
        self._bad_rounds = self._bad_passes = 0
        self._is_certain = False

    def read(self, readings: Iterable[Reading], t_ns: int, is_last: bool) -> list[AnyRecord]:
        self._t_ns = t_ns
        for reading in readings:
            kind, ended, value, detail = reading
            if kind is not LOSS:
                self._add_other(reading)
                continue
            if value - value:  # NaN and infinity give NaN, which is true.
                self._add_bad_loss(ended, value, detail)
            elif ended != self._ended or self._is_closing:
                self._begin_round(ended)
            self._loss += value
            self._passes += 1
            self._detail = detail
            if self._witnesses:
                self._witnesses = {}
        if is_last:
            self._begin_round(-1)
            self._is_certain |= self._scale.scale is None or self._bad_rounds >= _ROUNDS_TO_STAY
        self._judge_losses()
        incidents, self._incidents = self._incidents[-_MOST_INCIDENTS:], []
        return [*incidents, *self._news_of_non_finite(), *self._news_of_divergence()]

    def _begin_round(self, ended: int) -> None:
        if self._passes:
            self._steps.append(self._ended + 1)
            self._losses.append(self._loss / self._round_scale)
            if self._norms:
                if len(self._norms) == 1:  # Each of several is only of some of the gradients.
                    self._observe("grad_norm", [self._ended + 1], self._norms)
                self._norms = []
            if self._suspect is not None and not self._is_bad:
                self._note("not finite", self._suspect.step)
                self._suspect, self._is_certain = None, False
        self._ended, self._loss, self._passes = ended, 0.0, 0
        self._is_closing = self._is_bad = self._norm_was_finite = False

    def _add_other(self, reading: Reading) -> None:
        kind, ended, value, detail = reading
        if kind is Kind.NORM:
            self._add_norm(ended, value, detail)
        elif kind is Kind.SCALE:
            self._is_closing, self._round_scale = True, value or math.nan
            self._observe("loss_scale", [self._ended + 1], [value])
            skipped_at = self._scale.add(self._ended + 1, value)
            if skipped_at is not None and self._scale.has_settled and self._suspect is None:
                self._note("skipped update", skipped_at, value)
        elif kind is Kind.JOINED:
            if self._suspect is not None and self._suspect.step == ended + 1:
                self._suspect = replace(self._suspect, step=ended)
        elif kind is Kind.NEW_OPTIMIZER:
            self._judge_losses()
            self._trend, self._scale = LossTrend(), LossScale()
        else:
            self._witnesses[kind] = reading

    def _add_norm(self, ended: int, norm: float, detail: Detail | None) -> None:
        self._is_closing, self._norm_was_finite = True, math.isfinite(norm)
        self._norms.append(norm)
        if self._norm_was_finite or self._scale.scale is not None:  # A scaler deals with it.
            return
        if self._suspect is None:
            clue = detail.clue if detail else None
            self._suspect_at(ended + 1, ("gradients",), norm, clue, self._sole(detail))
        self._count_bad_round()

    def _sole(self, detail: Detail | None) -> Detail | None:
        """Gives the round's batch, unless the gradients came from several."""
        return (detail or self._detail) if self._passes == 1 else None

    def _add_bad_loss(self, ended: int, loss: float, detail: Detail | None) -> None:
        is_new_round = ended != self._ended or self._is_closing
        is_first = self._suspect is None or (is_new_round and not self._is_bad)
        weights, given = self._witnesses.get(Kind.WEIGHTS), self._witnesses.get(Kind.INPUT)
        are_weights_bad = weights is not None and not math.isfinite(weights[2])
        may_be_gradients = is_new_round and self._passes > 0 and not self._norm_was_finite
        earlier_batch = self._sole(weights[3] if weights else None)
        if is_new_round:
            self._begin_round(ended)
        if is_first and weights is not None and are_weights_bad:
            origin: Origin = "gradients" if ended else "weights"
            clue = weights[3].clue if weights[3] else None
            self._suspect_at(max(1, ended), (origin,), weights[2], clue, earlier_batch)
        elif is_first:
            origins = self._possible_origins(given, may_be_gradients)
            value = given[2] if given is not None and origins == ("batch",) else loss
            self._suspect_at(ended + 1, origins, value, detail.clue if detail else None, detail)
        self._count_bad_round()
        self._bad_passes += 1
        self._is_certain |= are_weights_bad or self._bad_passes >= _PASSES_TO_STAY

    def _possible_origins(
        self, given: Reading | None, may_be_gradients: bool
    ) -> tuple[Origin, ...]:
        if given is not None and not math.isfinite(given[2]):
            return ("batch",)
        if Kind.LOOKED in self._witnesses:
            return ("loss",)
        origins: tuple[Origin, ...] = ("loss",) if given is not None else ("batch", "loss")
        # A scaler would have skipped an update with such gradients.
        return (*origins, "gradients") if may_be_gradients and not self._scale.scale else origins

    def _suspect_at(
        self,
        step: int,
        origins: tuple[Origin, ...],
        value: float,
        clue: Clue | None,
        detail: Detail | None,
    ) -> None:
        batch = detail.batch() if detail else None
        self._suspect = NonFinite(0, step, origins, math.isnan(value), clue or Clue(), batch)
        self._bad_rounds = self._bad_passes = 0

    def _count_bad_round(self) -> None:
        self._bad_rounds += not self._is_bad
        self._is_bad = True
        rounds = _ROUNDS_TO_STAY if self._scale.scale is None else _ROUNDS_WITH_A_SCALER
        self._is_certain |= self._bad_rounds >= rounds

    def _note(self, kind: IncidentKind, step: int, *values: float) -> None:
        self._incidents.append(Incident(self._t_ns, step, kind, *values))

    def _judge_losses(self) -> None:
        steps, losses, self._steps, self._losses = self._steps, self._losses, [], []
        if not steps or not self.is_one_loss or not self.is_scale_known:
            return
        self._observe("loss", steps, losses)
        if not math.isfinite(sum(losses)):
            steps = [step for step, loss in zip(steps, losses, strict=True) if math.isfinite(loss)]
            losses = list(filter(math.isfinite, losses))
        for spike in self._trend.add(steps, losses) if self.should_fall else ():
            self._note("loss spike", *spike)

    def _news_of_non_finite(self) -> list[AnyRecord]:
        found, sent = self._suspect if self._is_certain else None, self._sent_non_finite
        if (trouble := self._scale.trouble) is not None:
            found = found or NonFinite(0, trouble.step, ("gradients",), is_nan=False)
            found = replace(found, skipped_updates=trouble.skipped_updates, scales=trouble.scales)
        self._sent_non_finite = found
        if found is None:
            return [] if sent is None else [replace(sent, t_ns=self._t_ns, is_over=True)]
        return [] if found == sent else [replace(found, t_ns=self._t_ns)]

    def _news_of_divergence(self) -> list[AnyRecord]:
        rise, sent = self._trend.rise, self._sent_divergence
        found = Divergence(0, *rise) if rise and self.is_one_loss and self.should_fall else None
        self._sent_divergence = found
        if found is None:
            return [] if sent is None else [replace(sent, t_ns=self._t_ns, is_over=True)]
        return [] if found == sent else [replace(found, t_ns=self._t_ns)]
