"""Writes the steps of a run in the Trace Event format, which Perfetto opens."""

import math
from collections.abc import Iterator
from typing import Any, BinaryIO, Final

import msgspec

from gpuwatch.records.phases import PHASES
from gpuwatch.records.structs import Start
from gpuwatch_tui.outputs.exports.reading import Journal, Started, StepRow
from gpuwatch_tui.outputs.exports.tables import readings

Event = dict[str, Any]

# A step records how long each phase took, and not when. The track's name says so.
_TRACKS: Final = ("steps", "phases (each step's totals, end to end)")
_ORDER: Final = {phase: place for place, phase in enumerate(PHASES)}


def write(journals: Started, file: BinaryIO) -> None:
    began_unix_s = min(start.unix_s for start, _ in journals)
    encoder, separator = msgspec.json.Encoder(), b"\n"
    file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
    for number, (start, journal) in enumerate(journals):
        offset_ns = round((start.unix_s - began_unix_s) * 1e9)
        pid = 1 + number * len(_TRACKS)  # Perfetto wants no thread id used twice
        for event in _events(start, journal, pid, offset_ns):
            file.write(separator + encoder.encode(event))
            separator = b",\n"
    file.write(b"\n]}\n")


def _events(start: Start, journal: Journal, pid: int, offset_ns: int) -> Iterator[Event]:
    attempt = f", attempt {start.attempt}" if start.attempt else ""
    name = f"rank {start.rank} on {start.host}{attempt}"
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    for tid, track in enumerate(_TRACKS, pid):
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": track}}

    def span(name: str, tid: int, start_ns: int, length_ns: int) -> Event:
        times = {"ts": (offset_ns + start_ns) / 1e3, "dur": length_ns / 1e3}
        return {"ph": "X", "name": name, "pid": pid, "tid": tid, **times}

    for row in journal.rows():
        at_ns = row.start_ns
        if row.time_ns or row.steps:
            name = row.kind if row.steps < 2 else "merged steps"
            yield span(name, pid, at_ns, sum(row.time_ns.values())) | {"args": _counts(row)}
        for phase in sorted(row.time_ns, key=lambda phase: _ORDER.get(phase, _ORDER["data"])):
            yield span(phase, pid + 1, at_ns, row.time_ns[phase])
            at_ns += row.time_ns[phase]
    for t_ns, _, source, gpu, name, value, _ in readings(journal):
        if math.isfinite(value):
            owner = source if gpu is None else f"{source} {gpu}"
            at = (offset_ns + t_ns) / 1e3
            yield {"ph": "C", "name": owner, "pid": pid, "ts": at, "args": {name: value}}


def _counts(row: StepRow) -> dict[str, int]:
    counts = {"step": row.step, "steps": row.steps, "samples": row.samples, "tokens": row.tokens}
    return {name: count for name, count in counts.items() if row.steps and count is not None}
