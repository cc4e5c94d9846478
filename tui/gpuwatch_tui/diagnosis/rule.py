"""How a rule declares itself, and the case that it is given to judge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from gpuwatch.records.profiles import GpuWork, TraceSummary
from gpuwatch.records.structs import GpuSample, Loader
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding, Severity
from gpuwatch_tui.diagnosis.limits import CROWDING_SHARE, THRESHOLD
from gpuwatch_tui.model.exposure import Exposure
from gpuwatch_tui.model.ranks import Ranks
from gpuwatch_tui.model.series import mean_over_time
from gpuwatch_tui.model.sites import SiteTotal
from gpuwatch_tui.model.window import MOST_RANKS_READ, Window

RuleCheck = Callable[["Case"], Finding | None]
COMPUTING = ("forward", "backward", "optimizer")


class Scope(Enum):
    ONE_RANK = auto()  # Each rank is judged, and the worst is shown.
    ONE_RANK_WITH_PAUSES = auto()  # A live window also reaches back over whole cycles of pauses.
    ACROSS_RANKS = auto()  # The ranks are judged together, from `case.ranks`.


class Loss(Enum):
    """Where the lost time is. Losses on the host cannot add up to more than a GPU's idle time."""

    HOST = auto()
    ELSEWHERE = auto()  # It is the device's own work, or a wait for other ranks.
    BY_PHASE = auto()  # It is on the host if the device idles in the finding's phase.


@dataclass(frozen=True)
class Rule:
    kind: str  # This is public: it is in the JSON, the metrics and the alerts.
    check: RuleCheck
    scope: Scope = Scope.ONE_RANK
    loss: Loss = Loss.HOST
    # Its urgent findings have this. Advice waits for a few steps, and graver rules run at once.
    severity: Severity = Severity.ADVICE
    is_symptom: bool = False  # Another finding may name the cause of the same loss.
    is_about_speed: bool = True  # Such advice is left out while the job is stuck.
    supersedes: tuple[str, ...] = ()  # These kinds are left out beside it.
    # Of the ranks that have the finding, the one for which this is highest is shown.
    suspicion: Callable[[Window], int] | None = None
    explain_across_ranks: Callable[[Finding, Sequence[Window]], Finding] | None = None
    check_gpu: Callable[[GpuSample], Finding | None] | None = None  # It needs no job.

    @property
    def names_a_cause(self) -> bool:
        """Whether it says why one rank loses time."""
        is_about_one_rank = self.scope is not Scope.ACROSS_RANKS
        return is_about_one_rank and self.severity is Severity.ADVICE and not self.is_symptom

    def judge(self, case: "Case") -> "Candidate | None":
        if (finding := case.once(self.check)) is None:
            return None
        if self.scope is not Scope.ACROSS_RANKS:
            finding = replace(finding, rank=case.window.process.rank)
        elif finding.rank is not None:
            own = next(peer for peer in case.peers if peer.process.rank == finding.rank)
            case = replace(case, window=own)
        if finding.blame is not None:
            finding = replace(finding, place=finding.blame.site.place)
        if self.severity is Severity.ADVICE:
            finding = case.with_gain(finding)
        return Candidate(self, case, self.labelled(finding))

    def labelled(self, finding: Finding) -> Finding:
        severity = self.severity if finding.urgent else Severity.ADVICE
        return replace(
            finding, kind=self.kind, severity=Severity.DEATH if finding.is_fatal else severity
        )


def rule(kind: str, **fields: Any) -> Callable[[RuleCheck], Rule]:
    """Makes a `Rule` of the check that it decorates. `fields` are the rule's other fields."""
    return lambda check: Rule(kind, check, **fields)


class Candidate(NamedTuple):
    """A finding that the verdict has yet to rank, with the rule and the case that it came from."""

    rule: Rule
    case: "Case"
    finding: Finding


class Profiled(NamedTuple):
    """A capture of work on a GPU, standing for a window's steps."""

    summary: TraceSummary
    gpu: GpuWork
    steps: int
    scale: float
    source: str

    def scaled_s(self, captured_ns: float) -> float:
        return self.scale * captured_ns / 1e9


