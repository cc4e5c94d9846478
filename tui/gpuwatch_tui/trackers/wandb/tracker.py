"""Opens a W&B run of ours, and delivers a recording to it."""

import contextlib
import io
import netrc
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any, Final

from gpuwatch.records.figures import Figures
from gpuwatch.records.variables import text as variable
from gpuwatch.trackers.wandb.service import ALERT_PERIOD_S, GAVE_UP, upload_trouble
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.sources.checks import Check, installed_version
from gpuwatch_tui.trackers.contents import Tables
from gpuwatch_tui.trackers.status import State, StatusWriter
from gpuwatch_tui.trackers.tracker import OpenedRun, Tracker, UploadRequest, import_extra
from gpuwatch_tui.trackers.wandb import offline, refusals, variables

_DEFAULT_PROJECT: Final = "gpuwatch"
_LONGEST_PROJECT: Final = 128
_NOT_IN_A_PROJECT: Final = "/\\#?%:"
_OFFLINE_MODES: Final = ("offline", "dryrun")
_LOOK_PERIOD_S: Final = 0.5
_RETRY_PERIOD_S: Final = 1.0


class _Stderr(io.TextIOBase):
    """Takes the place of stderr, and ends the upload when W&B prints that it has given up."""

    def __init__(self, status: StatusWriter, server: str) -> None:
        self._status = status
        self._server = server

    def write(self, text: str) -> int:
        if GAVE_UP in text:
            self._status.leave("failed", f"W&B at {self._server} refused the rows")
        return len(text)


