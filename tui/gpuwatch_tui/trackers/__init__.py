"""Sends recordings to experiment trackers, from a process that only does that."""

# Each names a subclass of `tracker.Tracker`, which is imported when it is needed.
TRACKERS = {
    "wandb": "gpuwatch_tui.trackers.wandb.tracker:WandbTracker",
    "mlflow": "gpuwatch_tui.trackers.mlflow:MlflowTracker",
    "tensorboard": "gpuwatch_tui.trackers.tensorboard:TensorBoardTracker",
}
DEFAULT_TRACKER = "wandb"
