"""Stack samples added up by site, and joined by line or by a library's call."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Final

from gpuwatch.records.structs import LibraryCall, Site, SiteTime
from gpuwatch_tui.model.process import Process

_MOST_OF_A_CALL: Final = 2 / 3


@dataclass
class SiteTotal:
    site: Site
    phase: str
    in_worker: bool
    samples: int = 0
    seconds: float = 0.0
    off_cpu_s: float = 0.0
    exposed_samples: int = 0
    exposed_s: float = 0.0
    # How many steps had ended at its first and its last sample. Old recordings do not say.
    first_step: int | None = None
    last_step: int | None = None
    follows_the_steps: bool = False  # No step has ended since, so it is not between two.
    parts: list["SiteTotal"] = field(default_factory=list)  # those that were joined to make it

    @property
    def hands_over(self) -> bool:
        """Whether the line only sets a library going, as `for batch in loader` does. A backward
        pass is one call, with nothing inside to name."""
        site = self.site
        is_only_a_door = site.scope == "loop" or site.place.library
        return is_only_a_door and bool(site.inside) and self.phase != "backward"

    @property
    def call(self) -> str | None:
        """The call that costs: the line's own, or the one inside the library that it sets going."""
        if not self.hands_over:
            return self.site.written or self.site.call
        parts = by_library_call([part for part in self.parts or [self] if part.hands_over])[0]
        # A loader's first call says more than its deepest: it is the dataset, or the collator.
        return (parts[0].site.inside[0] if self.site.role == "fetch" else deepest_call(parts)).name

    def scaled(self, factor: float) -> "SiteTotal":
        return replace(self, seconds=self.seconds * factor, off_cpu_s=self.off_cpu_s * factor)


def seconds_in(totals: Iterable[SiteTotal]) -> float:
    return sum(total.seconds for total in totals)


def largest_first(totals: Iterable[SiteTotal]) -> list[SiteTotal]:
    return sorted(totals, key=lambda total: -total.seconds)


def shared_out(totals: list[SiteTotal], seconds: float) -> list[SiteTotal]:
    """Scales sampled times so that they add up to one that is known better."""
    sampled_s = seconds_in(totals)
    return [total.scaled(seconds / sampled_s) for total in totals] if sampled_s else []


def site_totals(process: Process, start_ns: int, end_ns: int) -> list[SiteTotal]:
    totals: dict[tuple[int, str, bool, bool], SiteTotal] = {}
    heartbeat = process.progress.at(end_ns)
    steps = heartbeat.steps if heartbeat else 0
    for record in process.lines.between(start_ns, end_ns):
        for time in record.times:
            follows = time.phase == "other" and _follows(time, record.t_ns, process, steps)
            key = (time.site, time.phase, time.in_worker, follows)
            if key not in totals:
                if time.site not in process.sites:  # its frame was damaged
                    continue
                totals[key] = SiteTotal(process.sites[time.site], time.phase, time.in_worker)
                totals[key].first_step, totals[key].follows_the_steps = time.first_step, follows
            total = totals[key]
            total.samples += time.samples
            total.seconds += time.time_ns / 1e9
            total.off_cpu_s += time.off_cpu_ns / 1e9
            total.exposed_samples += time.exposed_samples
            total.exposed_s += time.exposed_ns / 1e9
            total.last_step = time.last_step
    return largest_first(totals.values())


def _follows(time: SiteTime, t_ns: int, process: Process, steps: int) -> bool:
    """Whether the samples came after the last step. An old recording has only their time."""
    if time.first_step is not None:
        return time.first_step >= steps
    return t_ns - time.time_ns > process.steps.whole.t_ns


def grouped(totals: list[SiteTotal], key: Callable[[SiteTotal], object]) -> list[list[SiteTotal]]:
    """Returns the groups, largest first."""
    groups: defaultdict[object, list[SiteTotal]] = defaultdict(list)
    for total in totals:
        groups[key(total)].append(total)
    return sorted(groups.values(), key=seconds_in, reverse=True)


def by_line(
    totals: list[SiteTotal], key: Callable[[SiteTotal], object] | None = None
) -> list[SiteTotal]:
    """Joins the calls made from one line, under the largest of them."""
    groups = grouped(totals, lambda t: (t.site.place.file, t.site.place.line, key and key(t)))
    return [_joined(group) for group in groups]


def by_call(totals: list[SiteTotal]) -> list[SiteTotal]:
    """As `by_line` within each phase, but a line that hands over is split by what it calls."""
    return by_line(totals, lambda total: (total.phase, first_call(total)))


def first_call(total: SiteTotal) -> str | None:
    return total.site.inside[0].name if total.hands_over else None


def by_library_call(totals: list[SiteTotal]) -> list[list[SiteTotal]]:
    return grouped(totals, first_call)


def deepest_call(totals: list[SiteTotal]) -> LibraryCall:
    """Returns the deepest call that holds most of their time. The first must have some."""
    top = max((total for total in totals if total.site.inside), key=lambda total: total.seconds)
    for call in reversed(top.site.inside):
        under = [t for t in totals if any(each.name == call.name for each in t.site.inside)]
        if seconds_in(under) >= _MOST_OF_A_CALL * seconds_in(totals):
            return call
    return top.site.inside[0]


def _joined(group: list[SiteTotal]) -> SiteTotal:
    top = max(group, key=lambda total: total.seconds)
    return SiteTotal(
        top.site,
        top.phase,
        top.in_worker,
        sum(total.samples for total in group),
        seconds_in(group),
        sum(total.off_cpu_s for total in group),
        parts=group,
    )
