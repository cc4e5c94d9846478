"""What the viewer knows of one host, kept across any number of connections."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final

from gpuwatch.records.frames import NewerFormatError
from gpuwatch.system import unsleeping_ns
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.brief import Brief
from gpuwatch_tui.model.machine import Machine, Owner
from gpuwatch_tui.sources.source import Delay
from gpuwatch_tui.sources.ssh import messages
from gpuwatch_tui.sources.ssh.connection import LinkError, SshLink
from gpuwatch_tui.sources.ssh.messages import Found, Listed
from gpuwatch_tui.sources.ssh.mirror import Mirror

_RETRIES_S: Final = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0)
_RETRY_REFUSED_S: Final = 180.0  # fail2ban's default bans five refusals in ten minutes
_STEADY_S: Final = 10.0
_STALE_S: Final = 3.0
_CLOCK_DRIFT: Final = 1e-3


class SshHost:
    """Keeps a link up. Read its state with `lock` held. `on_news` is called on its own thread."""

    def __init__(self, name: str, path: str, lock: threading.Lock) -> None:
        self.name = name
        self.machine = Machine(name, "")
        self.listed: dict[bytes, Listed] = {}
        self.has_listed = False
        self.read_ns: int | None = None  # when it last read its hardware, on its own clock
        self.trouble: LinkError | None = None  # why the link is down
        self.error: Exception | None = None
        self.on_news: Callable[[], object] = lambda: None
        self._path = path
        self._lock = lock
        self._link: SshLink | None = None
        self._linking = threading.RLock()  # over the link, and what it is subscribed to
        self._mirrors: dict[int, Mirror] = {}
        self._numbers = itertools.count()
        self._held: messages.Ask | None = None
        self._found: queue.SimpleQueue[Found] = queue.SimpleQueue()
        self._judged: queue.SimpleQueue[messages.Judged] = queue.SimpleQueue()
        self._offset_ns = 0
        self._offset_taken_ns: int | None = None
        self._closed = threading.Event()

    def connect(self) -> None:
        """Connects on the user's terminal, where ssh may ask for a password or about a key."""
        try:
            link = self._link = SshLink(self.name, self._path, may_prompt=True)
            link.greet()
        except LinkError as error:
            raise UsageError(f"{self.name}: {error}") from error
        threading.Thread(target=self._stay_connected, args=(link,), daemon=True).start()

    def close(self) -> None:
        with self._linking:
            self._closed.set()
            if self._link is not None:
                self._link.close()

    @property
    def has_answered(self) -> bool:
        return self.has_listed and self.read_ns is not None

    def now_ns(self) -> int:
        """Returns the present on the clock of `machine`."""
        return unsleeping_ns() + self._offset_ns

    def check(self) -> None:
        """Raises if the link is down, for a command that needs an answer now."""
        if (error := self.error or self.trouble) is not None:
            raise UsageError(f"{self.name}: {error}") if isinstance(error, LinkError) else error

    def find(self, wanted: str) -> Found:
        link = self._link
        self._send(messages.Find(wanted.encode(errors="surrogateescape")))
        while True:
            try:
                return self._found.get(timeout=0.1)
            except queue.Empty:
                self.check()
                if self._link is not link:
                    return self.find(wanted)

    def brief(self, there: bytes, is_running: bool) -> Brief | None:
        """Waits for the host to judge a run. Returns None if the link is down, or drops."""
        link = self._link
        if self.trouble is None:
            self._send(messages.Judge(there, is_running))
            while self._link is link and self.trouble is None and not self._closed.is_set():
                with contextlib.suppress(queue.Empty):
                    if (answer := self._judged.get(timeout=0.1)).folder == there:
                        return answer.brief
        return None

    def follow(self, folder: Path, there: bytes, onward: bool, outline: bool) -> Mirror:
        wanted = messages.Subscribe(next(self._numbers), there, onward, {}, outline)
        mirror = Mirror(wanted, folder, self._send)
        with self._linking:
            self._mirrors[wanted.number] = mirror
            self._send(wanted)
        return mirror

    def delay(self) -> Delay | None:
        """Says why its figures are not of the present, if they are not."""
        mirrors = [m for m in list(self._mirrors.values()) if m.polled_ns is not None]
        times = [t for t in (self.read_ns, *(m.polled_ns for m in mirrors)) if t is not None]
        age_s = max(0.0, (self.now_ns() - min(times)) / 1e9) if times else 0.0
        if (trouble := self.trouble) is not None:
            state = "cannot log in" if trouble.needs_user else "reconnecting"
            return Delay(state, age_s, f": {trouble}")
        is_current = age_s < _STALE_S and all(mirror.is_whole for mirror in mirrors)
        return None if is_current else Delay("waiting", age_s)

    def _send(self, message: messages.ToHost) -> None:
        with self._linking:
            if isinstance(message, messages.Unsubscribe):
                self._mirrors.pop(message.number, None)
            if isinstance(message, messages.Ask) and self.trouble is not None:
                self._held = message
            elif self._link is not None:
                self._link.send(message)

    def _stay_connected(self, first: SshLink) -> None:
        failures, began = 0, time.monotonic()
        try:
            trouble = self._receive(first)
            while not self._closed.is_set():
                self.trouble = trouble
                self.on_news()
                was_steady = self._offset_taken_ns and time.monotonic() - began > _STEADY_S
                failures = 0 if was_steady else min(failures + 1, len(_RETRIES_S) - 1)
                self._closed.wait(_RETRY_REFUSED_S if trouble.needs_user else _RETRIES_S[failures])
                began, self._offset_taken_ns = time.monotonic(), None
                # A shared connection that has gone silent would take every attempt down with it.
                trouble = self._reconnect(may_share=not (trouble.was_silent and failures))
        except Exception as error:  # noqa: BLE001 - raised again on the main thread
            self.error = error
            self.on_news()

    def _reconnect(self, may_share: bool) -> LinkError:
        try:
            with self._linking:
                if self._closed.is_set():
                    return LinkError("closed")
                link = self._link = SshLink(self.name, self._path, False, may_share)
                for mirror in self._mirrors.values():
                    link.send(mirror.subscribe())
        except LinkError as error:
            return error
        return self._receive(link, is_new=True)

    def _receive(self, link: SshLink, is_new: bool = False) -> LinkError:
        """Returns why the link ended."""
        listed: dict[bytes, Listed] = {}
        try:
            if is_new:
                link.greet()
            for message in link.receive():
                with self._lock:
                    is_news = self._take(message, listed)
                if is_news:
                    self.on_news()
                if self._held is not None and self.trouble is None:
                    link.send(self._held)
                    self._held = None
        except LinkError as error:
            return error
        except NewerFormatError as error:
            return LinkError(f"cannot open a run: {error}", needs_user=True)
        finally:
            link.close()
        return LinkError("the connection closed")

    def _take(self, message: messages.ToViewer, listed: dict[bytes, Listed]) -> bool:
        """Takes a message, and says whether the screen should be drawn at once."""
        if isinstance(message, Found):
            self._found.put(message)
        elif isinstance(message, messages.Judged):
            self._judged.put(message)
        elif isinstance(message, messages.Readings):
            is_first = self.read_ns is None or self.trouble is not None
            self._take_readings(message)
            return is_first
        elif isinstance(message, messages.RunsChanged):
            listed.update({run.folder: run for run in message.changed})
            for folder in message.gone:
                listed.pop(folder, None)
            is_first = not self.has_listed
            if is_first or not message.is_partial:  # After a lost link, the old list is fuller.
                self.listed, self.has_listed = dict(listed), not message.is_partial
            return is_first
        elif (mirror := self._mirrors.get(message.number)) is not None:
            if isinstance(message, messages.Unreadable):
                mirror.error = f"{self.name}: {message.error}"
                return True
            was_whole = mirror.is_whole
            mirror.take(message)
            return mirror.is_whole != was_whole
        return False

    def _take_readings(self, readings: messages.Readings) -> None:
        if readings.boot != self.machine.boot or readings.name != self.machine.name:
            # It has restarted, or the name leads to several machines: the clock is another.
            chosen, self.machine = self.machine.chosen, Machine(readings.name, readings.boot)
            self.machine.chosen = chosen
        here_ns = unsleeping_ns()
        offset_ns = readings.t_ns - here_ns
        if self._offset_taken_ns is not None:
            # The message that was delayed least tells the time best, so a backlog shows as age.
            drift_ns = int(_CLOCK_DRIFT * (here_ns - self._offset_taken_ns))
            offset_ns = max(offset_ns, self._offset_ns - drift_ns)
        self._offset_ns, self._offset_taken_ns = offset_ns, here_ns
        self.read_ns, self.trouble = readings.t_ns, None
        machine = self.machine
        machine.gpu_error = readings.gpu_error
        machine.owners = {pid: Owner(*owner) for pid, owner in readings.owners.items()}
        for sample in readings.gpus:
            if sample != machine.gpus[sample.index].latest:
                machine.gpus[sample.index].add(sample)
        if readings.host is not None:
            machine.host.add(readings.host)
