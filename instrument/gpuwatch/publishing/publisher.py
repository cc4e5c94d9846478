"""The background threads of a watched process. Twice a second, one frame goes out."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import zmq

from gpuwatch.hardware.processes import child_pids
from gpuwatch.publishing.recorder import Recorder
from gpuwatch.publishing.server import Server
from gpuwatch.publishing.sweeping import sweep
from gpuwatch.records import frames, places
from gpuwatch.records.requests import TakeProfile
from gpuwatch.records.structs import AnyRecord, End, Loader, Progress, Scalars, Start
from gpuwatch.stacks.profile import LineProfile
from gpuwatch.stacks.workers import Inbox
from gpuwatch.threads import start_daemon
from gpuwatch.timeline.detector import Detector
from gpuwatch.timeline.scalars import ScalarBoard
from gpuwatch.timeline.tally import Tally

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
        scalars: ScalarBoard,
        name: Callable[[], str],
        turn_off: Callable[[str, object], None],
    ) -> None:
        self.stopped = threading.Event()
        self.last_progress: Progress | None = None
        self.inbox: Inbox | None = None
        # Each is called on the publishing thread, with the records of each frame.
        self.listeners: list[Callable[[list[AnyRecord]], None]] = []
        self.forwards: list[Callable[[int, bytes], None]] = []  # likewise, with the frame encoded
        # Says before each frame who we are now; it is told whether the script has finished.
        self.start_for: Callable[[Progress, bool, Publisher], Start] = lambda *_: start
        self.start = start  # who we are, as of the last frame
        self._detector = detector
        self._scalars = scalars
        self._name = name
        self.turn_off = turn_off
        self._tally = Tally(detector)
        self.profile = LineProfile(detector, self._tally)
        self._outbox: deque[AnyRecord] = deque([start], maxlen=4096)
        self._descriptions: list[AnyRecord] = []
        self._loaders: list[Loader] = []
        self._tick = 0
        self._next_stacks_ns = 0
        self._server: Server | None = None
        self._answering = threading.Lock()  # a far viewer's requests come on another thread
        self._earlier_inboxes: list[Path] = []
        self._end: End | None = None
        self._wake, self._waker = os.pipe()

    def open(
        self,
        runs: Path,
        budget_bytes: int,
        while_recording: Callable[[Path], contextlib.AbstractContextManager[None]],
        take_profile: Callable[[TakeProfile], None],
    ) -> None:
        self._runs, self._take_profile = runs, take_profile
        self.recorder = Recorder(
            self.journal_of(self.start),
            budget_bytes,
            while_open=while_recording,
            on_failure=lambda reason: self.turn_off("recording", reason),
        )
        try:
            address = self._address_of(self.start)
            self.inbox = Inbox(places.inbox_path(address))
            self._server = Server(address, self.describe_run, self.stacks, self.take_profile)
        except (OSError, zmq.ZMQError) as error:
            self.turn_off("the socket", error)
        else:
            self.in_background("sweeping old sockets", lambda: sweep(address.parent, self.stopped))
        self._thread = self.in_background("publishing", self._run)
        self.in_background("stack sampling", lambda: self.profile.sample_until(self.stopped))

    def describe_run(self) -> list[AnyRecord]:
        return list(self._descriptions)

    def stacks(self) -> list[AnyRecord]:
        with self._answering:
            return [self.profile.stacks(self._detector.now_ns(), every_thread=True)]

    def take_profile(self, order: TakeProfile) -> None:
        with self._answering:
            self._take_profile(order)

    def journal_of(self, start: Start) -> Path:
        return places.journal_path(self._runs, start.run_id, start.rank, start.attempt)

    def _address_of(self, start: Start) -> Path:
        return places.socket_path(self._runs, start.run_id, start.rank, start.attempt)

    def _move(self, start: Start) -> None:
        """Takes the journal and the sockets to another run or rank."""
        self.start = start
        self.recorder.move(self.journal_of(start), start)
        if self._server is None or self.inbox is None:
            return
        with contextlib.suppress(OSError):  # the journal is enough
            address = self._address_of(start)
            earlier, inbox = self.inbox.path, places.inbox_path(address)
            self.inbox.path = earlier.rename(inbox)
            self._server.move(address)
            if child_pids():  # workers that have started know the earlier path
                os.link(inbox, earlier)
                self._earlier_inboxes.append(earlier)

    def in_background(self, job: str, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:  # noqa: BLE001 - the edge of a thread of ours
                self.turn_off(job, error)

        return start_daemon(job, guarded)

    def emit(self, record: AnyRecord) -> None:
        """Safe on any thread."""
        self._outbox.append(record)

    def close(self, end: End, deadline: float, gives_way: bool = False) -> None:
        """If it `gives_way`, it leaves no run where a child of this process has become one."""
        self._end = end
        self.stopped.set()
        with contextlib.suppress(OSError):
            os.write(self._waker, b".")
        self._thread.join(max(0.0, deadline - time.monotonic()))
        self.recorder.close(max(0.0, deadline - time.monotonic()), gives_way)

    def _run(self) -> None:
        try:
            while self._end is None:
                next_tick = time.monotonic() + TICK_S
                self._publish()
                self._serve_until(next_tick)
            self._read_inbox()
            self._publish(self._end)
        finally:
            for channel in (self.inbox, self._server):
                if channel is not None:
                    channel.close()
            for path in self._earlier_inboxes:
                path.unlink(missing_ok=True)

    def _serve_until(self, deadline: float) -> None:
        server, reads_left = self._server, _MAX_INBOX_READS_PER_TICK
        while self._end is None and (remaining_s := deadline - time.monotonic()) > 0:
            sources: list[Any] = [self._wake]
            if self.inbox is not None and reads_left > 0:
                sources.append(self.inbox.fileno())
            if server is not None and server.accepts_requests:
                sources.append(server.socket)
            polled = [(source, zmq.POLLIN) for source in sources]
            for source, _ in zmq.zmq_poll(polled, int(remaining_s * 1000) + 1):
                if server is not None and source is server.socket:
                    server.answer_request()
                else:
                    reads_left -= self._read_inbox()

    def _read_inbox(self) -> int:
        """Returns how many datagrams there were."""
        reports = self.inbox.reports() if self.inbox is not None else []
        for report in filter(None, reports):
            with self._answering:
                self.profile.add_report(report)
        return len(reports)

    def _publish(self, end: End | None = None) -> None:
        records = [self._outbox.popleft() for _ in range(len(self._outbox))]
        loaders = self._detector.feeds.loaders
        records += [loader for loader in loaders if loader not in self._loaders]
        self._loaders = loaders
        steps, progress = self._tally.read(self._name(), int(self.recorder.period_s * 1e9))
        start = self.start_for(progress, end is not None and end.state == "finished", self)
        if start is not self.start:
            self._move(start)
            records.insert(0, start)
        records += steps
        if values := self._scalars.take():
            records.append(Scalars(progress.t_ns, progress.steps, values))
        records += self.profile.records(progress.t_ns)
        if end is None and self._needs_stacks(progress):
            with self._answering:
                records.append(self.profile.stacks(progress.t_ns))
        room = _MAX_DESCRIPTIONS - len(self._descriptions)
        self._descriptions += [record for record in records if _describes_run(record)][:room]
        records.append(progress)
        if end is not None:
            records.append(end)
        self._tick += 1
        encoded = frames.encode(frames.Frame(self._tick, self._tick, records))
        self.last_progress = progress
        self.recorder.add(self._tick, records, encoded, last=end is not None)
        if self._server is not None:
            self._server.publish(self._tick, encoded)
            if self._server.is_removed:
                self.turn_off("the socket", "it was removed, so stacks and profile get no answer")
        for forward in self.forwards:
            forward(self._tick, encoded)
        for listener in self.listeners:
            listener(records)

    def _needs_stacks(self, progress: Progress) -> bool:
        """While nothing moves, at widening intervals: a job that is killed then leaves them."""
        if progress.quiet_ns < _FIRST_STACKS_NS:
            self._next_stacks_ns = 0
        elif progress.t_ns >= self._next_stacks_ns:
            period_ns = min(progress.quiet_ns // 2, _LONGEST_STACKS_PERIOD_NS)
            self._next_stacks_ns = progress.t_ns + period_ns
            return True
        return False


def _describes_run(record: AnyRecord) -> bool:
    """Whether a viewer needs it however late it comes, unlike a reading of one moment."""
    return not hasattr(record, "t_ns") and not hasattr(record, "start_ns")
