"""The sending process. A tracker's SDK blocks, prints and hooks exit, so the viewer has none.

It fills a run from a recording, and follows the job if that is running. It writes a `Status` line
at each change, and stops when its standard input closes.
"""

import fcntl
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Final, NoReturn

from gpuwatch.records.figures import HANG_TITLE
from gpuwatch_tui.diagnosis.verdict import Verdict, judge_now, judge_whole
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.outputs import phrases
from gpuwatch_tui.sources.journal import folders
from gpuwatch_tui.sources.journal.sampling import DETAIL
from gpuwatch_tui.sources.live.follower import Follower
from gpuwatch_tui.trackers import contents
from gpuwatch_tui.trackers.rows import Rows
from gpuwatch_tui.trackers.status import StatusWriter
from gpuwatch_tui.trackers.tracker import Tracker, UploadRequest, named

_PERIOD_S: Final = 1.0
_LOOK_PERIOD_S: Final = 0.5
_SUMMARY_PERIOD_S: Final = 10.0
_TABLES_PERIOD_S: Final = 300.0  # A tracker may keep every version of a table.
_RANKS_TIMEOUT_S: Final = 10.0
_STOP_TIMEOUT_S: Final = 20.0
_LOCK_TIMEOUT_S: Final = 5.0


class Sender:
    def __init__(self, tracker: Tracker, follower: Follower, stop: threading.Event) -> None:
        self._tracker = tracker
        self._status = tracker.status
        self._follower = follower
        self._stop = stop
        self._rows = Rows(follower.folder, has_metrics=not tracker.takes_points)
        self._next_row = 0
        self._rows_sent = 0

    def send(self) -> NoReturn:
        url, folder, self._next_row = self._tracker.open(self._follower.run)
        self._status.tell(state="online" if url else "offline", url=url, folder=folder)
        is_whole = self._follow()
        self._status.tell(rows=self._rows_sent, share_sent=None)
        run, tables = self._follower.run, {}
        if is_whole or run.state == "running":  # Otherwise the summary would be ahead of the rows.
            verdict = judge_whole(run)
            self._summarise(verdict)
            tables = contents.tables(run, verdict)
        traces = self._tracker.request.traces() if is_whole else []
        self._tracker.finish(tables, traces, has_failed=run.state in ("failed", "killed"))
        self._status.leave("done" if is_whole else "stopped")

    def _follow(self) -> bool:
        """Sends until the job ends or it is told to stop. Returns whether it reached the end."""
        began = next_summary = time.monotonic()
        next_tables = began + 3 * _SUMMARY_PERIOD_S
        verdict = None
        while True:
            self._follower.poll()
            run, now = self._follower.run, time.monotonic()
            if not run.ranks or not self._follower.folder.is_dir():
                raise UsageError(f"{self._follower.folder} has been removed")
            if run.state != "running":
                self._tracker.job_ended()
                return self._send_rows()
            # Rows are numbered from the first rank's start, so the ranks get time to appear.
            if len(run.ranks) >= run.world_size or now - began > _RANKS_TIMEOUT_S:
                self._send_rows()
            was_stuck = verdict is not None and verdict.standstill is not None
            verdict = judge_now(run, verdict)
            if (hang := verdict.standstill) is not None and not was_stuck:
                self._tracker.alert(run, HANG_TITLE, f"{run.name}: {phrases.summary(hang, run)}")
            if now >= next_summary:
                next_summary = now + _SUMMARY_PERIOD_S
                self._summarise(verdict)
            if now >= next_tables:
                next_tables = now + _TABLES_PERIOD_S
                self._tracker.send_tables(contents.tables(run, judge_whole(run)))
            if self._stop.wait(_PERIOD_S):
                return False

    def _send_rows(self) -> bool:
        """Sends the new rows. Returns False if it was told to stop first."""
        ranks = self._follower.run.ranks
        running = {p.start.process for p in ranks if p.start and p.state == "running"}
        metrics = self._follower.run.metrics().values()
        self._rows.logged.update(metric.name for metric in metrics if not metric.is_observed)
        due = time.monotonic() + _PERIOD_S
        for number, row in self._rows.read(running):
            if number >= self._next_row:
                self._tracker.log_points(self._rows.points)
                self._tracker.log(number, row)
                self._rows_sent += 1
            if self._stop.is_set():
                return False
            if time.monotonic() >= due:
                due = time.monotonic() + _PERIOD_S
                self._status.tell(share_sent=self._rows.share_read())
        self._status.tell(share_sent=None)
        return True

    def _summarise(self, verdict: Verdict) -> None:
        run = self._follower.run
        summary = self._rows.totals() | contents.summary(run, verdict)
        self._tracker.summarise(contents.config(run), summary)


def _after_first_step(follower: Follower, status: StatusWriter) -> Follower:
    """Returns a follower of the run that the job has joined, which is known only by then."""
    follower.poll()
    while follower.run.ranks and follower.run.state == "running" and not follower.run.steps():
        status.tell(state="waiting")
        time.sleep(_LOOK_PERIOD_S)
        follower.poll()
    status.tell(state="connecting")
    has_moved = follower.run.id != follower.folder.name
    if has_moved and (home := folders.successor(follower.folder)):
        follower.close()
        return _after_first_step(Follower(home, depth=DETAIL), status)
    if not follower.run.ranks or not folders.journals_of(follower.folder):
        raise UsageError(f"{follower.folder} has no journal to send")
    return follower


def _lock(folder: Path, tracker: Tracker) -> None:
    """Locks the folder until this process ends. Two uploads at once would send each row twice."""
    descriptor = os.open(folder, os.O_RDONLY)
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(0.1)
        except OSError:  # NFS cannot lock a folder.
            return
    tracker.status.leave("failed", f"Another gpuwatch is sending this run to {tracker.title}")


def _wait_for_stop(stop: threading.Event, status: StatusWriter) -> None:
    while os.read(0, 1):
        pass
    if status.latest.state not in ("waiting", "connecting"):
        stop.set()
        time.sleep(_STOP_TIMEOUT_S)
    status.leave("stopped")


def main() -> None:
    request = UploadRequest(**json.loads(sys.argv[1]))
    kind = named(request.tracker)
    status = StatusWriter(kind.title, kind.offline_advice)
    tracker, stop = kind(request, status), threading.Event()
    threading.Thread(target=_wait_for_stop, args=(stop, status), daemon=True).start()
    try:
        first = Follower(Path(request.folder), onward=True, depth=DETAIL)
        follower = _after_first_step(first, status)
        request.folder = str(follower.folder)
        _lock(follower.folder, tracker)
        Sender(tracker, follower, stop).send()
    except UsageError as error:
        status.leave("unusable", str(error))
    except Exception as error:  # noqa: BLE001 - Whatever an SDK raises becomes one line.
        status.leave(*tracker.explain(error, " ".join(str(error).split()).rstrip(".")))
