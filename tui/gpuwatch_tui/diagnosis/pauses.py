"""How often a pause comes, and what having it less often would buy."""

from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.fix import Fix
from gpuwatch_tui.diagnosis.limits import THRESHOLD
from gpuwatch_tui.diagnosis.rule import Case
from gpuwatch_tui.model.events import Repeats

_FACTORS: Final = (2, 3, 4, 5, 10)


def repeats_of(case: Case, phase: str) -> Repeats:
    window = case.window
    return window.process.steps.events.repeats(phase, window.first.t_ns, window.end_ns)


def follows_training(case: Case, repeats: Repeats) -> bool:
    """Whether the pause came only after a finished job's last step, where it held nothing up."""
    window = case.window
    return window.process.is_over and not repeats.times and not window.is_sampled


def less_often(case: Case, verb: str, repeats: Repeats, lost_s: float) -> Fix | None:
    """Names the smallest factor that makes the pause no finding, as far as the run allows one."""
    if repeats.every_steps is None:
        return None
    training_s = case.window.seconds - lost_s
    factors = [factor for factor in _FACTORS if factor <= max(2, repeats.times)]
    enough = (f for f in factors if lost_s / f < THRESHOLD * training_s)
    factor, every = next(enough, factors[-1]), max(1, round(repeats.every_steps))
    now = "every step" if every == 1 else f"every {every:,}"
    advice = f"{verb} every {factor * every:,} steps, not {now}."
    return Fix(advice, lost_s * (1 - 1 / factor), is_forecast=True)


def frequency(repeats: Repeats) -> list[str]:
    """Words how often a pause comes and how long it lasts as evidence."""
    if repeats.every_steps is None:
        return []
    every = units.count(max(1, round(repeats.every_steps)), "step")
    about = "" if repeats.is_exact and repeats.every_steps.is_integer() else "about "
    each = units.duration(repeats.seconds / repeats.times)
    times = f"{'' if repeats.is_exact else 'about '}{units.count(repeats.times, 'time')}"
    return [f"It happened {times}, {about}every {every}, and took {each} each time."]
