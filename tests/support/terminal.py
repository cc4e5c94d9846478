"""A real pty, with pyte as the terminal on its other end."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time

import pyte


class Terminal:
    def __init__(self, command, environment, size, controlling):
        self._fd, child = pty.openpty()
        fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))
        self.output = b""
        self._screen = pyte.Screen(*size)
        self._stream = pyte.ByteStream(self._screen)
        self.process = subprocess.Popen(
            command,
            env={
                name: value
                for name, value in environment.items()
                if name not in ("COLUMNS", "LINES")
            },
            stdin=child,
            stdout=child,
            stderr=child,
            start_new_session=True,
            preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if controlling else None,
        )
        os.close(child)

    @property
    def text(self):
        return "\n".join(self._screen.display)

    def read(self):
        while select.select([self._fd], [], [], 0.05)[0]:
            try:
                data = os.read(self._fd, 65536)
            except OSError:
                break
            self.output += data
            self._stream.feed(data)
            if b"\x1b[6n" in data:
                os.write(self._fd, b"\x1b[1;1R")
        return self.text

    def wait_for(self, *texts):
        deadline = time.monotonic() + 90
        while not all(text in self.text for text in texts):
            assert time.monotonic() < deadline, f"{texts} never showed on:\n{self.text}"
            self.read()
        return self.text

    def press(self, keys):
        self.wait_for("quit")
        os.write(self._fd, keys.encode())

    def wait_for_exit(self):
        while self.process.poll() is None:
            self.read()
        self.read()
        return self.process.returncode

    def hang_up(self):
        os.close(self._fd)
