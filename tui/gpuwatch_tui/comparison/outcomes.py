"""What each run had learnt by its end, to set beside its speed."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from gpuwatch_tui.model.run import Run

_LOSS: Final = re.compile(r"(^|[^a-z])loss($|[^a-z])", re.IGNORECASE)
_NO_LOSS: Final = re.compile(r"scale|weight", re.IGNORECASE)


class Outcome(NamedTuple):
    name: str
    values: list[float | None]  # Each run has one, which is None if it did not log this.


def final_metrics(run: Run) -> dict[str, float]:
    return {name: each.last for name, each in run.metrics().items() if each.last is not None}


def is_loss(name: str) -> bool:
    return bool(_LOSS.search(name)) and not _NO_LOSS.search(name)


def outcomes(finals: Sequence[Mapping[str, float]]) -> list[Outcome]:
    """Lists the losses first, and those that every run has before the others."""
    names = dict.fromkeys(name for final in finals for name in final)
    found = [Outcome(name, [final.get(name) for final in finals]) for name in names]
    return sorted(found, key=lambda each: (None in each.values, not is_loss(each.name)))


def typical(values: Sequence[float | None]) -> float | None:
    """Returns a side's median. One run that diverged is not hidden behind the others."""
    known = [value for value in values if value is not None]
    broken = [value for value in known if not math.isfinite(value)]
    return broken[0] if broken else statistics.median(known) if known else None


def spread_of(values: Sequence[float | None]) -> list[float | None]:
    """Returns the lowest, the typical and the highest."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return [min(finite, default=None), typical(values), max(finite, default=None)]
