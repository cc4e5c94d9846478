"""Wording that the screen and the printed outputs share."""

from collections.abc import Iterator

from gpuwatch.records.goals import GRAPH, IDLE
from gpuwatch.records.phases import DECLARED, PHASES
from gpuwatch.records.profiles import Capture
from gpuwatch.records.structs import GpuSample, HostSample, Stack
from gpuwatch_tui import units
from gpuwatch_tui.comparison.resources import job_memory_bytes
from gpuwatch_tui.diagnosis.finding import Finding, host_of
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.machine import first_ecc_count
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.run import Pace, Run
from gpuwatch_tui.outputs import counts
from gpuwatch_tui.outputs.printing import clipped

ADD_THE_LINE = "import gpuwatch; gpuwatch.watch()"
_MOST_LISTED = 3
_CAPTURED = ("summarising", "done")
_ACTIVITIES = {phase.name: phase.doing for phase in DECLARED if phase.doing} | {IDLE: "idle"}
_CLEARLY_HIGHER = 1.1


def summary(finding: Finding, run: Run) -> str:
    if run.world_size == 1 or finding.rank is None or finding.names_rank:
        return finding.summary
    return f"Rank {finding.rank}: {finding.summary}"


def advice(finding: Finding) -> str:
    if finding.speedup is None:
        return finding.advice
    gain = f"{_how_sure(finding)} {units.speedup(finding.speedup)} faster"
    if finding.ceiling is not None and finding.ceiling > _CLEARLY_HIGHER * finding.speedup:
        gain += f" ({units.speedup(finding.ceiling)} if this cost were gone entirely)"
    return f"{finding.advice} {gain}."


def _how_sure(finding: Finding) -> str:
    """Says whether the gain is a floor, a forecast or a ceiling, and whether it was estimated."""
    if finding.at_least:
        return "Probably at least" if finding.estimated else "At least"
    if finding.is_forecast:
        return "About"
    return "Up to about" if finding.estimated else "Up to"


def activity(process: Process, t_ns: int) -> str | None:
    """Says what a running job is doing, where that is not training."""
    now = process.progress.at(t_ns)
    if now is None:
        return None
    is_long_rollout = now.activity == "rollout" and now.activity_ns > 1e9
    if now.activity in (*PHASES, GRAPH) and not (now.activity in _ACTIVITIES or is_long_rollout):
        return None
    doing = _ACTIVITIES.get(now.activity, f"in {now.activity}")
    return f"{doing} for {units.elapsed(now.activity_ns / 1e9)}" if now.activity_ns > 1e9 else doing


def cannot_profile(run: Run, verdict: Verdict, reachable: list[int]) -> str | None:
    if run.state != "running":
        return f"{run.name} is {run.state}, and only a running job can be profiled"
    if not reachable:
        return f"{run.name} has no socket on this machine: run this where the job runs"
    if stuck := verdict.standstill:
        return f"{run.name} is stuck, so there are no steps to profile. {summary(stuck, run)}"
    return None


def capture_state(capture: Capture | None, process: Process) -> str:
    if capture is not None and capture.state == "capturing":
        return f"profiling {units.count(capture.steps, 'step')}"
    if capture is not None and capture.state == "summarising":
        return "summarising the trace"
    now = process.progress.latest
    doing = "starting" if now and not now.steps else _ACTIVITIES.get(now.activity if now else "")
    return "waiting for a step to end" + (f": the job is {doing}" if doing else "")


def rates(pace: Pace) -> list[str]:
    named = ((pace.samples_per_s, "samples"), (pace.tokens_per_s, "tokens"))
    known = [
        counts.marked(f"{units.number(rate)} {unit}/s", unit, pace.inferred)
        for rate, unit in named
        if rate is not None
    ]
    return known or [f"{units.number(pace.steps_per_s)} steps/s"]


def host_figures(host: HostSample) -> list[tuple[str, str]]:
    decimals = 1 if host.cores < 10 else 0
    busy = units.DASH if host.cores_busy is None else f"{host.cores_busy:.{decimals}f}"
    return [
        ("CPU", f"{busy}/{host.cores:g} cores" + (" (limit)" if host.cpu_limited else "")),
        ("RAM", _memory(host) + (" (limit)" if host.memory_limited else "")),
        ("disk", units.byte_rate(host.disk_bytes_per_s)),
        ("net", units.byte_rate(host.net_bytes_per_s)),
    ]


def _memory(sample: HostSample | GpuSample) -> str:
    return units.size_of(sample.memory_used_bytes, sample.memory_total_bytes)


def last_memory(process: Process) -> str | None:
    parts = []
    if (job := process.job.latest) and job.memory_bytes is not None:
        parts.append(f"job {units.size(job_memory_bytes(job))}")
    if host := process.host.latest:
        parts.append(f"host {_memory(host)}")
    for index, series in process.gpus.items():
        if gpu := series.latest:
            parts.append(f"GPU {index} {_memory(gpu)}")
    return f"Last memory readings: {', '.join(parts)}" if parts else None


def _by_host(processes: list[Process]) -> Iterator[tuple[str, list[Process]]]:
    """Groups ranks by host and names each group, or names them as one if the hosts are many."""
    hosts: dict[str, list[Process]] = {}
    for process in processes:
        hosts.setdefault(host_of(process) or "", []).append(process)
    if len(hosts) > _MOST_LISTED:
        yield f"{len(processes):,} ranks on {len(hosts):,} nodes", processes
        return
    for host, found in hosts.items():
        first, last = found[0].rank, found[-1].rank
        ranks = f"ranks {first}–{last}" if last - first + 1 == len(found) else f"{len(found)} ranks"
        yield f"{f'rank {first}' if first == last else ranks} on {host}", found


