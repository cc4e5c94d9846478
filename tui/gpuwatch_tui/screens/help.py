"""The keys, and what each figure means."""

from gpuwatch_tui.outputs.printing import wrapped
from gpuwatch_tui.widgets.text import STRONG, Line

_SECTIONS = {
    "Keys": (
        ("1 to 5", "Overview, GPUs, Ranks, Profile, Events"),
        ("p", "profile the next five steps. On that page: v changes the view, s the order, / "
         "filters, and [ ] choose the capture"),
        ("enter", "the findings in full, with evidence and source; esc goes back"),
        ("tab", "the next job, then the machine alone; shift+tab goes back"),
        ("space", "pause the screen; recording goes on"),
        ("← → h l", "go back and forward in time; home is the start, and end is now"),
        ("+ - a", "zoom in, zoom out, show the whole run"),
        ("↑ ↓ k j", "choose a GPU, or scroll"),
        ("q", "quit; the job does not notice"),
    ),
    "Training": (
        ("step", "one update of the weights; the figure is the median time between two"),
        ("p99", "one step in a hundred takes this long or longer"),
        ("samples/s", "of training batches over the last ten seconds, summed over ranks. A loop "
         "with no DataLoader shows steps/s until it uses gpuwatch.batches() or gpuwatch.step()"),
        ("the chart", "the slowest step in each column, in the colour of its longest phase; "
         "▲ is off the scale"),
        ("data", "time that training waited for a batch; loading that is hidden does not count"),
        ("eval", "running the model without training it"),
        ("other", "the script's own code between the other phases"),
        ("~", "an estimate, from stack samples or a model of the GPU"),
        ("–", "unknown; for a GPU, the GPUs page says why"),
    ),
    "GPUs": (
        ("utilisation", "the share of time in which any kernel ran. It does not say how full the "
         "GPU was: one small kernel, or a wait for other ranks, also reads 100%"),
        ("SM, tensor", "the share of multiprocessors, or tensor cores, at work (Hopper and later)"),
        ("memory", "what processes hold, including torch's cache"),
        ("energy", "since the readings began"),
        ("●", "a process that gpuwatch is watching"),
    ),
}  # fmt: skip


def draw(width: int) -> list[Line]:
    lines: list[Line] = []
    for title, entries in _SECTIONS.items():
        lines += [[], [(title, STRONG)]]
        for term, meaning in entries:
            for number, text in enumerate(wrapped(meaning, width=max(20, width - 15))):
                lines.append([(f"  {'' if number else term:13}", "cyan"), (text, "")])
    return lines
