from gpuwatch.records import pressure_policy
from gpuwatch.records.memory import shape_text
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import Finding, Severity
from gpuwatch_tui.diagnosis.rule import Case, rule

_RETRIES = (
    "That stalls the GPU, and the next time may fail. Use a smaller batch, or set"
    " PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
)
_SHAPES = "Limit the length of a sample, or fill each batch up to a number of tokens."


@rule("memory_pressure", severity=Severity.FAULT, is_about_speed=False)
def check(case: Case) -> Finding | None:
    window, process = case.window, case.window.process
    if window.is_latest and process.error:
        return None
    use, is_live = process.troubles.memory.at(window.end_ns), not process.is_over
    evidence = []
    if use is not None and use.headroom_bytes is not None:
        peak, headroom = units.size(use.peak_bytes), units.size(use.headroom_bytes)
        evidence.append(f"The peak so far is {peak}, which leaves {headroom}.")
    samples = process.allocator.between(window.start_ns, window.end_ns)
    if retries := pressure_policy.recent_retries(samples):
        summary = (
            f"GPU memory is nearly full: torch has emptied its cache {retries:,} times to make room"
        )
        return Finding(summary, _RETRIES, evidence=evidence, urgent=is_live)
    large = pressure_policy.shape_that_would_not_fit(use)
    if large is None or use is None or use.shapes is None:
        return None
    summary = f"Batches vary in size, and one of {shape_text(large.shape)} would not fit on the GPU"
    evidence += [
        f"It would take about {units.size(large.need_bytes)} of {units.size(use.limit_bytes)}.",
        f"The usual batch is {shape_text(use.shapes.usual)}.",
    ]
    return Finding(summary, _SHAPES, evidence=evidence, estimated=True, urgent=is_live)
