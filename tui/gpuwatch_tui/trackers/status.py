"""How an upload is doing, and how the sending process says so."""

import contextlib
import os
import threading
from typing import Any, Final, Literal, NoReturn

import msgspec
from msgspec.structs import replace

from gpuwatch.records import redaction
from gpuwatch_tui import units

_LONGEST_REASON: Final = 300

State = Literal[
    "waiting",
    "connecting",
    "deleted",  # The server has deleted the run of this id, so the next id is tried.
    "online",
    "offline",
    "failing",  # The tracker is retrying.
    "done",
    "stopped",  # It was told to stop before the end of the job.
    "unusable",  # Something is missing or wrong here, so trying again is no use.
    "failed",
]


class Status(msgspec.Struct, frozen=True):
    """What the sending process tells the command that started it, as a line of JSON."""

    tracker: str  # its title
    offline_advice: str
    state: State = "connecting"
    reason: str = ""
    run_id: str | None = None
    url: str | None = None
    folder: str | None = None  # of an offline run
    rows: int = 0
    share_sent: float | None = None  # while it is working through a long recording

    @property
    def is_final(self) -> bool:
        return self.state in ("done", "stopped", "unusable", "failed")

    @property
    def is_trouble(self) -> bool:
        return self.state in ("failing", "unusable", "failed")

    def sentence(self, name: str) -> str:
        """Says how the named run is doing. A link comes last, so that nothing sticks to it."""
        tracker, place = self.tracker, self.url or self.folder
        rows = units.count(self.rows, "new row")
        return {
            "waiting": f"Waiting for the first step of {name}",
            "connecting": f"Connecting to {tracker} for {name}",
            "deleted": f"{self.run_id} was deleted in {tracker}, so {name} goes to another run",
            "online": f"Sending {name} to {place}",
            "offline": f"Saving {name} offline for {tracker}, in {place}",
            "failing": f"{tracker} is failing: {self.reason}",
            "done": f"Sent {name} ({rows}): {place}"
            if self.url
            else f"Saved {name} offline ({rows}). {self.offline_advice} {place}",
            "stopped": f"Sent part of {name} ({rows}). `gpuwatch sync` sends the rest.",
            "unusable": self.reason,
            "failed": f"{self.reason}. Nothing is lost: `gpuwatch sync` carries on from here.",
        }[self.state]


class StatusWriter:
    """Takes the sending process's stdout for itself. Any thread may call it."""

    def __init__(self, tracker: str, offline_advice: str) -> None:
        self.latest = Status(tracker, offline_advice)
        self._lock = threading.RLock()
        self._secrets = redaction.known_secrets([], os.environ)
        self._output = os.dup(1)
        os.dup2(2, 1)

    def tell(self, **changes: Any) -> None:
        if url := changes.get("url"):
            changes["url"] = redaction.redact_text(url, self._secrets)
        if "://" in (changes.get("folder") or ""):  # A database's address may hold a password.
            changes["folder"] = redaction.redact_text(changes["folder"], self._secrets)
        if reason := changes.get("reason"):
            changes["reason"] = redaction.redact_text(reason, self._secrets)[:_LONGEST_REASON]
        with self._lock:
            if (status := replace(self.latest, **changes)) != self.latest:
                self.latest = status
                with contextlib.suppress(OSError):  # The command has gone.
                    os.write(self._output, msgspec.json.encode(status) + b"\n")

    def leave(self, state: State, reason: str = "") -> NoReturn:
        """Tells the last state, and ends the process."""
        with self._lock:
            self.tell(state=state, reason=reason)
            os._exit(0)  # An SDK's exit hook would wait for its server.
