from gpuwatch.records.structs import GpuSample
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding, Severity
from gpuwatch_tui.diagnosis.rule import Case, rule
from gpuwatch_tui.model.machine import fault_xids, first_ecc_count, with_ecc_since
from gpuwatch_tui.model.series import Series

_SEE_DMESG = "Look for Xid or amdgpu errors in dmesg."
_RECOVERED = {
    "lost": "was lost for a while, and is back",
    "unresponsive": "did not answer the driver for a while",
}
_PROGRAM_XIDS = {13, 31, 43}
_OLD_NS = 600_000_000_000  # An Xid that the job has outlived this long no longer heads the screen.


def _check_gpu(sample: GpuSample) -> Finding | None:
    fault = _describe(sample)
    return fault and Finding(f"GPU {sample.index} {fault[0]}", fault[1], urgent=True)


@rule("gpu_fault", severity=Severity.FAULT, check_gpu=_check_gpu)
def check(case: Case) -> Finding | None:
    gpus = sorted(case.window.process.gpus.items())
    found = filter(None, (_latest_fault(case, series) for _, series in gpus))
    return max(found, key=lambda finding: finding.urgent, default=None)


def _latest_fault(case: Case, series: Series[GpuSample]) -> Finding | None:
    window = case.window
    samples = series.between(window.first.t_ns, window.end_ns)
    first_counts: dict[str | None, int] = {}

    def in_this_run(sample: GpuSample) -> GpuSample:
        if not sample.ecc_errors:
            return sample
        if sample.uuid not in first_counts:
            first_counts[sample.uuid] = first_ecc_count(series.items, sample)
        return with_ecc_since(sample, first_counts[sample.uuid])

    for sample in map(in_this_run, reversed(samples)):
        if (fault := _describe(sample)) is None:
            continue
        what, advice = fault
        signs = _signs(sample)
        since_ns = next(seen.t_ns for seen in series.items if _signs(in_this_run(seen)) == signs)
        is_only_xids = sample.state == "ok" and not sample.new_ecc_errors
        has_passed = is_only_xids and window.end_ns - since_ns > _OLD_NS
        if sample.state in _RECOVERED and sample.t_ns < samples[-1].t_ns:
            what, advice, has_passed = _RECOVERED[sample.state], _SEE_DMESG, True
        evidence = [f"First seen {units.elapsed(since_ns / 1e9)} into the run, on {sample.uuid}"]
        if sample.xids:
            evidence.append(f"Its Xid errors, oldest first: {', '.join(map(str, sample.xids))}")
        summary = f"GPU {sample.index} {what}"
        return Finding(summary, advice, evidence=evidence, urgent=not has_passed)
    return None


def _signs(sample: GpuSample) -> tuple[object, ...]:
    """Returns what changes with each new fault, also where an earlier Xid comes again."""
    return sample.state, fault_xids(sample), sample.new_ecc_errors


def _describe(sample: GpuSample) -> tuple[str, str] | None:
    """Says what is wrong with the GPU, and what to do. No error takes the place of another."""
    if sample.state == "lost":
        return "is lost", "Restart from a checkpoint on another GPU. Reset this one, or reboot."
    if sample.state == "unresponsive":
        return "is not answering the driver", _SEE_DMESG
    if not sample.xids and not sample.new_ecc_errors:
        return None
    xids = dict.fromkeys(fault_xids(sample))
    reported = ["reported " + ", ".join(f"Xid {xid}" for xid in xids)] if xids else []
    if sample.new_ecc_errors:
        errors = units.count(sample.new_ecc_errors, "uncorrected memory error")
        what = " and ".join([*reported, f"has had {errors}"])
        return what, "Results may be wrong: move to another GPU, and reset this one."
    if not xids:
        return None
    if _PROGRAM_XIDS.issuperset(xids):
        return reported[0], "That usually means a bad memory access by a program. See dmesg."
    return reported[0], "See dmesg, and have the GPU checked if it happens again."
