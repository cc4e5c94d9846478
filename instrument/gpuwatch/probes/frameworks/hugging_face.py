"""Hugging Face's Trainer: its evaluation and saving whole, its logs, and how far it means to go.

In a job that only infers, a call of `generate` is one batch.
"""

import math
from typing import Any, Final, NamedTuple

from gpuwatch.probes.frameworks import hooks, name_of
from gpuwatch.probes.guard import Arguments, Options, timed
from gpuwatch.probes.torch import inputs
from gpuwatch.session.session import Session
from gpuwatch.timeline.scalars import Source
from gpuwatch.trackers import scalars

PROBE: Final = name_of(__name__)


class _Generating(NamedTuple):
    counts_prompts: bool


def install(session: Session, module: Any) -> None:
    for method, phase in (
        ("evaluate", "eval"),
        ("predict", "eval"),
        ("_save_checkpoint", "checkpoint"),
        ("save_model", "checkpoint"),
    ):
        hooks.as_pause(session, PROBE, module.Trainer, method, phase)
    hooks.before(session, PROBE, module.CallbackHandler, "on_step_end", _step_ended)
    handler = module.CallbackHandler
    handler.on_log = scalars.relaying(session, PROBE, handler.on_log, _logged)


def install_generation(session: Session, module: Any) -> None:
    mixin = module.GenerationMixin
    mixin.generate = timed(session, PROBE, mixin.generate, _generating_began, _generating_ended)


def _generating_began(
    session: Session, arguments: Arguments, options: Options
) -> _Generating | None:
    detector = session.detector
    if not detector.sees_calls():
        return None
    detector.inferred.came_round()
    detector.inferred.open_calls += 1
    return _Generating(bool(inputs.generating_began(session, arguments[1:], options)))


def _generating_ended(session: Session, generating: _Generating, *_: Any) -> None:
    session.detector.inferred.open_calls -= 1
    if generating.counts_prompts:
        inputs.call_ended(session)


def _step_ended(session: Session, handler: Any, args: Any, state: Any, *_: Any, **__: Any) -> None:
    epoch = math.ceil(state.epoch) if state.epoch else None
    hooks.set_goal(session, state.max_steps, state.global_step, epoch, state.num_train_epochs)


def _logged(
    session: Session, handler: Any, args: Any, state: Any, control: Any, logs: Any, **_: Any
) -> Any:
    scalars.record(session, Source("Trainer"), logs.items(), state.global_step)
    return logs
