"""The live view's source, where the machines are at the other end of ssh."""

from pathlib import Path

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.remote.copies import Mirror
from gpuwatch_tui.remote.fleet import Fleet
from gpuwatch_tui.sources.watcher import Following, Watcher

_LONGEST_NAME = 14  # leaves room for the delay in an 80-column header


class RemoteWatcher(Watcher):
    def __init__(self, fleet: Fleet, folder: Path | None = None) -> None:
        super().__init__(fleet, folder)
        self.lock = fleet.lock
        self._fleet = fleet
        self._host = fleet.hosts[0] if folder is None else fleet.host_of(folder)
        self.machine = self._host.machine
        # Among several hosts, each machine has a turn of its own in the place of None.
        self._machines = [fleet.place(host) for host in fleet.hosts if len(fleet.hosts) > 1]
        for host in fleet.hosts:
            host.on_news = self._wake.set

    def choices(self) -> list[Path | None]:
        jobs = [folder for folder in super().choices()[:-1] if folder not in self._machines]
        return [*jobs, *self._machines, None]

    def now_ns(self) -> int:
        return self._host.now_ns()

    def _turns(self) -> list[Path | None]:
        return self.choices()[:-1] if self._machines else self.choices()

    def _follow_machine(self) -> None:
        """Each host's link does."""

    def _most_relevant(self) -> Path | None:
        return super()._most_relevant() or next(iter(self._machines), None)

    def _follow(self, folder: Path) -> Following | None:
        return None if folder in self._machines else self._fleet.follow(folder, onward=True)

    def _show(
        self, folder: Path | None, follower: Following | None, earlier: Verdict | None
    ) -> None:
        for each in self._fleet.hosts:
            if each.error is not None:
                raise each.error
        host = self._host = self._fleet.host_of(folder) if folder else self._fleet.hosts[0]
        mirror = follower if isinstance(follower, Mirror) else None
        self.machine = host.machine
        late = host.delay()
        self.machine.behind_s = 0.0 if late is None else late.age_s
        if mirror is None or mirror.is_whole or mirror.run is not self.run:
            super()._show(folder, follower, earlier)
        is_loading = mirror is not None and mirror.polled_ns is None
        self.has_looked = host.has_listed and host.read_ns is not None and not is_loading

        name = _short(host.name)
        if late is not None:
            badges = {"ssh": (f"{name} {late}", True)}
        elif mirror is not None and is_loading:
            badges = {"ssh": (f"{name} has sent {units.size(mirror.loaded_bytes)}", False)}
        else:
            badges = {"ssh": (f"on {name}", False)}
        down = [each.name for each in self._fleet.hosts if each is not host and each.trouble]
        if down and late is None:
            others = _short(down[0]) if len(down) == 1 else f"{len(down)} hosts"
            badges["ssh, others"] = (f"no link to {others}", True)
        self.badges = badges


def _short(name: str) -> str:
    name = name.removeprefix("ssh://").rpartition("@")[2]
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
