"""A run on both sides of the link: the host forwards its frames, and the viewer folds them."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gpuwatch.records import frames
from gpuwatch.records.frames import Frame, FrameParser
from gpuwatch.records.requests import Request, encode_request
from gpuwatch.records.structs import clean_text
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.process import Process, Pulse
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.remote.messages import (
    Ask,
    Polled,
    Recorded,
    Subscribe,
    ToHost,
    ToViewer,
    Unsubscribe,
)
from gpuwatch_tui.sources.follower import Follower


def _name_of(process: Process) -> str:
    return str(process.rank)


def _process_named(run: Run, name: str) -> Process:
    return run.process(int(name))


class Forwarder(Follower):
    """On the host. It reads the run from its start, and sends what the viewer lacks."""

    def __init__(self, wanted: Subscribe, send: Callable[[ToViewer], None]) -> None:
        super().__init__(Path(os.fsdecode(wanted.folder)))
        self.is_wanted = True  # cleared by another thread, to cut a long history short
        self._wanted = wanted
        self._send = send
        self._told_dead: set[str] = set()

    def report(self, t_ns: int) -> Polled:
        pulses = {}
        for process in self.run.ranks:
            name, pulse = _name_of(process), process.pulse
            if name not in self._told_dead:  # a last stack is long, and does not change
                cause = pulse.cause and clean_text(pulse.cause)
                pulses[name] = pulse.status, pulse.silent_s, cause, pulse.last_stack
            if pulse.status == "dead":
                self._told_dead.add(name)
        return Polled(self._wanted.number, t_ns, pulses, self.reachable, self.run.damaged_frames)

    def _apply(self, process: Process, frames: Iterable[Frame]) -> None:
        super()._apply(process, self._forwarded(process, frames))

    def _forwarded(self, process: Process, frames: Iterable[Frame]) -> Iterator[Frame]:
        after = self._wanted.after.get(_name_of(process), 0)
        for frame in frames:
            if not self.is_wanted:
                return
            if not 0 < frame.last <= max(after, process.last_tick):
                self._forward(process, frame)
            yield frame

    def _read_late_summaries(self, process: Process) -> None:
        before = dict(process.captures)
        super()._read_late_summaries(process)
        for ticket, capture in process.captures.items():
            if capture is not before.get(ticket):
                self._forward(process, Frame(0, 0, [capture]))

    def _forward(self, process: Process, frame: Frame) -> None:
        self._send(Recorded(self._wanted.number, _name_of(process), frames.encode(frame)))


class Mirror:
    """On the viewer. It changes only when the host speaks, so a lost link kills no job."""

    def __init__(
        self, number: int, folder: Path, there: bytes, send: Callable[[ToHost], None]
    ) -> None:
        self.number = number
        self.folder = folder
        self.run = Run(folder.name)  # empty until the whole history has come
        self.reachable: list[int] = []
        self.polled_ns: int | None = None  # on the host's clock
        self.loaded_bytes = 0
        self.error: str | None = None
        self._there = there
        self._send = send
        self._growing = Run(folder.name)
        self._ticks: dict[str, int] = {}

    def subscription(self) -> Subscribe:
        return Subscribe(self.number, self._there, dict(self._ticks))

    def take(self, message: Recorded | Polled) -> None:
        run = self._growing
        if isinstance(message, Recorded):
            process = _process_named(run, message.process)
            for frame in FrameParser().feed(message.frame):
                process.apply(frame)
            if process.start is not None:
                run.id = process.start.run_id
            self._ticks[message.process] = process.last_tick
            self.loaded_bytes += len(message.frame)
            return
        for name, pulse in message.pulses.items():
            _process_named(run, name).pulse = Pulse(*pulse)
        run.damaged_frames = message.damaged_frames
        self.run, self.reachable, self.polled_ns = run, message.reachable, message.t_ns

    def ask(self, request: Request) -> None:
        self._send(Ask(self.number, encode_request(request)))

    def poll(self) -> None:
        if self.error is not None:
            raise UsageError(self.error)

    def close(self) -> None:
        self._send(Unsubscribe(self.number))
