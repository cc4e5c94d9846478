"""One connection: the user's own ssh, with `gpuwatch _stream` at its other end."""

import contextlib
import os
import queue
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Final

import gpuwatch
from gpuwatch import system
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.sources.ssh import messages
from gpuwatch_tui.sources.ssh.pipes import PipeReader
from gpuwatch_tui.units import printable

PROGRAM = ["ssh"]
SILENCE_S = 30.0  # the host speaks every second
_LOGIN_S: Final = 60.0
_MOST_BANNER_BYTES: Final = 1 << 20
_SSH_FAILED: Final = 255
# ssh puts these names into a ProxyCommand's shell, and decodes % in a URI.
_USER: Final = r"\w[\w.+@-]*@"
_NAME: Final = r"\w[\w.+-]*"
_HOST: Final = re.compile(
    rf"({_USER})?({_NAME}|[\da-fA-F:.]+(%{_NAME})?)"
    rf"|ssh://({_USER})?({_NAME}|\[[\da-fA-F:.]+\])(:\d+)?"
)
# Much as scp does, leave out what a config sets up for interactive logins. We never become the
# master of a shared connection, since our quitting would then end the user's other sessions.
_ALWAYS: Final = (
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "PermitLocalCommand=no",
    "ControlMaster=no",
    "ServerAliveInterval=15",
)
_UNATTENDED: Final = ("BatchMode=yes", "ConnectTimeout=10")
_REFUSALS: Final = ("Permission denied", "Host key verification failed", "authentication failures")


class LinkError(UsageError):
    """Why a link is down. With `needs_user`, trying again soon might only get the user banned."""

    def __init__(self, reason: str, needs_user: bool = False, was_silent: bool = False) -> None:
        super().__init__(reason)
        self.needs_user = needs_user
        self.was_silent = was_silent


def check_host(host: str) -> None:
    if len(host) > 255 or not _HOST.fullmatch(host):
        raise UsageError(f"--ssh takes [USER@]HOST or a Host of your ssh config, not '{host[:64]}'")


def remote_command(path: str) -> str:
    """Quotes the path so that sh, csh and fish read it alike, and expand only a leading ~."""
    if not path or not path.isprintable() or len(path) > 4096:
        raise UsageError("--remote-path takes a path, such as '~/venv/bin/gpuwatch'")
    home = found[0] if (found := re.match(r"~[\w.-]*/", path, re.ASCII)) else ""
    quoted = re.sub(r"['\\!]", lambda special: f"'\\{special[0]}'", path[len(home) :])
    return f"{home}'{quoted}' _stream"


class SshLink:
    def __init__(self, host: str, path: str, may_prompt: bool, may_share: bool = True) -> None:
        options = [*_ALWAYS, *(() if may_prompt else _UNATTENDED)]
        options += [] if may_share else ["ControlPath=none"]
        command = [*PROGRAM, "-T", "-C", "-a", "-x", *(f"-o{option}" for option in options)]
        self._path = path
        self._may_prompt = may_prompt
        # A person who is logging in must see what ssh says, such as a code to enter elsewhere.
        self._echoes = may_prompt and sys.stderr is not None and sys.stderr.isatty()
        self._said: deque[str] = deque(maxlen=8)
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.send(messages.Ping(0))  # The host then knows that receipts will come.
        self._early = b""
        try:
            # BatchMode does not reach a ProxyJump's ssh, so that gets no terminal and no askpass.
            self._ssh = subprocess.Popen(
                [*command, "--", host, remote_command(path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=not may_prompt,
                env=None if may_prompt else os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
            )
        except OSError as error:
            raise LinkError(f"cannot run ssh: {error.strerror}") from error
        assert self._ssh.stdout is not None
        self._output = PipeReader(self._ssh.stdout)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def greet(self) -> None:
        """Passes over whatever login scripts print."""
        seen = b""
        while (greeting := messages.ANY_GREETING.search(seen)) is None:
            if len(seen) > _MOST_BANNER_BYTES:
                raise LinkError("its login printed over 1 MiB, and gpuwatch never answered", True)
            seen += self._read(None if self._may_prompt else _LOGIN_S, greeted=False)
        self._echoes, self._early = False, seen[greeting.end() :]
        if int(greeting[1]) != messages.VERSION:
            raise LinkError(
                f"its gpuwatch {greeting[2].decode()} has stream version {int(greeting[1])}, and "
                f"this {gpuwatch.__version__} has {messages.VERSION}: install the same on both",
                needs_user=True,
            )
        self._said.clear()
        # Writing begins only now, since a login script might read its input.
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, message: messages.ToHost) -> None:
        self._outbox.put(messages.encode(message))

    def receive(self) -> Iterator[messages.ToViewer]:
        """Yields the host's messages, until it raises a LinkError."""
        parser, data = messages.parser_on_viewer(), self._early
        received = acknowledged = 0
        while True:
            received += len(data)
            if received - acknowledged >= messages.RECEIPT_BYTES:
                self.send(messages.Ping(acknowledged := received))
            try:
                yield from parser.feed(data)
            except messages.GarbledError as error:
                raise LinkError(f"its stream is garbled: {error}") from error
            data = self._read(SILENCE_S, greeted=True)

    def close(self) -> None:
        self._outbox.put(None)
        self._output.close()
        for by_force in (False, True):
            if self._ssh.poll() is not None:
                return
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                system.end_process(self._ssh.pid, not self._may_prompt, by_force)
                self._ssh.wait(1)

    def _read(self, timeout_s: float | None, greeted: bool) -> bytes:
        if (data := self._output.read(timeout_s)) is None:
            raise LinkError(f"no answer for {timeout_s:.0f} s", was_silent=True)
        if data:
            return data
        raise self._why_it_ended(greeted)

    def _why_it_ended(self, greeted: bool) -> LinkError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(5)
        self._listener.join(1)  # not for ever: a ProxyCommand may still hold the pipe
        code, said = self._ssh.returncode, list(self._said)
        last = said[-1].removeprefix("ssh: ") if said else "the connection closed"
        if greeted or code is None or code < 0:
            return LinkError(last)
        if code == _SSH_FAILED:
            refused = [line for line in said if any(words in line for words in _REFUSALS)]
            return LinkError(refused[-1] if refused else last, needs_user=bool(refused))
        if code in (126, 127) or last.endswith("Command not found."):
            return LinkError(
                f"cannot run '{self._path}' there. Install gpuwatch on it, and say where the "
                "command is with --remote-path"
            )
        if "_stream" in last and code == 2:  # it took the word for the name of a run
            return LinkError("its gpuwatch is too old for --ssh: upgrade it", needs_user=True)
        ended = f"'{self._path}' exited with {code}, and did not answer as gpuwatch does"
        return LinkError(f"{ended}: {last}" if said else ended)

    def _write(self) -> None:
        assert self._ssh.stdin is not None
        with contextlib.suppress(OSError), self._ssh.stdin as pipe:
            while True:
                try:
                    data = self._outbox.get(timeout=messages.PING_PERIOD_S)
                except queue.Empty:
                    data = messages.encode(messages.Ping())
                if data is None:
                    return
                pipe.write(data)
                pipe.flush()

    def _listen(self) -> None:
        assert self._ssh.stderr is not None
        with self._ssh.stderr as pipe:
            while data := pipe.readline(1024):
                line = printable(data.decode(errors="replace").rstrip())
                if line:
                    self._said.append(line)
                if self._echoes:
                    print(line, file=sys.stderr, flush=True)
