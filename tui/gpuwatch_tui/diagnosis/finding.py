"""What a rule finds, and the functions that blame a line for it and word its evidence."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Final

from gpuwatch.records.structs import Place, Stack
from gpuwatch_tui import units
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.sites import SiteTotal, by_call, by_line, deepest_call, seconds_in

_FEWEST_SAMPLES: Final = 3  # It takes this many to name the line of a loss that was timed.
_FEWEST_FOR_A_FINDING: Final = 10
_LONG_SAMPLE_S: Final = 0.25  # The thread held the GIL, so that no other sample could be taken.
_SMALLEST_PART: Final = 0.2


class Severity(IntEnum):
    """Findings are sorted by this, the gravest first, and then by the time that they cost."""

    ADVICE = auto()  # The job trains on, but slower or nearer to a limit than it need be.
    FAULT = auto()
    STANDSTILL = auto()
    DEATH = auto()


@dataclass(frozen=True)
class Finding:
    summary: str
    advice: str
    lost_s: float | None = None
    phase: str | None = None
    blame: SiteTotal | None = None
    evidence: list[str] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    estimated: bool = False  # It comes from samples or a model of the GPU, not from timed phases.
    at_least: bool = False  # The loss has parts that cannot be seen.
    saved_s: float | None = None  # This is what the advice buys, where that is not `lost_s`.
    is_forecast: bool = False  # The gain is what is expected, and no bound.
    urgent: bool = False
    is_fatal: bool = False  # The job has died of it.
    step: int | None = None  # where it began, from 1
    names_rank: bool = False  # Its summary already says which rank it is about.
    module: str | None = None  # as in `named_modules()`
    # Its loss is at these files and lines, so no other finding may blame one of them.
    lines: frozenset[tuple[str, int]] = frozenset()
    # A check may leave these out: `Rule.judge` fills them in.
    place: Place | None = None
    rank: int | None = None  # None means that it is about all ranks.
    kind: str = ""
    severity: Severity = Severity.ADVICE
    speedup: float | None = None
    ceiling: float | None = None  # This is the speedup with the whole cause gone.

    @property
    def call(self) -> str | None:
        return self.blame.call if self.blame else None


def costliest(findings: Iterable[Finding | None]) -> Finding | None:
    return max(filter(None, findings), key=lambda finding: finding.lost_s or 0, default=None)


def called_function(total: SiteTotal) -> str:
    """Returns the last part of the name of what the line calls, such as "item"."""
    return (total.site.call or "").split(".")[-1]


def culprit(totals: list[SiteTotal]) -> SiteTotal | None:
    """Returns the line with most of the time, if there are samples enough to tell."""
    lines = by_line(totals)
    if not lines or lines[0].seconds < _SMALLEST_PART * seconds_in(lines):
        return None
    is_sure = lines[0].samples >= _FEWEST_SAMPLES or lines[0].seconds >= _LONG_SAMPLE_S
    return lines[0] if is_sure else None


def is_well_sampled(totals: list[SiteTotal]) -> bool:
    """Whether a finding may rest on these samples alone."""
    samples = sum(total.samples for total in totals)
    seconds = seconds_in(totals)
    return samples >= _FEWEST_FOR_A_FINDING or seconds >= _LONG_SAMPLE_S * max(1, samples)


def at(blame: SiteTotal | None, totals: list[SiteTotal]) -> str:
    """Returns the end of a summary, such as ", mostly at dataset.py:41 in decode"."""
    if blame is None:
        return ""
    mostly = blame.seconds >= 0.5 * seconds_in(totals)
    if blame.hands_over:
        mostly = by_call(blame.parts or [blame])[0].seconds >= 0.5 * seconds_in(totals)
    return f", {'mostly' if mostly else 'partly'} {whereabouts(blame)}"


def whereabouts(total: SiteTotal) -> str:
    """Returns "at dataset.py:41 in decode", or "in Rows.__getitem__, called from train.py:9"."""
    place = total.site.place
    if not total.hands_over:
        return f"at {where(place)}"
    caller = "" if place.library else f", called from {units.line_of(place)}"
    return f"in {fix_at(total)}{caller}"


def fix_at(total: SiteTotal) -> str:
    """Names what a fix would change: the line, or the library's call if the line hands over."""
    return short_name(total.call or "") if total.hands_over else units.line_of(total.site.place)


def short_name(call: str) -> str:
    """Keeps a method's class, or a function's module."""
    return ".".join(call.split(".")[-2:])


def where(place: Place) -> str:
    function = "" if place.function.startswith("<") else f" in {place.function}"
    return f"{units.line_of(place)}{function}"


def in_phase(phase: str) -> str:
    """Returns "in forward" and the like. "in other" would say nothing."""
    return "in code between steps" if phase == "other" else f"in {phase}"


def host_of(process: Process) -> str | None:
    return process.start.host if process.start else None


def rank_and_host(process: Process) -> str:
    """Names a rank and where it runs, as in "Rank 5 (node-2, GPU 1)"."""
    places = [process.start.host] if process.start else []
    places += [f"GPU {index}" for index in list(process.gpus)[:1]]
    return f"Rank {process.rank} ({', '.join(places)})"


def sampled_lines(totals: list[SiteTotal], of: str = "that time") -> list[str]:
    """Words the top lines as evidence."""
    whole_s = seconds_in(totals)
    return [
        f"{units.percent(line.seconds / whole_s)} of {of} is at {where(line.site.place)}"
        f"{_calling(line)} ({units.count(line.samples, 'stack sample')})"
        for line in by_call(totals)[:4]
        if whole_s and line.seconds >= 0.05 * whole_s
    ]


def _calling(line: SiteTotal) -> str:
    if not line.site.inside:
        return f", calling {line.call}" if line.call else ""
    deepest = deepest_call(line.parts)
    first = line.site.inside[0].name
    inner = "" if deepest.name == first else f", mostly in {short_name(deepest.name)}"
    called = first if line.hands_over else line.call or first
    return f", calling {called}{inner} at {units.line_of(deepest.place)}"
