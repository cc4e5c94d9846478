"""The machine and its running jobs at one moment, as `--once` and `--plain` print them."""

from collections.abc import Iterator
from typing import Final

from gpuwatch.records.structs import GpuSample
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.goal import headway
from gpuwatch_tui.model.machine import Machine, first_ecc_count, troubles, with_ecc_since
from gpuwatch_tui.model.run import Pace, Run
from gpuwatch_tui.outputs import all_clear, death, metrics, objects, outlook, phrases
from gpuwatch_tui.outputs.documents import text
from gpuwatch_tui.outputs.documents.blocks import TableBlock
from gpuwatch_tui.outputs.printing import WIDTH, clipped, table, wrapped

_STALE_S: Final = 5.0


def is_heard(run: Run) -> bool:
    return all(p.overdue_s < _STALE_S for p in run.ranks if p.state == "running")


def _pace(run: Run) -> Pace:
    """Returns the pace, or none for a silent job, whose last would pass for its present one."""
    if run.state != "running":
        return run.pace()
    return run.pace(run.t_ns) if is_heard(run) else Pace()


def as_object(machine: Machine, runs: list[tuple[Run, Verdict]]) -> objects.Object:
    return {
        "gpus": [objects.gpu([sample]) for sample in machine.latest_gpus()],
        "gpu_error": machine.no_gpu_reason,
        "host": objects.host(machine.name, machine.host.latest),
        "runs": [
            {
                **objects.run_heading(run),
                "steps": run.steps(),
                "samples_per_s": _pace(run).samples_per_s,
                "inferred": list(run.inferred()),
                "scalars": metrics.as_object(run),
                "findings": [objects.finding(finding) for finding in verdict.findings],
            }
            for run, verdict in runs
        ],
    }


def gpu_table(gpus: list[list[GpuSample]]) -> TableBlock:
    header = ("GPU", "name", "busy", "memory", "power", "temp", "")
    return TableBlock(header, list(map(_gpu_row, gpus)), "><>>>><", elastic=[1, 6])


def _gpu_row(samples: list[GpuSample]) -> tuple[str, ...]:
    figures, last = objects.gpu(samples), samples[-1]
    marks = troubles(with_ecc_since(last, first_ecc_count(samples, last)))
    # A slice's size ends its name, where a terminal would cut it off.
    card, _, size = (last.name or units.DASH).partition(" MIG ")
    return (
        str(last.index),
        f"MIG {size} of {card}" if size else card,
        units.with_unit(figures["utilization_pct"], "%"),
        units.size_of(figures["memory_used_bytes"], figures["memory_total_bytes"]),
        units.with_unit(figures["power_w"], " W"),
        units.with_unit(figures["temperature_c"], "°C"),
        ", ".join([*marks, "shared memory"] if last.memory_shared else marks),
    )


def lines(machine: Machine, runs: list[tuple[Run, Verdict]]) -> Iterator[str]:
    gpus = machine.latest_gpus()
    if gpus:
        yield from text.lines([gpu_table([[gpu] for gpu in gpus])])
    else:
        yield machine.no_gpu_reason or ""
    rows = []
    for gpu in gpus:
        for process in gpu.processes:
            if owner := machine.owners.get(process.pid):
                user, size = clipped(owner.user or units.DASH, 12), units.size(process.memory_bytes)
                rows.append((str(gpu.index), str(process.pid), user, size, owner.command))
    if rows:
        yield ""
        header = ("GPU", "pid", "user", "memory", "command")
        yield from (clipped(line, WIDTH) for line in table([header, *rows], ">><><"))
    if (host := machine.host.latest) is not None:
        yield ""
        yield "   ".join(map(" ".join, phrases.host_figures(host)))
    for run, verdict in runs:
        yield ""
        yield from wrapped("   ".join(_figures(run)))
        yield from wrapped("   ".join(metrics.latest(run)))
        if (ending := death.of(run, verdict)) is not None:
            yield from wrapped(ending.headline, "▲ ")[:3]
            for detail in ending.details:
                yield from wrapped(detail, "  ")
        for finding in death.other_findings(ending, verdict):
            yield from wrapped(phrases.summary(finding, run), "▲ ")
            yield from wrapped(phrases.advice(finding), "  ")
        if not verdict.findings and ending is None:
            clear = all_clear.of(verdict, run)
            yield from wrapped(clear.headline)
            for sentence in clear.grounds:
                yield from wrapped(sentence, "  ")
    if not runs:
        yield ""
        yield f"No job is running. To watch one, add: {phrases.ADD_THE_LINE}"


def _figures(run: Run) -> list[str]:
    state = f"{run.state} {units.elapsed(run.t_ns / 1e9)}"
    figures = [clipped(run.name, 30), state, f"step {run.steps():,}", *phrases.rates(_pace(run))]
    left = outlook.time_left(headway(run)) if is_heard(run) else None
    return [*figures, str(left)] if left else figures


def one_line(machine: Machine, run: Run | None, verdict: Verdict | None) -> str:
    parts = _figures(run) if run is not None else []
    if gpus := machine.latest_gpus():
        loads = (",".join(troubles(g)) or units.with_unit(g.utilization_pct, "%") for g in gpus)
        parts.append("GPU " + " ".join(loads))
    if run is None or verdict is None:
        host = phrases.host_figures(machine.host.latest) if machine.host.latest else []
        return "   ".join([*parts, *map(" ".join, host), "no job"])
    if (ending := death.of(run, verdict)) is not None:
        parts.append(" ".join([f"▲ {ending.headline.rstrip('.')}.", *ending.details[:1]]))
    elif verdict.findings:
        parts.append(f"▲ {phrases.summary(verdict.findings[0], run)}")
    else:
        doing = phrases.activity(run.lead, run.t_ns)
        parts.append(doing or all_clear.of(verdict, run).in_one_line)
    return "   ".join(parts)
