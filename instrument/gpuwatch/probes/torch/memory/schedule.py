"""Says when memory may next be measured, so that measuring takes little of the job's time."""

from typing import Final

_FIRST_STEPS: Final = 2  # The second has the optimizer's state.
_FIRST_SHAPES: Final = 8
_SHARE: Final = 0.0004  # of the job's time
_SHARE_FOR_NEW_SHAPES: Final = 0.005
_SHORTEST_GAP_NS: Final = 2_000_000_000
_GAP_AS_SHARE_OF_AGE: Final = 0.1
_LONGEST_CHOSEN_GAP_NS: Final = 30_000_000_000
_GROWTH_GAP_NS: Final = 1_000_000_000


class Schedule:
    def __init__(self) -> None:
        self.measured_steps = 0
        self.step_ns = 0  # when any step is due
        self.largest_step_ns = 0  # when one is whose batch is the largest so far
        self.validation_ns = 0
        self.growth_ns = 0  # when a quick look for growth is

    def has_measured_step(self, now_ns: int, cost_ns: int) -> None:
        self.measured_steps += 1
        if self.measured_steps >= _FIRST_STEPS:
            chosen_ns = min(_GAP_AS_SHARE_OF_AGE * now_ns, _LONGEST_CHOSEN_GAP_NS)
            self.step_ns = now_ns + int(max(cost_ns / _SHARE, chosen_ns, _SHORTEST_GAP_NS))
        if self.measured_steps >= _FIRST_SHAPES:
            self.largest_step_ns = now_ns + int(cost_ns / _SHARE_FOR_NEW_SHAPES)

    def has_measured_validation(self, now_ns: int) -> None:
        self.validation_ns = now_ns + _SHORTEST_GAP_NS

    def has_looked_for_growth(self, now_ns: int) -> None:
        self.growth_ns = now_ns + _GROWTH_GAP_NS

    def put_off(self, now_ns: int) -> None:
        self.step_ns = self.validation_ns = now_ns + _SHORTEST_GAP_NS
