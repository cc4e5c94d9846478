"""Runs every rule on the ranks, and puts the worst finding first."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Final

from gpuwatch.records.structs import GpuSample
from gpuwatch_tui.diagnosis import budget, shortlist
from gpuwatch_tui.diagnosis.finding import Finding, Severity, host_of
from gpuwatch_tui.diagnosis.limits import AGENT_TOLERANCE, ROUTINE_FOR_AN_AGENT, THRESHOLD
from gpuwatch_tui.diagnosis.rule import Candidate, Case, Scope
from gpuwatch_tui.diagnosis.rules import RULES
from gpuwatch_tui.model.ranks import Ranks
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.window import Window

_ALIKE: Final = 0.75  # Ranks are alike if each has this much of the worst one's share.
_FEWEST_STEPS: Final = 3
_SHORTEST_LIVE_S: Final = 2.0
_SHORTEST_ENDED_S: Final = 0.2
# A finding on the screen stays until it is clearly under the threshold, or clearly overtaken.
_STAYING_THRESHOLD: Final = 0.7 * THRESHOLD
_STAYING_BONUS: Final = 1.2


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    judged: bool  # It is false while there is too little training to call it healthy.
    windows: list[Window]
    ranks: Ranks

    @property
    def standstill(self) -> Finding | None:
        """The finding that says why the job takes no steps, if it is stuck."""
        return next((f for f in self.findings if f.severity is Severity.STANDSTILL), None)


def judge_whole(run: Run) -> Verdict:
    return _judge(run, [Window.whole(process) for process in run.ranks], [], is_whole=True)


def judge_recent(
    run: Run,
    t_ns: int | None = None,
    earlier: Verdict | None = None,
    give_way: Callable[[], None] = lambda: None,
) -> Verdict:
    """Judges the time before `t_ns`. `earlier` is the verdict on show, so that findings near a
    threshold do not flicker. `give_way` is called often, and may wait for more urgent work."""
    windows = []
    for process in run.ranks:
        give_way()
        windows.append(Window.recent(process, process.t_ns if t_ns is None else t_ns))
    shown = [finding.kind for finding in earlier.findings] if earlier else []
    return _judge(run, windows, shown, is_whole=False, give_way=give_way)


def judge_now(
    run: Run, earlier: Verdict | None = None, give_way: Callable[[], None] = lambda: None
) -> Verdict:
    """Judges a running job by its recent past, and one that has ended as a whole."""
    return (
        judge_recent(run, None, earlier, give_way) if run.state == "running" else judge_whole(run)
    )


def judge_gpu(sample: GpuSample) -> list[Finding]:
    """Returns what is wrong with a GPU in one reading, whether or not a job uses it."""
    found = ((rule, rule.check_gpu(sample)) for rule in RULES if rule.check_gpu)
    return [rule.labelled(finding) for rule, finding in found if finding]


def _judge(
    run: Run,
    windows: list[Window],
    shown: list[str],
    is_whole: bool,
    give_way: Callable[[], None] = lambda: None,
) -> Verdict:
    ranks = Ranks(windows)
    candidates = list(_candidates(run, windows, ranks, shown, is_whole, give_way))
    candidates.sort(key=lambda each: _weight(each, shown), reverse=True)
    superseded = {kind for each in candidates for kind in each.rule.supersedes}
    worst: dict[str, Candidate] = {}
    for rule, case, finding in candidates:
        if rule.kind not in worst and rule.kind not in superseded:
            if rule.explain_across_ranks and len(windows) > 1:
                finding = rule.explain_across_ranks(finding, windows)
            worst[rule.kind] = Candidate(rule, case, finding)
    kept = _each_loss_once(_without_speed_if_stuck(list(worst.values())))
    ordered = _ranks_before_causes(budget.within_idle_time(_causes_before_symptoms(kept)))
    findings = [_without_rank_if_alike(candidate, run) for candidate in ordered]
    return Verdict(findings, any(_is_ready(window, run) for window in windows), windows, ranks)


def _candidates(
    run: Run,
    windows: list[Window],
    ranks: Ranks,
    shown: list[str],
    is_whole: bool,
    give_way: Callable[[], None],
) -> Iterator[Candidate]:
    by_host: defaultdict[str | None, list[Window]] = defaultdict(list)
    for window in windows:
        by_host[host_of(window.process)].append(window)

    def case_of(window: Window) -> Case:
        neighbours = by_host[host_of(window.process)]
        node = next((other for other in neighbours if other.process.host.items), window)
        return Case(window, node, len(neighbours), windows, ranks)

    def judged(cases: dict[Scope, Case], is_ready: bool) -> Iterator[Candidate]:
        for rule in RULES:
            give_way()
            if rule.scope in cases and (is_ready or rule.severity is not Severity.ADVICE):
                case = cases[rule.scope]
                if rule.kind in shown:
                    case = replace(case, threshold=_STAYING_THRESHOLD)
                if rule.kind in ROUTINE_FOR_AN_AGENT and _is_an_agents(case.window):
                    case = replace(case, threshold=AGENT_TOLERANCE * case.threshold)
                if candidate := rule.judge(case):
                    yield candidate

    for window in shortlist.among(windows, give_way):
        case = case_of(window)
        cycles = case if is_whole else replace(case, window=window.whole_cycles())
        cases = {Scope.ONE_RANK: case, Scope.ONE_RANK_WITH_PAUSES: cycles}
        yield from judged(cases, _is_ready(window, run))
    if len(ranks.windows) > 1:
        lead = ranks.windows[0]
        yield from judged({Scope.ACROSS_RANKS: case_of(lead)}, _is_ready(lead, run))


def _is_an_agents(window: Window) -> bool:
    return window.last.data_sampled and window.time_s["rollout"] > 0


def _is_ready(window: Window, run: Run) -> bool:
    shortest_s = _SHORTEST_LIVE_S if run.state == "running" else _SHORTEST_ENDED_S
    return window.last.steps >= _FEWEST_STEPS and window.seconds >= shortest_s


def _weight(candidate: Candidate, shown: list[str]) -> tuple[Severity, int, float]:
    rule, case, finding = candidate
    share = (finding.lost_s or 0.0) / max(case.window.seconds, 1e-9)
    if rule.is_symptom:  # A cause that explains most of it goes first.
        share /= 2
    if rule.kind in shown[:1]:
        share *= _STAYING_BONUS
    return finding.severity, rule.suspicion(case.window) if rule.suspicion else 0, share


def _without_speed_if_stuck(candidates: list[Candidate]) -> list[Candidate]:
    """A hang's own time would pass for a slow loader or a slow line."""
    if all(each.finding.severity is not Severity.STANDSTILL for each in candidates):
        return candidates
    return [
        each
        for each in candidates
        if each.finding.severity is not Severity.ADVICE or not each.rule.is_about_speed
    ]


