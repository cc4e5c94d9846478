"""Lightning: its validation and checkpoints whole, its metrics, and how far it means to go."""

import math
import sys
from typing import Any, Final

from gpuwatch.probes import explicit, guard
from gpuwatch.probes.frameworks import hooks, name_of
from gpuwatch.probes.guard import Arguments, Options, timed
from gpuwatch.probes.torch import checkpoints
from gpuwatch.session.session import Session
from gpuwatch.timeline.scalars import Source
from gpuwatch.trackers import scalars

PROBE: Final = name_of(__name__)
_LOGGED: Final = Source("Lightning")


class _Gathering:
    has_loggers: bool | None = None  # It is set while a batch's or an epoch's metrics are gathered.


def install(session: Session, package: Any) -> None:
    def module(name: str) -> Any:
        return sys.modules[f"{package.__name__}.loops.{name}"]

    hooks.as_pause(session, PROBE, module("evaluation_loop")._EvaluationLoop, "run", "eval")
    trainer = package.Trainer
    trainer.save_checkpoint = checkpoints.noting(
        session, trainer.save_checkpoint, _path_of_checkpoint
    )
    hooks.as_pause(session, PROBE, trainer, "save_checkpoint", "checkpoint")
    epoch_loop = module("training_epoch_loop")._TrainingEpochLoop
    hooks.before(session, PROBE, epoch_loop, "on_advance_end", _batch_ended)
    _watch_metrics(session, f"{package.__name__}.trainer.connectors.logger_connector")


def _watch_metrics(session: Session, package: str) -> None:
    """What `self.log` gets is read as the loggers get it, or as it is gathered if none does."""
    module: Any = sys.modules[f"{package}.logger_connector"]
    connector, results = module._LoggerConnector, sys.modules[f"{package}.result"]._ResultCollection
    module.convert_tensors_to_scalars = timed(
        session, PROBE, module.convert_tensors_to_scalars, guard.first_argument, _converted
    )
    connector.log_metrics = timed(session, PROBE, connector.log_metrics, _logger_step, _logged)
    for method in ("on_batch_end", "on_epoch_end"):
        hooks.before(session, PROBE, connector, method, _gathering)
    results.metrics = timed(session, PROBE, results.metrics, guard.first_argument, _gathered)


def _logger_step(session: Session, arguments: Arguments, options: Options) -> tuple[Any]:
    def step_of(connector: Any, metrics: Any, step: Any = None) -> Any:
        if step is None and "step" not in metrics:
            return connector.trainer.fit_loop.epoch_loop._batches_that_stepped
        return step

    return (step_of(*arguments, **options),)


def _converted(session: Session, _: Any, numbers: Any, raised: BaseException | None) -> None:
    if isinstance(numbers, dict):
        scalars.begin_relay(session, numbers)  # Lightning goes on to add the epoch to this dict.


def _logged(session: Session, step: tuple[Any], *_: Any) -> None:
    scalars.record(session, _LOGGED, scalars.end_relay(session).items(), *step)


def _gathering(session: Session, connector: Any) -> None:
    if not connector.trainer.sanity_checking:
        session.state(_Gathering).has_loggers = bool(connector.trainer.loggers)


def _gathered(session: Session, _: Any, metrics: Any, raised: BaseException | None) -> None:
    gathering = session.state(_Gathering)
    has_loggers, gathering.has_loggers = gathering.has_loggers, None
    if has_loggers is None or raised is not None:
        return
    for_loggers, for_bar = metrics["log"], metrics["pbar"]  # The bar's have been read already.
    if has_loggers:
        unlogged = {name: value for name, value in for_bar.items() if name not in for_loggers}
    else:
        unlogged = for_loggers | for_bar
    explicit.log(session, unlogged, _LOGGED)


def _path_of_checkpoint(arguments: Arguments, options: Options) -> Any:
    """Lightning saves to memory first, so torch's own functions never see the path."""
    return options.get("filepath") or arguments[1]


def _batch_ended(session: Session, loop: Any, *_: Any, **__: Any) -> None:
    """Not from `estimated_stepping_batches`, which may load the data, and counts no optimizers."""
    trainer = loop.trainer
    if loop._should_accumulate() or session.counter.steps == 0:
        return
    epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else math.inf
    batches, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    left = math.inf
    if math.isfinite(batches):
        in_this_epoch = math.ceil((batches - loop.batch_progress.current.ready) / accumulated)
        left = in_this_epoch + (epochs - trainer.current_epoch - 1) * math.ceil(
            batches / accumulated
        )
    # Lightning counts a step for each optimizer.
    optimizers = max(1, len(trainer.optimizers))
    done = trainer.global_step // optimizers
    if trainer.max_steps > 0:
        left = min(left, math.ceil(trainer.max_steps / optimizers) - done)
    hooks.set_goal(session, done + left, done, trainer.current_epoch + 1, epochs)
