from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.limits import HOST_BOUND_BUSY_SHARE
from gpuwatch_tui.diagnosis.rule import Case, Loss, rule

_FIRST_WITH_TENSOR_CORES = (7, 0)
_FIRST_WITH_BFLOAT16 = (8, 0)
# What 16 bits save, of arithmetic on plain cores and on tensor cores. Both are under what the
# cards' peaks promise, since memory is often the limit by then.
_SAVED_OF_FP32 = 2 / 3
_SAVED_OF_TF32 = 1 / 3


@rule("precision", loss=Loss.ELSEWHERE)
def check(case: Case) -> Finding | None:
    profiled = case.profiled
    capability = profiled and profiled.summary.compute_capability
    if not profiled or not capability or capability < _FIRST_WITH_TENSOR_CORES:
        return None
    gpu = profiled.gpu
    if "GTX" in (profiled.summary.device or ""):  # The 16 series is of that age, and has none.
        return None
    saved_ns = (gpu.fp32_ns - gpu.tf32_ns) * _SAVED_OF_FP32 + gpu.tf32_ns * _SAVED_OF_TF32
    lost_s = min(profiled.scaled_s(saved_ns), _SAVED_OF_FP32 * case.computing_s)
    is_host_bound = profiled.scaled_s(gpu.busy_ns) < HOST_BOUND_BUSY_SHARE * case.computing_s
    if is_host_bound or not case.matters(lost_s):
        return None
    share = units.percent(min(1.0, gpu.fp32_ns / gpu.busy_ns))
    summary = f"Convolutions and matrix multiplies in fp32 take {share} of the GPU's time"
    advice = 'Run the model under torch.autocast("cuda", torch.bfloat16).'
    if capability < _FIRST_WITH_BFLOAT16:
        advice = 'Run the model under torch.autocast("cuda"), with a GradScaler.'
    evidence = [
        f"{profiled.source}, {units.percent(gpu.tf32_ns / gpu.fp32_ns)} of that ran as TF32.",
        f"{profiled.summary.device} has tensor cores, which are fastest on 16-bit numbers.",
        "Lower precision changes the results slightly, so compare the loss afterwards.",
    ]
    return Finding(summary, advice, lost_s, evidence=evidence, estimated=True)
