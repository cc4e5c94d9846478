"""Samples another thread's stack, without the bias that the GIL gives to a plain sampling thread.

A thread that wakes must wait for the GIL, and gets it at the next call that releases it, or after
the switch interval of 5 ms. So short stretches of Python are never seen, and the call after them
takes the blame. Here the switch interval is cut for the few milliseconds before each sample.
"""

import random
import sys
import time
from collections.abc import Callable
from typing import Final, Generic, NamedTuple, TypeVar

from gpuwatch.stacks.sites import Located, RawStack, locate, stack_of

T = TypeVar("T")

_SHORT_SWITCH_INTERVAL_S: Final = 50e-6
_MAX_KNOWN_STACKS: Final = 4096


class Sample(NamedTuple):
    stack: RawStack
    weight_ns: int  # the time that it stands for
    off_cpu: bool


class StackSampler(Generic[T]):
    """`context` is read at the same instant as the stack."""

    def __init__(self, context: Callable[[], T]) -> None:
        self._context = context
        self._random = random.Random(0)  # our own: the script's random state must not move
        self._last_ns = time.perf_counter_ns()
        self._known: dict[tuple[tuple[int, int], ...], tuple[RawStack, Located | None]] = {}

    def next(self, thread: int, cpu_clock: int, period_s: float) -> tuple[Sample, T]:
        """Sleeps for about `period_s`, unevenly so as not to beat with the steps, then samples."""
        lead_s = self._random.uniform(0.001, 0.005)
        time.sleep(max(0.0, self._random.uniform(0.5, 1.5) * period_s - lead_s))
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SHORT_SWITCH_INTERVAL_S)
        shortened = sys.getswitchinterval()
        try:
            cpu_before_ns = _cpu_ns(cpu_clock)
            time.sleep(lead_s)
            stack, context = stack_of(thread), self._context()
            cpu_ns = _cpu_ns(cpu_clock) - cpu_before_ns
        finally:
            if sys.getswitchinterval() == shortened:  # else the script has just set its own
                restore_switch_interval(usual)
        now_ns = time.perf_counter_ns()
        weight_ns, self._last_ns = now_ns - self._last_ns, now_ns
        return Sample(stack, weight_ns, off_cpu=cpu_ns < lead_s * 0.5e9), context

    def locate(self, stack: RawStack) -> Located | None:
        key = tuple([(id(code), offset) for code, offset in stack])
        if key not in self._known:
            if len(self._known) >= _MAX_KNOWN_STACKS:
                self._known.clear()
            self._known[key] = (stack, locate(stack))  # holding the stack keeps its ids unique
        return self._known[key][1]


def restore_switch_interval(usual_s: float) -> None:
    # Python rounds down to whole microseconds, which would lose one on each round trip.
    sys.setswitchinterval(usual_s + 0.5e-6)


def is_shortened() -> bool:
    return abs(sys.getswitchinterval() - _SHORT_SWITCH_INTERVAL_S) < 2e-6


def _cpu_ns(clock: int) -> int:
    try:
        return time.clock_gettime_ns(clock)
    except OSError:  # the thread has ended
        return 0
