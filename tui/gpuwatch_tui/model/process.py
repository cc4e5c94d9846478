"""The state of one training process, as a fold over its frames."""

from collections import defaultdict
from typing import Any, Final

from gpuwatch.records import structs
from gpuwatch.records.arithmetic import Arithmetic
from gpuwatch.records.collectives import Collectives
from gpuwatch.records.frames import Frame
from gpuwatch.records.goals import Deadline, Goal, Plan
from gpuwatch.records.loading import Loading
from gpuwatch.records.metrics import Metrics
from gpuwatch.records.modules import Modules
from gpuwatch.records.profiles import Capture
from gpuwatch.records.setup import ModelSize, Settings
from gpuwatch.records.structs import AnyRecord, RunState
from gpuwatch.records.traced_steps import TracedStep
from gpuwatch.records.trials import Trial, TrialResumed
from gpuwatch_tui.model import before_training
from gpuwatch_tui.model.attempts import NOTHING_YET, Ending, RankStream
from gpuwatch_tui.model.metrics import MetricHistory
from gpuwatch_tui.model.modules import ModuleTrees
from gpuwatch_tui.model.profiles import Profile
from gpuwatch_tui.model.series import Series
from gpuwatch_tui.model.standstills import Standstills
from gpuwatch_tui.model.steps import StepHistory
from gpuwatch_tui.model.trials import TrialHistory, TrialSpan
from gpuwatch_tui.model.troubles import TroubleRecord, Troubles
from gpuwatch_tui.model.updates import Liveness

# A process on another machine can only be judged by its silence.
_PRESUMED_DEAD_S: Final = 300.0
_MOST_CAPTURES: Final = 256
_RANKS_IN_FULL: Final = 16  # a larger run shares the memory of this many between its ranks
_RECENT_NS: Final = 80_000_000_000  # a thinned rank must still have a reading from a minute ago


