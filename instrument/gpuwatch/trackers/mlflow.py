"""Hooks MLflow's tracking client, which its module-level functions and `MlflowClient` both use."""

import importlib
import re
import time
from collections.abc import Mapping, Sequence
from threading import get_ident
from typing import Any, Final, NamedTuple

from gpuwatch import settings
from gpuwatch.probes import guard
from gpuwatch.probes.frameworks import hooks
from gpuwatch.probes.guard import Arguments, Options, timed
from gpuwatch.session.session import Session
from gpuwatch.timeline.scalars import Source
from gpuwatch.trackers import scalars
from gpuwatch.trackers.reporter import Reporter
from gpuwatch.trackers.script_run import SteppedRun

PROBE: Final = "the MLflow probe"
_SOURCE: Final = Source("MLflow")
_MOST_OPEN_RUNS: Final = 4  # Each has a thread, and a script may leave any number of runs open.
_LONGEST_KEY: Final = 250
_LONGEST_TAG: Final = 5000


def key_for(name: str) -> str:
    """Returns the name as MLflow allows it: few signs, and a path that leads only downwards."""
    parts = re.sub(r"[^/\w.\- :]", "_", name)[:_LONGEST_KEY].split("/")
    return "/".join(re.sub(r"\A(\.\.|\.?\Z)", "_", part) for part in parts)[:_LONGEST_KEY]


def entities_of(
    values: Mapping[str, object], step: int, unix_s: float
) -> tuple[list[Any], list[Any]]:
    """Returns the numbers as MLflow's metrics, and the strings as its tags."""
    entities = importlib.import_module("mlflow.entities")
    metrics, tags = [], []
    for name, value in values.items():
        if isinstance(value, str):
            tags.append(entities.RunTag(key_for(name), value[:_LONGEST_TAG]))
        elif isinstance(value, (float, int)):
            metrics.append(entities.Metric(key_for(name), float(value), int(unix_s * 1e3), step))
    return metrics, tags


class MlflowScriptRun(SteppedRun):
    """Writes straight to the run's store. The client would tie our figures to the script's active
    model, and our hooks would take them for the script's."""

    title = "MLflow"

    def __init__(self, store: Any, run_id: str) -> None:
        super().__init__()
        self._store = store
        self._run_id = run_id

    def write(self, values: Mapping[str, object], step: int) -> None:
        metrics, tags = entities_of(values, step, time.time())
        self._store.log_batch(run_id=self._run_id, metrics=metrics, params=[], tags=tags)

    def is_wanted(self) -> bool:
        return settings.is_on("GPUWATCH_MLFLOW")


class _Call(NamedTuple):
    """A call that logs metrics. Its values come one by one, as MLflow turns them into numbers."""

    client: Any
    run_id: str
    keys_and_steps: list[tuple[Any, Any]]
    values: list[Any]


class _Runs:
    def __init__(self) -> None:
        self.reporters: dict[str, Reporter[MlflowScriptRun]] = {}
        self.ended: set[str] = set()
        self.calls: dict[int, _Call] = {}  # by thread


def install(session: Session, module: Any) -> None:
    client = module.TrackingServiceClient
    module.convert_metric_value_to_float_if_possible = timed(
        session, PROBE, module.convert_metric_value_to_float_if_possible, _open_call, _converted
    )
    client.log_metric = timed(session, PROBE, client.log_metric, _metric_began, _logged)
    client.log_batch = timed(session, PROBE, client.log_batch, _batch_began, _logged)
    client.create_run = timed(session, PROBE, client.create_run, guard.first_argument, _created)
    hooks.before(session, PROBE, client, "set_terminated", _terminating)


def _link(session: Session, client: Any, run_id: str, is_new: bool) -> None:
    runs = session.state(_Runs)
    is_known = run_id in runs.reporters or run_id in runs.ended
    if not is_known and len(runs.reporters) < _MOST_OPEN_RUNS:
        runs.reporters[run_id] = Reporter(session, MlflowScriptRun(client.store, run_id), is_new)


def _created(session: Session, client: Any, run: Any, raised: BaseException | None) -> None:
    if raised is None:
        _link(session, client, run.info.run_id, is_new=True)


def _terminating(session: Session, client: Any, run_id: str, *_: Any, **__: Any) -> None:
    runs = session.state(_Runs)
    runs.ended.add(run_id)
    if (reporter := runs.reporters.pop(run_id, None)) is not None:
        reporter.close()


def _metric_began(session: Session, arguments: Arguments, options: Options) -> _Call:
    def call(
        client: Any,
        run_id: str,
        key: Any,
        value: Any,
        timestamp: Any = None,
        step: Any = None,
        *_: Any,
        **__: Any,
    ) -> _Call:
        return _Call(client, run_id, [(key, step)], [])

    return _begin(session, call(*arguments, **options))


def _batch_began(session: Session, arguments: Arguments, options: Options) -> _Call:
    def call(client: Any, run_id: str, metrics: Sequence[Any] = (), *_: Any, **__: Any) -> _Call:
        return _Call(client, run_id, [(metric.key, metric.step) for metric in metrics], [])

    return _begin(session, call(*arguments, **options))


def _begin(session: Session, call: _Call) -> _Call:
    session.state(_Runs).calls[get_ident()] = call
    return call


def _open_call(session: Session, arguments: Arguments, options: Options) -> _Call | None:
    return session.state(_Runs).calls.get(get_ident())


def _converted(session: Session, call: _Call, number: Any, raised: BaseException | None) -> None:
    call.values.append(number)


def _logged(session: Session, call: _Call, result: Any, raised: BaseException | None) -> None:
    runs = session.state(_Runs)
    runs.calls.pop(get_ident(), None)
    if raised is not None or not call.values:
        return
    # The run was resumed, or was made before `watch()`.
    _link(session, call.client, call.run_id, is_new=bool(runs.reporters or runs.ended))
    for (key, step), value in zip(call.keys_and_steps, call.values, strict=False):
        scalars.record(session, _SOURCE, [(key, value)], step)
