from dataclasses import replace

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding, at, culprit, is_well_sampled, sampled_lines
from gpuwatch_tui.diagnosis.fix import Fix, advised
from gpuwatch_tui.diagnosis.loading import fixes
from gpuwatch_tui.diagnosis.loading.feed import Feed
from gpuwatch_tui.diagnosis.rule import Case, rule
from gpuwatch_tui.model.sites import SiteTotal

# Taking over batches is the price of having workers at all, so it is a finding only when high.
_HANDOVER_TOLERANCE = 4


@rule("input_bound")
def check(case: Case) -> Finding | None:
    window = case.window
    if not case.matters(case.lost_s("data")):
        return None
    if window.last.data_sampled and not is_well_sampled(case.losing_sites("data")):
        return None
    feed = Feed.of(case, "data")
    has_no_loader = window.last.samples is None or window.last.counting.samples_inferred
    if feed is None or (window.last.data_sampled and has_no_loader):
        return _without_a_loader(case)
    data_s = feed.wait_s - feed.starting_s
    lost_s = data_s - feed.lost_to_handover_s
    if not case.matters(lost_s):
        return _slow_handover(feed, data_s - lost_s)
    is_in_the_sampler = feed.sampler_s > data_s / 2
    totals = feed.own_sites if is_in_the_sampler else feed.loading_sites
    finding = _waiting(case, data_s, totals)
    evidence = [*finding.evidence, *feed.evidence()]
    if case.matters(feed.crowded_out_s):
        lost_s += feed.crowded_out_s
        crowded = units.duration(feed.crowded_out_s)
        evidence.append(f"Training also waited {crowded} for a CPU, because the workers held them.")
    finding = replace(finding, lost_s=lost_s, evidence=evidence)
    options = [*fixes.pace_fixes(feed), fixes.cheaper_loading(feed)]
    if not case.matters(feed.starting_s):  # Otherwise, `worker_startup` names these.
        options += fixes.restart_fixes(feed)
    if feed.workers:
        options.append(fixes.lighter_batches(feed))
    spread = Fix("Make loading cheaper, or cache the batches. No single line stands out.", lost_s)
    if (wider := fixes.wider_affinity(feed)) is not None:
        # Workers that queue for one core are the fault, however cheap loading could be made.
        if case.matters(wider.saved_s):
            return advised(case, _on_shared_cores(finding, feed, data_s), [], otherwise=wider)
        finding = replace(finding, evidence=[*evidence, f"The {_sharing(feed)}."])
    return advised(case, finding, options, otherwise=spread)


def _waiting(case: Case, data_s: float, totals: list[SiteTotal]) -> Finding:
    blame = case.costly(culprit(totals)) if case.exposure else culprit(totals)
    is_elsewhere = any(total.in_worker for total in totals)
    return Finding(
        f"Waiting for data {case.part(data_s)} of the time{at(blame, totals)}",
        "",
        lost_s=data_s,
        phase="data",
        blame=blame,
        evidence=[
            case.timed(data_s, "waiting for batches"),
            *sampled_lines(totals, "the loading" if is_elsewhere else "the wait"),
        ],
        estimated=case.window.last.data_sampled,
    )


def _without_a_loader(case: Case) -> Finding:
    data_s = case.lost_s("data")
    totals = case.window.sites(["data"], in_worker=True) or case.losing_sites("data")
    # Fetching ahead hides no more than the loop's own work lasts.
    ahead_s = min(data_s, case.window.seconds - data_s)
    options = [fixes.cheaper_line(totals, data_s)]
    if any(total.in_worker for total in totals):
        otherwise = Fix("Make the prefetch thread's work cheaper: it cannot keep up.", data_s)
    else:
        otherwise = Fix("Load batches in the background, in a DataLoader with workers.", ahead_s)
    return advised(case, _waiting(case, data_s, totals), options, otherwise)


def _on_shared_cores(finding: Finding, feed: Feed, data_s: float) -> Finding:
    """Names the affinity as the cause, with the line that set it where that is known."""
    summary = f"Waiting for data {feed.case.part(data_s)} of the time: {_sharing(feed)}"
    if (place := feed.use.pinned_at) is not None:
        summary += f", set at {units.line_of(place)}"
    return replace(finding, summary=summary, blame=None, place=place)


def _sharing(feed: Feed) -> str:
    return f"{feed.workers} workers share {units.count(feed.use.worker_cores, 'core')}"


def _slow_handover(feed: Feed, lost_s: float) -> Finding | None:
    case = feed.case
    if not case.matters(lost_s / _HANDOVER_TOLERANCE):
        return None
    finding = Finding(
        f"Receiving batches from the loader's workers takes {case.part(lost_s)} of the time",
        "",
        lost_s=lost_s,
        phase="data",
        evidence=[case.timed(lost_s, "moving loaded batches between processes"), *feed.evidence()],
        estimated=True,
    )
    lighter = fixes.lighter_batches(feed)
    return advised(case, finding, [*fixes.settings_fixes(feed), lighter], otherwise=lighter)
