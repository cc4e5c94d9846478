"""Opens an MLflow run of ours, and delivers a recording to it."""

import json
import os
import time
from pathlib import Path
from typing import Any, Final

from gpuwatch.records.figures import PREFIX, Figures
from gpuwatch.records.variables import text as variable
from gpuwatch.trackers.mlflow import entities_of
from gpuwatch.trackers.script_run import ALERT
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.trackers.contents import STATE, Tables
from gpuwatch_tui.trackers.rows import ROW_NUMBER, LoggedPoint
from gpuwatch_tui.trackers.status import State
from gpuwatch_tui.trackers.tracker import OpenedRun, Tracker, import_extra

_DEFAULT_EXPERIMENT: Final = "gpuwatch"
_RECORDING: Final = f"{PREFIX}run"  # the tag by which a later upload finds the run
_BATCH: Final = 900
_SEND_PERIOD_S: Final = 1.0
_STATUSES: Final = {"finished": "FINISHED", "failed": "FAILED", "killed": "KILLED"}
# Left alone, MLflow retries a dead server for minutes, and reports each call to its makers.
_DEFAULTS: Final = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


class MlflowTracker(Tracker):
    title = "MLflow"
    offline_advice = "To see it, run mlflow server --backend-store-uri"
    takes_points = True

    def open(self, run: Run) -> OpenedRun:
        os.environ.update({k: v for k, v in _DEFAULTS.items() if k not in os.environ})
        os.environ.pop("MLFLOW_ACTIVE_MODEL_ID", None)  # In a job's shell, that is the script's.
        mlflow = import_extra("mlflow")
        self._client, address = mlflow.MlflowClient(), str(mlflow.get_tracking_uri())
        self._unsent: list[Any] = []
        self._sent_at, self._state = time.monotonic(), run.state
        self._step, self._unix_s = run.steps(), run.started_unix_s + run.t_ns / 1e9
        experiment = self._experiment()
        ours = f"tags.`{_RECORDING}` = '{run.id}'"
        if found := self._client.search_runs([experiment], ours, max_results=1):
            target = found[0]
        else:
            began_ms = int(run.started_unix_s * 1e3)
            target = self._client.create_run(experiment, began_ms, {_RECORDING: run.id}, run.name)
        self._id = target.info.run_id
        self.status.tell(run_id=self._id)
        next_row = int(target.data.metrics.get(ROW_NUMBER, -1)) + 1
        if address.startswith(("http://", "https://")):
            url = f"{address.rstrip('/')}/#/experiments/{experiment}/runs/{self._id}"
            return OpenedRun(url, None, next_row)
        return OpenedRun(None, address, next_row)

    def _experiment(self) -> str:
        name = self.request.project or variable("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT
        if (found := self._client.get_experiment_by_name(name)) is None:
            return str(self._client.create_experiment(name))
        if found.lifecycle_stage != "active":
            raise UsageError(f"the experiment '{name}' is deleted in MLflow: name another project")
        return str(found.experiment_id)

    def log_points(self, points: list[LoggedPoint]) -> None:
        for name, value, step, unix_s in points:
            self._unsent += entities_of({name: value}, step, unix_s)[0]

    def log(self, number: int, row: Figures) -> None:
        self._step, self._unix_s = int(row[f"{PREFIX}step"]), row.pop("_timestamp")
        self._unsent += entities_of(row | {ROW_NUMBER: number}, self._step, self._unix_s)[0]
        if len(self._unsent) >= _BATCH or time.monotonic() - self._sent_at > _SEND_PERIOD_S:
            self._send({})

    def summarise(self, config: dict[str, Any], summary: dict[str, Any]) -> None:
        # Tags, since a parameter can never change, and a running job's settings can.
        settings = {f"{PREFIX}config/{key}": json.dumps(value) for key, value in config.items()}
        self._state = summary[STATE]
        self._send(settings | summary)

    def alert(self, run: Run, title: str, text: str) -> None:
        self._send({ALERT: f"{title}. {text}"})

    def finish(self, tables: Tables, traces: list[Path], has_failed: bool) -> None:
        self._send({})
        for key, table in tables.items():
            self._client.log_dict(self._id, table._asdict(), f"{key}.json")
        for path in traces:
            self._client.log_artifact(self._id, str(path), f"{PREFIX}traces")
        if (status := _STATUSES.get(self._state)) is not None:
            self._client.set_terminated(self._id, status, int(self._unix_s * 1e3))

    def _send(self, values: dict[str, Any]) -> None:
        metrics, tags = entities_of(values, self._step, self._unix_s)
        self._client.log_batch(self._id, self._unsent + metrics, tags=tags, synchronous=True)
        self._unsent, self._sent_at = [], time.monotonic()

    def explain(self, error: Exception, text: str) -> tuple[State, str]:
        if "unsupported URI" in text:
            return (
                "unusable",
                "MLflow cannot use that address: set MLFLOW_TRACKING_URI to a server's",
            )
        return super().explain(error, text)
