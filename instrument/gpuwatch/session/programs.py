"""Asks another program one question, from a thread of ours.

It calls `posix` itself. gevent replaces `subprocess` and parts of `os` with versions that work on
the script's thread alone, and the script may close a plain pipe's descriptors.
"""

import os
import posix
import signal
import time
from typing import Final

from gpuwatch.descriptors import Descriptor, wait_readable

_PATIENCE_S: Final = 20
_PIECE_BYTES: Final = 1 << 16


def output_of(command: list[str], variables: dict[str, str]) -> bytes | None:
    """Returns None if the program is missing, fails or takes too long."""
    readable, writable = map(Descriptor, posix.pipe2(os.O_CLOEXEC))
    try:
        streams = [
            (os.POSIX_SPAWN_DUP2, writable.fileno(), 1),
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        pid = posix.posix_spawnp(
            command[0], command, variables, file_actions=streams, setsigmask=()
        )
        writable.close()
        if (output := _read_all(readable)) is None:
            posix.kill(pid, signal.SIGKILL)
        return output if posix.waitpid(pid, 0)[1] == 0 else None
    except OSError:
        return None
    finally:
        readable.close()
        writable.close()


def _read_all(pipe: Descriptor) -> bytes | None:
    pieces, deadline = [], time.monotonic() + _PATIENCE_S
    while pipe.is_open and wait_readable([pipe], deadline - time.monotonic()):
        pieces.append(posix.read(pipe.fileno(), _PIECE_BYTES))
        if not pieces[-1]:
            return b"".join(pieces)
    return None
