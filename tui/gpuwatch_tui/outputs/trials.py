"""A sweep's or k-fold's trials, for the JSON and the reports."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs.documents.blocks import Block, Heading, Remark, TableBlock

_MOST_ROWS: Final = 30


class TrialFigures(NamedTuple):
    """Its fields are keys of the JSON."""

    steps: int
    wall_s: float | None
    samples_per_s: float | None


def figures(run: Run) -> list[TrialFigures]:
    spans = run.lead.trial_spans()
    if len(spans) == 1:
        return [TrialFigures(run.steps(), spans[0].seconds or None, run.pace().samples_per_s)]
    by_rank = [process.trial_spans() for process in run.ranks]
    # Ranks that share a batch count it once, so their sum is scaled as the run's total is.
    fetched = sum(span.samples for rank in by_rank for span in rank)
    scale = (run.samples() or 0) / fetched if fetched else 0
    found = []
    for at, span in enumerate(spans):
        samples = scale * sum(rank[at].samples for rank in by_rank if at < len(rank))
        rate = samples / span.seconds if samples and span.seconds else None
        found.append(TrialFigures(span.steps, span.seconds or None, rate))
    return found


def section(run: Run, verdict: Verdict) -> Iterator[Block]:
    if len(trials := figures(run)) < 2:
        return
    rows = [
        (
            f"{n:,}",
            f"{trial.steps:,}",
            units.duration(trial.wall_s),
            units.number(trial.samples_per_s),
        )
        for n, trial in enumerate(trials[:_MOST_ROWS], 1)
    ]
    yield Heading("Trials")
    yield TableBlock(("Trial", "steps", "time", "samples/s"), rows, "<>>>")
    more = " The JSON has the rest." if len(trials) > _MOST_ROWS else ""
    trained = f"The job trained {len(trials):,} models."
    yield Remark(f"{trained} Set-up between them counts as start-up.{more}")
