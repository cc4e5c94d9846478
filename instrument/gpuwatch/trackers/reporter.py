"""Works out our figures, summary and alerts for one of the script's runs, in any tracker."""

import atexit
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Final, Generic, NamedTuple, TypeVar

from gpuwatch.probes.guard import guarded
from gpuwatch.records import figures
from gpuwatch.records.figures import PREFIX, TOTAL, Counts, Figures, Work, under
from gpuwatch.records.profiles import Capture
from gpuwatch.records.structs import SOCKET, AnyRecord, End, Progress, Start, Steps
from gpuwatch.session import ending
from gpuwatch.session.session import Session
from gpuwatch.threads import start_daemon
from gpuwatch.trackers.hangs import HangWatch
from gpuwatch.trackers.script_run import ScriptRun
from gpuwatch.trackers.troubles import TroubleWatch

if TYPE_CHECKING:
    from gpuwatch.publishing.publisher import Publisher

RunT = TypeVar("RunT", bound=ScriptRun)

_ROW_PERIOD_NS: Final = 900_000_000  # every second frame
_STALE_NS: Final = 3_000_000_000
_POLL_PERIOD_S: Final = 2.0
_SUMMARY_PERIOD_S: Final = 10.0
_LOOK_PERIOD_S: Final = 0.5
_LAST_FRAME_TIMEOUT_S: Final = 0.7
_CLOSE_TIMEOUT_S: Final = 0.9
_MOST_FRAMES_WAITING: Final = 1200


class _Snapshot(NamedTuple):
    t_ns: int
    counts: Counts
    work: Work
    readings: Figures


