"""Tells a gradient scaler's routine skipped updates from gradients that stay infinite."""

from typing import Final, NamedTuple

_LONGEST_RUN: Final = 10
# At first, a scaler halves its scale until the gradients fit. This takes 65,536 down to 1/256.
_LONGEST_FIRST_RUN: Final = 24
_DEEP_FALL: Final = 1024


class Trouble(NamedTuple):
    step: int
    skipped_updates: int
    scales: tuple[float, float]  # before it began, and now


class LossScale:
    def __init__(self) -> None:
        self.scale: float | None = None
        self.has_settled = False
        self.trouble: Trouble | None = None
        self._step = 0  # that of the last update
        self._run: Trouble | None = None  # the skips in a row
        self._fall: Trouble | None = None  # the skips since the scale last rose

    def add(self, step: int, scale: float) -> int | None:
        """Takes the scale of the update at this step. Returns the step of the update before, if
        that was skipped, which shows only now."""
        earlier, earlier_step, self.scale, self._step = self.scale, self._step, scale, step
        if earlier is None:
            return None
        has_fallen_to_zero = not scale and self._run is not None  # It can fall no further.
        if scale < earlier or has_fallen_to_zero:
            self._run = _one_more(self._run, earlier_step, earlier, scale)
            if self.has_settled:
                self._fall = _one_more(self._fall, earlier_step, earlier, scale)
        else:
            self._run, self.has_settled = None, True
            if scale > earlier:
                self._fall = None
        self.trouble = self._long_run() or self._deep_fall()
        return earlier_step if self._run is not None else None

    def _long_run(self) -> Trouble | None:
        longest = _LONGEST_RUN if self.has_settled else _LONGEST_FIRST_RUN
        return self._run if self._run and self._run.skipped_updates >= longest else None

    def _deep_fall(self) -> Trouble | None:
        if self._fall is None:
            return None
        before, now = self._fall.scales
        return self._fall if now < 1 and now * _DEEP_FALL <= before else None


def _one_more(skips: Trouble | None, step: int, earlier: float, scale: float) -> Trouble:
    if skips is None:
        return Trouble(step, 1, (earlier, scale))
    return Trouble(skips.step, skips.skipped_updates + 1, (skips.scales[0], scale))
