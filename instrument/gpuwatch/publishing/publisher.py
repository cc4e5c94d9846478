"""The background threads of a watched process. Twice a second, one frame goes out."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Final

import zmq
from msgspec.structs import replace

from gpuwatch.descriptors import Closed, Waker, wait_readable
from gpuwatch.publishing.recorder import Notes, Recorder
from gpuwatch.publishing.server import Server
from gpuwatch.publishing.sweeping import sweep
from gpuwatch.records import frames, paths
from gpuwatch.records.requests import TakeProfile
from gpuwatch.records.structs import SOCKET, AnyRecord, End, Loader, Progress, Start
from gpuwatch.sampling.host.processes import child_pids
from gpuwatch.sampling.loaders import LoaderLog
from gpuwatch.sampling.stacks.effort import Effort
from gpuwatch.sampling.stacks.profile import LineProfile
from gpuwatch.sampling.stacks.workers import Inbox
from gpuwatch.threads import Flag, Thread, start_daemon
from gpuwatch.timeline.detector import Detector
from gpuwatch.timeline.record_builder import RecordBuilder
from gpuwatch.timeline.scalars import MetricPoints

TICK_S: Final = 0.5
_FIRST_STACKS_NS: Final = 2_000_000_000
_LONGEST_STACKS_PERIOD_NS: Final = 60_000_000_000
_MAX_DESCRIPTIONS: Final = 8192
_MAX_INBOX_READS_PER_TICK: Final = 512


class Publisher:
    def __init__(
        self,
        start: Start,
        detector: Detector,
        scalars: MetricPoints,
        name: Callable[[], str],
        turn_off: Callable[[str, object], None],
    ) -> None:
        self.stopped = Flag()
        self.last_progress: Progress | None = None
        self.inbox: Inbox | None = None
        self.saves_each_task = False
        # Each is called on the publishing thread, with the records of each frame.
        self.listeners: list[Callable[[list[AnyRecord]], None]] = []
        # Each gives records for the frame. It is told the time, and whether the frame is the last.
        self.sources: list[Callable[[int, bool], list[AnyRecord] | None]] = []
        self.forwards: list[Callable[[int, bytes], None]] = []  # These get the frame encoded.
        # Each is given a heartbeat, and returns records for the same frame.
        self.contributors: list[Callable[[Progress], list[AnyRecord] | None]] = []
        # Before each frame, this says who we are now. It is told whether the script has finished.
        self.start_for: Callable[[Progress, bool, Publisher], Start] = lambda *_: start
        self.start = start  # This is who we were in the last frame.
        self._detector = detector
        self._scalars = scalars
        self._name = name
        self.turn_off = turn_off
        self._records = RecordBuilder(detector)
        self._effort = Effort(detector)
        self.profile = LineProfile(detector, self._records)
        self.loaders = LoaderLog()
        self._outbox: deque[AnyRecord] = deque([start], maxlen=4096)
        self._descriptions: list[AnyRecord] = []
        self._loaders: list[Loader] = []
        self._tick = 0
        self._next_stacks_ns = 0
        self._server: Server | None = None
        self._answering = threading.Lock()  # A far viewer's requests come on another thread.
        self._earlier_inboxes: list[Path] = []
        self._end: End | None = None
        self._sweeping: Thread | None = None
        self._waker = Waker()
        self._saves: deque[Flag] = deque()  # Each is set once a new frame is in the journal.

    def open(
        self,
        runs: Path,
        budget_bytes: int,
        notes: Notes,
        take_profile: Callable[[TakeProfile], None],
    ) -> None:
        self._runs, self._take_profile = runs, take_profile
        self.recorder = Recorder(
            self.journal_of(self.start),
            self.start,
            budget_bytes,
            notes,
            on_failure=lambda reason: self.turn_off("recording", reason),
        )
        try:
            address = self._address_of(self.start)
            self.inbox = Inbox(paths.inbox_path(address))
            self._server = Server(address, self.describe_run, self.stacks, self.take_profile)
        except (OSError, zmq.ZMQError) as error:
            self.turn_off(SOCKET, error)
        else:
            self._sweeping = self.in_background(
                "sweeping old sockets", lambda: sweep(address.parent, self.stopped)
            )
        self._thread = self.in_background("publishing", self._run)
        self.in_background("stack sampling", lambda: self.profile.sample_until(self.stopped))

    def wait_until_open(self, deadline: float) -> None:
        self.recorder.opened.wait(deadline - time.monotonic())
        if self._sweeping is not None:
            self._sweeping.join(deadline - time.monotonic())

    def describe_run(self) -> list[AnyRecord]:
        return list(self._descriptions)

    def stacks(self) -> list[AnyRecord]:
        with self._answering:
            return [self.profile.stacks(self._detector.now_ns(), every_thread=True)]

    def take_profile(self, order: TakeProfile) -> None:
        with self._answering:
            self._take_profile(order)

    def journal_of(self, start: Start) -> Path:
        return paths.journal_path(self._runs, start.run_id, start.rank, start.attempt)

    def _address_of(self, start: Start) -> Path:
        return paths.socket_path(self._runs, start.run_id, start.rank, start.attempt)

    def _move(self, start: Start) -> None:
        """Takes the journal and the sockets to another run or rank."""
        self.start = start
        self.recorder.move(self.journal_of(start), start)
        if self._server is None or self.inbox is None:
            return
        with contextlib.suppress(OSError):  # The journal is enough.
            address = self._address_of(start)
            earlier, inbox = self.inbox.path, paths.inbox_path(address)
            self.inbox.path = earlier.rename(inbox)
            self._server.move(address)
            if child_pids():  # Workers that have started know the earlier path.
                os.link(inbox, earlier)
                self._earlier_inboxes.append(earlier)

    def in_background(self, job: str, work: Callable[[], None]) -> Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:  # noqa: BLE001 - the edge of a thread of ours
                self.turn_off(job, error)

        return start_daemon(job, guarded)

    def emit(self, record: AnyRecord) -> None:
        """Queues a record for the next frame. It is safe on any thread."""
        self._outbox.append(record)

    def save(self, timeout_s: float) -> None:
        """Publishes a frame at once, and waits until the journal has it."""
        saved = Flag()
        self._saves.append(saved)
        self._waker.wake()
        saved.wait(timeout_s)

    def close(self, end: End, deadline: float, gives_way: bool = False) -> None:
        """Publishes the end. If it `gives_way`, it leaves no run where a child has become one."""
        self._end = end
        self.stopped.set()
        self._waker.wake()
        self._thread.join(deadline - time.monotonic())
        self.recorder.close(deadline - time.monotonic(), gives_way)

    def _run(self) -> None:
        try:
            while self._end is None:
                next_tick = time.monotonic() + TICK_S
                self._publish()
                self._serve_until(next_tick)
            self._read_inbox()
            self._publish(self._end)
        finally:
            self._close_sockets()

    def _close_sockets(self) -> None:
        channels, self.inbox, self._server = (self.inbox, self._server), None, None
        for channel in channels:
            if channel is not None:
                channel.close()
        for path in self._earlier_inboxes:
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """Gives up the sockets if the script has closed them. Viewers then follow the journal."""
        try:
            yield
        except Closed as error:
            self.turn_off(SOCKET, error.strerror)
            self._close_sockets()

    def _serve_until(self, deadline: float) -> None:
        reads_left = _MAX_INBOX_READS_PER_TICK
        while self._end is None and not self._saves and time.monotonic() < deadline:
            with self._unless_closed():
                reads_left -= self._serve_once(deadline - time.monotonic(), reads_left > 0)

    def _serve_once(self, timeout_s: float, reads_inbox: bool) -> int:
        """Waits once, serves what is ready, and returns how many datagrams it has read."""
        server, others = self._server, [self._waker.readable]
        if self.inbox is not None and reads_inbox:
            others.append(self.inbox.socket)
        ready: Sequence[object]
        if server is not None and server.accepts_requests:
            ready = server.sockets.wait([server.socket], others, timeout_s)
            if server.socket in ready:
                server.answer_request()
        else:
            ready = wait_readable(others, timeout_s)
        if self._waker.readable in ready:
            self._waker.clear()
        return self._read_inbox() if self.inbox and self.inbox.socket in ready else 0

    def _read_inbox(self) -> int:
        """Returns how many datagrams there were."""
        reports = self.inbox.reports() if self.inbox is not None else []
        for report in filter(None, reports):
            with self._answering:
                self.profile.add_report(report, self.loaders.add_report(report))
        return len(reports)

    def _publish(self, end: End | None = None) -> None:
        saves = [self._saves.popleft() for _ in range(len(self._saves))]
        records = [self._outbox.popleft() for _ in range(len(self._outbox))]
        loaders = self._detector.batches.loaders
        records += [loader for loader in loaders if loader not in self._loaders]
        self._loaders = loaders
        steps, progress = self._records.read(self._name(), int(self.recorder.period_s * 1e9))
        start = self.start_for(progress, end is not None and end.state == "finished", self)
        computing = self._effort.is_computing(progress)
        progress = replace(progress, saves_each_task=self.saves_each_task, computing=computing)
        if start is not self.start:
            self._move(start)
            records.insert(0, start)
        records += steps
        for source in self.sources:
            records += source(progress.t_ns, end is not None) or []
        records += self._scalars.take(progress.t_ns, progress.steps, end is not None or bool(saves))
        records += self.profile.records(progress.t_ns)
        records += self.loaders.records(progress, is_last=end is not None or bool(saves))
        if end is None and self._needs_stacks(progress):
            with self._answering:
                records.append(self.profile.stacks(progress.t_ns))
        for contribute in self.contributors if end is None else ():
            records += contribute(progress) or []
        room = _MAX_DESCRIPTIONS - len(self._descriptions)
        self._descriptions += [record for record in records if _describes_run(record)][:room]
        records.append(progress)
        if end is not None:
            records.append(end)
        self._tick += 1
        encoded = frames.encode(frames.Frame(self._tick, self._tick, records))
        self.last_progress = progress
        self.recorder.add(self._tick, records, encoded, at_once=end is not None or bool(saves))
        for saved in saves:
            self.recorder.then(saved.set)
        if self._server is not None:
            if self._server.is_removed:
                self.turn_off(SOCKET, "it was removed, so stacks and profile get no answer")
            with self._unless_closed():
                self._server.publish(self._tick, encoded)
        for forward in self.forwards:
            forward(self._tick, encoded)
        for listener in self.listeners:
            listener(records)

    def _needs_stacks(self, progress: Progress) -> bool:
        """Says yes at widening intervals while nothing moves, so that a killed job leaves some."""
        if progress.quiet_ns < _FIRST_STACKS_NS:
            self._next_stacks_ns = 0
        elif progress.t_ns >= self._next_stacks_ns:
            period_ns = min(progress.quiet_ns // 2, _LONGEST_STACKS_PERIOD_NS)
            self._next_stacks_ns = progress.t_ns + period_ns
            return True
        return False


def _describes_run(record: AnyRecord) -> bool:
    """Tells whether a viewer needs it however late it comes, unlike a reading of one moment."""
    return not hasattr(record, "t_ns") and not hasattr(record, "start_ns")