class Reporter(Generic[RunT]):
    """Reports to `run` on a thread of its own, until `close` or the end of the process. A run that
    `is_new` has only the steps from now on, as each run of a sweep must."""

    def __init__(self, session: Session, run: RunT, is_new: bool = True) -> None:
        self.run = run
        self._session = session
        self._pid = os.getpid()
        self._began_ns = session.detector.now_ns() if is_new else 0
        self._counts_before: Counts = session.detector.totals if is_new else (0, 0, 0)
        self._publisher: Publisher | None = None
        self._attaching = threading.Lock()
        self._frames: deque[list[AnyRecord]] = deque(maxlen=_MOST_FRAMES_WAITING)
        self._has_news = threading.Event()
        self._is_closed = False
        self._scope = PREFIX
        self._latest = self._taken = _Snapshot(-_STALE_NS, (0, None, None), Work(Counter()), {})
        self._readings: dict[str, tuple[int, float]] = {}
        self._declared: set[str] = set()
        self._hangs = HangWatch(self._counts_before[0], SOCKET not in session.off)
        self._troubles = TroubleWatch()
        self._end: End | None = None  # if the script is dying as it closes the run
        self._attach()
        self._thread = start_daemon(run.title, self._follow_guarded)
        # Exit hooks run last to first, and the tracker has registered its own by now.
        self._at_exit = guarded(f"the {run.title} probe")(lambda _: self.close())
        atexit.register(self._at_exit, session)

    def take_figures(self) -> Figures | None:
        """Returns what has happened since the last row that had our figures. It never blocks."""
        snapshot, taken = self._latest, self._taken
        is_stale = self._session.detector.now_ns() - snapshot.t_ns > _STALE_NS
        if is_stale or snapshot.t_ns - taken.t_ns < _ROW_PERIOD_NS:
            return None
        if self._is_closed or not (row := self._figures(snapshot, taken.work)):
            return None
        self._taken = snapshot
        return row

    def close(self) -> None:
        """Gives the summary a moment to be written, before the tracker ends the run."""
        if self._is_closed or os.getpid() != self._pid:
            return
        atexit.unregister(self._at_exit)
        self._attach()
        if (error := sys.exc_info()[1] or ending.uncaught_exception()) is not None:
            self._end = ending.describe(error)
        self._is_closed = True
        self._has_news.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _attach(self) -> None:
        """Listens to the publisher once there is one. A process may be dormant at first."""
        with self._attaching:
            publisher = self._session.publisher
            if self._publisher is None and publisher is not None and self.run.is_wanted():
                self._publisher = publisher
                publisher.listeners.append(self._listen)
                self._frames.append([publisher.start])

    def _listen(self, records: list[AnyRecord]) -> None:
        self._frames.append(records)
        self._has_news.set()

    def _follow_guarded(self) -> None:
        try:
            self._follow()
        except Exception as error:  # noqa: BLE001 - the edge of a thread of ours
            if not self._is_closed and not self.run.is_ordinary_end(error):
                self._session.turn_off(f"writing to {self.run.title}", error)
        finally:
            if (publisher := self._publisher) is not None:  # The old list may be in use.
                publisher.listeners = [each for each in publisher.listeners if each != self._listen]

    def _follow(self) -> None:
        next_poll = 0.0
        next_summary = time.monotonic() + _SUMMARY_PERIOD_S
        while not self._is_closed:
            self._attach()
            if self._publisher is not None and self.run.is_wanted():
                if time.monotonic() >= next_poll:
                    self.run.poll()
                    next_poll = time.monotonic() + _POLL_PERIOD_S
                self._read_frames()
                logs_now = not self.run.merges_figures and self.run.wants_a_row()
                if logs_now and (row := self.take_figures()):
                    self.run.log(row, self._taken.counts[0])
                if time.monotonic() >= next_summary:
                    self._summarise()
                    next_summary = time.monotonic() + _SUMMARY_PERIOD_S
                if alert := self._hangs.new_alert():
                    self.run.alert(*alert)
                self._alert_of_troubles()
            self._wait(_LOOK_PERIOD_S)
        if self._publisher is not None and self.run.is_wanted():
            self._summarise()  # The counts go first, in case there is no time for the last rates.
            self._read_frames()
            if self._end is not None and self._end.state == "failed":
                self.run.alert(*self._troubles.of_death(self._end))
            if not next_poll:
                self.run.poll()
            self._read_last_frame(self._publisher)
            if not self.run.merges_figures and self._latest.work.steps > self._taken.work.steps:
                self.run.log(self._figures(self._latest, self._taken.work), self._latest.counts[0])
            self._summarise()
            self._alert_of_troubles()

    def _alert_of_troubles(self) -> None:
        for alert in self._troubles.new_alerts():
            self.run.alert(*alert)

    def _wait(self, seconds: float) -> None:
        self._has_news.wait(seconds)
        self._has_news.clear()

    def _read_last_frame(self, publisher: "Publisher") -> None:
        deadline = time.monotonic() + _LAST_FRAME_TIMEOUT_S
        self._read_frames()
        if self._latest.counts[0] < self._counts(self._session.detector.totals)[0]:
            publisher.save(0)  # The script is waiting, so the frame must not wait for its tick.
        while self._latest.counts[0] < self._counts(self._session.detector.totals)[0]:
            if publisher.stopped.is_set() or time.monotonic() >= deadline:
                return
            self._wait(deadline - time.monotonic())
            self._read_frames()

    def _read_frames(self) -> None:
        while self._frames:
            work = self._latest.work
            for record in self._frames.popleft():
                self._hangs.add(record)
                self._troubles.add(record)
                if isinstance(record, Start):
                    self._scope = figures.scope(record.rank, record.world_size)
                elif isinstance(record, Steps):
                    work = work.plus(record, self._began_ns)
                elif isinstance(record, Capture) and record.summary is not None:
                    self.run.summarise(figures.profile(record, self._scope))
                elif isinstance(record, Progress):
                    self._take_snapshot(record, work)
                else:
                    for key, value in figures.readings(record).items():
                        self._readings[key] = (getattr(record, "t_ns", 0), value)

    def _take_snapshot(self, now: Progress, work: Work) -> None:
        fresh = {k: v for k, (t_ns, v) in self._readings.items() if now.t_ns - t_ns < _STALE_NS}
        counts = self._counts((now.steps, now.samples, now.tokens))
        snapshot = _Snapshot(now.t_ns, counts, work, fresh)
        if not self._is_closed:
            for key in self._figures(snapshot, Work(Counter())).keys() - self._declared:
                self.run.declare(key)
                self._declared.add(key)
        self._latest = snapshot

    def _figures(self, snapshot: _Snapshot, earlier: Work) -> Figures:
        if not snapshot.counts[0]:
            return {}
        own = snapshot.work.since(earlier).figures(snapshot.counts) | snapshot.readings
        return self._named(own | {"step": snapshot.counts[0]})

    def _named(self, values: Mapping[str, float], part: str = "") -> Figures:
        """Adds the prefixes. The ranks take each step together, and all else is this rank's."""
        shared = {key: values[key] for key in ("step", "steps", "step_s") if key in values}
        own = {key: value for key, value in values.items() if key not in shared}
        return under(PREFIX + part, shared) | under(self._scope + part, own)

    def _counts(self, now: Counts) -> Counts:
        steps, samples, tokens = (
            None if count is None else max(0, count - (before or 0))
            for count, before in zip(now, self._counts_before, strict=True)
        )
        return steps or 0, samples, tokens

    def _summarise(self) -> None:
        counts = self._counts(self._session.detector.totals)
        if counts[0]:
            totals = figures.counted(counts) | self._latest.work.figures(counts)
            self.run.summarise(self._named(totals, TOTAL))
