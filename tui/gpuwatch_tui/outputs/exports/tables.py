"""The two tables of an export. Their columns are a public contract: add, but never rename."""

from collections.abc import Iterable, Iterator
from typing import Final, Literal, NamedTuple

from gpuwatch.records import structs
from gpuwatch.records.metrics import NS_IN_MS, Metrics
from gpuwatch.records.phases import PHASES
from gpuwatch_tui.outputs.exports.reading import Journal, Started

Cell = int | float | str | bool | None
Kind = Literal["int64", "float64", "string", "bool"]

_PROCESS: Final[dict[str, Kind]] = {"rank": "int64", "attempt": "int64"}
_RELEASED_PHASES: Final = (
    *("data", "forward", "backward", "optimizer", "communication", "eval", "checkpoint"),
    *("compile", "gc", "profiling", "other"),
)
_LATER_PHASES: Final = ("transfer", "rollout")  # They stand in the order of their release.
_HOST: Final = ("cores", "cores_busy", "memory_used_bytes", "memory_total_bytes")
_GPU: Final = (
    *("utilization_pct", "memory_used_bytes", "memory_total_bytes", "power_w", "energy_j"),
    *("temperature_c", "sm_clock_mhz", "sm_active_pct", "tensor_active_pct", "dram_active_pct"),
)
_READINGS: Final[dict[type, tuple[str, tuple[str, ...]]]] = {
    structs.HostSample: ("host", (*_HOST, "disk_bytes_per_s", "net_bytes_per_s")),
    structs.JobSample: (
        "process",
        ("cores_busy", "memory_bytes", "workers", "workers_memory_bytes", "disk_bytes_per_s"),
    ),
    structs.GpuSample: ("gpu", _GPU),
    structs.AllocatorSample: ("allocator", ("allocated_bytes", "reserved_bytes", "peak_bytes")),
}


class ExportTable(NamedTuple):
    columns: dict[str, Kind]
    rows: Iterable[tuple[Cell, ...]]


class Reading(NamedTuple):
    t_ns: int
    step: int | None
    source: str
    gpu: int | None
    name: str
    value: float
    logged_step: int | None = None


def steps(journals: Started) -> ExportTable:
    # No column that a script reads may go or move. So a later phase comes last, and still has a
    # span's column too, since scripts may have named their own spans so.
    released = ("startup", *_RELEASED_PHASES)
    spans = [name for _, journal in journals for name in journal.phases if name not in released]
    times = {f"{phase}_s": phase for phase in _RELEASED_PHASES}
    # The prefix keeps a span's name from clashing with a column's, or starting a formula.
    times |= {f"span_{name}_s": name for name in spans}
    times |= {f"{phase}_s": phase for phase in (*_LATER_PHASES, *PHASES) if phase not in released}
    columns: dict[str, Kind] = _PROCESS | {"step": "int64", "steps": "int64", "profiled": "bool"}
    columns |= {"start_s": "float64", "start_unix_s": "float64", "duration_s": "float64"}
    columns |= {"samples": "int64", "tokens": "int64"}

    def rows() -> Iterator[tuple[Cell, ...]]:
        for start, journal in journals:
            for row in (each for each in journal.rows() if each.steps):
                duration_ns = sum(row.time_ns.values())  # 0 if nothing showed where it began
                spent_s = [row.time_ns.get(name, 0) / 1e9 for name in times.values()]
                yield (
                    start.rank,
                    start.attempt,
                    row.step,
                    row.steps,
                    row.kind == "profiled step",
                    row.start_ns / 1e9,
                    start.unix_s + row.start_ns / 1e9,
                    duration_ns / 1e9 if duration_ns else None,
                    row.samples,
                    row.tokens,
                    *(spent_s if duration_ns else [None] * len(times)),
                )

    return ExportTable(columns | dict.fromkeys(times, "float64"), rows())


def samples(journals: Started) -> ExportTable:
    columns: dict[str, Kind] = _PROCESS | {"host": "string", "elapsed_s": "float64"}
    columns |= {"unix_s": "float64", "step": "int64", "source": "string", "gpu": "int64"}
    columns |= {"name": "string", "value": "float64", "logged_step": "int64"}
    rows = (
        (start.rank, start.attempt, start.host, t_ns / 1e9, start.unix_s + t_ns / 1e9, *rest)
        for start, journal in journals
        for t_ns, *rest in readings(journal)
    )
    return ExportTable(columns, rows)


def readings(journal: Journal) -> Iterator[Reading]:
    """Yields the metrics' points, and the readings whose values are known."""
    for record in journal.records():
        if type(record) is Metrics:  # A recap only repeats them.
            yield from _points(record, journal)
        elif isinstance(record, structs.Scalars):
            for name, logged in record.values.items():
                yield Reading(record.t_ns, record.step, "log", None, name, logged)
        elif found := _READINGS.get(type(record)):
            source, names = found
            t_ns, gpu = getattr(record, "t_ns", 0), getattr(record, "index", None)
            for name in names:
                if (value := getattr(record, name)) is not None:
                    estimated = name == "energy_j" and getattr(record, "energy_estimated", False)
                    label = f"estimated_{name}" if estimated else name
                    yield Reading(t_ns, None, source, gpu, label, float(value))


def _points(record: Metrics, journal: Journal) -> Iterator[Reading]:
    for points in record.series:
        if points.is_observed and points.name in journal.logged:
            continue
        source = "observed" if points.is_observed else "log"
        for step, t_ms, value, logged_step in record.each_of(points):
            yield Reading(t_ms * NS_IN_MS, step, source, None, points.name, value, logged_step)
