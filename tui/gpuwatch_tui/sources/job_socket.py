"""The viewer's end of a job's socket."""

import contextlib
import socket
from pathlib import Path

from gpuwatch.records import places
from gpuwatch.records.frames import MAX_PAYLOAD_BYTES, Frame, FrameParser
from gpuwatch.records.requests import Request, encode_request


class JobSocket:
    def __init__(self, path: Path) -> None:
        import zmq  # 40 ms, which a command that only reads journals need not pay

        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.MAXMSGSIZE, 2 * MAX_PAYLOAD_BYTES)
        self._socket.connect(f"ipc://{path}")

    def ask(self, request: Request) -> None:
        self._socket.send(encode_request(request))

    def receive(self, timeout_s: float = 0.0) -> list[Frame]:
        """All that has come, after waiting this long at most for the first of it."""
        frames: list[Frame] = []
        while self._socket.poll(0 if frames else int(timeout_s * 1000)):
            frames += FrameParser().feed(self._socket.recv())
        return frames

    def close(self) -> None:
        self._socket.close()


def live_sockets(runs: Path) -> dict[str, dict[int, Path]]:
    """By run and rank. Clears away the sockets that killed jobs have left."""
    found: dict[str, dict[int, Path]] = {}
    with contextlib.suppress(OSError):  # with no trustworthy folder, journals are enough
        for run_id, rank, path in places.find_sockets(runs):
            if _is_listening(path):
                found.setdefault(run_id, {})[rank] = path
    return found


def _is_listening(path: Path) -> bool:
    # Asked of the workers' datagram socket beside it, which the job binds first: connecting to
    # that costs the job nothing, and cannot fall between its bind and its listen.
    inbox = places.inbox_path(path)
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
