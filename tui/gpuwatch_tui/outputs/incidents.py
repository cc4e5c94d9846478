"""Words the things that a job has gone on from, for the Events page and the reports."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from gpuwatch.records.incidents import Incident
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.process import Process
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs.documents.blocks import Block, Facts, Heading

_MOST_LISTED: Final = 4


def of(process: Process) -> list[Incident]:
    """Leaves out the refusal that it died of."""
    incidents = list(process.troubles.incidents)
    if process.end is not None and process.end.out_of_memory is not None:
        fatal = (process.ending().steps + 1, "refused memory")
        return [each for each in incidents if (each.step, each.kind) != fatal]
    return incidents


def detail(incident: Incident) -> str:
    match incident.kind:
        case "refused memory":
            return f"{units.size(incident.value)} was asked for, and the job went on"
        case "loss spike":
            return f"{units.number(incident.value)}, against {units.number(incident.usual)} before"
        case "skipped update":
            return f"the loss scale fell to {units.number(incident.value)}"
    return "later steps were finite again"


def section(run: Run, verdict: Verdict) -> Iterator[Block]:
    by_kind: defaultdict[str, dict[int, Incident]] = defaultdict(dict)
    for process in run.ranks:
        for incident in of(process):
            by_kind[incident.kind].setdefault(incident.step, incident)
    facts = []
    for kind, by_step in by_kind.items():
        steps = sorted(by_step)
        listed = ", ".join(f"{step:,}" for step in steps[-_MOST_LISTED:])
        earlier = (
            f"{len(steps) - _MOST_LISTED:,} earlier, and " if len(steps) > _MOST_LISTED else ""
        )
        at = f"{earlier}at step{'s' if len(steps) > 1 else ''} {listed}"
        facts.append((kind, f"{at}: {detail(by_step[steps[-1]])}"))
    if facts:
        yield Heading("Events")
        yield Facts(facts)