class Process:
    """One rank. After a restart it is another process, and its history goes on."""

    def __init__(self, rank: int, stream: RankStream) -> None:
        self.rank = rank
        self.stream = stream
        self.endings: list[Ending] = []  # of its earlier attempts
        self._thinning = 1
        self.liveness = Liveness()
        self.start: structs.Start | None = None
        self.end: structs.End | None = None
        self.environment: structs.Environment | None = None
        self.settings: structs.TorchSettings | None = None
        self.setup: dict[str, dict[str, str]] = {}  # by kind, and then by name
        self.model_size: ModelSize | None = None
        self.deadline: Deadline | None = None
        self.cgroup: structs.Cgroup | None = None
        self.wandb: structs.WandbRun | None = None
        self.modules: ModuleTrees | None = None
        self.captures: dict[int, Capture] = {}  # the latest state of each, by ticket
        self._usual_at_capture_ns: dict[int, float | None] = {}
        self.answer: structs.Stacks | None = None  # the latest that a viewer has asked for
        self.loaders: list[structs.Loader] = []
        self.off: dict[str, str] = {}
        self.sites: dict[int, structs.Site] = {}
        self.steps = StepHistory()
        self.troubles = Troubles()
        self._trials = TrialHistory()
        self.progress: Series[structs.Progress] = Series()
        self.host: Series[structs.HostSample] = Series()
        self.job: Series[structs.JobSample] = Series()
        self.allocator: Series[structs.AllocatorSample] = Series()
        self.unused_gpus: Series[structs.UnusedGpus] = Series()
        self.stacks: Series[structs.Stacks] = Series(limit=64)
        self.standstills = Standstills()
        self.metrics = MetricHistory()
        self.traced_steps: Series[TracedStep] = Series(limit=32)
        self.loading: Series[Loading] = Series(limit=256)
        self.goals: Series[Goal] = Series()
        self.plans: Series[Plan] = Series(limit=256)
        self.arithmetic: Series[Arithmetic] = Series(limit=256)
        self.lines: Series[structs.Lines] = Series(structs.merge_lines, limit=1024)
        self.gpus: defaultdict[int, Series[structs.GpuSample]] = defaultdict(
            lambda: self._thinned(Series())
        )
        # A kind of reading needs only its series above, and its entry here.
        self._series: dict[type, Series[Any]] = {
            structs.Progress: self.progress,
            structs.HostSample: self.host,
            structs.JobSample: self.job,
            structs.AllocatorSample: self.allocator,
            structs.UnusedGpus: self.unused_gpus,
            structs.Stacks: self.stacks,
            Collectives: self.standstills,
            Goal: self.goals,
            Plan: self.plans,
            Arithmetic: self.arithmetic,
            Loading: self.loading,
            TracedStep: self.traced_steps,
        }

    @property
    def missed_ticks(self) -> int:
        return self.stream.missed_ticks

    def apply(self, news: Frame | Liveness | Capture) -> None:
        """Takes what `Run.apply` passes on. No source calls this itself."""
        if isinstance(news, Liveness):
            self.liveness = news
        elif isinstance(news, Capture):
            self._add_capture(news)
        else:
            if not news.last and len(news.records) == 1 and type(news.records[0]) is structs.Stacks:
                self.answer = news.records[0]
            for record in self.stream.records(news):
                if (series := self._series.get(type(record))) is not None:
                    series.add(record)
                else:
                    self._add(record)

    def _add_start(self, start: structs.Start) -> None:
        if self.start is None:
            self._share_memory(start)
        elif self.stream.restarts > len(self.endings):
            self.endings.append(self.ending(is_over=True))
            self.end, self.liveness, self.off = None, Liveness(), {}
            self.troubles.restarted(self.t_ns)
        self.start, self.rank = start, start.rank

    def _share_memory(self, start: structs.Start) -> None:
        """Thins the history of one rank among many. Rank 0 stands for the job, and keeps all."""
        if start.rank and start.world_size > _RANKS_IN_FULL:
            self._thinning = -(-start.world_size // _RANKS_IN_FULL)
            readings = (self.progress, self.host, self.job, self.allocator)
            for series in (*readings, self.lines):
                self._thinned(series)
            for rare in (self.stacks, self.goals, self.loading, self.unused_gpus, self.steps):
                rare.thin(self._thinning)
            self.metrics.thin(self._thinning)

    def _thinned(self, series: Series[Any]) -> Series[Any]:
        return series.thin(self._thinning, _RECENT_NS) if self._thinning > 1 else series

    def _add(self, record: AnyRecord) -> None:
        match record:
            case structs.Steps():
                if before_training.ends_inference(record, self.progress.latest):
                    before_training.take_back(record, self.progress, self.lines)
                    self.steps.begin_again()
                self.steps.add(record)
            case structs.Lines():
                self.lines.add(self._trials.with_set_up_named(record))
            case Trial() | TrialResumed():
                self._trials.add(record, self.lines)
            case structs.GpuSample():
                self.gpus[record.index].add(record)
            case Metrics() | structs.Scalars():
                self.metrics.add(record)
            case structs.Site():
                self.sites[record.id] = record
            case structs.Start():
                self._add_start(record)
            case structs.End():
                self.end = record
            case structs.Environment():
                self.environment = record
            case structs.TorchSettings():
                self.settings = record
            case Settings():
                self.setup.setdefault(record.kind, {}).update(record.values)
            case ModelSize():
                self.model_size = record
            case Deadline():
                self.deadline = record
            case structs.Cgroup():
                self.cgroup = record
            case structs.Loader():
                self.loaders = [*(seen for seen in self.loaders[-7:] if seen != record), record]
            case structs.ProbeOff():
                self.off[record.probe] = record.reason
            case structs.WandbRun():
                self.wandb = record
            case Capture():
                self._add_capture(record)
            case Modules() if self._thinning == 1:  # Among many ranks, rank 0 stands for the job.
                self.modules = ModuleTrees(record)
            case _ if isinstance(record, TroubleRecord):
                self.troubles.add(record)

    def _add_capture(self, capture: Capture) -> None:
        self.captures[capture.ticket] = capture
        self._usual_at_capture_ns[capture.ticket] = self.steps.usual_ns
        if len(self.captures) > _MOST_CAPTURES:  # the first stays, as something to compare with
            ticket = list(self.captures)[1]
            del self.captures[ticket], self._usual_at_capture_ns[ticket]

    def trial_spans(self) -> list[TrialSpan]:
        now = self.progress.latest or NOTHING_YET
        return self._trials.spans(self.steps, now.steps, now.samples or 0)

    def profiles(self, ticket: int | None = None) -> list[Profile]:
        found = []
        for capture in self.captures.values():
            if capture.summary is not None and ticket in (None, capture.ticket):
                usual_ns = self._usual_at_capture_ns[capture.ticket] or self.steps.usual_ns
                step_s = usual_ns / 1e9 if usual_ns else None
                found.append(
                    Profile(capture.summary, capture.file, self.rank, capture.first_step, step_s)
                )
        return found

    @property
    def t_ns(self) -> int:
        """The time of the last heartbeat."""
        return self.progress.latest.t_ns if self.progress.latest else 0

    @property
    def overdue_s(self) -> float:
        """The silence, less the gap that a thinned journal leaves anyway."""
        period_ns = self.progress.latest.journal_period_ns if self.progress.latest else 0
        return max(0.0, self.liveness.silent_s - period_ns / 1e9)

    @property
    def state(self) -> RunState:
        if self.liveness.exit_code is not None:
            return "failed" if self.liveness.exit_code else "finished"
        if self.end is not None and not self.is_exiting:
            return self.end.state
        unseen = self.liveness.status == "unknown" and self.overdue_s > _PRESUMED_DEAD_S
        return "killed" if unseen or self.liveness.status == "dead" else "running"

    @property
    def is_exiting(self) -> bool:
        """It has recorded its end, and its exit code is still to come."""
        follows = self.end is not None and self.end.exit_code_follows
        return follows and self.liveness.status in ("alive", "stopped")

    @property
    def workers_are_sampled(self) -> bool:
        return structs.SOCKET not in self.off  # workers send their stacks to the socket

    @property
    def is_over(self) -> bool:
        return self.state != "running"

    def ending(self, is_over: bool = False) -> Ending:
        """Returns where it stands. `is_over` says that a later attempt is known to have begun."""
        start, now = self.start, self.progress.latest or NOTHING_YET
        return Ending(
            start.attempt if start else 0,
            self.rank,
            start.world_size if start else 1,
            now.steps,
            now.t_ns,
            (start.unix_s if start else 0) + now.t_ns / 1e9,
            "it stopped without a word" if is_over and not self.is_over else self.error,
        )

    @property
    def error(self) -> str | None:
        if (code := self.liveness.exit_code) is not None:
            return f"exit code {code}" if code else None
        if self.end is not None:
            return self.end.error
        if self.state == "running":
            return None
        return self.liveness.cause or "it fell silent, on a machine whose processes cannot be seen"

    @property
    def last_words(self) -> str | None:
        """The traceback of the exception or signal that ended it."""
        return self.end.traceback if self.end is not None else self.liveness.last_stack
