"""Writes a recording as TensorBoard's event files."""

import importlib
import re
import time
from pathlib import Path
from typing import Any, Final

from gpuwatch.records.figures import PREFIX, Figures
from gpuwatch.trackers.script_run import ALERT
from gpuwatch.trackers.tensorboard import event_of
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.trackers.contents import Tables
from gpuwatch_tui.trackers.rows import ROW_NUMBER, LoggedPoint
from gpuwatch_tui.trackers.tracker import OpenedRun, Tracker, import_extra

_DEFAULT_FOLDER: Final = "tensorboard"
_LONGEST_NAME: Final = 50
_FLUSH_PERIOD_S: Final = 2


class TensorBoardTracker(Tracker):
    title = "TensorBoard"
    offline_advice = "To see it, run tensorboard --logdir"
    takes_points = True

    def open(self, run: Run) -> OpenedRun:
        files = import_extra("tensorboard.summary.writer.event_file_writer")
        self._events = importlib.import_module("tensorboard.compat.proto.event_pb2")
        name = re.sub(r"[^\w.-]+", "_", run.name)[:_LONGEST_NAME]
        parent = Path(self.request.project or _DEFAULT_FOLDER).absolute()
        folder = next(parent.glob(f"*-{run.id}"), parent / f"{name}-{run.id}")
        self.status.tell(run_id=folder.name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            next_row = _last_row(folder) + 1
            self._writer = files.EventFileWriter(str(folder), 1000, _FLUSH_PERIOD_S)
        except OSError as error:
            raise UsageError(f"cannot write to {folder}: {error.strerror}") from error
        self._step, self._unix_s = run.steps(), time.time()
        self._config: dict[str, Any] = {}
        return OpenedRun(None, str(folder), next_row)

    def log_points(self, points: list[LoggedPoint]) -> None:
        for name, value, step, unix_s in points:
            self._writer.add_event(event_of(self._events, {name: value}, step, unix_s))

    def log(self, number: int, row: Figures) -> None:
        self._step, self._unix_s = int(row[f"{PREFIX}step"]), row.pop("_timestamp")
        self._write(row | {ROW_NUMBER: number})

    def summarise(self, config: dict[str, Any], summary: dict[str, Any]) -> None:
        if config != self._config:
            self._config = config
            self._write({f"{PREFIX}config/{key}": _as_code(v) for key, v in config.items() if v})
        self._write({k: _as_code(v) if isinstance(v, str) and v else v for k, v in summary.items()})

    def alert(self, run: Run, title: str, text: str) -> None:
        self._write({ALERT: _as_code(f"{title}. {text}")})

    def finish(self, tables: Tables, traces: list[Path], has_failed: bool) -> None:
        self._writer.close()

    def _write(self, values: dict[str, Any]) -> None:
        self._writer.add_event(event_of(self._events, values, self._step, self._unix_s))


def _as_code(value: object) -> str:
    """TensorBoard reads a text as Markdown, but for lines that are indented."""
    return "\n".join(f"    {line}" for line in str(value).splitlines())


def _last_row(folder: Path) -> int:
    """Returns the number of the last row that an earlier upload wrote, or -1."""
    loaders = importlib.import_module("tensorboard.backend.event_processing.event_file_loader")
    numbers = (
        int(entry.simple_value)
        for path in folder.glob("*.tfevents.*")
        for event in loaders.LegacyEventFileLoader(str(path)).Load()
        for entry in event.summary.value
        if entry.tag == ROW_NUMBER
    )
    return max(numbers, default=-1)
