"""Finds spikes in the loss, and a rise far above its trend that lasts.

It judges blocks of steps by their medians, so that the noise of single batches counts for little.
"""

import statistics
from collections import deque
from typing import Final, NamedTuple

_BLOCK_STEPS: Final = 20
_BLOCKS_OF_A_TREND: Final = 3
_BLOCKS_REMEMBERED: Final = 5
_BLOCKS_TO_STAY: Final = 4
_SPREADS: Final = 4
_LEAST_RATIO: Final = 1.5
_SHARE_UNLEARNT: Final = 1 / 3  # of all that the loss had fallen
# A loss that has hardly fallen may rise because the script weighs its terms anew.
_LEAST_FALL: Final = 0.2
_RATIO_WITH_NO_FALL: Final = 10
_RATIO_OF_A_JUMP: Final = 3  # It does that by degrees, over more than the remembered blocks.
# A loss that starts near zero, as a distance from the model's own copy does, is bound to rise.
_LEAST_OPENING: Final = 0.5
_RATIO_TO_THE_OPENING: Final = 5
_RECOVERING: Final = 0.9
_SPIKE_RATIO: Final = 1.25
_SPIKE_REACHES: Final = 2  # A spike is this many times as far above the recent top as that is high.


class Spike(NamedTuple):
    step: int
    loss: float
    usual: float


class Rise(NamedTuple):
    step: int
    trend: float
    level: float


class _Block(NamedTuple):
    median: float
    spread: float  # between the quartiles
    top: float


class LossTrend:
    def __init__(self) -> None:
        self.rise: Rise | None = None  # for as long as the loss stays far above its trend
        self.opening: float | None = None  # the loss before any update, if it is like the rest
        self._steps: list[int] = []
        self._losses: list[float] = []
        self._first: float | None = None
        self._recent: deque[_Block] = deque(maxlen=_BLOCKS_REMEMBERED)
        self._calm: deque[float] = deque(maxlen=_BLOCKS_REMEMBERED)  # medians under the limit
        self._trend: float | None = None  # the lowest level that it has held
        self._spread = 0.0
        self._above: deque[float] = deque(maxlen=_BLOCKS_TO_STAY)  # medians, since it left
        self._left_at: int | None = None
        self._is_positive = True  # Ratios mean nothing for a loss that can be zero or less.

    def add(self, steps: list[int], losses: list[float]) -> list[Spike]:
        self._steps += steps
        self._losses += losses
        spikes = []
        whole = len(self._losses) - len(self._losses) % _BLOCK_STEPS
        for start in range(0, whole, _BLOCK_STEPS):
            part = slice(start, start + _BLOCK_STEPS)
            if (spike := self._add_block(self._steps[part], self._losses[part])) is not None:
                spikes.append(spike)
        del self._steps[:whole], self._losses[:whole]
        return spikes

    def _add_block(self, steps: list[int], losses: list[float]) -> Spike | None:
        ordered, quarter = sorted(losses), _BLOCK_STEPS // 4
        block = _Block(ordered[2 * quarter], ordered[3 * quarter] - ordered[quarter], ordered[-1])
        self._is_positive &= ordered[0] >= 0 and block.median > 0
        if not self._is_positive:
            self.rise = None
            return None
        if self._first is None:
            self._first = self._begin(block, losses)
        spike = self._spike_in(block, steps, losses)
        self._recent.append(block)
        limit = self._limit(self._first)
        if limit is not None and block.median > limit:
            self._stay_above(block, steps, losses, limit)
        else:
            self._above.clear()
            self.rise = None
            self._calm.append(block.median)
            self._follow(block)
            # A rise may begin late in a block, and leave its median alone.
            self._left_at = None if limit is None else _start_of_last_run(steps, losses, limit)
        return spike

    def _begin(self, block: _Block, losses: list[float]) -> float:
        """Returns the level at the start. If the first updates threw it far up, it is the trend."""
        opening, quarter = self.opening or 0.0, _BLOCK_STEPS // 4
        is_far_up = block.median > _RATIO_TO_THE_OPENING * opening
        has_stayed_up = min(losses[quarter:]) > _RATIO_OF_A_JUMP * opening
        if opening < _LEAST_OPENING or not is_far_up or not has_stayed_up:
            return statistics.median(losses[:quarter])
        self._trend = opening
        self._calm.extend([opening] * _BLOCKS_REMEMBERED)
        return opening

    def _spike_in(self, block: _Block, steps: list[int], losses: list[float]) -> Spike | None:
        if len(self._recent) < _BLOCKS_OF_A_TREND or block.top <= self._recent[-1].top:
            return None
        usual, top = self._recent[-1].median, max(each.top for each in self._recent)
        if block.top > max(top + _SPIKE_REACHES * (top - usual), _SPIKE_RATIO * usual):
            return Spike(steps[losses.index(block.top)], block.top, usual)
        return None

    def _follow(self, block: _Block) -> None:
        if self._trend is None:
            self._trend, self._spread = block.median, block.spread
        elif block.median < self._trend and len(self._recent) >= _BLOCKS_OF_A_TREND:
            # The highest of the last few, since one stretch of easy batches is no trend.
            last = list(self._recent)[-_BLOCKS_OF_A_TREND:]
            if (level := max(each.median for each in last)) < self._trend:
                self._trend, self._spread = level, max(each.spread for each in last)

    def _limit(self, first: float) -> float | None:
        """Returns the level above which the loss is far from its trend."""
        if (trend := self._trend) is None:
            return None
        fall = first - trend
        far = (_LEAST_RATIO if fall >= _LEAST_FALL * first else _RATIO_WITH_NO_FALL) * trend
        if len(self._calm) == _BLOCKS_REMEMBERED:
            far = min(far, _RATIO_OF_A_JUMP * max(trend, self._calm[0]))
        return max(far, trend + _SHARE_UNLEARNT * fall, trend + _SPREADS * self._spread)

    def _stay_above(
        self, block: _Block, steps: list[int], losses: list[float], limit: float
    ) -> None:
        if self._left_at is None:
            self._left_at = next(s for s, loss in zip(steps, losses, strict=True) if loss > limit)
        self._above.append(block.median)
        has_stayed = len(self._above) == _BLOCKS_TO_STAY
        is_recovering = block.median < _RECOVERING * self._above[0]
        if self.rise is not None or (has_stayed and not is_recovering):
            self.rise = Rise(self._left_at, self._trend or 0.0, block.median)


def _start_of_last_run(steps: list[int], losses: list[float], limit: float) -> int | None:
    """Returns the step from which all the losses are above the limit, if the last one is."""
    start = len(losses)
    while start and losses[start - 1] > limit:
        start -= 1
    return steps[start] if start < len(losses) else None
