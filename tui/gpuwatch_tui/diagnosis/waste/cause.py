"""What a search for waste finds, and what all the searches share."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from gpuwatch_tui.diagnosis.limits import THRESHOLD
from gpuwatch_tui.diagnosis.rule import COMPUTING, Case
from gpuwatch_tui.diagnosis.waste.tree import StepPart, StepTree, seconds_of, to_blame

_SHORTEST_S: Final = 0.0005  # In a step, less than this is the small change of any loop.

# What sound work costs on one CPU core, roughly.
OPERATOR_S: Final = 5e-6  # to call and record one, and as much again in the backward pass
ELEMENT_S: Final = 0.5e-9  # to write one element of a result
BACKWARD_WORK: Final = 2  # A backward pass does about twice the work of the forward pass.


@dataclass(frozen=True)
class Waste:
    """One cause. Its texts have `{share}`, `{where}` and `{line}` still to be filled in."""

    summary: str
    advice: str
    parts: list[StepPart]
    left_s: float | None  # what a fixed version would still cost in a step, where that is known
    least_share: float  # of the time; sound jobs can spend up to this much so
    evidence: list[str] = field(default_factory=list)
    blamed: StepPart | None = None
    extra_s: float = 0.0  # its time outside those parts
    is_on_the_host: bool = True  # On a GPU, it then costs only while the GPU waits.

    @property
    def seconds(self) -> float:
        return seconds_of(self.parts) + self.extra_s

    @property
    def saved_s(self) -> float:
        return max(0.0, self.seconds - (self.left_s or 0.0))

    @property
    def blame(self) -> StepPart:
        return self.blamed or to_blame(self.parts)


def matters(case: Case, lost_s: float, least_share: float) -> bool:
    is_large = case.matters(lost_s * THRESHOLD / least_share)
    return is_large and lost_s >= _SHORTEST_S * case.window.steps


def lines_in_step(tree: StepTree) -> list[StepPart]:
    return [p for p in tree.parts if p.node.kind == "line" and p.phase in COMPUTING]


def grouped(parts: list[StepPart], key: Callable[[StepPart], object]) -> list[list[StepPart]]:
    groups: defaultdict[object, list[StepPart]] = defaultdict(list)
    for part in parts:
        groups[key(part)].append(part)
    return list(groups.values())


def unnamed(parts: list[StepPart], how: str, least_share: float) -> Waste:
    return Waste(
        "{share} of the time is at {where}, " + how,
        "Look for a cheaper way to get the result of {line}, or cache it if it does not change.",
        parts,
        left_s=None,
        least_share=least_share,
    )
