"""Runs a gpuwatch command in a pty, on one core, and says what it shows and what it costs."""

import contextlib
import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time
from collections.abc import Callable
from pathlib import Path

import pyte

_COLUMNS, _ROWS = 120, 40


class Viewing:
    def __init__(self, runs: Path, *words: str) -> None:
        self._fd, child = pty.openpty()
        fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("HHHH", _ROWS, _COLUMNS, 0, 0))
        self._screen = pyte.Screen(_COLUMNS, _ROWS)
        self._stream = pyte.ByteStream(self._screen)
        self.output = b""
        self.began = self.drawn = time.monotonic()
        self._drawn_cpu_s = 0.0
        self.key_cpu_s = 0.0  # during the last `press`; a busy machine changes this less
        variables = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "gpuwatch_tui", *words],
            env=variables | {"GPUWATCH_DIR": str(runs), "TERM": "xterm-256color"},
            stdin=child,
            stdout=child,
            stderr=child,
            start_new_session=True,
        )
        os.sched_setaffinity(self.process.pid, {max(os.sched_getaffinity(0))})
        os.close(child)

    def row(self, number: int) -> str:
        cells = self._screen.buffer[number]
        return "".join(cells[column].data for column in range(_COLUMNS))

    @property
    def text(self) -> str:
        return "\n".join(map(self.row, range(_ROWS)))

    def read(self, timeout_s: float) -> bool:
        """Reads its output. Returns False once it has left the terminal."""
        data = b""
        try:
            while select.select([self._fd], [], [], 0.002 if data else timeout_s)[0]:
                data += os.read(self._fd, 1 << 16)
                self.drawn, self._drawn_cpu_s = time.monotonic(), self.cpu_s()
        except OSError:
            return False
        finally:
            self.output += data
            self._stream.feed(data)
        return True

    def until(self, is_shown: Callable[[], object], patience_s: float = 300) -> float:
        """Waits for the screen, and returns when the bytes came that made it so."""
        deadline = time.monotonic() + patience_s
        while not is_shown():
            if time.monotonic() > deadline or not (self.read(0.1) or is_shown()):
                raise SystemExit(f"what was awaited never came:\n{self.text}")
        return self.drawn

    def send(self, key: str) -> None:
        os.write(self._fd, key.encode())

    def press(self, key: str, is_shown: Callable[[], object] | None = None) -> float:
        """Waits for `is_shown`, or else until the footer, which is drawn last, marks another page.
        Returns the seconds that took."""
        self.read(0)
        before = dict(self._screen.buffer[_ROWS - 1])
        began, began_cpu_s = time.monotonic(), self.cpu_s()
        self.send(key)
        drawn = self.until(is_shown or (lambda: self._screen.buffer[_ROWS - 1] != before))
        self.key_cpu_s = self._drawn_cpu_s - began_cpu_s
        return drawn - began

    def cpu_s(self) -> float:
        return time.clock_gettime(~self.process.pid << 3 | 2)  # as clock_getcpuclockid(3) gives it

    def memory_mib(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024

    def finish(self) -> tuple[float, float, float]:
        """Waits for the command to end. Returns its seconds, CPU seconds and peak MiB."""
        while self.read(1):
            pass
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        if self.process.returncode:
            raise SystemExit(f"it failed:\n{self.text}")
        seconds = time.monotonic() - self.began
        return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        self.process.wait()
        os.close(self._fd)
