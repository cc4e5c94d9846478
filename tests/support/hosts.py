"""Hosts for `--ssh` that are all this machine: behind a stand-in for ssh, or a real sshd."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

from support.box import GPUWATCH, wait_for

# As sshd does, it gives the command to a shell. Each host has a home, with a run folder in it.
_STANDIN = """\
#!/bin/sh
printf '%s\\n' "$@" >> {folder}/ssh-arguments
while [ "$1" != -- ]; do shift; done
export HOME={folder}/"$2" GPUWATCH_DIR={folder}/"$2"/runs
[ -e "$HOME/down" ] && echo "ssh: connect to host $2 port 22: No route to host" >&2 && exit 255
[ -e "$HOME/login" ] && . "$HOME/login"
exec sh -c "$3"
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def install_gpuwatch(path):
    return write_program(path, f'#!/bin/sh\nexec {shlex.join(GPUWATCH)} "$@"\n')


def put_on_path(box, ssh_script):
    write_program(box.folder / "bin/ssh", ssh_script)
    install_gpuwatch(box.folder / "bin/gpuwatch")
    box.variables["PATH"] = f"{box.folder}/bin:{os.environ['PATH']}"


def use_standin(box):
    put_on_path(box, _STANDIN.format(folder=shlex.quote(str(box.folder))))


def link_processes(box):
    """Every ssh and `gpuwatch _stream` of this box, orphans included."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_link = any(word.endswith("_stream") for word in process.cmdline())
            if is_link and process.environ().get("GPUWATCH_DIR", "").startswith(f"{box.folder}/"):
                found.append(process)
    return found


class Network:
    """Relays a loopback port to another, and fails as networks do."""

    def __init__(self, to_port):
        self.is_up = True
        self._to_port = to_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._stalled = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_up = False
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def stall(self):
        """The present connections lose all that is sent, and neither end is told."""
        self._stalled = set(self._sockets)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if not self.is_up:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._to_port))
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._stalled:
                    sink.sendall(data)
        if source not in self._stalled:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)


class Sshd:
    """The host `gpu1`, with keys, configs and a home of its own. Its runs are in `runs`."""

    def __init__(self, box, passphrase="", is_known=True, **variables):
        sshd, ssh = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin"), shutil.which("ssh")
        if not (sshd and ssh):
            pytest.skip("it needs openssh-server and openssh-client")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # as its service does
        self.home = home = box.folder / "gpu1"
        self.runs = home / "runs"
        home.mkdir()
        for key, phrase in (("host_key", ""), ("key", passphrase)):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", phrase, "-f", home / key]
            subprocess.run(keygen, check=True)
        known = f"gpu1 {(home / 'host_key.pub').read_text()}"
        (home / "known_hosts").write_text(known * is_known)
        put_on_path(box, f'#!/bin/sh\nexec {ssh} -F {home}/ssh_config "$@"\n')
        there = box.variables | variables | {"HOME": home, "GPUWATCH_DIR": self.runs}
        settings = " ".join(f'"{name}={value}"' for name, value in there.items())
        (home / "sshd_config").write_text(
            f"HostKey {home}/host_key\nAuthorizedKeysFile {home}/key.pub\nSetEnv {settings}\n"
            "ListenAddress 127.0.0.1\nPidFile none\nStrictModes no\nPermitUserRC no\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        )
        self.network = Network(wait_for(lambda: self._listen(box, sshd), "sshd"))
        (home / "ssh_config").write_text(
            f"Host *\nHostName 127.0.0.1\nPort {self.network.port}\nHostKeyAlias gpu1\n"
            f"IdentityFile {home}/key\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {home}/known_hosts\nGlobalKnownHostsFile /dev/null\n"
            "Host gpu1\nRequestTTY force\nRemoteCommand tmux attach\n"  # as people have for logins
        )

    def configure(self, lines):
        """Puts them first, where they win."""
        config = self.home / "ssh_config"
        config.write_text(f"{lines}\n{config.read_text()}")

    def _listen(self, box, sshd):
        with socket.create_server(("127.0.0.1", 0)) as free:  # sshd cannot choose a port itself
            port = free.getsockname()[1]
        server = box.start(sshd, "-D", "-e", "-p", str(port), "-f", self.home / "sshd_config")
        said = server.stderr.readline()
        assert "listening" in said or "in use" in said, said
        return port if "listening" in said else None
