"""A run on the host's side of the link, which forwards its frames."""

import os
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path

from gpuwatch.records import frames
from gpuwatch.records.frames import Frame
from gpuwatch.records.profiles import Capture
from gpuwatch.records.structs import Start
from gpuwatch_tui.model.steps import Unread
from gpuwatch_tui.model.updates import Liveness, RankLeft, RankNews, Update
from gpuwatch_tui.sources.journal.sampling import DETAIL
from gpuwatch_tui.sources.live.follower import SLIM_OUTLINE, Follower
from gpuwatch_tui.sources.ssh import messages
from gpuwatch_tui.sources.ssh.messages import NOWHERE, Subscribe, ToViewer, position


class _CannotResumeError(Exception):
    pass


class Forwarder(Follower):
    """Reads the run from its start, sampling a long one as a local viewer would, and sends what
    the viewer lacks. `meanwhile` is called all through a long read."""

    def __init__(
        self,
        wanted: Subscribe,
        send: Callable[[ToViewer], None],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        self.has_reported = False
        self._number = wanted.number
        self._send = send
        self._meanwhile = meanwhile
        self._had = dict(wanted.after)  # by the viewer, when it subscribed
        self._told: dict[int, Liveness | None] = {}  # by rank; None if it must be told again
        folder = Path(os.fsdecode(wanted.folder))
        depth = SLIM_OUTLINE if wanted.outline else DETAIL
        super().__init__(folder, None, wanted.onward, depth, lambda _: meanwhile())

    def poll(self) -> None:
        try:
            super().poll()
        except _CannotResumeError:
            self.close()
            self._had, self._told = {}, {}
            self._send(messages.Afresh(self._number))
            self._begin(self._home)
            super().poll()

    def report(self, t_ns: int) -> None:
        for rank in self._had.keys() - self._readers.keys():  # it left while the link was down
            self._tell_it_left(rank)
        changed = {}
        for rank, told in self._told.items():
            liveness = self.run.process(rank).liveness
            # A last stack is long, and the silence of the dead is no news.
            news = replace(liveness, silent_s=0.0) if liveness.status == "dead" else liveness
            if news != told:
                changed[rank], self._told[rank] = liveness, news
        self.has_reported = True
        state = (self.reachable, self.run.damaged_frames, self.is_outline)
        self._send(messages.Polled(self._number, t_ns, changed, *state))

    def _apply(self, update: Update) -> None:
        match update:
            case RankNews(rank, Frame() as frame):
                return self._apply_and_forward(rank, frame)
            case RankNews(rank, Capture() as capture):
                self._send(messages.Summarised(self._number, rank, capture))
            case RankLeft(rank):
                self._tell_it_left(rank)
        return self.run.apply(update)

    def _apply_and_forward(self, rank: int, frame: Frame) -> None:
        """Sends the frame if it takes the rank beyond what the viewer has."""
        if not self.is_wanted:
            raise CancelledError
        self._meanwhile()
        self._told.setdefault(rank, None)
        process, had = self.run.process(rank), self._had.get(rank, NOWHERE)
        before, start, liveness = position(process), process.start, process.liveness
        self.run.apply(RankNews(rank, frame))
        if process.start is start and not frame.last and list(map(type, frame.records)) == [Start]:
            return  # a journal repeats its heading, in case the first is damaged
        now = position(process)
        if now > max(before, had) or now == NOWHERE or (not frame.last and now[0] >= had[0]):
            unread = [at for at, record in enumerate(frame.records) if type(record) is Unread]
            if unread and rank in self._had:  # that gap may begin before the viewer's last frame
                raise _CannotResumeError
            has_restarted = NOWHERE[0] < before[0] < now[0]
            about = (liveness if has_restarted else None, unread, int(100 * self.loaded))
            self._send(messages.Recorded(self._number, rank, frames.encode(frame), *about))
            self._told[rank] = None

    def _begin(self, home: Path) -> None:
        super()._begin(home)
        for rank in list(self._told):
            self._tell_it_left(rank)

    def _tell_it_left(self, rank: int) -> None:
        self._had.pop(rank, None)
        self._told.pop(rank, None)
        self._send(messages.Left(self._number, rank))
