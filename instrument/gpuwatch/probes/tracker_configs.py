"""Records the config that a script gives its tracker, whichever call it gives it through."""

from functools import partial
from typing import Any, Final

from gpuwatch.probes import settings_log
from gpuwatch.probes.frameworks.hooks import before
from gpuwatch.probes.guard import guarded
from gpuwatch.probes.imports import when_imported
from gpuwatch.session.session import Session

PROBE: Final = "recording the tracker's config"


def install(session: Session) -> None:
    for module, hook in _HOOKS.items():
        when_imported(module, partial(guarded(PROBE)(hook), session))


def _note(session: Session, config: Any) -> None:
    """Before training, a script may give hundreds one by one. Those go out together."""
    if isinstance(config, dict):
        settings_log.note(session, "config", config, at_once=session.counter.steps > 0)


def _hook_wandb(session: Session, module: Any) -> None:
    def opened(session: Session, run: Any, *_: Any, **__: Any) -> None:
        _note(session, run.config._items)

    def changed(
        session: Session, run: Any, key: Any = None, val: Any = None, data: Any = None
    ) -> None:
        _note(session, {key: val} if isinstance(key, str) else data)

    before(session, PROBE, module.Run, "_on_ready", opened)
    before(session, PROBE, module.Run, "_config_callback", changed)


def _hook_mlflow(session: Session, module: Any) -> None:
    def one(
        session: Session, client: Any, run_id: Any, key: Any, value: Any, *_: Any, **__: Any
    ) -> None:
        _note(session, {key: value})

    def batch(
        session: Session,
        client: Any,
        run_id: Any,
        metrics: Any = (),
        params: Any = (),
        *_: Any,
        **__: Any,
    ) -> None:
        if params and isinstance(params, (list, tuple)):  # Reading an iterator would use it up.
            _note(session, {param.key: param.value for param in params})

    before(session, PROBE, module.MlflowClient, "log_param", one)
    before(session, PROBE, module.MlflowClient, "log_batch", batch)


def _hook_tensorboard(session: Session, module: Any) -> None:
    def added(session: Session, writer: Any, hparam_dict: Any = None, *_: Any, **__: Any) -> None:
        _note(session, hparam_dict)

    before(session, PROBE, module.SummaryWriter, "add_hparams", added)


def _hook_lightning(session: Session, package: Any) -> None:
    def fitting(session: Session, trainer: Any, model: Any = None, *_: Any, **__: Any) -> None:
        _note(session, getattr(model, "__dict__", {}).get("_hparams"))

    before(session, PROBE, package.Trainer, "_run", fitting)


_HOOKS: Final = {
    "wandb.sdk.wandb_run": _hook_wandb,
    "mlflow.tracking.client": _hook_mlflow,
    "torch.utils.tensorboard.writer": _hook_tensorboard,
    "tensorboardX.writer": _hook_tensorboard,
    "lightning.pytorch": _hook_lightning,
    "pytorch_lightning": _hook_lightning,
}