class WandbTracker(Tracker):
    title = "W&B"
    offline_advice = "To upload it, run wandb sync on"

    def __init__(self, request: UploadRequest, status: StatusWriter) -> None:
        super().__init__(request, status)
        self._server = "its server"
        self._target: Any = None
        self._has_job_ended = False
        self._config: dict[str, Any] = {}
        self._tables: Tables = {}
        self._artifacts: dict[str, Any] = {}  # the latest of each, by what it holds

    def open(self, run: Run) -> OpenedRun:
        self._timeouts = variables.prepare(run.lead.start.host if run.lead.start else "")
        self._wandb = _import_wandb()
        settings = self._wandb.setup().settings
        if settings.mode == "disabled":
            raise UsageError("W&B is disabled, by WANDB_MODE or `wandb disabled`")
        self._server = settings.base_url
        sys.stderr = _Stderr(self.status, self._server)
        copy = self.request.copy
        run_id = f"gpuwatch-{run.id}" if copy == 1 else f"gpuwatch-{run.id}-copy{copy}"
        self.status.tell(run_id=run_id)
        project = self.request.project or settings.project or _DEFAULT_PROJECT
        saved = None
        if settings.mode in _OFFLINE_MODES:
            saved = offline.saved(settings.wandb_dir, run_id, project)
            lacks_traces = self.request.traces() and not saved.has_traces
            if saved.folder and not lacks_traces and run.state != "running":
                self.status.tell(folder=os.path.abspath(saved.folder))
                self.status.leave("done")
        log = refusals.ConnectionLog(settings.wandb_dir, run_id)
        threading.Thread(target=self._watch, args=(log,), daemon=True).start()
        target = self._target = self._wandb.init(
            id=run_id,
            project=project,
            name=settings.run_name or run.name,
            mode="online" if saved is None else "offline",
            resume="allow",
        )
        if saved is not None:
            return OpenedRun(None, os.path.abspath(os.path.dirname(target.dir)), saved.next_row)
        if not target.resumed:
            return OpenedRun(target.url)
        # The server knows what arrived, but `step` says so only after a log, which this is not.
        target.log({}, step=0, commit=False)
        return OpenedRun(target.url, next_row=target.step)

    def log(self, number: int, row: Figures) -> None:
        self._target.log(row, step=number, commit=True)

    def summarise(self, config: dict[str, Any], summary: dict[str, Any]) -> None:
        if config != self._config:
            self._config = config
            self._target.config.update(config, allow_val_change=True)
        self._target.summary.update(summary)

    def alert(self, run: Run, title: str, text: str) -> None:
        # A script that has a W&B run raises the alert there.
        if not any(p.wandb and p.wandb.state != "finished" for p in run.ranks):
            self._target.alert(title, text, "ERROR", ALERT_PERIOD_S)

    def send_tables(self, tables: Tables) -> None:
        with contextlib.suppress(self._wandb.Error):  # After an outage they are sent again.
            self._send_artifacts(tables, [])

    def job_ended(self) -> None:
        self._has_job_ended = True

    def finish(self, tables: Tables, traces: list[Path], has_failed: bool) -> None:
        deadline = time.monotonic() + self._timeouts.finish_s
        while True:
            try:
                self._send_artifacts(tables, traces)
                break
            except self._wandb.errors.CommError:  # Unlike a row, an artifact asks the server first.
                if time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_PERIOD_S)
        awaited = {} if self._target.offline else self._artifacts
        refused = {
            name: why for name, each in awaited.items() if (why := refusals.of_artifact(each))
        }
        self._target.finish(exit_code=int(has_failed))
        with contextlib.suppress(Exception, SystemExit):
            self._wandb.teardown()
        if refused:
            what, cause = " or ".join(refused), " ".join(next(iter(refused.values())).split())
            self.status.leave("failed", f"W&B took the rows, but not {what} ({cause})")

    def _send_artifacts(self, tables: Tables, traces: list[Path]) -> None:
        # Tables go in the summary, since logging one would take a row's number.
        for key, table in tables.items():
            if self._tables.get(key) != table:
                sent = self._target.summary[key] = self._wandb.Table(table.columns, table.data)
                self._tables[key] = table
                # The SDK makes an artifact of each table, and has no public way to it.
                if holder := getattr(sent, "_artifact_target", None):
                    self._artifacts[f"the table {key}"] = holder.artifact
        if traces:
            artifact = self._wandb.Artifact(f"{self._target.id}-traces", type="trace")
            for path in traces:
                artifact.add_file(str(path))
            self._artifacts["the traces"] = self._target.log_artifact(artifact)

    def _watch(self, log: refusals.ConnectionLog) -> None:
        """Ends an upload that W&B would retry for days. Only a running job is worth that wait."""
        deadline = time.monotonic() + self._timeouts.connect_s
        while self._target is None:
            answer = log.last_answer()
            if answer and refusals.DELETED in answer:
                self.status.leave("deleted")
            if time.monotonic() > deadline:
                why = f"keeps failing ({answer})" if answer else "does not answer"
                self.status.leave("failed", f"W&B at {self._server} {why}")
            time.sleep(_LOOK_PERIOD_S)
        deadline = time.monotonic() + self._timeouts.finish_s
        while self.status.latest.state != "offline":
            trouble = None
            if self.status.latest.url is not None:
                with contextlib.suppress(Exception):  # The run has just been finished.
                    trouble = upload_trouble(self._target)
                    self.status.tell(state="failing" if trouble else "online", reason=trouble or "")
            if not trouble or not self._has_job_ended:
                deadline = time.monotonic() + self._timeouts.finish_s
            elif time.monotonic() > deadline:
                self.status.leave("failed", f"W&B at {self._server} keeps failing ({trouble})")
            time.sleep(_LOOK_PERIOD_S)

    def explain(self, error: Exception, text: str) -> tuple[State, str]:
        kind = type(error).__name__
        if refusals.DELETED in text:
            return "deleted", ""
        if kind == "UsageError" and "api key" in text.lower().replace("_", " "):
            return "unusable", (
                "W&B has no login: run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline"
            )
        if kind == "AuthenticationError" or "error 401" in text.lower():
            return "unusable", "W&B refused the login: run `wandb login --relogin`"
        if kind in ("UsageError", "ValidationError"):
            return "unusable", f"W&B refused a setting: {text}"
        return "failed", f"Cannot send to W&B at {self._server} ({text or kind})"

    @staticmethod
    def check_project(project: str | None) -> None:
        if project and (len(project) > _LONGEST_PROJECT or set(project) & set(_NOT_IN_A_PROJECT)):
            raise UsageError(
                f"a W&B project's name has at most {_LONGEST_PROJECT} characters, and none of "
                f"{' '.join(_NOT_IN_A_PROJECT)}. WANDB_ENTITY sets the team."
            )

    @staticmethod
    def check_setup() -> Check:
        if (version := installed_version("wandb")) is None:
            return Check("W&B", "note", "Not installed", "To sync runs: pip install wandb")
        if (mode := variable("WANDB_MODE").lower()) in (*_OFFLINE_MODES, "disabled"):
            return Check("W&B", "ok", f"{version}, with WANDB_MODE={mode}")
        try:
            hosts = list(netrc.netrc(os.environ.get("NETRC")).hosts)
        except (OSError, ValueError, netrc.NetrcParseError):
            hosts = []
        server = variable("WANDB_BASE_URL") or "api.wandb.ai"
        if variable("WANDB_API_KEY") or any(host in server for host in hosts):
            return Check("W&B", "ok", f"{version}, with a key; the server was not asked")
        return Check("W&B", "note", f"{version}, with no key", "To sync runs: wandb login")


def _import_wandb() -> Any:
    import_extra("wandb")
    import wandb

    # It would read a config-defaults.yaml that happens to lie here into the job's config.
    wandb.sdk.wandb_config.Config._load_defaults = lambda self: None  # type: ignore[method-assign]
    return wandb
