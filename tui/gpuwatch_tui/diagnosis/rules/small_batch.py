from gpuwatch.records.goals import GRAPH
from gpuwatch.records.profiles import LAUNCHING
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Case, Finding
from gpuwatch_tui.diagnosis.rules.idle_gpu import is_idle

_LAUNCHING = ("forward", "backward", "optimizer", GRAPH)
_MOST_BUSY = 0.6  # of the time spent launching
_MOST_MEMORY = 0.45


def check(case: Case) -> Finding | None:
    return _from_utilisation(case) or _from_profile(case)


def _from_profile(case: Case) -> Finding | None:
    """Utilisation can read high with a GPU that waits between short kernels, or be unknown."""
    if (profiled := case.profiled) is None or not profiled.gpu.launched_kernels:
        return None
    gpu = profiled.gpu
    # The profiler slows the host and not the kernels, so these are set against unprofiled steps.
    busy_s = profiled.scaled_s(gpu.busy_ns)
    launching_ns = sum(gpu.idle_ns.get(activity, 0) for activity in LAUNCHING)
    lost_s = min(case.computing_s - busy_s, profiled.scaled_s(launching_ns))
    short = gpu.short_kernels / gpu.launched_kernels
    if busy_s > _MOST_BUSY * case.computing_s or short < 0.5 or not case.matters(lost_s):
        return None
    return case.finding(
        "small_batch",
        f"Launch-bound: the GPU waits for its next kernel {case.part(lost_s)} of the time",
        "Join kernels with torch.compile or CUDA graphs, or raise the batch size.",
        lost_s=lost_s,
        evidence=[
            f"{profiled.source}, a step launches {gpu.launched_kernels // profiled.steps:,} "
            f"kernels, and {units.percent(short)} of them take under 10 µs.",
            f"They keep the GPU busy for {units.duration(gpu.busy_ns / profiled.steps / 1e9)}.",
        ],
        estimated=True,
    )


def _from_utilisation(case: Case) -> Finding | None:
    window = case.window
    working = [samples for samples in window.gpus.values() if not is_idle(samples)]
    launching, busy = window.share(*_LAUNCHING), window.gpu_busy
    if len(working) != len(window.gpus) or busy is None or len(working[0]) < 3:
        return None
    used = max(sample.memory_used_bytes or 0 for samples in working for sample in samples)
    total = working[0][-1].memory_total_bytes
    lost_s = (launching - busy) * window.seconds
    host_is_busy = (window.job_cores or 0) >= 0.7 * launching
    if busy > _MOST_BUSY * launching or not host_is_busy or not case.matters(lost_s):
        return None
    if not used or not total or used > _MOST_MEMORY * total:
        return None
    factor = 2
    while 2 * factor * used < 0.9 * total and factor * busy < launching:
        factor *= 2
    size = case.loader.batch_size if case.loader else None
    change = f"from {size:,} to {size * factor:,}" if size else f"{factor} times over"
    return case.finding(
        "small_batch",
        f"The GPU is busy only {units.percent(busy)} of the time, while the host launches work",
        f"Raise the batch size {change}: {units.size(total - used)} of GPU memory is free.",
        lost_s=lost_s,
        evidence=[
            f"The model and optimizer take {units.percent(launching)} of the time.",
            f"At most {units.size_of(used, total)} of GPU memory was in use.",
            "A larger batch changes the optimisation; torch.compile or CUDA graphs do not.",
        ],
        estimated=True,
    )
