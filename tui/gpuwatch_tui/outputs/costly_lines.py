"""Chooses the lines that the view and the reports list."""

from typing import Final, NamedTuple

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import where
from gpuwatch_tui.model.exposure import Exposure
from gpuwatch_tui.model.sites import SiteTotal, by_call, seconds_in, shared_out
from gpuwatch_tui.model.window import Window

_SMALLEST_SHARE: Final = 0.01


class CostlyLine(NamedTuple):
    total: SiteTotal
    share: float

    @property
    def percent(self) -> str:
        return "~" + units.percent(self.share)

    @property
    def phase(self) -> str:
        return "in workers" if self.total.in_worker else self.total.phase

    @property
    def line(self) -> str:
        return where(self.total.site.place)

    @property
    def call(self) -> str:
        """The call as the line spells it, or a library's package and its last two names."""
        if self.total.site.written and not self.total.hands_over:
            return self.total.site.written
        names = [name for name in (self.total.call or "").split(".") if name != "<locals>"]
        return ".".join(names) if len(names) <= 3 else f"{names[0]} {names[-2]}.{names[-1]}"


def of(window: Window, most: int) -> list[CostlyLine]:
    """Returns the training thread's lines, and then its workers', with shares of their own. On a
    device, only the time that they keep it waiting counts: the rest is hidden, or the device's."""
    # As in the bar of phases, start-up counts only while there is nothing else.
    time_s = {phase: spent for phase, spent in window.time_s.items() if phase != "startup"}
    time_s = time_s if any(time_s.values()) else window.time_s
    if (exposure := Exposure.of(window)) is not None:
        own = exposure.all_sites()
    else:
        own = [t for p, spent in time_s.items() for t in shared_out(window.sites([p]), spent)]
    workers = window.sites(in_worker=True)
    in_workers = _largest(workers, seconds_in(workers))[: most // 3]
    return _largest(own, sum(time_s.values()))[: most - len(in_workers)] + in_workers


def _largest(totals: list[SiteTotal], whole_s: float) -> list[CostlyLine]:
    lines = [CostlyLine(line, line.seconds / whole_s) for line in by_call(totals) if whole_s]
    return [line for line in lines if line.share >= _SMALLEST_SHARE]
