from gpuwatch.records.structs import GpuSample
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Case, Finding
from gpuwatch_tui.model.series import Series

_SEE_DMESG = "Look for Xid errors in dmesg."
_RECOVERED = {
    "lost": "was lost for a while, and is back",
    "unresponsive": "did not answer the driver for a while",
}
_PROGRAM_XIDS = {13, 31, 43, 45}
_OLD_NS = 600_000_000_000  # an Xid that the job has outlived this long no longer heads the screen


def check(case: Case) -> Finding | None:
    gpus = sorted(case.window.process.gpus.items())
    found = filter(None, (_latest_fault(case, series) for _, series in gpus))
    return max(found, key=lambda finding: finding.urgent, default=None)


def _latest_fault(case: Case, series: Series[GpuSample]) -> Finding | None:
    window = case.window
    samples = series.between(window.first.t_ns, window.end_ns)
    for sample in reversed(samples):
        if (fault := describe(sample)) is None:
            continue
        what, advice = fault
        since_ns = next(seen.t_ns for seen in series.items if describe(seen) == fault)
        has_passed = what.startswith("reported") and window.end_ns - since_ns > _OLD_NS
        if sample.state in _RECOVERED and sample is not samples[-1]:
            what, advice, has_passed = _RECOVERED[sample.state], _SEE_DMESG, True
        return case.finding(
            "gpu_fault",
            f"GPU {sample.index} {what}",
            advice,
            evidence=[f"First seen {units.elapsed(since_ns / 1e9)} into the run: {sample.uuid}"],
            urgent=not has_passed,
        )
    return None


def describe(sample: GpuSample) -> tuple[str, str] | None:
    """What is wrong with the GPU, and what to do."""
    if sample.state == "lost":
        return "is lost", "It needs a reset or a reboot: restart from a checkpoint on another."
    if sample.state == "unresponsive":
        return "is not answering the driver", _SEE_DMESG
    if sample.ecc_errors:
        errors = units.count(sample.ecc_errors, "uncorrected memory error")
        return f"has had {errors}", "Results may be wrong: move to another GPU, and reset this one."
    if sample.xids:
        xid = sample.xids[-1]
        if xid in _PROGRAM_XIDS:
            return f"reported Xid {xid}", "That is usually a program's bad access; see dmesg."
        return f"reported Xid {xid}", "See dmesg, and have the GPU checked if it comes again."
    return None
