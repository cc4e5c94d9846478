"""The Prometheus metrics. Their names and labels are a public contract, as the JSON keys are.

A reading that is unknown has no sample. Every label takes its values from a bounded set: there is
none for a rank, a pid, a line or a message.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final, NamedTuple, get_args

from prometheus_client import Metric

import gpuwatch
from gpuwatch.records.structs import GpuSample, GpuState, HostSample, RunState, clean_text
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.machine import Machine, is_throttled
from gpuwatch_tui.model.metrics import foremost
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.window import RECENT_NS, mean_time_s
from gpuwatch_tui.outputs.objects import phase_times
from gpuwatch_tui.outputs.snapshot import is_heard

# A counter's name ends in _total. These give a metric's field in a sample, and its help.
_OF_A_GPU: Final = {
    "gpu_utilization_ratio": ("utilization_pct", "Share of the time in which a kernel ran."),
    "gpu_sm_active_ratio": (
        "sm_active_pct",
        "Share of the time in which the multiprocessors were active.",
    ),
    "gpu_tensor_active_ratio": (
        "tensor_active_pct",
        "Share of the time in which the tensor cores were active.",
    ),
    "gpu_dram_active_ratio": ("dram_active_pct", "Share of the memory bandwidth in use."),
    "gpu_memory_used_bytes": ("memory_used_bytes", "GPU memory in use."),
    "gpu_memory_total_bytes": ("memory_total_bytes", "GPU memory in all."),
    "gpu_power_watts": ("power_w", "Power drawn."),
    "gpu_power_limit_watts": ("power_limit_w", "The power limit."),
    "gpu_temperature_celsius": ("temperature_c", "The GPU's temperature."),
    "gpu_ecc_errors_total": ("ecc_errors", "Uncorrected memory errors."),
}
_OF_A_HOST: Final = {
    "host_cpu_cores": (
        "cores",
        "Cores of the machine, or of the cgroup if that is the tighter limit.",
    ),
    "host_cpu_busy_cores": ("cores_busy", "Cores in use."),
    "host_memory_used_bytes": ("memory_used_bytes", "Memory in use."),
    "host_memory_total_bytes": ("memory_total_bytes", "Memory of the machine, or of the cgroup."),
    "host_disk_bytes_per_second": ("disk_bytes_per_s", "Disk traffic."),
    "host_network_bytes_per_second": ("net_bytes_per_s", "Network traffic."),
}
HELP: Final = {
    **{name: text for name, (_, text) in (_OF_A_GPU | _OF_A_HOST).items()},
    "build_info": "The version of gpuwatch.",
    "gpu_info": "The GPU's product name.",
    "gpu_state": "1 for the state that the GPU is in.",
    "gpu_sm_clock_hertz": "The multiprocessors' clock.",
    "gpu_throttled": "1 while heat, a fault or a power limit that can be raised slows the clock.",
    "runs_age_seconds": "Time since the runs were last read. Past 30 s, they have no metrics.",
    "runs_left_out": "Runs with no metrics, because they are unreadable or past the limit.",
    "run_state": "1 for the state that the run is in.",
    "run_start_time_seconds": "When the run began, in Unix time.",
    "run_ranks": "Ranks of the job.",
    "run_ranks_seen": "Ranks whose records reach this exporter.",
    "run_steps_total": "Updates of the weights.",
    "run_samples_total": "Training samples, over all ranks.",
    "run_tokens_total": "Training tokens, over all ranks.",
    "run_scalar": "The last value of one of the job's metrics, such as its loss.",
    "run_heartbeat_age_seconds": "Time since the quietest running rank was heard.",
    "run_samples_per_second": "Recent throughput.",
    "run_tokens_per_second": "Recent throughput.",
    "run_step_median_seconds": "The median step of the last minute.",
    "run_step_p99_seconds": "The 99th percentile of the last minute's steps.",
    "run_phase_ratio": "Share of the recent time spent in the phase, as the mean over ranks.",
    "run_finding": "1 while the finding stands.",
    "run_finding_speedup_ratio": "How much faster training would be without the finding's cause.",
    "run_gpu_info": "1 for each GPU of this machine that the run trains on.",
}
_MOST_PHASES: Final = 45  # This allows the built-in ones, and the 32 spans that one rank may name.
_MOST_SCALARS: Final = 100  # of a run
_LONGEST_LABEL: Final = 128


class MetricSample(NamedTuple):
    name: str
    value: float | None
    labels: dict[str, str]


def families(samples: Iterable[MetricSample]) -> list[Metric]:
    found: dict[str, Metric] = {}
    build = MetricSample("build_info", 1, {"version": gpuwatch.__version__})
    for name, value, labels in (build, *samples):
        if value is None:
            continue
        if name not in found:
            kind = "counter" if name.endswith("_total") else "gauge"
            found[name] = Metric(f"gpuwatch_{name.removesuffix('_total')}", HELP[name], kind)
        cleaned = {key: clean_text(text, _LONGEST_LABEL) for key, text in labels.items()}
        found[name].add_sample(f"gpuwatch_{name}", cleaned, value)
    return list(found.values())


def of_machine(machine: Machine) -> Iterator[MetricSample]:
    for gpu in machine.latest_gpus():
        labels = _gpu_labels(gpu)
        yield MetricSample("gpu_info", 1, labels | {"name": gpu.name or ""})
        for state in get_args(GpuState):
            yield MetricSample("gpu_state", gpu.state == state, labels | {"state": state})
        yield from _readings(gpu, _OF_A_GPU, labels)
        hertz = gpu.sm_clock_mhz and gpu.sm_clock_mhz * 1e6
        yield MetricSample("gpu_sm_clock_hertz", hertz, labels)
        yield MetricSample("gpu_throttled", is_throttled(gpu), labels)
    if machine.host.latest is not None:
        yield from _readings(machine.host.latest, _OF_A_HOST, {})


def _gpu_labels(gpu: GpuSample) -> dict[str, str]:
    return {"gpu": str(gpu.index), "UUID": gpu.uuid or ""}  # dcgm-exporter spells them so.


def of_run(run: Run, verdict: Verdict, machine: Machine) -> Iterator[MetricSample]:
    labels = {"run_id": run.id, "run": run.name}
    for state in get_args(RunState):
        yield MetricSample("run_state", run.state == state, labels | {"state": state})
    yield MetricSample("run_start_time_seconds", run.started_unix_s, labels)
    yield MetricSample("run_ranks", run.world_size, labels)
    yield MetricSample("run_ranks_seen", len(run.ranks), labels)
    yield MetricSample("run_steps_total", run.steps(), labels)
    yield MetricSample("run_samples_total", run.samples(), labels)
    yield MetricSample("run_tokens_total", run.tokens(), labels)
    # Two names may be the same once they are cut, and Prometheus refuses a repeated sample.
    scalars = {m.name[:_LONGEST_LABEL]: m.last for m in foremost(run.metrics())[:_MOST_SCALARS]}
    for name, value in scalars.items():
        yield MetricSample("run_scalar", value, labels | {"name": name})
    running = [process for process in run.ranks if process.state == "running"]
    if not running:
        return
    silent_s = max(process.liveness.silent_s for process in running)
    yield MetricSample("run_heartbeat_age_seconds", silent_s, labels)
    for finding in {finding.kind: finding for finding in reversed(verdict.findings)}.values():
        kind = labels | {"kind": finding.kind}
        yield MetricSample("run_finding", 1, kind)
        estimated = {"estimated": str(finding.estimated).lower()}
        yield MetricSample("run_finding_speedup_ratio", finding.speedup, kind | estimated)
    latest = (series.latest for process in running for series in process.gpus.values())
    used = {gpu.card_uuid or gpu.uuid for gpu in latest if gpu}
    for gpu in machine.latest_gpus():
        if gpu.uuid and gpu.uuid in used:
            yield MetricSample("run_gpu_info", 1, labels | _gpu_labels(gpu))
    # Prometheus takes each sample for the present, and a silent job's pace is of the past.
    if is_heard(run):
        yield from _recent(run, verdict, labels)


def _recent(run: Run, verdict: Verdict, labels: dict[str, str]) -> Iterator[MetricSample]:
    pace = run.pace(run.t_ns)
    median_s, p99_s = run.recent_step_s(run.t_ns - RECENT_NS, run.t_ns) or (None, None)
    yield MetricSample("run_samples_per_second", pace.samples_per_s, labels)
    yield MetricSample("run_tokens_per_second", pace.tokens_per_s, labels)
    yield MetricSample("run_step_median_seconds", median_s, labels)
    yield MetricSample("run_step_p99_seconds", p99_s, labels)
    # Not counters: time can move from one phase to another, and rate() takes a fall for a reset.
    time_s = {p: spent for p, spent in mean_time_s(verdict.windows).items() if p != "startup"}
    total_s = sum(time_s.values())
    for phase, spent_s in islice(phase_times(time_s).items(), _MOST_PHASES if total_s else 0):
        share = spent_s and spent_s / total_s
        yield MetricSample("run_phase_ratio", share, labels | {"phase": phase})


def _readings(
    sample: GpuSample | HostSample, metrics: dict[str, tuple[str, str]], labels: dict[str, str]
) -> Iterator[MetricSample]:
    for name, (field, _) in metrics.items():
        if (value := getattr(sample, field)) is not None:
            yield MetricSample(name, value / 100 if field.endswith("_pct") else value, labels)
