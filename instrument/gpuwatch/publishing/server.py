"""The job's socket. Viewers connect and follow; the job never waits for one."""

import contextlib
import os
from collections import deque
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Final

import zmq

from gpuwatch.records import frames
from gpuwatch.records.requests import (
    MAX_REQUEST_BYTES,
    Follow,
    Request,
    SendStacks,
    TakeProfile,
    decode_request,
)
from gpuwatch.records.structs import AnyRecord

BACKLOG_BYTES: Final = 4 << 20
MAX_VIEWERS: Final = 64
MAX_REQUESTS_PER_TICK: Final = 64
_MESSAGE_BYTES: Final = 1 << 19
_QUEUED_MESSAGES: Final = 16
_LINGER_MS: Final = 200


class Server:
    """Each viewer has a cursor into the recent frames, so one that joins late or reads slowly
    misses nothing that is still in memory, and holds up nobody."""

    def __init__(
        self,
        path: Path,
        describe_run: Callable[[], list[AnyRecord]],
        read_stacks: Callable[[], list[AnyRecord]],
        take_profile: Callable[[TakeProfile], None],
    ) -> None:
        self._path = path
        self._describe_run = describe_run
        self._read_stacks = read_stacks
        self._take_profile = take_profile
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._newest = 0
        self._cursors: dict[bytes, int] = {}
        self._requests_left = MAX_REQUESTS_PER_TICK
        self._stacks_frame: bytes | None = None
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.ROUTER)
        self.socket.linger = _LINGER_MS
        self.socket.maxmsgsize = MAX_REQUEST_BYTES
        self.socket.sndhwm = _QUEUED_MESSAGES
        self.socket.rcvhwm = _QUEUED_MESSAGES
        self.socket.router_mandatory = True
        self._bind()

    def _bind(self) -> None:
        self.socket.bind(f"ipc://{self._path}")

    @property
    def accepts_requests(self) -> bool:
        return self._requests_left > 0

    @property
    def is_removed(self) -> bool:
        return not os.path.exists(self._path)

    def publish(self, tick: int, encoded: bytes) -> None:
        self._newest = tick
        self._backlog.append(encoded)
        self._backlog_bytes += len(encoded)
        while self._backlog_bytes > BACKLOG_BYTES and len(self._backlog) > 1:
            self._backlog_bytes -= len(self._backlog.popleft())
        self._requests_left, self._stacks_frame = MAX_REQUESTS_PER_TICK, None
        for viewer in list(self._cursors):
            self._catch_up(viewer)

    def answer_request(self) -> None:
        self._requests_left -= 1
        viewer, *parts = self.socket.recv_multipart(zmq.NOBLOCK)
        if len(parts) == 1 and (request := decode_request(parts[0])) is not None:
            self._answer(viewer, request)

    def _answer(self, viewer: bytes, request: Request) -> None:
        if isinstance(request, Follow):
            if viewer in self._cursors or len(self._cursors) < MAX_VIEWERS:
                self._cursors[viewer] = min(max(0, request.after), self._newest)
                self._catch_up(viewer)
        elif isinstance(request, TakeProfile):
            self._take_profile(request)
        elif isinstance(request, SendStacks):
            if self._stacks_frame is None:
                self._stacks_frame = frames.encode(frames.Frame(0, 0, self._read_stacks()))
            self._send(viewer, self._stacks_frame)

    def _catch_up(self, viewer: bytes) -> None:
        while (behind := self._newest - self._cursors.get(viewer, self._newest)) > 0:
            message = bytearray()
            if behind > len(self._backlog):
                behind = len(self._backlog)
                message += frames.encode(frames.Frame(0, 0, self._describe_run()))
            for encoded in reversed(list(islice(reversed(self._backlog), behind))):
                message += encoded
                behind -= 1
                if len(message) >= _MESSAGE_BYTES:
                    break
            if not self._send(viewer, bytes(message)):
                return
            self._cursors[viewer] = self._newest - behind

    def _send(self, viewer: bytes, message: bytes) -> bool:
        try:
            self.socket.send_multipart([viewer, message], zmq.NOBLOCK)
        except zmq.Again:
            return False
        except zmq.ZMQError:  # it has left
            self._cursors.pop(viewer, None)
            return False
        return True

    def move(self, path: Path) -> None:
        """Its viewers stay connected."""
        self._path = self._path.rename(path)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        self.socket.close()
        self._context.term()
