"""All the hosts that the user named, as one list of runs."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final
from urllib.parse import quote

from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.brief import Brief, Describe
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.sources.journal.catalog import Entry
from gpuwatch_tui.sources.source import Following, Host, Source
from gpuwatch_tui.sources.ssh import connection
from gpuwatch_tui.sources.ssh.host import SshHost
from gpuwatch_tui.sources.ssh.messages import Listed
from gpuwatch_tui.sources.ssh.mirror import Mirror

MOST_HOSTS: Final = 64
_LONGEST_RUN_NAME: Final = 4096
_LONGEST_BADGE_NAME: Final = 14  # it leaves room for the delay in an 80-column header


class Fleet(Source):
    """The hosts behind ssh. A run's `folder` here is the number of its host, and then its path
    there. The number alone stands for the machine."""

    hosts: list[SshHost]
    is_remote = True

    def __init__(self, names: list[str], path: str) -> None:
        names = list(dict.fromkeys(names))
        if len(names) > MOST_HOSTS:
            raise UsageError(f"--ssh takes {MOST_HOSTS} hosts at most")
        for name in names:
            connection.check_host(name)
        self.lock = threading.Lock()
        self.hosts = [SshHost(name, path, self.lock) for name in names]
        self._paths_there: dict[Path, bytes] = {}
        self.machine_turns = [self.place(host) for host in self.hosts if len(self.hosts) > 1]
        self._chosen: dict[str, SshHost] = {}  # by run id
        self._is_list_partial = True

    def connect(self) -> None:
        for host in self.hosts:  # in turn, since each may prompt
            host.connect()

    def close(self) -> None:
        for host in self.hosts:
            host.close()

    def _pause(self) -> None:
        """Waits a moment for news, and raises if a link is down."""
        for host in self.hosts:
            host.check()
        time.sleep(0.05)

    def check(self) -> None:
        for host in self.hosts:
            if host.error is not None:
                raise host.error

    def read_machines(self) -> None:
        while not all(host.has_answered for host in self.hosts):
            self._pause()

    def wait_for(self, following: Following, on_fetched: Callable[[float], None]) -> None:
        following.poll()
        while not following.is_whole:
            on_fetched(following.loaded)
            self._pause()
            following.poll()

    def open(self, folder: Path, on_fetched: Callable[[float], None]) -> Run:
        self.wait_for(mirror := self.follow(folder, onward=True), on_fetched)
        return mirror.run

    def badges(self, following: Following | None, host: Host) -> dict[str, tuple[str, bool]]:
        name = _short(host.name)
        if (late := host.delay()) is not None:
            return {"ssh": (f"{name} {late}", True)}
        badges = {"ssh": (f"on {name}", False)}
        if following is not None and following.is_loading:
            badges["ssh"] = (f"{name} has sent {following.loaded:.0%}", False)
        if down := [each.name for each in self.hosts if each is not host and each.trouble]:
            others = _short(down[0]) if len(down) == 1 else f"{len(down)} hosts"
            badges["ssh, others"] = (f"no link to {others}", True)
        return badges

    def place(self, host: SshHost, there: bytes = b"") -> Path:
        # Quoted, it holds nothing that this system's paths would read in their own way.
        folder = Path(str(self.hosts.index(host)), quote(there).lstrip("/"))
        self._paths_there[folder] = there
        return folder

    def host_of(self, folder: Path | None) -> SshHost:
        return self.hosts[int(folder.parts[0]) if folder else 0]

    def entries(self) -> list[Entry]:
        """Lists the runs, newest first. Hosts that share a run folder list the same runs. Each is
        taken from the host where it runs, if we can, since only there can it be asked anything."""
        self._is_list_partial = not all(host.has_listed for host in self.hosts)
        offers: dict[str, list[tuple[SshHost, Listed]]] = {}
        for host in self.hosts:
            for run in host.listed.values():
                offers.setdefault(run.id, []).append((host, run))
        best = [max(each, key=self._merit) for each in offers.values()]
        self._chosen = {run.id: host for host, run in best}
        return sorted((self._entry(*offer) for offer in best), key=lambda e: -e.started_unix_s)

    @property
    def is_list_partial(self) -> bool:
        return self._is_list_partial

    def brief(self, entry: Entry, describe: Describe) -> Brief | None:
        there = self._paths_there[entry.folder]
        return self.host_of(entry.folder).brief(there, entry.state == "running")

    def _merit(self, offer: tuple[SshHost, Listed]) -> tuple[bool, bool]:
        host, run = offer
        return run.is_here, self._chosen.get(run.id) is host

    def _entry(self, host: SshHost, run: Listed) -> Entry:
        folder = self.place(host, run.folder)
        return Entry(
            folder, run.id, run.name, run.state, run.steps, run.started_unix_s, run.wall_s, run.pids
        )

    def find(self, wanted: str) -> Path:
        """Returns the newest of the runs that the hosts take it to mean."""
        if len(wanted) > _LONGEST_RUN_NAME:
            raise UsageError(f"RUN has {_LONGEST_RUN_NAME:,} characters at most")
        answers = [(host, host.find(wanted)) for host in self.hosts]
        offers = [(host, found.run) for host, found in answers if found.run is not None]
        if not offers:
            errors: dict[str, list[str]] = {}
            for host, found in answers:
                errors.setdefault(found.error, []).append(host.name)
            raise UsageError(" ".join(f"{', '.join(on)}: {why}" for why, on in errors.items()))
        newest = max(offers, key=lambda offer: offer[1].started_unix_s)[1]
        host, run = max((offer for offer in offers if offer[1].id == newest.id), key=self._merit)
        self._chosen[run.id] = host
        return self.place(host, run.folder)

    def follow(self, folder: Path, onward: bool = False, outline: bool = False) -> Mirror:
        return self.host_of(folder).follow(folder, self._paths_there[folder], onward, outline)


def _short(name: str) -> str:
    name = name.removeprefix("ssh://").rpartition("@")[2]
    return name if len(name) <= _LONGEST_BADGE_NAME else name[: _LONGEST_BADGE_NAME - 1] + "…"
