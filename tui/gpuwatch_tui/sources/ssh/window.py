"""Keeps a history from filling a slow link's buffers, behind which the present would wait.

ssh and TCP would take megabytes, which is many seconds of such a link. So the viewer says how much
it has received, and the host keeps no more on the way than the link has lately carried.
"""

import threading
import time
from collections import deque
from typing import Final

from gpuwatch_tui.sources.ssh.messages import RECEIPT_BYTES

_BACKLOG_S: Final = 0.7  # A link with a longer round trip is not kept full.
_SMALLEST_BYTES: Final = 4 * RECEIPT_BYTES


class SendWindow:
    def __init__(self) -> None:
        self.sent_bytes = 0
        self._receipts: deque[tuple[float, int]] = deque()  # when, and the bytes received by then
        self._changed = threading.Condition()

    def note_receipt(self, received_bytes: int) -> None:
        with self._changed:
            self._receipts.append((time.monotonic(), received_bytes))
            self._forget_old_receipts()
            self._changed.notify()

    def wait_for_room(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(self._has_room, timeout_s)

    def _has_room(self) -> bool:
        if not self._receipts:  # The viewer is of a release that sends none.
            return True
        self._forget_old_receipts()
        earlier, received = self._receipts[0][1], self._receipts[-1][1]
        return self.sent_bytes - received < max(_SMALLEST_BYTES, received - earlier)

    def _forget_old_receipts(self) -> None:
        while len(self._receipts) > 1 and time.monotonic() - self._receipts[0][0] > _BACKLOG_S:
            self._receipts.popleft()
