"""Runs gpuwatch, or a script, for test_systems.py: `launch.py SYSTEM WORD...`.

On Linux, SYSTEM may be macOS or Windows. What that system lacks is then taken away first.
"""

import os
import runpy
import select
import signal
import socket
import sys
import time

import psutil  # noqa: F401 - its Linux build needs what is taken away

from gpuwatch import system

LINUXS_OWN = {
    os: "pipe2 sched_getaffinity sched_setaffinity",
    time: "CLOCK_BOOTTIME pthread_getcpuclockid",
}
UNIXS_OWN = {
    os: """fork geteuid getuid killpg nice pread pwrite register_at_fork statvfs sysconf uname
        O_CLOEXEC O_NONBLOCK""",
    select: "poll select POLLHUP POLLIN",
    signal: "pthread_sigmask SIGBUS SIGHUP SIGKILL SIGPIPE SIGXFSZ",
    socket: "AF_UNIX",
    time: "clock_gettime clock_gettime_ns CLOCK_MONOTONIC",
}


class PollOfMacos:
    """It cannot wait on a terminal, and says so at once."""

    def register(self, fd, events):
        self.fd = fd

    def poll(self, timeout=None):
        return [(self.fd, select.POLLNVAL)]


def take_away(names_by_module):
    for module, names in names_by_module.items():
        for name in names.split():
            delattr(module, name)


def imitate(name):
    import asyncio  # noqa: F401 - as with psutil
    import uuid  # noqa: F401

    system.IS_LINUX, system.IS_WINDOWS, system.NAME = False, name == "Windows", name
    take_away(LINUXS_OWN)
    if name == "Windows":
        take_away(UNIXS_OWN)
        sys.modules |= dict.fromkeys(("fcntl", "pwd", "resource", "termios"))
    else:
        select.poll = PollOfMacos


def main(name, *words):
    if name != system.NAME:
        imitate(name)
    if words and words[0].endswith(".py"):
        return runpy.run_path(words[0], run_name="__main__") and 0
    from gpuwatch_tui import cli
    from gpuwatch_tui.sources.ssh import connection

    # In place of ssh, the host's end starts right here, whatever the other arguments are.
    host = "import sys, gpuwatch_tui.cli as cli; sys.exit(cli.main(['_stream']))"
    connection.PROGRAM = [sys.executable, "-c", host]
    return cli.main(list(words))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
