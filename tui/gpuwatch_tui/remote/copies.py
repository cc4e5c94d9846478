"""A run on both sides of the link: the host forwards its frames, and the viewer folds them."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from gpuwatch.records import frames
from gpuwatch.records.frames import Frame, FrameParser
from gpuwatch.records.requests import Request, encode_request
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.process import Process, Pulse
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.remote.messages import (
    Ask,
    Left,
    Polled,
    Position,
    Recorded,
    Subscribe,
    Summarised,
    ToHost,
    ToViewer,
    Unsubscribe,
)
from gpuwatch_tui.sources.feed import Feed
from gpuwatch_tui.sources.follower import Follower

_NOWHERE = (-1, 0)


def _position(process: Process) -> Position:
    return (process.start.attempt, process.last_tick) if process.start else _NOWHERE


class Forwarder(Follower):
    """On the host. It reads the run from its start, and sends what the viewer lacks."""

    def __init__(self, wanted: Subscribe, send: Callable[[ToViewer], None]) -> None:
        self.is_wanted = True  # cleared by another thread, to cut a long history short
        self._number = wanted.number
        self._send = send
        self._had = dict(wanted.after)  # by the viewer, when it subscribed
        self._ranks: dict[Process, int] = {}
        self._told: dict[Process, Pulse] = {}
        super().__init__(Path(os.fsdecode(wanted.folder)), onward=wanted.onward)

    def report(self, t_ns: int) -> None:
        for rank in self._had.keys() - self._ranks.values():  # it left while the link was down
            self._tell_it_left(rank)
        pulses = {}
        for process, rank in self._ranks.items():
            pulse = process.pulse
            # A last stack is long, and the silence of the dead is no news.
            news = replace(pulse, silent_s=0.0) if pulse.status == "dead" else pulse
            if news != self._told.get(process):
                pulses[rank], self._told[process] = pulse, news
        self._send(Polled(self._number, t_ns, pulses, self.reachable, self.run.damaged_frames))

    def _apply(self, process: Process, frames: Iterable[Frame]) -> None:
        super()._apply(process, self._forwarded(process, frames))

    def _forwarded(self, process: Process, frames: Iterable[Frame]) -> Iterator[Frame]:
        """A frame is judged by what it did to the process, once that has taken it."""
        had = self._had.get(self._ranks.setdefault(process, process.rank), _NOWHERE)
        for frame in frames:
            if not self.is_wanted:
                return
            before, pulse = _position(process), process.pulse
            yield frame
            now = _position(process)
            if now > max(before, had) or now == _NOWHERE or (not frame.last and now[0] >= had[0]):
                has_restarted = _NOWHERE[0] < before[0] < now[0]
                self._forward(process, frame, pulse if has_restarted else None)
                self._told.pop(process, None)

    def _read_late_summaries(self, feed: Feed) -> None:
        before = dict(feed.process.captures)
        super()._read_late_summaries(feed)
        for ticket, capture in feed.process.captures.items():
            if capture is not before.get(ticket):
                self._send(Summarised(self._number, self._ranks[feed.process], capture))

    def _forward(self, process: Process, frame: Frame, last_pulse: Pulse | None) -> None:
        self._send(Recorded(self._number, self._ranks[process], frames.encode(frame), last_pulse))

    def _begin(self, home: Path) -> None:
        super()._begin(home)
        for rank in list(self._ranks.values()):
            self._tell_it_left(rank)

    def _forget(self, rank: int) -> None:
        super()._forget(rank)
        self._tell_it_left(rank)

    def _tell_it_left(self, rank: int) -> None:
        self._had.pop(rank, None)
        self._ranks = {process: kept for process, kept in self._ranks.items() if kept != rank}
        self._send(Left(self._number, rank))


class Mirror:
    """On the viewer. It changes only when the host speaks, so a lost link kills no job."""

    def __init__(self, wanted: Subscribe, folder: Path, send: Callable[[ToHost], None]) -> None:
        self.folder = folder
        self.run = Run(folder.name)  # empty until the whole history has come
        self.reachable: list[int] = []
        self.polled_ns: int | None = None  # on the host's clock
        self.is_whole = False  # else some ranks may be far ahead of others, so it cannot be judged
        self.loaded_bytes = 0
        self.error: str | None = None
        self._wanted = wanted
        self._send = send
        self._growing = Run(folder.name)
        self._positions: dict[int, Position] = {}

    def subscribe(self) -> Subscribe:
        """For a new connection."""
        self.is_whole = False
        if not self._growing.steps():  # until they train, ranks can still change places
            self._growing, self._positions = Run(self.folder.name), {}
        return msgspec.structs.replace(self._wanted, after=dict(self._positions))

    def take(self, message: Recorded | Summarised | Left | Polled) -> None:
        run = self._growing
        match message:
            case Recorded():
                process = run.process(message.rank)
                process.pulse = message.last_pulse or process.pulse
                for frame in FrameParser().feed(message.frame):
                    process.apply(frame)
                run.id = process.start.run_id if process.start else run.id
                self._positions[message.rank] = _position(process)
                self.loaded_bytes += len(message.frame)
            case Summarised():
                run.process(message.rank).add_capture(message.capture)
            case Left():
                self._positions.pop(message.rank, None)
                self.is_whole = False
                run.forget(message.rank)
            case Polled():
                for rank, pulse in message.pulses.items():
                    run.process(rank).pulse = pulse
                run.damaged_frames = message.damaged_frames
                self.run, self.reachable = run, message.reachable
                self.polled_ns, self.is_whole = message.t_ns, True

    def ask(self, request: Request) -> None:
        self._send(Ask(self._wanted.number, encode_request(request)))

    def poll(self) -> None:
        if self.error is not None:
            raise UsageError(self.error)

    def close(self) -> None:
        self._send(Unsubscribe(self._wanted.number))
