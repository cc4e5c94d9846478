"""One process's pauses, and its steps that took far longer than their neighbours."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from gpuwatch.records.phases import PAUSES
from gpuwatch_tui.model.series import Series

MAX_EVENTS: Final = 1000  # of each cause, so that many small stalls do not push out the pauses
WORKER_START: Final = "worker start"
_FEWEST_EVENTS: Final = 32
_SHORTEST_NS: Final = 20_000_000

Phases = tuple[Sequence[str], Sequence[int]]  # names, and the time in each


class Event(NamedTuple):
    t_ns: int  # the end of the step that held it
    step: int
    duration_ns: int
    cause: str
    step_ns: int
    detail: str = ""  # of an incident, which takes no time


class _Tally(NamedTuple):
    """How often a pause had come, and how long it had taken, when the step that held it ended."""

    t_ns: int
    step: int
    times: int
    total_ns: int
    guesses: int  # how often `times` was estimated, for steps that were recorded as one


_NEVER: Final = _Tally(0, 0, 0, 0, 0)


class Repeats(NamedTuple):
    """A pause's repeats between the steps of a window, however short each was."""

    times: int = 0
    seconds: float = 0.0
    every_steps: float | None = None  # It takes two to tell.
    is_exact: bool = True


def is_stall(extra_ns: float, usual_ns: float) -> bool:
    return extra_ns >= usual_ns and extra_ns >= _SHORTEST_NS


class Events:
    def __init__(self) -> None:
        self.by_cause: dict[str, deque[Event]] = {}
        self._tallies: dict[str, Series[_Tally]] = {}
        self._thinning = 1
        self._unread: dict[str, deque[Event]] = {}  # each is all of a part that was passed over
        self.profiled_until_ns = 0
        self.typical: Phases = (), ()  # of a plain step, to tell which phase a stall is in
        self._most = MAX_EVENTS

    def thin(self, by: int) -> None:
        self._most = max(_FEWEST_EVENTS, MAX_EVENTS // by)
        self._thinning = by

    def of(self, cause: str) -> Sequence[Event]:
        return self.by_cause.get(cause, ())

    def repeats(self, cause: str, start_ns: int, end_ns: int) -> Repeats:
        tallies = self._tallies.get(cause) or Series()
        first, last = tallies.after(start_ns + 1), tallies.at(end_ns)
        if first is None or last is None or first.t_ns > last.t_ns:
            return Repeats()
        before = tallies.at(start_ns) or _NEVER
        times, gaps = last.times - before.times, last.times - first.times
        every_steps = (last.step - first.step) / gaps if gaps and last.step > first.step else None
        seconds = (last.total_ns - before.total_ns) / 1e9
        return Repeats(times, seconds, every_steps, last.guesses == before.guesses)

    def ends(self, cause: str, start_ns: int, end_ns: int) -> tuple[int, int, int] | None:
        """Returns when the first and the last step with this pause ended, and the gaps between."""
        tallies = self._tallies.get(cause) or Series()
        first, last = tallies.after(start_ns + 1), tallies.at(end_ns)
        if first is None or last is None or first.t_ns > last.t_ns:
            return None
        return first.t_ns, last.t_ns, last.times - first.times

    def _count(self, t_ns: int, step: int, steps: int, pauses: Mapping[str, int]) -> None:
        """Counts the pauses of some steps. Among several, each is taken to be as long as usual."""
        for cause, length_ns in pauses.items():
            if length_ns <= 0:
                continue
            if cause not in self._tallies:
                self._tallies[cause] = Series[_Tally](limit=MAX_EVENTS).thin(self._thinning)
            seen, times = self._tallies[cause].latest or _NEVER, 1
            if steps > 1 and seen.times:
                times = min(steps, max(1, round(length_ns * seen.times / seen.total_ns)))
            guesses = seen.guesses + int(steps > 1)
            tally = _Tally(t_ns, step, seen.times + times, seen.total_ns + length_ns, guesses)
            self._tallies[cause].add(tally)

    def with_unread(self, cause: str) -> list[Event]:
        """Returns events for adding up a pause's time, and not to show: some stand for several."""
        return [*self.of(cause), *self._unread.get(cause, ())]

    def look_into(
        self,
        t_ns: int,
        step: int,
        count: int,
        phases: Phases,
        worker_start_ns: int,
        usual_ns: float,
    ) -> None:
        """Notes the pauses and stalls in `count` steps that ended with `step`, at `t_ns`."""
        spent, step_ns = dict(zip(*phases, strict=False)), sum(phases[1])
        pauses = {name: spent.pop(name, 0) for name in PAUSES} | {WORKER_START: worker_start_ns}
        if worker_start_ns:
            spent["data"] = spent.get("data", 0) - worker_start_ns
        self._count(t_ns, step, count, pauses)
        extra_ns = sum(spent.values()) - usual_ns
        if count == 1 and is_stall(extra_ns, usual_ns):
            typical = dict(zip(*self.typical, strict=False))
            pauses[max(spent, key=lambda name: spent[name] - typical.get(name, 0))] = int(extra_ns)
        elif count == 1:
            self.typical = phases
        for cause, length_ns in pauses.items():
            if length_ns >= _SHORTEST_NS:
                self._kept(cause).append(Event(t_ns, step, length_ns, cause, step_ns))

    def add_profiled(self, t_ns: int, step: int, length_ns: int) -> None:
        """Adds profiled time, so that one capture is one event."""
        events = self._kept("profiling")
        if events and events[-1].t_ns == t_ns - length_ns:
            earlier = events.pop()
            step, length_ns = earlier.step, earlier.duration_ns + length_ns
        events.append(Event(t_ns, step, length_ns, "profiling", length_ns))
        self.profiled_until_ns = t_ns

    def add_unread(self, t_ns: int, step: int, spent: Mapping[str, int], starts_ns: int) -> None:
        """Adds a part that was passed over. Its pauses are taken to be like the others."""
        pauses = {name: spent.get(name, 0) for name in PAUSES} | {WORKER_START: starts_ns}
        for cause, length_ns in pauses.items():
            if length_ns >= _SHORTEST_NS:
                kept = self._unread.setdefault(cause, deque(maxlen=self._most))
                kept.append(Event(t_ns, step, length_ns, cause, 0))
        self._count(t_ns, step, step, pauses)

    def _kept(self, cause: str) -> deque[Event]:
        return self.by_cause.setdefault(cause, deque(maxlen=self._most))
