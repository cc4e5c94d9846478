"""Follows the machine and the chosen run on background threads, whatever the screen is doing."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuwatch.records.requests import Request
from gpuwatch_tui.diagnosis.verdict import Verdict, judge_now, judge_recent
from gpuwatch_tui.model.brief import Brief, Describe
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.sources.journal.catalog import Entry
from gpuwatch_tui.sources.live.local import LocalSampler
from gpuwatch_tui.sources.outline_first import OutlineFirst
from gpuwatch_tui.sources.source import Following, Source

PERIOD_S = 1.0
_LISTING_PERIOD_S = 2.5
_LONGEST_FRAME_S = 0.1
_BEAT_S = 0.5  # between a job's heartbeats
_AFTER_BEAT_S = 0.08


class Moment(NamedTuple):
    run: Run
    t_ns: int
    verdict: Verdict  # on the time before `t_ns`


class Watcher:
    """Keeps the state that the view draws. Read it with `lock` held. `on_change` is called on a
    background thread."""

    def __init__(
        self, source: Source, folder: Path | None = None, only_pid: int | None = None
    ) -> None:
        self._source = source
        self._host = source.host_of(folder)
        self.lock, self.machine = source.lock, self._host.machine
        self.on_change: Callable[[], object] = lambda: None
        self.entries: list[Entry] = []
        self.verdict: Verdict | None = None
        self.past: Moment | None = None  # the answer to `judge_past`
        self.error: Exception | None = None
        self.is_pinned = folder is not None  # the user chose it, so a new job does not replace it
        self.folder = folder
        self.only_pid = only_pid
        self.has_looked = False
        self.interval_s = PERIOD_S  # between frames; readings never come less often than PERIOD_S
        self.reachable: list[int] = []  # the ranks of the run on show that take requests
        self.badges: dict[str, tuple[str, bool]] = {}  # a header's texts, and which are trouble
        self._requests: deque[tuple[Path | None, Request]] = deque()
        self._wanted_past_ns: deque[int] = deque(maxlen=1)
        self._run: Run | None = None
        self._listed: float | None = None
        self._is_list_partial = False
        self._reported = 0.0
        self._judged = 0.0
        self._had_ended = False  # when the verdict was made
        self._follower: OutlineFirst | None = None
        self._wake = threading.Event()
        self._has_read_runs, self._has_read_machine = threading.Event(), threading.Event()
        self._is_frame_drawn = threading.Event()
        self._is_frame_drawn.set()
        self._stopped = threading.Event()

    @property
    def run(self) -> Run | None:
        """The run on show. It can lose all its ranks between two polls, as they join another."""
        return self._run if self._run is not None and self._run.ranks else None

    @property
    def _period_s(self) -> float:
        return min(PERIOD_S, self.interval_s)

    def start(self) -> None:
        for host in self._source.hosts:
            host.on_news = self._wake.set
        # The machine has its own thread, so that a dead mount does not stop the GPU readings.
        for work in (self._follow_machine, self._follow_runs):
            threading.Thread(target=self._guard, args=(work,), daemon=True).start()

    def wait_for_first_look(self, patience_s: float) -> None:
        """Waits until the machine and the run have each been read once."""
        deadline = time.monotonic() + patience_s
        for look in (self._has_read_runs, self._has_read_machine):
            look.wait(deadline - time.monotonic())

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()

    @property
    def machines(self) -> Sequence[Path | None]:
        """What stands for each machine with no job, in place of a run's folder."""
        return self._source.machine_turns or [None]

    @property
    def has_choices(self) -> bool:
        """Whether there is anything to show but what is on show."""
        return bool(self.entries or self.folder)

    def host_name(self, folder: Path | None) -> str:
        return self._source.host_of(folder).name

    def show(self, folder: Path | None) -> None:
        """Turns to a run, or to one of `machines`, and stays there."""
        self.is_pinned, self.only_pid, self.folder = True, None, folder
        self._wake.set()

    def brief(self, entry: Entry, describe: Describe) -> Brief | None:
        """Reads and judges another run. It blocks, and must be called without the lock."""
        return self._source.brief(entry, describe)

    @contextlib.contextmanager
    def giving_way(self) -> Iterator[None]:
        """Holds up judging, which would otherwise take half the interpreter from a frame."""
        self._is_frame_drawn.clear()
        try:
            yield
        finally:
            self._is_frame_drawn.set()

    def judge_past(self, t_ns: int) -> None:
        """Has an earlier moment of the run on show judged in the background."""
        self._wanted_past_ns.append(t_ns)
        self._wake.set()

    def now_ns(self) -> int:
        """Returns the present on the clock of `machine`."""
        return self._host.now_ns()

    def open(self, folder: Path) -> Run:
        """Reads another run as it stands. It blocks, and must be called without the lock."""
        with contextlib.closing(self._source.follow(folder)) as following:
            self._source.wait_for(following, lambda _: None)
        return following.run

    def ask(self, request: Request) -> None:
        """Sends a request to each reachable rank of the run on show."""
        self._requests.append((self.folder, request))
        self._wake.set()

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001 - raised again on the main thread
            self.error = error
            self.on_change()

    def _follow_machine(self) -> None:
        if self._source.is_remote:  # each host sends its own readings
            self._has_read_machine.set()
            return
        with contextlib.closing(LocalSampler(self.lock, self.machine, self._period_s)) as local:
            local.sample_host()
            while not local.settled and not self._stopped.wait(0.02):
                local.sample_gpus()
            local.sample_gpus()
            self._has_read_machine.set()
            self.on_change()
            period_s = min(0.3, self._period_s)
            while not self._stopped.wait(period_s):
                local.sample_host()
                local.sample_gpus()
                period_s = self._period_s
                # The other thread's report redraws the screen, unless it is loading or blocked.
                if time.monotonic() - self._reported > 1.2 * period_s:
                    self.on_change()

    def _follow_runs(self) -> None:
        while not self._stopped.is_set():
            began = time.monotonic()
            self._wake.clear()
            self._judge_past()
            self._list_runs()
            self._poll()
            self._reported = time.monotonic()
            self._has_read_runs.set()
            self.on_change()
            due = began + self._period_s - self._lateness_s(began)
            self._wake.wait(max(0.1, due - time.monotonic()))
        if self._follower is not None:
            self._follower.close()

    def _judge_past(self) -> None:
        if not self._wanted_past_ns or (run := self.run) is None:
            return
        t_ns, past = self._wanted_past_ns.pop(), self.past
        if past is None or past.run is not run or past.t_ns != t_ns:
            with self.lock if self._source.is_remote else contextlib.nullcontext():
                verdict = judge_recent(run, t_ns, give_way=self._give_way)
                run.keep_pace(t_ns, is_present=False, give_way=self._give_way)
            self.past = Moment(run, t_ns, verdict)
            self.on_change()

    def _give_way(self) -> None:
        """Waits while a frame is drawn. A remote run is judged under the lock, so cannot."""
        if not self._source.is_remote and not self._is_frame_drawn.is_set():
            self._is_frame_drawn.wait(_LONGEST_FRAME_S)

    def _list_runs(self) -> None:
        """Brings the list up to date, and chooses from it unless the user has."""
        source, was_partial = self._source, self._is_list_partial
        had_running = any(entry.state == "running" for entry in self.entries)
        if self._listed is None:  # The first frame does not wait for thousands of old runs.
            self.entries, self._listed = source.first_entries(not self.is_pinned), -math.inf
        # While the job on show runs, no other will take its place, so the list can wait.
        elif time.monotonic() - self._listed > _LISTING_PERIOD_S or not self._shows_a_running_job():
            self.entries, self._listed = source.entries(), time.monotonic()
        self._is_list_partial = source.is_list_partial
        # The whole list may hold a better choice than the run that its first part gave.
        folder = self._most_relevant(None if was_partial and not had_running else self.folder)
        if not self.is_pinned:
            self.folder = folder or self.machines[0]

    def _shows_a_running_job(self) -> bool:
        with self.lock:
            run = self.run
            return run is not None and run.state == "running" and run.steps() > 0

    def _lateness_s(self, looked: float) -> float:
        """Returns how much sooner to look. Just after a heartbeat, a step shows soonest."""
        with self.lock:
            run = self.run
            if run is None or (start := run.lead.start) is None or self._period_s < PERIOD_S:
                return 0.0
            age_s = looked - (start.monotonic_ns + run.t_ns) / 1e9
        is_here = start.process.boot == self.machine.boot
        return age_s - _AFTER_BEAT_S if is_here and 0 <= age_s <= _BEAT_S + _AFTER_BEAT_S else 0.0

    def _most_relevant(self, on_show: Path | None) -> Path | None:
        entries = [e for e in self.entries if self.only_pid is None or self.only_pid in e.pids]
        running = [entry.folder for entry in entries if entry.state == "running"]
        if on_show in running:
            return on_show
        if running:
            # Show how the job on screen ended, until a job starts after it.
            shown = next((entry for entry in entries if entry.folder == on_show), None)
            newest = next(entry for entry in entries if entry.state == "running")
            ended_unix_s = shown.started_unix_s + shown.wall_s if shown else 0
            return running[0] if newest.started_unix_s >= ended_unix_s else on_show
        return entries[0].folder if entries else None

    def _poll(self) -> None:
        folder, source = self.folder, self._source
        if self._follower is not None and self._follower.shown.folder != folder:
            self._follower.close()
            self._follower = self.past = None
        earlier = self.verdict if self._follower is not None else None
        if self._follower is None and folder is not None and folder not in source.machine_turns:
            self._follower = OutlineFirst(source, folder)
        shown = None
        if self._follower is not None:
            while self._requests:
                meant_for, request = self._requests.popleft()
                if meant_for == folder:
                    self._follower.shown.ask(request)
            self._follower.poll()
            shown = self._follower.shown
        source.check()
        self.reachable = shown.reachable if shown is not None else []
        # Only this thread changes a local run, so it is judged while keys are still answered.
        verdict = None
        if not source.is_remote and shown is not None and shown.run.ranks:
            verdict = self._judge(shown.run, earlier)
            if shown.run.has_many_ranks:
                shown.run.keep_pace(shown.run.t_ns, is_present=True, give_way=self._give_way)
        with self.lock:
            if shown is None or not shown.run.ranks:
                self._run = self.verdict = None
            elif shown.is_whole or shown.run is not self.run:
                self._run, self.verdict = shown.run, verdict or self._judge(shown.run, earlier)
            self._show_host(folder, shown)

    def _show_host(self, folder: Path | None, shown: Following | None) -> None:
        host = self._host = self._source.host_of(folder)
        self.has_looked = host.has_answered and not (shown is not None and shown.is_loading)
        if self._source.is_remote:
            late, self.machine = host.delay(), host.machine
            self.machine.behind_s = 0.0 if late is None else late.age_s
            self.badges = self._source.badges(shown, host)

    def _needs_judging(self, run: Run, earlier: Verdict) -> bool:
        """Says whether to judge again. That is costly, and a settled verdict moves slowly."""
        if run.state != "running":
            return not self._had_ended
        is_settled = earlier.judged and [w.process for w in earlier.windows] == run.ranks
        return not is_settled or time.monotonic() - self._judged > 1.5 * self._period_s

    def _judge(self, run: Run, earlier: Verdict | None) -> Verdict:
        if earlier is not None and not self._needs_judging(run, earlier):
            return earlier
        self._judged = time.monotonic()
        self._had_ended = run.state != "running" and run.loaded == 1
        return judge_now(run, earlier, self._give_way)