def _each_loss_once(candidates: list[Candidate]) -> list[Candidate]:
    """Keeps one of two findings that blame the same lines or phase. The one that lists its lines
    knows more, and stays if it accounts for most of the other's time."""
    dropped = set()
    for (rule, _, finding), (other_rule, _, other) in permutations(candidates, 2):
        if not finding.lines or not other_rule.names_a_cause:
            continue
        explains_it = 2 * (finding.lost_s or 0.0) >= (other.lost_s or 0.0)
        if other.place and (other.place.file, other.place.line) in finding.lines:
            dropped.add(other_rule.kind if explains_it else rule.kind)
        elif other.phase == finding.phase and explains_it and _is_of_the_whole_phase(other):
            dropped.add(other_rule.kind)
    return [each for each in candidates if each.rule.kind not in dropped]


def _is_of_the_whole_phase(finding: Finding) -> bool:
    """A wait for data is all of its phase, whichever of its lines it names."""
    return finding.place is None or finding.phase == "data"


def _causes_before_symptoms(candidates: list[Candidate]) -> list[Candidate]:
    """Puts a symptom after the first cause in its phase, however small that one is."""
    ordered = list(candidates)
    for symptom in (each for each in candidates if each.rule.is_symptom):
        phase = symptom.finding.phase
        causes = (each for each in ordered if each.rule.names_a_cause)
        if cause := next((each for each in causes if each.finding.phase == phase), None):
            at, cause_at = ordered.index(symptom), ordered.index(cause)
            if phase is not None and at < cause_at:
                ordered.insert(cause_at, ordered.pop(at))
    return ordered


def _ranks_before_causes(candidates: list[Candidate]) -> list[Candidate]:
    """Puts a finding that singles out a rank before the one that explains that rank's phase, and
    gives it that one's advice, which knows more."""
    for place, (rule, case, finding) in enumerate(candidates):
        if rule.scope is not Scope.ACROSS_RANKS or finding.rank is None:
            continue
        for cause_place, (other_rule, _, cause) in enumerate(candidates):
            is_same_time = (cause.rank, cause.phase) == (finding.rank, finding.phase)
            if is_same_time and other_rule.names_a_cause:
                rest = candidates[:place] + candidates[place + 1 :]
                advised = Candidate(rule, case, replace(finding, advice=cause.advice))
                rest.insert(min(place, cause_place), advised)
                return rest
    return candidates


def _without_rank_if_alike(candidate: Candidate, run: Run) -> Finding:
    """Names no rank where all lose about as much, since that would send the reader to one."""
    rule, case, finding = candidate
    phase, worst = finding.phase, case.window
    if not rule.names_a_cause or phase is None or not 1 < len(run.ranks) == run.world_size:
        return finding
    others = (Window(process, worst.first.t_ns, worst.end_ns) for process in run.ranks)
    if any(other.share(phase) < _ALIKE * worst.share(phase) for other in others):
        return finding
    alike = f"All {len(run.ranks):,} ranks lose about as much."
    alike += f" These figures are rank {finding.rank}'s."
    return replace(finding, rank=None, evidence=[*finding.evidence, alike])
