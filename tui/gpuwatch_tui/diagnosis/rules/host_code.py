from gpuwatch.records.goals import GRAPH
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Case, Finding, at, culprit, sampled_lines, timed
from gpuwatch_tui.model.window import SiteTotal

_PART_OF_TRAINING = ("upkeep", "model", "anomaly")
_SURELY_NOT_UPKEEP = 0.3  # of the time, where there are no samples to tell
_ADVICE = {
    "logging": "Run {} less often, or hand it to a background thread.",
    "sync": "{} waits for the device: keep the value there, and read it every so many steps.",
}


def check(case: Case) -> Finding | None:
    found = filter(None, (_between_steps(case), _sync_in_each_step(case)))
    return max(found, key=lambda finding: finding.lost_s or 0, default=None)


def _sync_in_each_step(case: Case) -> Finding | None:
    if (profiled := case.profiled) is None:
        return None
    syncs = [sync for sync in profiled.gpu.syncs if sync.calls >= profiled.steps and sync.idle_ns]
    if not syncs:
        return None
    window, busy_s = case.window, profiled.scaled_s(profiled.gpu.busy_ns)
    # With no wait, host and device overlap, which saves the lesser of their times at most.
    idle_s = case.computing_s + window.time_s["other"] - busy_s
    lost_s = min(profiled.scaled_s(sum(sync.idle_ns for sync in syncs)), busy_s, idle_s)
    if not case.matters(lost_s):
        return None
    worst = max(syncs, key=lambda sync: sync.idle_ns)
    totals = [total for total in window.sites() if total.site.role == "sync"]
    blame = culprit(totals)
    is_copy = worst.operator in ("aten::to", "aten::copy_")
    return case.finding(
        "host_code",
        f"Each step waits for the GPU in {worst.operator}, which then idles "
        f"{case.part(lost_s)} of the time{at(blame, totals)}",
        "Copy to the GPU from pinned memory with non_blocking=True, and read results less often."
        if is_copy
        else "Keep the value on the device, and read it every so many steps.",
        lost_s=lost_s,
        blame=blame,
        evidence=[
            f"{profiled.source}, {sync.operator} waited {units.count(sync.calls, 'time')} in "
            f"{units.count(profiled.steps, 'step')}, for {units.duration(sync.waited_ns / 1e9)}."
            for sync in syncs[:3]
        ],
        estimated=True,
    )


def _between_steps(case: Case) -> Finding | None:
    window = case.window
    between = window.sites(["other"])
    totals = [total for total in between if total.site.role not in _PART_OF_TRAINING]
    # Where no probe sees the model, as with JAX, `other` holds the training itself.
    sees_training = window.share("forward", "backward", "optimizer", GRAPH) > 0
    totals = [total for total in totals if sees_training or total.site.role == "logging"]
    sampled_s = sum(total.seconds for total in between)
    # The probes time the span; samples only say how much of it is `zero_grad` and the like.
    lost_s = window.time_s["other"] * sum(t.seconds for t in totals) / sampled_s if between else 0.0
    if sees_training and not between and window.share("other") > _SURELY_NOT_UPKEEP:
        lost_s = window.time_s["other"]
    inside_s = 0.0
    if not window.last.device_timed:  # on a device, queued work may hide these
        inside = [t for t in window.sites(["forward", "optimizer"]) if t.site.role == "logging"]
        inside_s = min(sum(t.seconds for t in inside), window.time_s["forward"])
        totals = sorted([*totals, *inside], key=lambda total: -total.seconds)
    elif window.gpu_busy is not None:  # `other` also holds kernels, such as those of clipping
        lost_s = min(lost_s, (1 - window.gpu_busy) * window.seconds)
    # A call such as `trainer.train()` holds the whole loop, so it is no line to blame.
    loops = {(t.site.place, t.site.call) for t in window.sites(["backward", "optimizer"])}
    own = [total for total in totals if (total.site.place, total.site.call) not in loops]
    blame = (
        culprit(own) if 2 * sum(t.seconds for t in own) > sum(t.seconds for t in totals) else None
    )
    # Lines that are each too small to name add up to more than the threshold only by chance.
    if not case.matters((lost_s + inside_s) / (1 if blame else 3)):
        return None
    return case.finding(
        "host_code",
        f"Code between steps takes {case.part(lost_s + inside_s)} of the time{at(blame, totals)}",
        _advice(blame),
        lost_s=lost_s + inside_s,
        phase="forward" if inside_s > lost_s else "other",
        blame=blame,
        evidence=[
            timed(case, lost_s + inside_s, "code that neither fetches nor trains"),
            *sampled_lines(totals, "it"),
        ],
        estimated=inside_s > lost_s or window.last.data_sampled,
    )


def _advice(blame: SiteTotal | None) -> str:
    if blame is None:
        return "Log and run callbacks less often, or do more work in each step."
    line = units.line_of(blame.site.place)
    if (blame.site.call or "").endswith("sleep"):
        return f"Remove the sleep at {line}."
    return _ADVICE.get(blame.site.role, "Make {} cheaper, or run it less often.").format(line)
