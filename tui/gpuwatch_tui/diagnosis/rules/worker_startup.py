from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.fix import Fix, advised
from gpuwatch_tui.diagnosis.loading import fixes
from gpuwatch_tui.diagnosis.loading.feed import Feed
from gpuwatch_tui.diagnosis.pauses import repeats_of
from gpuwatch_tui.diagnosis.rule import Case, Scope, rule
from gpuwatch_tui.model.events import WORKER_START


@rule("worker_startup", scope=Scope.ONE_RANK_WITH_PAUSES)
def check(case: Case) -> Finding | None:
    window = case.window
    feed = Feed.of(case, "data") if case.matters(window.worker_start_s) else None
    if feed is None or not feed.starts or not case.matters(feed.starting_s):
        return None
    starts = repeats_of(case, WORKER_START)
    times = units.count(starts.times, "time")
    finding = Finding(
        f"Restarting the loader's workers takes {case.part(feed.starting_s)} of the time",
        "",
        lost_s=feed.starting_s,
        phase="data",
        evidence=[
            case.timed(feed.starting_s, "starting and stopping workers"),
            f"They started {'' if starts.is_exact else 'about '}{times}.",
            *feed.evidence(),
        ],
    )
    longer = Fix("Make each epoch longer, so that the workers restart less often.", feed.starting_s)
    return advised(case, finding, fixes.restart_fixes(feed), otherwise=longer)
