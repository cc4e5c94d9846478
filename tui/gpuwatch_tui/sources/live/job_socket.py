"""The viewer's end of a job's socket."""

import contextlib
import functools
import socket
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Final

from gpuwatch.records import paths
from gpuwatch.records.frames import MAX_PAYLOAD_BYTES, Frame, FrameParser
from gpuwatch.records.requests import Request, encode_request

if TYPE_CHECKING:
    import zmq

_MOST_DESCRIPTORS: Final = 65_536
_SPARE_DESCRIPTORS: Final = 128
_DESCRIPTORS_EACH: Final = 3  # its mailbox, its connection, and a check of a silent port
_QUEUED_MESSAGES: Final = 16


@functools.cache
def _most_sockets() -> int:
    """Returns how many may be open. It raises the soft limit, too low for a thousand ranks."""
    import resource  # Windows lacks it, and has no job to open a socket to.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, _MOST_DESCRIPTORS)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(1, (wanted - _SPARE_DESCRIPTORS) // _DESCRIPTORS_EACH)


@functools.cache
def _context() -> "zmq.Context[zmq.Socket[bytes]]":
    import zmq  # 40 ms, which a command that only reads journals need not pay

    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 2 * _most_sockets())  # a closed one is not freed at once
    return context


class JobSocket:
    """Talks to one rank. `keys` are for a TCP port: its public key, then our two keys."""

    _open: ClassVar[int] = 0

    def __init__(self, address: Path | str, keys: tuple[str, str, str] | None = None) -> None:
        import zmq

        self._zmq = zmq
        self._socket = job = _context().socket(zmq.DEALER)
        JobSocket._open += 1
        job.linger = 0
        job.maxmsgsize = 2 * MAX_PAYLOAD_BYTES
        job.rcvhwm = _QUEUED_MESSAGES
        job.reconnect_ivl_max = 2000
        if keys is not None:
            job.curve_serverkey, job.curve_publickey, job.curve_secretkey = map(str.encode, keys)
            job.ipv6 = "[" in str(address)
        job.connect(f"ipc://{address}" if isinstance(address, Path) else address)

    @classmethod
    def try_open(
        cls, address: Path | str, keys: tuple[str, str, str] | None = None
    ) -> "JobSocket | None":
        """Opens one, unless that would leave no descriptors for the journals."""
        import zmq

        with contextlib.suppress(zmq.ZMQError):
            return cls(address, keys) if cls._open < _most_sockets() else None
        return None

    def ask(self, request: Request) -> None:
        with contextlib.suppress(self._zmq.Again):  # it has left a thousand unread, or refused us
            self._socket.send(encode_request(request), self._zmq.NOBLOCK)

    def messages(self, timeout_s: float = 0.0, most: int = 4096) -> list[bytes]:
        """Returns all that has come, after waiting this long at most for the first of it."""
        if timeout_s:
            self._socket.poll(int(timeout_s * 1000))
        messages: list[bytes] = []
        with contextlib.suppress(self._zmq.Again):
            while len(messages) < most:
                messages.append(self._socket.recv(self._zmq.NOBLOCK))
        return messages

    def receive(self, timeout_s: float = 0.0) -> list[Frame]:
        return [frame for each in self.messages(timeout_s) for frame in FrameParser().feed(each)]

    def close(self) -> None:
        if not self._socket.closed:
            JobSocket._open -= 1
        self._socket.close()


def new_sockets(folder: Path, known: Collection[Path | None]) -> dict[int, Path]:
    """Returns a run's other live sockets by rank. It removes those that killed jobs have left."""
    found = {}
    with contextlib.suppress(OSError):  # with no trustworthy folder, journals are enough
        for run_id, rank, path in paths.find_sockets(folder.parent):
            if run_id == folder.name and path not in known and _is_listening(path):
                found[rank] = path
    return found


def runs_with_sockets(runs: Path) -> set[str]:
    """Returns their ids. It checks only one live socket of each, since a run may have thousands."""
    found = set()
    with contextlib.suppress(OSError):
        for run_id, _, path in paths.find_sockets(runs):
            if run_id not in found and _is_listening(path):
                found.add(run_id)
    return found


def _is_listening(path: Path) -> bool:
    # We ask the workers' datagram socket beside it, which the job binds first: connecting to
    # that costs the job nothing, and cannot fall between its bind and its listen.
    inbox = paths.inbox_path(path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(str(inbox))
        except ConnectionRefusedError:
            path.unlink(missing_ok=True)
            inbox.unlink(missing_ok=True)
            return False
        except OSError:
            return False
    return True