def _silences(run: Run) -> Iterator[str]:
    for who, found in _by_host(run.stale):
        silent_s = min(process.liveness.silent_s for process in found)
        yield f"{who}: stale, last heard {units.elapsed(silent_s)} ago"
    for who, found in _by_host(run.cut_short):
        step = min(process.ending().steps for process in found)
        yield f"{who}: seen only up to step {step:,}, so totals may be too low"


def _restarts(run: Run) -> Iterator[str]:
    if run.awaits_restart:
        yield "its launcher may restart it"
    restarts = run.restarts
    if len(restarts) > _MOST_LISTED:
        yield f"restarted {len(restarts):,} times; the last {_MOST_LISTED} follow"
    for restart in restarts[: -_MOST_LISTED - 1 : -1]:
        why = (restart.error or "every rank seen here had finished").splitlines()[0][:200]
        yield f"restarted after step {restart.steps:,}. {why[0].upper()}{why[1:]}"
    if run.attempt:
        earlier = [ending for ending in run.endings if ending.attempt < run.attempt]
        sizes = {ending.attempt: ending.world_size for ending in earlier}
        if len(sizes) < run.attempt or len(earlier) < sum(sizes.values()):
            yield "some earlier attempts were not recorded here, so totals may be too low"


def _old_ecc_errors(run: Run) -> Iterator[str]:
    cards: dict[object, str] = {}
    for process in run.ranks:
        for series in process.gpus.values():
            if (gpu := series.latest) and (count := first_ecc_count(series.items, gpu)):
                host = f" on {process.start.host}" if process.start and run.world_size > 1 else ""
                errors = units.count(count, "uncorrected memory error")
                cards[host, gpu.index] = f"GPU {gpu.index}{host} had {errors} before this run"
    if len(cards) > _MOST_LISTED:
        yield f"{len(cards):,} GPUs had uncorrected memory errors before this run"
    else:
        yield from cards.values()


def tracer_warning(run: Run) -> str | None:
    """Returns the first warning in a rank's last whole capture. Ranks mostly say the same."""
    for process in run.ranks:
        ended = (c for c in reversed(process.captures.values()) if c.state in _CAPTURED)
        if (capture := next(ended, None)) and capture.warning:
            return capture.warning
    return None


def caveats(run: Run, partial: str | None = None) -> list[str]:
    """Lists what a reader must know before trusting the figures. `partial` names those that suffer
    where a long journal is sampled, if they are not the report's."""
    notes = [*_silences(run), *_restarts(run), *_old_ecc_errors(run), *counts.notes(run)]
    notes += [f"{part} is off ({why})" for p in run.ranks for part, why in p.off.items()]
    if len(run.ranks) < run.world_size:
        notes.append(f"only {len(run.ranks)} of {run.world_size} ranks are seen here")
    for process in run.ranks:
        lacks_code = process.end and process.end.exit_code_follows and process.is_over
        if lacks_code and process.liveness.exit_code is None:
            notes.append("the exit code is unknown, so it may have failed")
        for capture in list(process.captures.values())[-1:]:
            if capture.ticket < 0 and capture.state == "failed":
                notes.append(f"no profile was taken: {capture.reason}")
            elif capture.state == "summarising" and process.state != "running":
                notes.append("the summary of the last profile is not ready")
    if warning := tracer_warning(run):
        notes.append(warning)
    if GRAPH in (now := run.lead.progress.items[-1]).time_ns:
        parts = "forward and backward" if now.device_timed else "data, forward and backward"
        notes.append(f"each step runs as one graph, so {parts} cannot be timed apart")
    if run.loaded == 1 and run.has_unread_parts:
        partial = partial or (
            "percentiles, peaks, lines and events" if run.is_sampled else "other ranks' events"
        )
        notes.append(f"a long run: totals are exact, but {partial} are from a sample")
    if run.lead.steps.has_groups and not run.is_sampled:
        notes.append("some steps were recorded in groups, so percentiles are estimates")
    if run.damaged_frames:
        notes.append(f"{units.count(run.damaged_frames, 'damaged part')} of the recording skipped")
    elif any(process.missed_ticks for process in run.ranks):
        notes.append("some history is missing; totals are still exact")
    return [note[0].upper() + note[1:] for note in dict.fromkeys(notes)]


def stack_lines(stack: Stack, most: int | None = None, width: int | None = None) -> list[str]:
    """Lists frames, innermost last, with the user's own marked. A long stack keeps its end."""
    title = stack.owner
    if stack.in_worker and stack.fetching_ns is None:
        title += ": waiting for work"
    elif stack.fetching_ns is not None:
        title += f": loading for {units.duration(stack.fetching_ns / 1e9)}"
    lines = [title]
    shown = stack.places if most is None else stack.places[-most:]
    if len(shown) < len(stack.places):
        lines.append(f"    … {len(stack.places) - len(shown)} outer frames")
    for place in shown:
        file = place.file.rpartition("-packages/")[2]
        frame = f"{file}:{place.line} in {place.function}"
        if width is not None:  # The end of a frame says most, so its start is cut.
            frame = clipped(frame[::-1], width - 4)[::-1]
        lines.append(f"  {' ' if place.library else '›'} {frame}")
    return lines
