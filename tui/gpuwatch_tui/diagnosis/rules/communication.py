"""Every rank waits alike, so the time goes on the exchange itself."""

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding, at, culprit, sampled_lines
from gpuwatch_tui.diagnosis.rule import Case, Loss, Scope, rule
from gpuwatch_tui.model.series import mean_over_time

_TOLERANCE = 2  # Some exchange is the price of having ranks at all.
_SEE_INTERFACE = "Check that the ranks use the fastest interface (NCCL_SOCKET_IFNAME)"
_LESS_OFTEN = "less often: use larger batches, or accumulate gradients under no_sync()."


@rule("communication", scope=Scope.ACROSS_RANKS, loss=Loss.ELSEWHERE)
def check(case: Case) -> Finding | None:
    window, ranks = case.window, case.ranks
    lost_s = window.seconds * min(each.share("communication") for each in ranks.windows)
    # In each step, the rank that came last waited only for the exchange.
    waited_s = min(map(sum, zip(*ranks.waited_s, strict=True)), default=0.0)
    if waited_s:
        lost_s *= sum(map(min, ranks.waited_s)) / waited_s
    if not case.matters((lost_s - case.most_queued_s) / _TOLERANCE):
        return None
    totals = window.sites(["communication"])
    blame = culprit(totals)
    hosts = {each.process.start.host for each in ranks.windows if each.process.start}
    rate = mean_over_time(case.node.hosts, lambda sample: sample.net_bytes_per_s)
    interface = next((s.net_interface for s in reversed(case.node.hosts) if s.net_interface), None)
    network = f"{units.byte_rate(rate)} on {interface or 'the network'}"
    summary = f"All ranks wait for communication {case.part(lost_s)} of the time"
    summary += f", with {network}" if len(hosts) > 1 and rate is not None else at(blame, totals)
    advice = f"Communicate {_LESS_OFTEN}"
    if len(hosts) > 1:
        advice = f"{_SEE_INTERFACE}, or communicate {_LESS_OFTEN}"
    evidence = [
        f"Even the last rank to arrive waits {units.duration(lost_s / window.steps)} a step.",
        f"The ranks are on {units.count(len(hosts), 'host')}. This host moved {network}, "
        "not counting loopback, NVLink and RDMA.",
        *sampled_lines(totals),
    ]
    return Finding(summary, advice, lost_s, "communication", blame, evidence, estimated=True)
