"""Keeps the latest sample of each GPU, without ever making its caller wait for a driver."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from gpuwatch.records.structs import GpuSample
from gpuwatch.sampling.gpu import BACKENDS
from gpuwatch.sampling.gpu.backend import Backend, Card, CardOptions, NoCardsError
from gpuwatch.sampling.gpu.claim import GpuClaim
from gpuwatch.threads import Flag, start_daemon

UNRESPONSIVE_AFTER_S: Final = 3.0
# Without persistence mode a driver wakes each card in turn, which takes seconds.
_START_TIMEOUT_S: Final = 10.0
# Rates need two readings over 100 ms apart, so the second comes early.
_FIRST_PERIOD_S: Final = 0.2
_SLOW_ROUND_S: Final = 0.5
_ROUND_CHECK_S: Final = 1.0


@dataclass
class _WatchedCard:
    card: Card
    backend: Backend
    is_wanted: bool
    latest: GpuSample | None = None
    reading_since: float | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def has_been_reading_for(self, seconds: float) -> bool:
        since = self.reading_since
        return since is not None and time.monotonic() - since > seconds


class GpuMonitor:
    """Samples the GPUs of every backend, or only those that `claim` accepts.

    The threads are daemons, one to a card: a hung call holds up neither another card nor exit.
    Reading a backend's cards in turn on one thread takes far less CPU, so that is tried first.
    """

    def __init__(
        self,
        clock_ns: Callable[[], int],
        *,
        counters: bool = True,
        claim: GpuClaim | None = None,
        period_s: float = 1.0,
        start_thread: Callable[[str, Callable[[], None]], object] = start_daemon,
    ) -> None:
        self._clock_ns = clock_ns
        self._options = CardOptions(counters, None if claim is None else lambda: claim.ids)
        self._claim = claim
        self._period_s = period_s
        self._start_thread = start_thread
        self._cards: list[_WatchedCard] = []  # by index
        self._numbering = threading.Lock()
        self._errors: dict[Backend, str] = {}
        self._answered: set[Backend] = set()
        self._listed = {backend: Flag() for backend in BACKENDS}
        self._stopped = Flag()
        self._deadline = time.monotonic() + _START_TIMEOUT_S
        for backend in BACKENDS:
            start_thread(backend.name, partial(self._start, backend))

    def stop(self) -> None:
        self._stopped.set()

    @property
    def error(self) -> str | None:
        """Why there are no GPUs to show."""
        if self._cards:
            return None
        # Beside a driver that is there and fails, it is no news that another make is absent.
        at_fault = [backend for backend in BACKENDS if backend.is_driver_loaded()] or BACKENDS
        return "; ".join(filter(None, map(self.error_of, at_fault))) or None

    def error_of(self, backend: Backend) -> str | None:
        if self._is_hanging(backend):
            return f"The {backend.maker} driver is not answering"
        return self._errors.get(backend)

    def backend_of(self, index: int) -> Backend:
        return self._cards[index].backend

    def is_local_pid(self, index: int, pid: int) -> bool:
        return self._cards[index].card.is_local_pid(pid)

    def samples(self) -> list[GpuSample]:
        samples = []
        for watched in self._cards:
            if watched.is_wanted and watched.has_been_reading_for(UNRESPONSIVE_AFTER_S):
                samples.append(watched.card.unread(self._clock_ns(), "unresponsive"))
            elif watched.latest is not None:
                samples.append(watched.latest)
        return samples

    def settled(self) -> bool:
        """Tells whether every backend and every card has either answered or been given up on."""
        are_listed = all(self._listed[each].is_set() or self._is_hanging(each) for each in BACKENDS)
        return are_listed and len(self.samples()) == len(self._cards)

    def _is_hanging(self, backend: Backend) -> bool:
        return backend not in self._answered and time.monotonic() > self._deadline

    def _start(self, backend: Backend) -> None:
        cards = self._list_cards(backend)
        if self._claim is None and len(cards) > 1:
            is_held_up = Flag()
            self._start_thread(backend.name, partial(self._follow_all, cards, is_held_up))
            while not any(watched.has_been_reading_for(_SLOW_ROUND_S) for watched in cards):
                if self._stopped.wait(_ROUND_CHECK_S):
                    return
            is_held_up.set()
        for watched in cards:
            self._start_thread(backend.name, partial(self._follow, watched))

    def _list_cards(self, backend: Backend) -> list[_WatchedCard]:
        try:
            cards = backend.cards(self._options)
        except (NoCardsError, ImportError) as error:
            cards, self._errors[backend] = [], str(error)
            if isinstance(error, ImportError) and self._claim is not None:
                self._listed[backend].set()
                raise  # The job says so, and its report notes it.
        self._answered.add(backend)
        # A card must get the same index in a job and in a viewer, so earlier backends go first.
        for earlier in BACKENDS[: BACKENDS.index(backend)]:
            self._listed[earlier].wait(self._deadline - time.monotonic() if cards else 0)
        added = [_WatchedCard(card, backend, is_wanted=self._claim is None) for card in cards]
        with self._numbering:
            for index, card in enumerate(cards, len(self._cards)):
                card.index = index
            self._cards = self._cards + added
        self._listed[backend].set()
        return added

    def _follow_all(self, cards: list[_WatchedCard], is_held_up: Flag) -> None:
        for _ in self._rounds():
            if is_held_up.is_set():
                return
            now = time.monotonic()
            for watched in cards:
                watched.reading_since = now
            for watched in cards:
                self._read(watched)

    def _follow(self, watched: _WatchedCard) -> None:
        while self._claim is not None and not self._claim.accepts(watched.card):
            if self._stopped.wait(self._period_s):
                return
        watched.is_wanted = True
        for _ in self._rounds():
            self._read(watched)

    def _rounds(self) -> Iterator[None]:
        yield
        period_s = min(_FIRST_PERIOD_S, self._period_s)
        while not self._stopped.wait(period_s):
            yield
            period_s = self._period_s

    def _read(self, watched: _WatchedCard) -> None:
        with watched.lock:  # The shared thread may still be inside it.
            watched.reading_since = watched.reading_since or time.monotonic()
            watched.latest = watched.card.read(self._clock_ns())
            watched.reading_since = None
