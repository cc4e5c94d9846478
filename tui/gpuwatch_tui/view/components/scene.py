"""All that a screen draws from: the state, and the moment and span that the user has chosen."""

import math
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from gpuwatch.records.structs import GpuSample, HostSample, RunState
from gpuwatch.sampling.gpu import BACKENDS
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.series import Series
from gpuwatch_tui.model.window import Window
from gpuwatch_tui.outputs import death
from gpuwatch_tui.outputs.death import Death
from gpuwatch_tui.sources.live.watcher import Watcher
from gpuwatch_tui.view.components.frame_cache import FrameCache


class GpuTrack(NamedTuple):
    sample: GpuSample
    age_s: float
    # Each comes with the scene's end on that series' clock. The first to cover a moment is used.
    histories: list[tuple[Series[GpuSample], int]]
    user: Window | None  # the rank of this run that trains on it
    is_here: bool = False  # the reading is the machine's own, and not from a recording


@dataclass
class Scene:
    watcher: Watcher
    verdict: Verdict | None
    now_ns: int  # on the machine's monotonic clock
    end_ns: int  # on the run's clock, or the machine's if there is no run
    span_ns: int
    paused: bool
    waiting_for: str | None  # what the command is doing before its job shows
    cache: FrameCache  # for this moment
    run_cache: FrameCache  # for what is the same at any moment

    def __post_init__(self) -> None:
        self.machine, self.run = self.watcher.machine, self.watcher.run
        self.badges = dict(self.watcher.badges)  # Each is a text, and whether it is trouble.

    @cached_property
    def state(self) -> RunState | None:
        """The run's state, which is kept because it reads every rank."""
        return None if self.run is None else self.run.state

    @cached_property
    def error(self) -> str | None:
        """Why the run ended, unless an earlier moment is on show."""
        run = self.run
        return None if run is None or self.paused else self.cache.get("error", lambda: run.error)

    @cached_property
    def death(self) -> Death | None:
        run, verdict = self.run, self.verdict
        if run is None or verdict is None or self.error is None:
            return None
        return self.cache.get("death", lambda: death.of(run, verdict))

    @cached_property
    def steps(self) -> int:
        return 0 if self.run is None else self.run.steps(self.end_ns if self.paused else None)

    @cached_property
    def hang(self) -> Finding | None:
        return self.verdict.standstill if self.verdict else None

    @property
    def is_whole_run(self) -> bool:
        """Whether the figures are those of the whole run, and not of the moment."""
        return self.state not in (None, "running") and not self.paused

    @property
    def is_now(self) -> bool:
        return self.machine_ns == self.now_ns and not self.paused

    def axis_ends(self, of_machine: bool = False) -> tuple[str, str]:
        """Labels a time axis: back from the present if it can, or else with times into the run."""
        if self.run is None or (of_machine and self.is_now):
            return f"-{_axis_time(self.span_ns)}", "paused" if self.paused else "now"
        if self.state == "running" and not (self.paused or self.machine.behind_s):
            return f"-{_axis_time(self.span_ns)}", "now"
        start_ns = self.end_ns - self.span_ns
        return ("-" if start_ns < 0 else "") + _axis_time(abs(start_ns)), _axis_time(self.end_ns)

    @cached_property
    def machine_ns(self) -> int | None:
        """The moment at which to show the viewer's own machine, or None to show the recording."""
        if self.run is None:
            return self.end_ns
        start = self.run.lead.start
        if self.state == "running":
            if start is None or start.process.boot != self.machine.boot:
                return None
            return start.monotonic_ns + self.end_ns if self.paused else self.now_ns
        only_run_has_gpus = self.machine.gpu_error and self.run.lead.gpus
        return None if self.paused or self.watcher.is_pinned or only_run_has_gpus else self.now_ns

    @cached_property
    def gpus(self) -> list[GpuTrack]:
        """The GPUs by index; or by rank, where several nodes each have a GPU 0."""
        return self.cache.get("GPUs", self._in_order)

    def _in_order(self) -> list[GpuTrack]:
        tracks = [track for track in self._tracks() if self.machine.shows(track.sample.index)]
        tracks.sort(key=attrgetter("sample.index"))
        if _repeats_an_index(tracks):
            tracks.sort(key=lambda track: track.user.process.rank if track.user else math.inf)
        return tracks

    @cached_property
    def spans_nodes(self) -> bool:
        return _repeats_an_index(self.gpus)

    @property
    def label_width(self) -> int:
        last_rank = next((track for track in reversed(self.gpus) if track.user), self.gpus[-1])
        return max(len(self.label(track)) for track in (last_rank, self.gpus[-1]))

    def label(self, track: GpuTrack) -> str:
        """Returns what tells this GPU from the others."""
        if self.spans_nodes and track.user is not None:
            return f"r{track.user.process.rank}"
        return str(track.sample.index)

    def _tracks(self) -> list[GpuTrack]:
        recorded: dict[str | int, GpuTrack] = {}
        for window in self.verdict.windows if self.verdict else ():
            process = window.process
            if not process.gpus:
                continue
            end_ns = self.end_ns if self.paused else process.t_ns
            unheard_s = 0.0 if self.paused else process.overdue_s + self.machine.behind_s
            if unheard_s and process.is_over:
                unheard_s = 0.0
            for index, series in process.gpus.items():
                if (sample := series.at(end_ns)) is not None:
                    age_s = (end_ns - sample.t_ns) / 1e9 + unheard_s
                    track = GpuTrack(sample, age_s, [(series, end_ns)], window)
                    recorded.setdefault(sample.uuid or index, track)
        if self.machine_ns is None:
            return list(recorded.values())
        if self.state not in (None, "running"):
            recorded = {}
        tracks = []
        for index, series in self.machine.gpus.items():
            if (sample := series.at(self.machine_ns)) is not None:
                # Under MIG, the job's own slices take the place of their card.
                slices = [k for k, t in recorded.items() if t.sample.card_uuid == sample.uuid]
                if slices and sample.uuid is not None:
                    tracks += [recorded.pop(key)._replace(is_here=True) for key in slices]
                    continue
                ours = recorded.pop(sample.uuid or index, None)
                histories = [(series, self.machine_ns), *(ours.histories if ours else ())]
                age_s = (self.machine_ns - sample.t_ns) / 1e9
                tracks.append(GpuTrack(sample, age_s, histories, ours.user if ours else None, True))
        return [*tracks, *recorded.values()]

    @cached_property
    def host_histories(self) -> list[tuple[Series[HostSample], int]]:
        histories = [] if self.machine_ns is None else [(self.machine.host, self.machine_ns)]
        if self.run is not None and (self.machine_ns is None or self.state == "running"):
            histories += [(p.host, self.end_ns) for p in self.run.ranks if p.host.items][:1]
        return histories

    @property
    def host(self) -> HostSample | None:
        # The job's own reading comes first, since it is made against the job's cgroup.
        for series, end_ns in reversed(self.host_histories):
            sample = series.at(end_ns)
            is_stale = self.run is not None and self.run.lead.overdue_s > 3 and not self.paused
            if sample is not None and (series is self.machine.host or not is_stale):
                return sample
        return None

    @property
    def no_gpu_reason(self) -> str:
        if self.machine_ns is None:
            among = "" if self.machine.chosen is None else " that --gpus names"
            return f"No GPU{among} was recorded for this run"
        if any(map(self.machine.shows, self.machine.gpus)):
            return "No GPU was recorded at this time"
        makers = " or ".join(backend.maker for backend in BACKENDS)
        return self.machine.no_gpu_reason or f"Waiting for the {makers} driver"


def _axis_time(t_ns: int) -> str:
    return f"{t_ns / 1e9:.3g}s" if t_ns < 60e9 else units.elapsed(t_ns / 1e9).removesuffix("00s")


def _repeats_an_index(tracks: list[GpuTrack]) -> bool:
    return len({track.sample.index for track in tracks}) < len(tracks)
