"""The trackers in whose runs a script gets our figures. Each loads after its library."""

import importlib
from functools import partial
from typing import Any

from gpuwatch.probes.guard import guarded
from gpuwatch.probes.imports import when_imported
from gpuwatch.session.session import Session

# Each title leads to the library's module, and to ours, which has `install(session, module)`.
TRACKERS = {
    "W&B": ("wandb.sdk.wandb_run", "gpuwatch.trackers.wandb.hooks"),
    "MLflow": ("mlflow.tracking._tracking_service.client", "gpuwatch.trackers.mlflow"),
    "TensorBoard": ("torch.utils.tensorboard.writer", "gpuwatch.trackers.tensorboard"),
    "tensorboardX": ("tensorboardX.writer", "gpuwatch.trackers.tensorboard"),
}


def install(session: Session) -> None:
    for title, (theirs, ours) in TRACKERS.items():
        when_imported(theirs, partial(guarded(f"the {title} probe")(_load), session, ours))


def _load(session: Session, ours: str, module: Any) -> None:
    importlib.import_module(ours).install(session, module)
