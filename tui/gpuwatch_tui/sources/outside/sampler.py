"""Samples one process in the background, for as long as the view shows it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from gpuwatch.records.structs import ProcessId
from gpuwatch.sampling.host import processes
from gpuwatch_tui.model.outside import MAIN, Frames, LineShare, Samples, Thread, line_shares
from gpuwatch_tui.sources.outside import py_spy

_FIRST_ROUND_S: Final = 1
_ROUND_S: Final = 2
_ROUNDS_KEPT: Final = 15
_MOST_FAILURES: Final = 3  # in a row


class Seen(NamedTuple):
    """What the latest samples show. With a `problem`, no more are taken."""

    seconds: int = 0
    lines: Sequence[LineShare] = ()
    stack: Frames = ()  # the main thread's latest
    problem: str | None = None


class OutsideSampler:
    """Each round is one short run of py-spy, so none outlives the viewer by more than that.
    `seen` is replaced whole, and may be read from any thread."""

    def __init__(self, process: ProcessId, on_change: Callable[[], object]) -> None:
        self.seen = Seen()
        self._process = process
        self._on_change = on_change
        self._wanted_until = 0.0
        self._thread: threading.Thread | None = None

    def keep_on_for(self, seconds: float) -> None:
        """Samples until then. After a break it starts afresh, since old samples would mislead."""
        self._wanted_until = time.monotonic() + seconds + _ROUND_S
        if self.seen.problem is None and not (self._thread and self._thread.is_alive()):
            self.seen = Seen()
            self._thread = threading.Thread(target=self._sample, daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._wanted_until = 0.0

    def _sample(self) -> None:
        rounds: deque[tuple[int, list[Samples]]] = deque(maxlen=_ROUNDS_KEPT)
        failures = 0
        while time.monotonic() < self._wanted_until and self.seen.problem is None:
            seconds = _ROUND_S if rounds else _FIRST_ROUND_S
            try:
                rounds.append((seconds, self._round(seconds)))
                self.seen, failures = self._summary(rounds), 0
            except (py_spy.CannotLookError, OSError) as error:
                failures += 1
                if not isinstance(error, py_spy.FailedReadError) or failures == _MOST_FAILURES:
                    self.seen = self.seen._replace(problem=str(error))
            self._on_change()

    def _round(self, seconds: int) -> list[Samples]:
        pid = self._process.pid
        self._require_alive()  # Its pid may be another's by now.
        try:
            if taken := py_spy.record(pid, seconds):
                return taken
            raise py_spy.FailedReadError(f"Process {pid} shows no Python stack.")
        except py_spy.CannotLookError:
            self._require_alive()  # py-spy gives other causes for one that ends under it.
            raise

    def _require_alive(self) -> None:
        if processes.status(self._process) == "dead":
            raise py_spy.CannotLookError(f"Process {self._process.pid} has ended.")

    def _summary(self, rounds: Sequence[tuple[int, list[Samples]]]) -> Seen:
        pid, taken = self._process.pid, [samples for _, each in rounds for samples in each]
        stacks = [samples.stacks[-1] for samples in taken if samples.thread == Thread(pid, MAIN)]
        seconds = sum(seconds for seconds, _ in rounds)
        return Seen(seconds, line_shares(pid, taken), stacks[-1] if stacks else ())
