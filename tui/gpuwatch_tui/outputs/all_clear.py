"""What to say of a job with no finding. Healthy is a claim, so it comes with its grounds."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Final, NamedTuple

from gpuwatch.records import hang_policy
from gpuwatch.records.goals import GRAPH, IDLE
from gpuwatch.records.phases import BY_NAME
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import at, culprit, is_well_sampled
from gpuwatch_tui.diagnosis.rule import COMPUTING
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.exposure import Exposure
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.sites import seconds_in, shared_out
from gpuwatch_tui.model.window import MOST_RANKS_READ, Window, mean_time_s

_HEALTHY: Final = "Healthy: no bottleneck found"
_WORK: Final = (*COMPUTING, GRAPH, "rollout")
_NOT_JUDGED: Final = ("startup", "profiling")
_MOST_UNEXPLAINED: Final = 0.25
_MOST_PHASES: Final = 4


class Standing(Enum):
    UNJUDGED = auto()
    DOUBTFUL = auto()
    HEALTHY = auto()


class AllClear(NamedTuple):
    standing: Standing
    headline: str
    grounds: tuple[str, ...] = ()  # sentences: where the time goes, what was checked and what not

    @property
    def in_one_line(self) -> str:
        return " ".join([f"{self.headline}.", *self.grounds]) if self.grounds else self.headline


def of(verdict: Verdict, run: Run) -> AllClear:
    if not verdict.judged:
        return AllClear(Standing.UNJUDGED, _why_unjudged(run))
    windows = verdict.windows[:MOST_RANKS_READ]
    grounds = [_where_the_time_goes(verdict.windows), *_what_was_checked(windows, run)]
    if doubt := next(_doubts(windows, run), None):
        return AllClear(Standing.DOUBTFUL, f"No bottleneck was named, but {doubt}", tuple(grounds))
    return AllClear(Standing.HEALTHY, _HEALTHY, tuple(grounds))


def _why_unjudged(run: Run) -> str:
    if run.steps():
        return "Too few steps yet to judge" if run.state == "running" else "Too short to judge"
    if run.state == "running":
        return "Starting: no step yet"
    return "No step was seen. If it did train, call gpuwatch.step() at the end of each step"


def _doubts(windows: list[Window], run: Run) -> Iterator[str]:
    """Yields the reasons not to call it healthy, the gravest first."""
    states = {run.state, *(process.state for process in run.ranks)}
    if "failed" in states or "killed" in states:
        yield "the job failed" if "failed" in states else "the job was killed"
    if run.error or any(restart.error for restart in run.restarts):
        yield "an attempt of the job failed"
    if stuck_s := max(map(_longest_standstill_s, windows)):
        yield f"the job once stood still for {units.duration(stuck_s)} or more"
    if run.stale:
        yield "the job has not been heard from lately"
    for window in filter(lambda window: window.seconds, windows):
        yield from _unexplained(window)


def _longest_standstill_s(window: Window) -> float:
    process = window.process
    stuck_ns = [
        now.quiet_ns
        for now in process.progress.between(window.start_ns, window.end_ns)
        if now.quiet_ns >= hang_policy.SHORTEST_S * 1e9
        if now.quiet_ns >= hang_policy.limit_s(now, process.steps.usual_ns) * 1e9
        # What comes after the last step of a job that has finished holds nothing up.
        if now.activity != IDLE and now.steps < window.last.steps
        if now.activity != "communication" and not hang_policy.is_slow_by_nature(now)
        if not (calls := process.standstills.during(now.t_ns)) or not calls.waits
    ]
    return max(stuck_ns, default=0) / 1e9


def _unexplained(window: Window) -> Iterator[str]:
    """Words a large share of the time that is not the model's work, if there is one."""
    if (exposure := Exposure.of(window)) is not None:
        totals = exposure.all_sites()
        after_s = seconds_in(total for total in totals if total.follows_the_steps)
        totals = [total for total in totals if not total.follows_the_steps]
        share = (exposure.total_s - after_s) / max(window.seconds - after_s, 1e-9)
        seen = f"the GPU waits for the host {units.percent(share)} of the time"
    else:
        # The script's own spans have the names that it gave them, and may hold the training.
        phases = [p for p in window.time_s if p in BY_NAME and p not in (*_WORK, *_NOT_JUDGED)]
        totals = [t for p in phases for t in shared_out(window.sites([p]), window.time_s[p])]
        after_s = seconds_in(total for total in totals if total.follows_the_steps)
        totals = [total for total in totals if not total.follows_the_steps]
        upkeep_s = seconds_in(total for total in totals if total.site.role == "upkeep")
        totals = [total for total in totals if total.site.role != "upkeep"]
        outside_s = sum(window.time_s[phase] for phase in phases) - after_s - upkeep_s
        share = outside_s / max(window.seconds - after_s, 1e-9)
        seen = f"{units.percent(share)} of the time is spent outside the model"
    if share >= _MOST_UNEXPLAINED:
        yield seen + at(culprit(totals), totals)


def _where_the_time_goes(windows: list[Window]) -> str:
    time_s = {p: s for p, s in mean_time_s(windows).items() if p not in ("startup", IDLE)}
    total_s = sum(time_s.values()) or 1.0
    mark = "~" if any(window.last.data_sampled for window in windows) else ""
    parts = [
        f"{phase} {mark if phase == 'data' else ''}{units.percent(time_s[phase] / total_s)}"
        for phase in sorted(time_s, key=time_s.__getitem__, reverse=True)[:_MOST_PHASES]
        if time_s[phase] >= 0.005 * total_s
    ]
    return f"The time goes to {_listed(parts)}."


def _what_was_checked(windows: list[Window], run: Run) -> Iterator[str]:
    lead = windows[0]
    has_samples = is_well_sampled(lead.sites())
    sees_the_model = lead.share(*_WORK) > 0
    checked, unchecked = ["pauses", "slowdowns"], []
    if not has_samples:
        unchecked.append("lines (too few stack samples)")
    if not sees_the_model:
        unchecked.append("the model's work (gpuwatch cannot see it)")
    elif has_samples:
        checked.insert(0, "code between steps")
    if not lead.last.data_sampled or (has_samples and sees_the_model):
        checked.insert(0, "data")
    else:
        unchecked.append("data (no loader was seen)")
    if lead.process.traced_steps.items:
        checked.insert(-2, "hot spots")
    elif sees_the_model:
        unchecked.append("hot spots (no step was traced)")
    if lead.jobs:
        checked.append("CPU")
    if lead.gpus:
        checked.append("GPU")
    elif lead.last.device_timed:
        unchecked.append("the GPU's health (no readings)")
    if len(run.ranks) < run.world_size:
        unchecked.append("the ranks that are not seen here")
    elif run.world_size > 1:
        checked.append("ranks")
    off = dict.fromkeys(part for window in windows for part in window.process.off)
    unchecked += [f"anything that needs {part} (it is off)" for part in off]
    if unchecked:
        yield f"Not checked: {_listed(unchecked)}."
    yield f"Checked: {_listed(checked)}."


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
