"""Waste that only stack samples show: in steps unlike the traced ones, or with no trace at all."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Final

from gpuwatch.records.structs import Site
from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import (
    Finding,
    culprit,
    in_phase,
    is_well_sampled,
    sampled_lines,
    where,
)
from gpuwatch_tui.diagnosis.rule import COMPUTING, Case
from gpuwatch_tui.diagnosis.waste.cause import matters
from gpuwatch_tui.diagnosis.waste.tree import StepTree, seconds_of
from gpuwatch_tui.model.sites import SiteTotal, seconds_in

_LEAST_SHARE_OF_SPIKES: Final = 0.15
_LEAST_UNTRACED: Final = 0.22
_RARE_RATIO: Final = 4  # A line is occasional if it has this many times its time in a usual step.
_TRAINING_CALLS: Final = ("torch.nn.", "torch.autograd.", "torch.optim.", "torch._tensor.")
_TRACED_LIBRARY: Final = re.compile(r"-packages/(?!torch/|numpy/)")


def in_some_steps(case: Case, trees: list[StepTree]) -> Finding | None:
    """Finds lines that have many samples, and that a usual step hardly runs."""
    window = case.window
    if case.exposure is not None or not all(tree.step.is_whole for tree in trees):
        return None  # On a device, `host_code` has the exposed time of such lines.

    def is_occasional(total: SiteTotal) -> bool:
        if total.site.role == "upkeep":
            return False  # It is torch's routine work, even if a framework makes the call.
        if (total.site.call or "").startswith(_TRAINING_CALLS):
            return False  # A second model or loss may well take its turn now and then.
        usual_s = statistics.median_low(_traced_s(tree, total.site) for tree in trees)
        return total.seconds > _RARE_RATIO * usual_s * window.steps

    totals = _costliest_function(filter(is_occasional, window.sites(COMPUTING)))
    if not totals or not is_well_sampled(totals) or (blame := culprit(totals)) is None:
        return None
    # The steps' own times say how much the spikes add, more exactly than samples do.
    usual_s = statistics.median_low(_phase_s(tree, blame.phase) for tree in trees)
    lost_s = window.time_s[blame.phase] - usual_s * window.steps / trees[0].running_share
    lost_s = min(lost_s, 1.3 * seconds_in(totals))
    if not matters(case, lost_s, _LEAST_SHARE_OF_SPIKES):
        return None
    return Finding(
        f"Work that only some steps do takes {case.part(lost_s)} of the time, "
        f"{in_phase(blame.phase)}, at {where(blame.site.place)}",
        f"Run {units.line_of(blame.site.place)} far less often, or outside training.",
        lost_s=lost_s,
        phase=blame.phase,
        blame=blame,
        evidence=[
            case.timed(lost_s, "on lines that most steps do not run"),
            *sampled_lines(totals),
        ],
        estimated=True,
        lines=frozenset((total.site.place.file, total.site.place.line) for total in totals),
    )


def without_a_trace(case: Case) -> Finding | None:
    """Samples alone can only tell work in the model that makes no use of torch."""
    if case.window.last.device_timed:
        return None  # `host_code` has the exposed time of such lines.
    totals = _costliest_function(
        total
        for total in case.window.sites(COMPUTING)
        if total.site.without_torch and (total.site.role == "model" or total.phase == "backward")
    )
    lost_s, blame = seconds_in(totals), culprit(totals)
    if not blame or not is_well_sampled(totals) or not matters(case, lost_s, _LEAST_UNTRACED):
        return None
    return Finding(
        f"Work outside torch takes {case.part(lost_s)} of the time, "
        f"{in_phase(blame.phase)}, at {where(blame.site.place)}",
        f"Take {units.line_of(blame.site.place)} out of the model, or do its work with torch.",
        lost_s=lost_s,
        phase=blame.phase,
        blame=blame,
        evidence=sampled_lines(totals),
        estimated=True,
        lines=frozenset((total.site.place.file, total.site.place.line) for total in totals),
    )


def _costliest_function(totals: Iterable[SiteTotal]) -> list[SiteTotal]:
    functions: defaultdict[object, list[SiteTotal]] = defaultdict(list)
    for total in totals:
        functions[total.phase, total.site.place.file, total.site.place.function].append(total)
    return max(functions.values(), key=seconds_in, default=[])


def _traced_s(tree: StepTree, site: Site) -> float:
    """Returns a site's time in a traced step. A library's hook runs under the line that calls the
    model, so there it is only that library's part of the line."""
    line = site.place.file, site.place.line
    parts = [part for part in tree.parts if (part.place.file, part.place.line) == line]
    if site.inside and _TRACED_LIBRARY.search(file := site.inside[0].place.file):
        parts = [each for part in parts for each in part.subtree if each.place.file == file]
    return seconds_of({each for part in parts for each in part.subtree})


def _phase_s(tree: StepTree, phase: str) -> float:
    own_s = sum(part.own_s for part in tree.parts if part.phase == phase)
    return own_s + sum(part.backward_s for part in tree.parts if phase == "backward")
