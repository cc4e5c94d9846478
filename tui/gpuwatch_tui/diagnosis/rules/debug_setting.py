from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding
from gpuwatch_tui.diagnosis.rule import COMPUTING, Case, rule
from gpuwatch_tui.model.sites import seconds_in


@rule("debug_setting")
def check(case: Case) -> Finding | None:
    return _anomaly_detection(case) or _blocking_launches(case)


def _anomaly_detection(case: Case) -> Finding | None:
    settings = case.window.process.settings
    if settings is None or not settings.anomaly_detection:
        return None
    totals = case.exposure.launching if case.exposure else case.window.sites()
    lost_s = seconds_in(total for total in totals if total.site.role == "anomaly")
    # On a device its main cost is a wait after each operation, which samples cannot see.
    if not case.matters(lost_s) and not case.window.last.device_timed:
        return None
    counted_s = lost_s if case.matters(lost_s) else None
    summary = "Autograd's anomaly detection is on"
    summary += f", and takes at least {case.part(counted_s)} of the time" if counted_s else ""
    advice = "Remove set_detect_anomaly(True). If it is not in your code, look in what you import."
    evidence = [
        f"Recording a traceback for each operation took {units.duration(lost_s)}.",
        "It also checks each gradient for NaN. That cost is not in this figure.",
    ]
    return Finding(summary, advice, counted_s, evidence=evidence, estimated=True, at_least=True)


def _blocking_launches(case: Case) -> Finding | None:
    window = case.window
    variables = window.process.environment.variables if window.process.environment else {}
    uses_gpu = window.last.device_timed or bool(window.gpus)
    if variables.get("CUDA_LAUNCH_BLOCKING", "").strip() != "1" or not uses_gpu:
        return None
    lost_s = None
    if window.gpu_busy is not None:
        # With launches overlapped, a step takes the longer of the host's time and the device's.
        host = max(0.0, window.share(*COMPUTING) - window.gpu_busy)
        lost_s = min(host, window.gpu_busy) * window.seconds
        if not case.matters(lost_s):
            return None
    summary = "CUDA_LAUNCH_BLOCKING=1 makes the host wait for every kernel"
    advice = "Unset CUDA_LAUNCH_BLOCKING."
    evidence = [f"The GPU was busy {units.percent(window.gpu_busy)} of the time."]
    return Finding(summary, advice, lost_s, evidence=evidence, estimated=True)
