from gpuwatch.records.structs import GpuSample
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.limits import FEWEST_GPU_READINGS
from gpuwatch_tui.diagnosis.rule import Case, rule

_MOVE = "Move the model and each batch there with .to(device)."
_SPREAD = "Spread the work with DistributedDataParallel, or hide it with CUDA_VISIBLE_DEVICES."
_INSTALL = "This torch was built without CUDA or ROCm: install the build for your GPU."
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@rule("idle_gpu")
def check(case: Case) -> Finding | None:
    window, process = case.window, case.window.process
    if window.share("forward", "backward") < 0.25:
        return None  # It idles for a reason that another rule names.
    idle = [index for index, samples in window.gpus.items() if is_idle(samples)]
    if idle and not (window.last.device_timed and len(idle) == len(window.gpus)):
        summary = f"The job holds {_named(idle)} and runs nothing there"
        advice = _SPREAD if len(idle) < len(window.gpus) else _MOVE
        return Finding(summary, advice, evidence=["Its utilisation was 0% in every reading."])
    unused = process.unused_gpus.at(window.end_ns)
    environment = process.environment
    on_cpu = process.settings is not None and not window.last.device_timed and not process.gpus
    if not on_cpu or environment is None or unused is None or not unused.indices:
        return None
    if any(environment.variables.get(name) in ("", "-1") for name in _HIDING):
        return None
    summary = f"Training runs on the CPU, with {_named(unused.indices)} unused"
    advice = _MOVE if environment.versions.keys() & {"cuda", "rocm"} else _INSTALL
    evidence = ["The loss is computed on the CPU, and the driver lists no process on that GPU."]
    return Finding(summary, advice, evidence=evidence)


def is_idle(samples: list[GpuSample]) -> bool:
    return len(samples) >= FEWEST_GPU_READINGS and all(s.utilization_pct == 0 for s in samples)


def _named(indices: list[int]) -> str:
    return f"GPU {indices[0]}" if len(indices) == 1 else f"{len(indices)} GPUs"
