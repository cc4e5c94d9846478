"""Reads a pipe with a time limit. It takes a thread, since Windows cannot `select` on a pipe."""

import contextlib
import os
import queue
import threading
from typing import IO, Final

_PIECE_BYTES: Final = 1 << 16


class PipeReader:
    """Stays only a piece or two ahead of its caller, so that the writer still feels a slow one."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pieces: queue.Queue[bytes] = queue.Queue(1)
        self._is_closed = False
        threading.Thread(target=self._fill, args=(pipe,), daemon=True).start()

    def read(self, timeout_s: float | None) -> bytes | None:
        """Returns None if nothing came in time, and no bytes once the pipe has ended."""
        with contextlib.suppress(queue.Empty):
            return self._pieces.get(timeout=timeout_s)
        return None

    def close(self) -> None:
        """From now on the thread waits for no reader, and so ends when the pipe does."""
        self._is_closed = True
        self.read(0)

    def _fill(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError):
            while piece := os.read(pipe.fileno(), _PIECE_BYTES):
                self._hand_over(piece)
        self._hand_over(b"")

    def _hand_over(self, piece: bytes) -> None:
        if self._is_closed:
            self.read(0)  # This makes room.
        self._pieces.put(piece)
