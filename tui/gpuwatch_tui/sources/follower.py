"""Keeps a run up to date: the past from its journals, the present from its sockets."""

import contextlib
import re
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from gpuwatch.records import places
from gpuwatch.records.frames import Frame, NewerFormatError
from gpuwatch.records.journal import JournalReader
from gpuwatch.records.profiles import Outcome
from gpuwatch.records.requests import Follow, Request
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.sources.job_socket import JobSocket, live_sockets
from gpuwatch_tui.sources.pulse import take_pulse

_FIRST_ANSWER_S = 1.0


def journals(folder: Path) -> dict[int, Path]:
    found = {}
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if named := re.fullmatch(rf"rank-(\d+){re.escape(places.JOURNAL_SUFFIX)}", path.name):
                found[int(named[1])] = path
    return found


class Follower:
    """Whoever reads `run` on another thread holds `lock` meanwhile."""

    def __init__(self, folder: Path, lock: "threading.Lock | None" = None) -> None:
        self.folder = folder
        self.run = Run(folder.name)
        self._lock = lock or threading.Lock()
        self._journals: dict[int, JournalReader] = {}
        self._sockets: dict[int, JobSocket] = {}

    @property
    def reachable(self) -> list[int]:
        """The ranks that take requests."""
        return [p.rank for p in self.run.ranks if p.rank in self._sockets and p.state == "running"]

    def ask(self, request: Request, ranks: Iterable[int] | None = None) -> None:
        for rank in self.reachable if ranks is None else ranks:
            self._sockets[rank].ask(request)

    def poll(self) -> None:
        ended = [process for process in self.run.ranks if process.end]
        if not ended or len(ended) < self.run.world_size:
            self._poll_ranks()
        for process in self.run.ranks:
            if process.state != "running":
                self._read_late_summaries(process)

    def _read_late_summaries(self, process: Process) -> None:
        for capture in list(process.captures.values()):
            if capture.state == "summarising" and capture.file:
                path = places.outcome_path(self.folder / Path(capture.file).name)
                with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
                    outcome = msgspec.msgpack.decode(path.read_bytes(), type=Outcome)
                    with self._lock:
                        process.add_capture(outcome.of(capture))

    def _poll_ranks(self) -> None:
        paths = journals(self.folder)
        for rank, path in paths.items():
            self._journals.setdefault(rank, JournalReader(path))
        addresses = live_sockets(self.folder.parent).get(self.folder.name, {})
        deadline = time.monotonic() + _FIRST_ANSWER_S
        for rank in sorted({*self._journals, *self._sockets, *addresses}):
            with self._lock:
                process = self.run.process(rank)
            self._read(process)
            if rank in addresses and rank not in self._sockets:
                self._connect(process, addresses[rank], deadline)
            pulse = take_pulse(process, paths.get(rank))
            if pulse.status == "dead":  # it may have said its last just before it went
                self._read(process)
            process.pulse = pulse
        self.run.damaged_frames = sum(reader.damaged for reader in self._journals.values())

    def _connect(self, process: Process, address: Path, deadline: float) -> None:
        job = self._sockets[process.rank] = JobSocket(address)
        # Asking for the last frame again brings an answer at once.
        job.ask(Follow(after=max(0, process.last_tick - 1)))
        timeout_s = max(0.0, deadline - time.monotonic())
        while frames := job.receive(timeout_s):
            self._apply(process, frames)
            timeout_s = 0.02

    def _read(self, process: Process) -> None:
        if (reader := self._journals.get(process.rank)) is not None:
            with contextlib.suppress(FileNotFoundError):  # removed in mid-run: the socket remains
                try:
                    self._apply(process, reader.new_frames())
                except PermissionError as error:
                    raise UsageError(f"cannot read {reader.path}: {error.strerror}") from error
        if (job := self._sockets.get(process.rank)) is not None:
            self._apply(process, job.receive())

    def _apply(self, process: Process, frames: Iterable[Frame]) -> None:
        try:
            for frame in frames:
                with self._lock:
                    process.apply(frame)
                    if process.start is not None:
                        self.run.id = process.start.run_id
        except NewerFormatError as error:
            raise UsageError(f"cannot open {self.folder}: {error}") from error

    def close(self) -> None:
        for job in self._sockets.values():
            job.close()
        self._sockets = {}


def load(folder: Path) -> Run:
    follower = Follower(folder)
    with contextlib.closing(follower):
        follower.poll()
    return follower.run
