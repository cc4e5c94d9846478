"""Judges the readings of a job's losses, gradients and loss scale, on the publishing thread."""

import math
from collections.abc import Callable, Iterable
from typing import Final

from msgspec.structs import replace

from gpuwatch.records.incidents import Incident, IncidentKind
from gpuwatch.records.numerics import Divergence, NonFinite
from gpuwatch.records.structs import AnyRecord
from gpuwatch.sampling import bad_rounds
from gpuwatch.sampling.bad_rounds import Round, Streak, Witnesses
from gpuwatch.sampling.loss_scale import LossScale
from gpuwatch.sampling.loss_trend import LossTrend
from gpuwatch.sampling.number_readings import LOSS, Kind, Reading

_MOST_INCIDENTS: Final = 8  # in one frame

Observe = Callable[[str, list[int], list[float]], None]


class NumericsLog:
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
        self._round = Round(-1)
        self._last_scale = 1.0  # It outlasts a change of optimizer.
        self._first_rounds: list[tuple[int, float]] = []  # the passes and the loss of each
        self._witnesses: Witnesses = {}  # taken since the last loss
        self._streak: Streak | None = None

    def read(self, readings: Iterable[Reading], t_ns: int, is_last: bool) -> list[AnyRecord]:
        self._t_ns = t_ns
        for reading in readings:
            if reading[0] is LOSS:
                self._add_loss(reading)
            else:
                self._add_other(reading)
        if is_last:
            self._begin_round(-1)
        self._judge_losses()
        incidents, self._incidents = self._incidents[-_MOST_INCIDENTS:], []
        return [*incidents, *self._news_of_non_finite(is_last), *self._news_of_divergence()]

    def _add_loss(self, reading: Reading) -> None:
        _, ended, loss, detail = reading
        earlier = self._round
        if ended != earlier.ended or earlier.is_closing:
            self._begin_round(ended)
        if not math.isfinite(loss):
            self._add_bad_loss(reading, earlier)
        this = self._round
        this.loss += loss
        this.passes += 1
        this.detail = detail
        self._witnesses.clear()

    def _begin_round(self, ended: int) -> None:
        last, self._round = self._round, Round(ended)
        if last.passes:
            self._steps.append(last.ended + 1)
            self._losses.append(last.loss / self._last_scale)
            if len(self._first_rounds) < 2:
                self._note_opening(last.passes, self._losses[-1])
        if len(last.norms) == 1:  # Each of several is only of some of the gradients.
            self._observe("grad_norm", [last.ended + 1], list(last.norms))
        if self._streak is not None and not last.is_bad:
            self._note("not finite", self._streak.first.step)
            self._streak = None

    def _note_opening(self, passes: int, loss: float) -> None:
        """Many loops that accumulate gradients make their first update after fewer passes."""
        self._first_rounds.append((passes, loss))
        first_passes, first_loss = self._first_rounds[0]
        self._trend.opening = first_loss if passes == first_passes else None

    def _add_bad_loss(self, reading: Reading, earlier: Round) -> None:
        """`earlier` is the round of the loss before, which may be this round."""
        are_weights_bad = bad_rounds.is_bad(self._witnesses.get(Kind.WEIGHTS))
        if self._streak is None and are_weights_bad:
            self._streak = Streak(bad_rounds.of_weights(self._witnesses[Kind.WEIGHTS], earlier))
        elif self._streak is None:
            # A scaler would have skipped an update with bad gradients.
            has_updated = earlier is not self._round and not self._scale.scale
            may_be_gradients = has_updated and earlier.has_unchecked_gradients
            self._streak = Streak(bad_rounds.of_loss(reading, self._witnesses, may_be_gradients))
        self._streak.add(self._round)
        self._streak.passes += 1
        self._streak.has_spoilt_weights |= are_weights_bad

    def _add_other(self, reading: Reading) -> None:
        kind, ended, value, _ = reading
        if kind is Kind.NORM:
            self._add_norm(reading)
        elif kind is Kind.SCALE:
            self._add_scale(value)
        elif kind is Kind.JOINED:
            if self._streak is not None and self._streak.first.step == ended + 1:
                self._streak.first = replace(self._streak.first, step=ended)
        elif kind is Kind.NEW_OPTIMIZER:
            self._judge_losses()
            self._trend, self._scale = LossTrend(), LossScale()
        else:
            self._witnesses[kind] = reading

    def _add_norm(self, reading: Reading) -> None:
        _, ended, norm, _ = reading
        # A norm may be taken just after its update. One that is later had no loss that we read.
        if ended > self._round.ended + (self._round.passes > 0):
            self._begin_round(ended)
        this = self._round
        this.is_closing, this.norms = True, (*this.norms[-1:], norm)
        if not math.isfinite(norm) and self._scale.scale is None:  # A scaler deals with it.
            self._streak = self._streak or Streak(bad_rounds.of_norm(reading, this))
            self._streak.add(this)

    def _add_scale(self, scale: float) -> None:
        step, self._round.is_closing = self._round.ended + 1, True
        if self._scale.scale is None and self._streak is not None and not self._streak.passes:
            self._streak = None  # That norm came before we knew of the scaler.
        self._last_scale = scale or math.nan
        self._observe("loss_scale", [step], [scale])
        skipped_at = self._scale.add(step, scale)
        if skipped_at is not None and self._scale.has_settled and self._streak is None:
            self._note("skipped update", skipped_at, scale)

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

    def _news_of_non_finite(self, is_last: bool) -> list[AnyRecord]:
        found, sent = None, self._sent_non_finite
        if self._streak and self._streak.is_lasting(self._scale.scale is not None, is_last):
            found = self._streak.first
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
