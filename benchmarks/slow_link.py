"""Two network namespaces with a slow link between them, and a real sshd in one. It needs root.

Many kernels lack netem, so each side has a TUN device, and a process carries the packets across.
"""

import contextlib
import fcntl
import multiprocessing
import os
import select
import shutil
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

_HOST, _LAPTOP = "10.77.0.1", "10.77.0.2"
_TUNSETIFF = 0x400454CA
_BARE_IP_PACKETS = 0x1001  # IFF_TUN and IFF_NO_PI
_LONGEST_QUEUE_S = 0.5  # Past this a packet is dropped, as by a router.


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def _side(name: str, address: str) -> Iterator[int]:
    """Makes a namespace, and yields the far end of its one device."""
    _ip(f"netns add {name}")
    device = os.open("/dev/net/tun", os.O_RDWR)
    try:
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _BARE_IP_PACKETS))
        _ip(f"link set {name} netns {name}")
        _ip(f"-netns {name} address add {address}/30 dev {name}")
        _ip(f"-netns {name} link set {name} up")
        yield device
    finally:
        os.close(device)
        _ip(f"netns delete {name}")


def _carry(source: int, sink: int, bits_per_s: float, delay_s: float) -> None:
    on_the_way: deque[tuple[float, bytes]] = deque()
    free_at = 0.0
    while True:
        wait_s = max(0.0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        if select.select([source], [], [], wait_s)[0]:
            packet, now = os.read(source, 1 << 16), time.monotonic()
            if free_at - now < _LONGEST_QUEUE_S:
                free_at = max(free_at, now) + 8 * len(packet) / bits_per_s
                on_the_way.append((free_at + delay_s, packet))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(sink, on_the_way.popleft()[1])


def _write_setup(home: Path, laptop: str, runs: Path) -> None:
    for key in ("host_key", "key"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True
        )
    files = {
        "known_hosts": f"{_HOST} {(home / 'host_key.pub').read_text()}",
        "sshd_config": f"HostKey {home}/host_key\nAuthorizedKeysFile {home}/key.pub\n"
        f"ListenAddress {_HOST}\nPidFile none\nStrictModes no\nPasswordAuthentication no\n"
        f"SetEnv HOME={home} GPUWATCH_DIR={runs} PATH={home}:/usr/bin:/bin\n",
        "ssh_config": f"HostName {_HOST}\nIdentityFile {home}/key\nIdentityAgent none\n"
        f"UserKnownHostsFile {home}/known_hosts\n",
        "ssh": f"#!/bin/sh\nexec ip netns exec {laptop} {shutil.which('ssh')} "
        f'-F {home}/ssh_config "$@"\n',
        "gpuwatch": f'#!/bin/sh\nexec {sys.executable} -m gpuwatch_tui "$@"\n',
    }
    for name, text in files.items():
        (home / name).write_text(text)
        (home / name).chmod(0o700)


@contextlib.contextmanager
def far_host(home: Path, runs: Path, bits_per_s: float, round_trip_s: float) -> Iterator[Path]:
    """Puts in `home` an `ssh` by which any name leads to a host that has these runs. Yields the
    file in which the kernel counts that host's traffic."""
    host, laptop = f"gw{os.getpid()}host", f"gw{os.getpid()}lap"
    with contextlib.ExitStack() as stack:
        ends = [stack.enter_context(_side(*each)) for each in ((host, _HOST), (laptop, _LAPTOP))]
        for way in (ends, ends[::-1]):
            carrier = multiprocessing.get_context("fork").Process(
                target=_carry, args=(*way, bits_per_s, round_trip_s / 2)
            )
            carrier.start()
            stack.callback(carrier.kill)
        _write_setup(home, laptop, runs)
        Path("/run/sshd").mkdir(exist_ok=True)  # as its service does
        words = ["/usr/sbin/sshd", "-D", "-e", "-f", home / "sshd_config"]
        sshd = subprocess.Popen(["ip", "netns", "exec", host, *words], stderr=subprocess.PIPE)
        stack.callback(sshd.kill)
        if b"listening" not in (said := sshd.stderr.readline()):
            sys.exit(f"sshd did not start: {said.decode()}")
        yield Path(f"/proc/{sshd.pid}/net/dev")


def sent_bytes(counts: Path) -> int:
    row = next(row for row in counts.read_text().splitlines() if "host:" in row)
    return int(row.partition(":")[2].split()[8])