@dataclass(frozen=True)
class Case:
    """One rank's window, with what only the whole run knows."""

    window: Window
    node: Window  # This is the window of the rank that samples this rank's host.
    ranks_on_node: int
    peers: Sequence[Window]  # These are every rank's, this one's included.
    ranks: Ranks
    threshold: float = THRESHOLD
    _checked: dict[tuple[RuleCheck, Window], Finding | None] = field(default_factory=dict)

    def once(self, check: RuleCheck) -> Finding | None:
        """Returns what a check finds here. It runs once, however many rules ask."""
        if (check, self.window) not in self._checked:
            self._checked[check, self.window] = check(self)
        return self._checked[check, self.window]

    def matters(self, lost_s: float) -> bool:
        return lost_s > 0 and lost_s >= self.threshold * self.window.seconds

    def part(self, lost_s: float) -> str:
        return units.percent(lost_s / self.window.seconds)

    def timed(self, lost_s: float, doing: str) -> str:
        """Words a loss as evidence, as in "3 s of 10 s was spent saving."."""
        whole = units.duration(self.window.seconds)
        return f"{units.duration(lost_s)} of {whole} was spent {doing}."

    def how_often(self, pause: str) -> list[str]:
        """Words how often a pause comes and how long it lasts as evidence."""
        events = self.window.unbroken_events(pause)
        if len(events) < 2:
            return []
        every = round((events[-1].step - events[0].step) / (len(events) - 1))
        each = units.duration(sum(event.duration_ns for event in events) / len(events) / 1e9)
        return [f"It happens about every {units.count(every, 'step')}, and takes {each}."]

    def speedup(self, lost_s: float | None) -> float | None:
        seconds = self.window.seconds
        return seconds / (seconds - lost_s) if lost_s is not None and lost_s < seconds else None

    def with_gain(self, finding: Finding) -> Finding:
        """Fills in the speedup of the finding's advice, and that with its whole cause gone."""
        if finding.lost_s is None or finding.saved_s is None:
            speedup = self.speedup(finding.lost_s)
            return replace(finding, speedup=speedup, ceiling=speedup)
        speedup = self.speedup(finding.saved_s) if finding.saved_s else None
        ceiling = self.speedup(max(finding.lost_s, finding.saved_s))
        return replace(finding, speedup=speedup, ceiling=ceiling)

    @cached_property
    def exposure(self) -> Exposure | None:
        return Exposure.of(self.window)

    def lost_s(self, phase: str) -> float:
        """Returns what a phase costs. On a device, that is only its time with nothing queued."""
        return self.exposure.in_phase_s(phase) if self.exposure else self.window.time_s[phase]

    def costly(self, blame: SiteTotal | None) -> SiteTotal | None:
        """Returns the line, unless it is only the largest of several that each cost little."""
        return blame if blame is not None and self.matters(2 * blame.seconds) else None

    def losing_sites(self, phase: str) -> list[SiteTotal]:
        return self.exposure.sites([phase]) if self.exposure else self.window.sites([phase])

    @property
    def computing_s(self) -> float:
        return sum(self.window.time_s[phase] for phase in COMPUTING)

    @property
    def most_queued_s(self) -> float:
        """The longest that one of the first ranks waited for a CPU, scaled to this window."""
        windows = self.ranks.windows[:MOST_RANKS_READ]
        return max(each.queued_s / each.seconds for each in windows) * self.window.seconds

    @property
    def profiled(self) -> Profiled | None:
        """The latest capture that was taken by the window's end."""
        window = self.window
        captures = [c for c in window.process.captures.values() if c.summary is not None]
        for capture in reversed(captures):
            summary, first_step = capture.summary, capture.first_step or 0
            if summary and summary.gpu and summary.gpu.busy_ns and first_step <= window.last.steps:
                span = range(window.first.steps + 1, window.last.steps + 1)
                inside = [each for each in captures if (each.first_step or 0) in span]
                unprofiled = window.steps - sum(each.steps for each in inside)
                steps, source = max(1, capture.steps), f"In the profile from step {first_step:,}"
                return Profiled(summary, summary.gpu, steps, max(0, unprofiled) / steps, source)
        return None

    @property
    def loader(self) -> Loader | None:
        loaders = self.window.process.loaders
        return loaders[-1] if loaders else None

    @property
    def cores(self) -> float | None:
        """How many cores this process may use."""
        limits = [sample.cores for sample in self.node.hosts[-1:]]
        limits += [sample.cores_allowed for sample in self.window.jobs[-1:]]
        return min(limits, default=None)

    @property
    def idle_cores(self) -> float | None:
        """This rank's part of the cores that nothing keeps busy."""
        idle = mean_over_time(
            self.node.hosts, lambda s: None if s.cores_busy is None else s.cores - s.cores_busy
        )
        if idle is None or self.cores is None:
            return None
        return max(0.0, min(idle / self.ranks_on_node, self.cores - (self.window.job_cores or 0)))

    @property
    def other_cores(self) -> float:
        """How many cores other programs keep busy."""
        ours = (self.window.job_cores or 0) * self.ranks_on_node
        return max(0.0, (self.node.host_cores or 0) - ours)

    @property
    def is_confined(self) -> bool:
        """Whether something outside the job keeps cores from it: a limit, or other programs."""
        if not self.node.hosts or self.cores is None:
            return False
        host = self.node.hosts[-1]
        is_crowded = self.other_cores >= CROWDING_SHARE * host.cores
        return host.cpu_limited or self.cores < host.cores or is_crowded
