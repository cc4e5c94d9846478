"""Times phases where an accelerator runs them, with events that nothing ever waits for.

The host runs ahead of the device. A fetch that queued work hides has an event on either side of it
in the queue, and the device passes both at once; a fetch that starves the device leaves it idle
between the two. So each change of phase is held back until its event has completed.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Final, Protocol

from gpuwatch.timeline.ledger import OTHER, Ledger

POOL_SIZE: Final = 2048
# Events cost little where the host has time to spare, and add nothing where the device keeps up
# with it. So on short steps with no queue, the host's clock stands in for most steps.
_SHORT_STEP_NS: Final = 5_000_000
_NO_QUEUE_NS: Final = 200_000
_QUICK_STEPS_FIRST: Final = 3
_STEPS_WITHOUT_EVENTS: Final = 15


class Device(Protocol):
    def usable(self) -> bool:
        """False while no event may be recorded or polled, as during a graph capture."""

    def new_event(self) -> Any: ...

    def record(self, event: Any) -> None: ...

    def completed(self, event: Any) -> bool: ...

    def elapsed_ns(self, earlier: Any, later: Any) -> int: ...


class DeviceClock:
    def __init__(
        self,
        ledger: Ledger,
        device: Device,
        now_ns: Callable[[], int],
        on_failure: Callable[[Exception], None],
        pool_size: int = POOL_SIZE,
    ) -> None:
        self._ledger = ledger
        self._device = device
        self._now_ns = now_ns
        self._on_failure = on_failure
        self._unmade_events = pool_size
        self._pool: list[Any] = []
        # (the event to wait for, what to do then, its arguments)
        self._waiting: deque[tuple[Any, Callable[..., None], tuple[Any, ...]]] = deque()
        self._anchor: Any = None
        self._anchor_ns = 0
        self._not_before_ns = 0
        self._lag_ns = 0
        self._step_lag_ns: int | None = None
        self._step_began_ns = ledger.last_ns
        self._quick_steps = 0
        self._steps_to_skip = 0
        self._pool_ran_out = False
        self._unclosed = (0, 0, 0)
        self._finished = False

    @property
    def books_at_once(self) -> bool:
        return self._steps_to_skip > 0 and not self._waiting

    def switch(self, slot: int, host_ns: int, source: int = 0, target: int = 0) -> None:
        self._switch(slot, host_ns)
        if source:
            self.move(source, target)

    def _switch(self, slot: int, host_ns: int) -> None:
        try:
            needs_device = self._waiting or not self._steps_to_skip
            if self._finished or not needs_device or not self._device.usable():
                self._later(self._ledger.switch, slot, host_ns)
                return
            self._apply_completed()
            if self._steps_to_skip:
                self._later(self._ledger.switch, slot, host_ns)
            else:
                self._record(slot, host_ns)
        except RuntimeError as error:
            self.finish()
            self._ledger.switch(slot, host_ns)
            self._on_failure(error)

    def move(self, source: int, target: int, share: float = 1.0) -> None:
        self._later(self._ledger.move, source, target, share)

    def collected(self, duration_ns: int) -> None:
        self._later(self._collected, duration_ns)

    def close(self, count: int, samples: int, tokens: int) -> None:
        if self._steps_to_skip:
            self._steps_to_skip -= 1
        earlier = self._unclosed
        self._unclosed = (earlier[0] + count, earlier[1] + samples, earlier[2] + tokens)
        # With no event to say where this step ended, it shares a row with the next that has one.
        if not self._pool_ran_out or count <= 0:
            self._later(self._close, *self._unclosed)
            self._unclosed = (0, 0, 0)

    def close_startup(self) -> None:
        self._later(self._ledger.close_startup)

    def finish(self) -> None:
        """Falls back on the host's times for all that is still waiting, and from now on."""
        self._finished = True
        self._pool_ran_out = False
        while self._waiting:
            event, action, arguments = self._waiting.popleft()
            (action if event is None else self._ledger.switch)(*arguments)
        if self._unclosed[0]:
            self.close(0, 0, 0)

    def _later(self, action: Callable[..., None], *arguments: Any) -> None:
        if self._waiting:
            self._waiting.append((None, action, arguments))
        else:
            action(*arguments)

    def _record(self, slot: int, host_ns: int) -> None:
        if not self._pool and self._unmade_events:
            self._unmade_events -= 1
            self._pool.append(self._device.new_event())
        if self._pool:
            event = self._pool.pop()
            self._device.record(event)
            self._waiting.append((event, self._switch_at, (slot, host_ns)))
            self._pool_ran_out = False
        elif not self._pool_ran_out:
            self._later(self._ledger.switch, OTHER, 0)
            self._pool_ran_out = True

    def _apply_completed(self) -> None:
        while self._waiting:
            event, action, arguments = self._waiting[0]
            if event is not None:
                asked_ns = self._now_ns()
                if not self._device.completed(event):
                    self._not_before_ns = asked_ns
                    return
                self._advance_anchor(event, host_ns=arguments[1])
            action(*arguments)
            self._waiting.popleft()

    def _advance_anchor(self, event: Any, host_ns: int) -> None:
        reached_ns = host_ns
        if self._anchor is not None:
            reached_ns = self._anchor_ns + self._device.elapsed_ns(self._anchor, event)
            self._pool.append(self._anchor)
        # It completed after it was recorded or last seen pending, and before now. Holding it to
        # that ties the device's clock to ours, and cancels their drift.
        reached_ns = max(reached_ns, host_ns, self._not_before_ns)
        self._anchor, self._anchor_ns = event, min(reached_ns, self._now_ns())

    def _switch_at(self, slot: int, host_ns: int) -> None:
        self._lag_ns = self._anchor_ns - host_ns
        self._step_lag_ns = max(self._step_lag_ns or 0, self._lag_ns)
        self._ledger.switch(slot, self._anchor_ns)

    def _collected(self, duration_ns: int) -> None:
        self._ledger.collected(max(0, duration_ns - self._lag_ns))

    def _close(self, count: int, samples: int, tokens: int) -> None:
        short = self._ledger.last_ns - self._step_began_ns < _SHORT_STEP_NS
        if self._step_lag_ns is not None and not self._steps_to_skip:
            kept_up = self._step_lag_ns < _NO_QUEUE_NS
            self._quick_steps = self._quick_steps + 1 if short and kept_up else 0
            if self._quick_steps >= _QUICK_STEPS_FIRST:
                self._steps_to_skip = _STEPS_WITHOUT_EVENTS
        self._step_lag_ns, self._step_began_ns = None, self._ledger.last_ns
        self._ledger.close(count, samples, tokens)
