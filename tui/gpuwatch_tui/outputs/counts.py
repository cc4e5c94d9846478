"""Says how a run's samples and tokens were counted, or why they were not."""

from typing import Final

from gpuwatch.records import counting
from gpuwatch_tui.model.run import Run

_DOUBTS: Final = {
    counting.GRAPH_NODES: "the model is given a graph, whose nodes need not be samples",
    counting.UNCLEAR_SHAPE: "it is unclear which dimension of the model's input is the batch",
    counting.SEVERAL_INPUTS: "a step calls the model several times, maybe on the same batch",
    counting.UNLIKE_THE_LOADER: "some steps use batches of another size than the loader's",
}


def marked(figure: str, unit: str, inferred: tuple[str, ...]) -> str:
    return f"~{figure}" if unit in inferred else figure


def notes(run: Run) -> list[str]:
    """Says why the samples are unknown, or that ranks fetch the same batches."""
    found = run.sharing()
    if found.is_unknown:
        return ["samples are unknown: it is unclear whether the ranks share their batches"]
    doubts = (process.progress.items[-1].counting.doubt for process in run.ranks)
    if why := next((_DOUBTS[doubt] for doubt in doubts if doubt in _DOUBTS), None):
        return [f"samples are unknown: {why}"]
    if found.repeats_work:
        return ["every rank began with the same batches; each rank's samples are counted"]
    if len(found.samples_of) < len(run.ranks):
        return ["some ranks work on the same batches, so those samples are counted once"]
    return []
