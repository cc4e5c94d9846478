"""Reads a long journal in bounded time: its start, its end, and stretches spread evenly between."""

import itertools
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final, NamedTuple

from gpuwatch.records.frames import Frame, FrameParser
from gpuwatch.records.journal import JournalReader
from gpuwatch.records.metrics import Metrics, MetricsRecap
from gpuwatch.records.structs import Steps
from gpuwatch.system import read_at
from gpuwatch_tui.sources.journal.folders import Journals, size_of
from gpuwatch_tui.sources.journal.gap_filler import GapFiller
from gpuwatch_tui.sources.journal.searching import find_said_once, frame_after, frame_before

_LONGEST_STRETCH_BYTES: Final = 1 << 16
_SEARCHED_ALLOWANCES: Final = 16  # searching is about a hundred times as quick as reading


class Share(NamedTuple):
    allowance: int  # in bytes
    searches_all: bool


class Depth(NamedTuple):
    """How many bytes of a run to read. Rank 0 stands for the job, and has its own share."""

    lead_bytes: int
    others_bytes: int
    fewest_bytes: int  # of one journal
    searches_lead: bool  # all through, for what is said only once

    def shares(self, journals: Journals) -> dict[int, Share]:
        """Returns, by rank, the share for each of its journals."""
        lead = min((rank for _, rank in journals), default=0)
        leads = sum(rank == lead for _, rank in journals)
        lead_bytes = max(self.fewest_bytes, self.lead_bytes // max(1, leads))
        each_bytes = max(self.fewest_bytes, self.others_bytes // max(1, len(journals) - leads))
        first, other = Share(lead_bytes, self.searches_lead), Share(each_bytes, False)
        return {rank: first if rank == lead else other for _, rank in journals}


OUTLINE: Final = Depth(128 << 10, 256 << 10, 4 << 10, searches_lead=False)
# With many ranks, reading twice would leave the view behind for longer than it saves.
MANY_RANKS: Final = Depth(2 << 20, 256 << 10, 4 << 10, searches_lead=True)
DETAIL: Final = Depth(4 << 20, 4 << 20, 16 << 10, searches_lead=True)


class ReadProgress:
    """Counts the bytes of a run's journals that have been read or passed over."""

    def __init__(self, journals: Journals, on_progress: Callable[[float], None]) -> None:
        self.total_bytes = sum(map(size_of, journals.values()))
        self._read_bytes = 0
        self._on_progress = on_progress

    def count(self, more_bytes: int) -> None:
        if more_bytes and self.total_bytes:
            self._read_bytes += more_bytes
            self._on_progress(self._read_bytes / self.total_bytes)


class SamplingReader(JournalReader):
    """Reads about its `share` of what the journal holds at first, and all that is added. With no
    share, or up to twice as much to read, it reads all."""

    def __init__(self, path: Path, share: Share | None, progress: ReadProgress) -> None:
        super().__init__(path)
        self.has_skipped = False
        self._allowance, self._searches_all = share or (0, False)
        self._count = progress.count
        self._filler = GapFiller()

    def new_frames(self) -> Iterator[Frame]:
        if self._allowance and not self.offset and size_of(self.path) > 2 * self._allowance:
            with open(self.path, "rb", buffering=0) as file:
                self.has_skipped = True
                yield from map(self._filler.fill, self._sample(file.fileno()))
        counted = self.offset
        for frame in super().new_frames():
            self._count(self.offset - counted)
            counted = self.offset
            yield self._filler.fill(frame) if self.has_skipped else frame

    def _sample(self, fd: int) -> Iterator[Frame]:
        """Yields the head and the stretches, and leaves the reader at the start of the tail."""
        size, head, tail = os.fstat(fd).st_size, self._allowance // 8, self._allowance // 4
        # The tail starts two frames back, since the last may be half written.
        end = frame_before(fd, frame_before(fd, size - tail))
        searched = end if self._searches_all else min(end, _SEARCHED_ALLOWANCES * self._allowance)
        # Searching counts as one half of the progress, and reading as the other.
        found = find_said_once(fd, head, searched, lambda more: self._count(more // 2))
        finds = sorted([*itertools.chain(*found.values()), end])
        # Recaps stand for the metrics up to the last of them, and all that follows is read.
        if has_recaps := self._searches_all and bool(found[MetricsRecap]):
            end = frame_before(fd, found[MetricsRecap][-1] + 1)
        spacing = size / (self._allowance - head - tail)
        while (at := self.offset) < end:
            frames = self._read_stretch(fd, end, 0 if at else head)
            yield from map(_without_metrics, frames) if at and has_recaps else frames
            following = at + int((self.offset - at) * spacing) if at else self.offset
            following = min(following, finds[bisect_left(finds, self.offset)])
            following = min(end, frame_before(fd, following + 1))
            if following > self.offset:
                self._filler.skip()
                self.offset = following
            self._count((self.offset - at) // 2)
        self._count(end // 2 - max(0, searched - head) // 2)

    def _read_stretch(self, fd: int, limit: int, fewest_bytes: int) -> Iterator[Frame]:
        """Reads on until two frames have held steps, since a long step is likelier than a short
        one to be the first."""
        parser, start, with_steps = FrameParser(), self.offset, 0
        while (at := self.offset) < limit:
            self.offset = frame_after(fd, at + max(1, fewest_bytes // 8), limit)
            for frame in parser.parse(read_at(fd, self.offset - at, at)):
                with_steps += any(type(record) is Steps for record in frame.records)
                yield frame
            length = self.offset - start
            if length >= fewest_bytes and (with_steps > 1 or length > _LONGEST_STRETCH_BYTES):
                break
        self._parser.damaged += parser.damaged


def _without_metrics(frame: Frame) -> Frame:
    """Points that were read here and there would hide the earlier ones in the next recap."""
    return Frame(frame.first, frame.last, [r for r in frame.records if type(r) is not Metrics])
