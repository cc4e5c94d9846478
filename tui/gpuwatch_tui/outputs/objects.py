"""The JSON objects. Their keys are a public contract: add, but never rename or remove."""

from typing import Any

from msgspec.structs import asdict, replace

from gpuwatch.records.goals import GRAPH, INSIDE_THE_GRAPH
from gpuwatch.records.structs import GpuSample, HostSample, Stack
from gpuwatch_tui.comparison.resources import job_memory_bytes
from gpuwatch_tui.diagnosis.finding import Finding, host_of
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.account import LineTime, line_times
from gpuwatch_tui.model.exposure import Exposure
from gpuwatch_tui.model.goal import headway
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.series import mean, mean_over_time
from gpuwatch_tui.model.steps import StepTimes
from gpuwatch_tui.model.window import Window, mean_time_s
from gpuwatch_tui.outputs import memory, metrics, modules, outlook, phrases, traces, trials

Object = dict[str, Any]

_ENVIRONMENT = ("command", "directory", "git_commit", "versions", "variables")


def picked(source: object, *names: str) -> Object:
    """Gives the attributes that are keys under their own names. With no source, each is None."""
    return {name: None if source is None else getattr(source, name) for name in names}


def finding(found: Finding) -> Object:
    return {
        **picked(found, "kind", "summary", "advice", "lost_s", "speedup", "estimated"),
        "speedup_ceiling": found.ceiling,
        **picked(found, "phase", "rank"),
        **picked(found.place, "file", "line"),
        **picked(found, "call", "module", "step", "evidence"),
        "stacks": [stack(each) for each in found.stacks],
    }


def line(spent: LineTime) -> Object:
    return picked(spent.place, "file", "line", "function") | picked(spent, "phase", "seconds")


def stack(taken: Stack) -> Object:
    frames = [picked(place, "file", "line", "function") for place in taken.places]
    return {"owner": taken.owner, "frames": frames}


def gpu(samples: list[GpuSample]) -> Object:
    """Gives one reading as it is, or the mean load and top memory and temperature of several."""
    last = samples[-1]
    return {
        **picked(last, "index", "uuid", "name", "state"),
        "utilization_pct": mean_over_time(samples, lambda sample: sample.utilization_pct),
        "memory_used_bytes": _highest([sample.memory_used_bytes for sample in samples]),
        "memory_total_bytes": _highest([sample.memory_total_bytes for sample in samples]),
        "power_w": mean_over_time(samples, lambda sample: sample.power_w),
        "nvlink_bytes_per_s": mean_over_time(samples, outlook.nvlink_bytes_per_s),
        "temperature_c": _highest([sample.temperature_c for sample in samples]),
        "processes": [picked(process, "pid", "memory_bytes") for process in last.processes],
    }


def host(name: str | None, sample: HostSample | None) -> Object:
    return {
        "name": name,
        **picked(sample, "cores", "cores_busy", "memory_used_bytes", "memory_total_bytes"),
        **picked(sample, "disk_bytes_per_s", "net_bytes_per_s"),
    }


def _highest(values: list[Any]) -> Any:
    return max((value for value in values if value is not None), default=None)


def run_heading(run: Run) -> Object:
    return picked(run, "id", "name", "state", "error")


def recorded_gpus(windows: list[Window]) -> list[list[GpuSample]]:
    """Returns each GPU's samples once, though ranks may share one. A run too short to have any
    from training shows those from start-up."""
    found: dict[object, list[GpuSample]] = {}
    for window in windows:
        for index, series in sorted(window.process.gpus.items()):
            samples = window.gpus.get(index) or series.items
            found.setdefault(samples[-1].uuid or index, samples)
    return list(found.values())


def recorded_host(windows: list[Window]) -> HostSample | None:
    """Returns the mean rates and the highest memory of the first host that has readings."""
    samples = next(filter(None, (each.hosts or each.process.host.items for each in windows)), None)
    if samples is None:
        return None
    return replace(
        samples[-1],
        cores_busy=mean_over_time(samples, lambda sample: sample.cores_busy),
        memory_used_bytes=_highest([sample.memory_used_bytes for sample in samples]),
        disk_bytes_per_s=mean_over_time(samples, lambda sample: sample.disk_bytes_per_s),
        net_bytes_per_s=mean_over_time(samples, lambda sample: sample.net_bytes_per_s),
    )


def job_figures(window: Window) -> Object:
    process = window.process
    return {
        "cores_busy": window.job_cores,
        "memory_peak_bytes": _highest(list(map(job_memory_bytes, process.job.items))),
        "gpu_allocated_peak_bytes": _highest([s.peak_bytes for s in process.allocator.items]),
    }


def exposed_s(window: Window) -> float | None:
    exposure = Exposure.of(window)
    return None if exposure is None else exposure.total_s


def phase_times(time_s: dict[str, float]) -> dict[str, float | None]:
    hidden = INSIDE_THE_GRAPH if GRAPH in time_s else ()
    return {phase: None if phase in hidden and not s else s for phase, s in time_s.items()}


def report(run: Run, verdict: Verdict) -> Object:
    times, pace, lead = run.step_times(), run.pace(), run.lead
    time_s, ahead = mean_time_s(verdict.windows), headway(run)
    exposed = [exposed_s(window) for window in verdict.windows]
    stale = {*run.stale, *run.cut_short}
    environment = picked(lead.environment, *_ENVIRONMENT)
    return {
        "run": run_heading(run),
        "wall_s": sum(process.t_ns for process in run.ranks) / len(run.ranks) / 1e9,
        "steps": run.steps(),
        "samples": run.samples(),
        "tokens": run.tokens(),
        "inferred": list(run.inferred()),
        **picked(pace, "samples_per_s", "tokens_per_s"),
        "step_s": picked(times, *StepTimes._fields),
        "sampled": any(process.steps.unread_until_ns for process in run.ranks),
        **picked(ahead, "total_steps", "epoch"),
        "estimated_left_s": ahead.left_s,
        **outlook.as_object(run),
        "time_s": phase_times(time_s),
        "lines": [line(each) for each in line_times(verdict.windows)],
        "exposed_s": mean(exposed),
        "trials": [trial._asdict() for trial in trials.figures(run)],
        "scalars": metrics.as_object(run),
        "restarts": [
            {"steps": restart.steps, "wall_s": restart.t_ns / 1e9, "error": restart.error}
            for restart in run.restarts
        ],
        "ranks": [
            {
                "rank": window.process.rank,
                "host": host_of(window.process),
                "stale": window.process in stale,
                "steps": window.last.steps,
                "time_s": phase_times(window.time_s),
                "exposed_s": rank_exposed_s,
                **job_figures(window),
            }
            for window, rank_exposed_s in zip(verdict.windows, exposed, strict=True)
        ],
        "gpus": [gpu(samples) for samples in recorded_gpus(verdict.windows)],
        "host": host(host_of(lead), recorded_host(verdict.windows)),
        "environment": environment | {"loaders": [asdict(loader) for loader in lead.loaders]},
        "memory": memory.as_object(run),
        "modules": modules.as_objects(run),
        "module_notes": modules.notes(run),
        "profiles": [traces.as_object(profile) for profile in run.profiles()],
        "findings": [finding(found) for found in verdict.findings],
        "notes": phrases.caveats(run),
    }
