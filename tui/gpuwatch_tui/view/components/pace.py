"""The job's headline figures: its step time, its rates and its latest metrics."""

import math
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.verdict import Verdict
from gpuwatch_tui.model.metrics import Metric, foremost
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs import phrases
from gpuwatch_tui.view.components.scene import Scene
from gpuwatch_tui.view.render.text import FAINT, STRONG, TROUBLE, Line, labelled

TERMS: Final = {
    "step": "one update of the weights. The figure is the mean time of one over the last ten "
    "seconds, with pauses such as checkpoints",
    "median, p99": "half of the steps take this long or longer, and one in a hundred does",
    "samples/s": "of training batches over the last ten seconds, summed over ranks. With ~, it is "
    "inferred from what the model is called with. Where it is unknown, steps/s is shown",
    "tokens/s": "the same for tokens, where their number is known",
}
_MOST_METRICS: Final = 8


def speed(scene: Scene, run: Run, verdict: Verdict) -> tuple[list[Line], list[Line]]:
    """Returns the mean step with the rates, and then the spread of the steps."""
    if scene.is_whole_run:
        pace, times = run.pace(), run.step_times()
        step_s: tuple[float, float | None] | None = (times.p50, times.p99) if times else None
    else:
        pace = run.pace(scene.end_ns)
        step_s = run.recent_step_s(verdict.windows[0].start_ns, scene.end_ns)
    mean_s = 1 / pace.steps_per_s if pace.steps_per_s else None
    main = [labelled("step", units.duration(mean_s), STRONG)]
    for rate in phrases.rates(pace):
        value, unit = rate.split()
        main.append([(value, STRONG), (f" {unit}", FAINT)])
    mark = "~" if scene.is_whole_run and run.has_rough_step_times else ""
    named = zip(("median", "p99"), step_s or (None, None), strict=True)
    return main, [labelled(name, mark + units.duration(s)) for name, s in named if s is not None]


def latest_metrics(scene: Scene, run: Run) -> list[Line]:
    shown = (latest(scene, metric) for metric in foremost(run.metrics())[:_MOST_METRICS])
    return [line for line in shown if line]


def latest(scene: Scene, metric: Metric, style: str = "") -> Line:
    if (value := metric.at(scene.end_ns) if scene.paused else metric.last) is None:
        return []
    return labelled(metric.name, units.number(value), style if math.isfinite(value) else TROUBLE)
