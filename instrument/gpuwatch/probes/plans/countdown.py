"""Works out, from how a script's own counter moves with its steps, at which step it will end."""

from typing import Final, NamedTuple

_MOST_TICKS: Final = 32
_SAME_RATE: Final = 0.1
_FEWEST_IN_ONE_MOVE: Final = 6  # steps; with fewer, it takes a second move to show the rate
_ROUNDING: Final = 1e-6


class Tick(NamedTuple):
    steps: int
    done: float  # in the counter's own unit, which may be a step, a batch, a token or an epoch


class Reach(NamedTuple):
    last_step: int  # in this process's own count
    total_steps: int  # with those from before the checkpoint that it resumed
    steps_a_unit: float


class Countdown:
    def __init__(self, source: str, steps: int, done: float, total: float, is_whole: bool) -> None:
        self.source = source
        self.total = total
        self.is_whole = is_whole  # It was made outside any loop, and so covers the whole run.
        self.closed_at: int | None = None
        self.moves = 0
        self._begin(Tick(steps, done))

    def _begin(self, origin: Tick) -> None:
        self.origin = origin
        self._at_first_step = origin  # A job that resumes moves it before it trains.
        self._ticks: list[Tick] = []  # The first at each step. Old ones are thinned.

    @property
    def has_moved(self) -> bool:
        """Whether it has moved since a step was made."""
        return bool(self._ticks)

    def move(self, steps: int, before: float, after: float) -> bool:
        """Returns whether this is its first move since the last step."""
        last = self._ticks[-1] if self._ticks else self.origin
        if steps < last.steps or before < last.done:  # The count of steps or its own began again.
            self._begin(last := Tick(steps, before))
        if not self._ticks:
            self._at_first_step = Tick(last.steps, after if steps == last.steps else before)
        if steps == last.steps or after <= before:
            return False
        self._ticks.append(Tick(steps, after))
        self.moves += 1
        if len(self._ticks) > _MOST_TICKS:
            self._thin()
        return True

    def _thin(self) -> None:
        """Keeps the first and the last, and an even spread between."""
        first, last = self._ticks[0], self._ticks[-1]
        gap = 2 * (last.steps - first.steps) / _MOST_TICKS
        spread = {(tick.steps - first.steps) // gap: tick for tick in self._ticks[1:-1]}
        self._ticks = [first, *spread.values(), last]

    def reach(self, epoch_steps: int | None) -> Reach | None:
        """Returns None until its moves show a rate, and if they do not keep time with the steps."""
        # The stretch up to the first move may hold set-up, so it counts only while it must.
        ticks = self._ticks if len(self._ticks) > 2 else [self._at_first_step, *self._ticks]
        first, last = self._ticks[0] if len(ticks) > 2 else ticks[0], ticks[-1]
        if last.done <= max(first.done, ticks[0].done) or not _is_steady(ticks):
            return None
        steps = last.steps - first.steps
        if len(ticks) == 2 and steps < _FEWEST_IN_ONE_MOVE and steps != epoch_steps:
            return None
        rate = _steps_a_unit(first, last)
        by_last = last.steps + (self.total - last.done) * rate
        # If the script moves its counter before the work and not after, the origin is right.
        by_origin = self.origin.steps + (self.total - self.origin.done) * rate
        is_ahead = 0 <= by_origin - by_last <= max(1, rate) + _ROUNDING
        return self._reach(round(by_origin if is_ahead else by_last), rate)

    def reach_at(self, steps_a_unit: int, done: float) -> Reach:
        """Returns where one that has not moved since a step would end, at that rate."""
        has_resumed = done > self.origin.done + 1
        left = self.total - (done if has_resumed else self.origin.done)
        return self._reach(round(self.origin.steps + left * steps_a_unit), steps_a_unit)

    def _reach(self, last_step: int, rate: float) -> Reach:
        whole = round(self.total * rate)
        return Reach(last_step, whole if whole > last_step + 1 else last_step, rate)


def _steps_a_unit(first: Tick, last: Tick) -> float:
    """Where a step takes several units, the two ticks may fall at different places within one."""
    steps, done = last.steps - first.steps, last.done - first.done
    units_a_step = round(done / steps)
    is_whole_number = abs(done - units_a_step * steps) < units_a_step
    return 1 / units_a_step if is_whole_number else steps / done


def _is_steady(ticks: list[Tick]) -> bool:
    """Says whether the later half kept the earlier half's rate, as growing episodes do not."""
    if len(ticks) < 3:
        return True
    first, last = ticks[0], ticks[-1]
    middle = min(ticks[1:-1], key=lambda tick: abs(2 * tick.steps - first.steps - last.steps))
    expected = (middle.done - first.done) * (last.steps - first.steps) / (last.done - first.done)
    shorter_half = min(middle.steps - first.steps, last.steps - middle.steps)
    return abs(middle.steps - first.steps - expected) <= 1 + _SAME_RATE * shorter_half / 2
