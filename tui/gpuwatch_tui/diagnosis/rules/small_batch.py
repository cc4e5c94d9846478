from gpuwatch.records.goals import GRAPH
from gpuwatch.records.profiles import LAUNCHING
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis import finding, sync
from gpuwatch_tui.diagnosis.finding import Finding, at, culprit, sampled_lines
from gpuwatch_tui.diagnosis.limits import FEWEST_GPU_READINGS, HOST_BOUND_BUSY_SHARE
from gpuwatch_tui.diagnosis.rule import COMPUTING, Case, rule
from gpuwatch_tui.diagnosis.rules import debug_setting, hot_spot, idle_gpu
from gpuwatch_tui.model.exposure import Exposure
from gpuwatch_tui.model.sites import seconds_in

_LAUNCHING = (*COMPUTING, GRAPH)
_MOST_MEMORY = 0.45
_TOLERANCE = 3  # Every eager loop exposes some of its launching.
_JOIN_KERNELS = "Launch fewer kernels, with torch.compile or CUDA graphs, or raise the batch size."
_CHANGES_TRAINING = "A larger batch changes how the model learns. Compiling and CUDA graphs do not."


@rule("small_batch")
def check(case: Case) -> Finding | None:
    if case.exposure is None:
        return _from_utilisation(case) or _from_profile(case)
    found = _from_exposure(case, case.exposure)
    return found if found and found.lost_s else _from_profile(case) or found


def _from_profile(case: Case) -> Finding | None:
    """Judges by the latest capture, since utilisation can be unknown, or read high with a GPU that
    waits between short kernels."""
    if (profiled := case.profiled) is None or not profiled.gpu.launched_kernels:
        return None
    gpu = profiled.gpu
    # The profiler slows the host and not the kernels, so these are set against unprofiled steps.
    busy_s = profiled.scaled_s(gpu.busy_ns)
    launching_ns = sum(gpu.idle_ns.get(activity, 0) for activity in LAUNCHING)
    lost_s = min(case.computing_s - busy_s, profiled.scaled_s(launching_ns))
    short = gpu.short_kernels / gpu.launched_kernels
    if busy_s > HOST_BOUND_BUSY_SHARE * case.computing_s or short < 0.5 or not case.matters(lost_s):
        return None
    summary = f"Launch-bound: the GPU waits for its next kernel {case.part(lost_s)} of the time"
    evidence = [
        f"{profiled.source}, a step launches {gpu.launched_kernels // profiled.steps:,} "
        f"kernels, and {units.percent(short)} of them take under 10 µs.",
        f"They keep the GPU busy for {units.duration(gpu.busy_ns / profiled.steps / 1e9)} a step.",
    ]
    return Finding(summary, _JOIN_KERNELS, lost_s, evidence=evidence, estimated=True)


def _from_exposure(case: Case, exposure: Exposure) -> Finding | None:
    totals = exposure.launching
    # A sync or a hot spot explains its part of the launching better.
    explained = filter(None, [case.once(sync.check), case.once(hot_spot.check.check)])
    lost_s = seconds_in(totals) - sum(found.lost_s or 0 for found in explained)
    if not case.matters(lost_s / _TOLERANCE) or not finding.is_well_sampled(totals):
        return None
    if debug_setting.check.judge(case):
        return None
    blame = culprit([total for total in totals if total.site.scope != "loop"])
    if blame is not None and 2 * blame.seconds < seconds_in(totals):
        blame = None
    # Events do not show the shortest kernels, so without utilisation there is only a bound.
    known_s = None if exposure.utilization is None else lost_s
    share = case.part(lost_s) if known_s else f"up to {case.part(lost_s)}"
    advice, memory = _larger_batch(case) or (_JOIN_KERNELS, [])
    summary = f"The GPU waits for the host to launch work {share} of the time{at(blame, totals)}"
    evidence = [*sampled_lines(totals), *memory, _CHANGES_TRAINING]
    return Finding(summary, advice, known_s, blame=blame, evidence=evidence, estimated=True)


def _from_utilisation(case: Case) -> Finding | None:
    window = case.window
    launching, busy = window.share(*_LAUNCHING), window.gpu_busy
    if busy is None or any(map(idle_gpu.is_idle, window.gpus.values())):
        return None
    lost_s = (launching - busy) * window.seconds
    host_is_busy = (window.job_cores or 0) >= 0.7 * launching
    if busy > HOST_BOUND_BUSY_SHARE * launching or not host_is_busy or not case.matters(lost_s):
        return None
    if (larger := _larger_batch(case)) is None:
        return None
    advice, memory = larger
    share = units.percent(busy)
    summary = f"The GPU is busy only {share} of the time, while the host launches work"
    evidence = [f"The model and optimizer take {units.percent(launching)} of the time."]
    evidence += [*memory, _CHANGES_TRAINING]
    return Finding(summary, advice, lost_s, evidence=evidence, estimated=True)


def _larger_batch(case: Case) -> tuple[str, list[str]] | None:
    """Returns the advice to raise the batch size and its evidence, if there is memory for it."""
    window = case.window
    gpus, busy = list(window.gpus.values()), window.gpu_busy or 0.0
    if not gpus or len(gpus[0]) < FEWEST_GPU_READINGS:
        return None
    used = max(sample.memory_used_bytes or 0 for samples in gpus for sample in samples)
    total = gpus[0][-1].memory_total_bytes
    # The script may have capped its share of the card, and a peak may fall between two readings.
    use = window.process.troubles.memory.at(window.end_ns)
    if use is not None and use.peak_bytes and use.limit_bytes:
        outside = use.outside_bytes or 0
        used, total = max(used, use.peak_bytes + outside), use.limit_bytes + outside
    if not used or not total or used > _MOST_MEMORY * total:
        return None
    factor = 2
    while 2 * factor * used < 0.9 * total and 0 < factor * busy < window.share(*_LAUNCHING):
        factor *= 2
    size = case.loader.batch_size if case.loader else None
    change = f"from {size:,} to {size * factor:,}" if size else f"to {factor} times what it is"
    advice = f"Raise the batch size {change}: {units.size(total - used)} of GPU memory is free."
    return advice, [f"At most {units.size_of(used, total)} of GPU memory was in use."]
