"""Hooks the script's own W&B runs. We never log a row, since that would renumber the script's:
our figures ride in a copy of the dict that it logs."""

import copy
import functools
import sys
from collections.abc import Mapping
from typing import Any, Final

from msgspec.structs import replace

from gpuwatch import settings
from gpuwatch.probes import guard
from gpuwatch.probes.frameworks import hooks
from gpuwatch.probes.guard import Arguments, Options, guarded, timed, uncompiled
from gpuwatch.probes.imports import when_imported
from gpuwatch.records import redaction
from gpuwatch.records.figures import PREFIX
from gpuwatch.records.structs import WandbRun, clean_text
from gpuwatch.session.session import Session
from gpuwatch.trackers.reporter import Reporter
from gpuwatch.trackers.script_run import ScriptRun
from gpuwatch.trackers.wandb import history
from gpuwatch.trackers.wandb.service import ALERT_PERIOD_S, GAVE_UP, upload_trouble

PROBE: Final = "the W&B probe"
_INTERFACE: Final = "wandb.sdk.interface.interface_shared"
_AFTER_TEARDOWN: Final = ("AlreadyJoinedError", "RunCancelledError")


class WandbScriptRun(ScriptRun):
    """Delivers our summary and alerts to one of the script's runs, and records how it is doing."""

    title = "W&B"
    merges_figures = True

    def __init__(self, session: Session, run: Any) -> None:
        self.has_given_up = False
        self._session = session
        self._run = run
        self._recorded: WandbRun | None = None

    def summarise(self, summary: Mapping[str, float | str | None]) -> None:
        self._run.summary.update(summary)

    def alert(self, title: str, text: str) -> None:
        self._run.alert(title, text, level="ERROR", wait_duration=ALERT_PERIOD_S)

    def declare(self, key: str) -> None:
        # Otherwise the script's `define_metric("*", step_metric=...)` would match our key, and W&B
        # would add that step metric to rows of the script's that had none.
        self._run.define_metric(key)

    def poll(self) -> None:
        run = self._run
        found = WandbRun("offline", clean_text(run.id), run.name and clean_text(run.name))
        if not run.offline:  # Offline, asking for the address would print a warning.
            is_failing = self.has_given_up or upload_trouble(run)
            url = run.url and clean_text(redaction.redact_text(run.url))
            found = replace(found, state="failing" if is_failing else "online", url=url)
        self._record(found)

    def finished(self) -> None:
        if self._recorded is not None:
            self._record(replace(self._recorded, state="finished"))

    def _record(self, found: WandbRun) -> None:
        earlier = self._recorded
        if earlier is None or (found != earlier and earlier.state != "finished"):
            self._recorded = found
            self._session.emit(found)

    def is_wanted(self) -> bool:
        return _is_wanted(self._session)

    def is_ordinary_end(self, error: Exception) -> bool:
        return type(error).__name__ in _AFTER_TEARDOWN


class _Reporters(dict[int, Reporter[WandbScriptRun]]):
    """The key is the id of a W&B run, which its entry keeps alive."""


def _is_wanted(session: Session) -> bool:
    chosen = session.choices.wandb
    return settings.is_on("GPUWATCH_WANDB") if chosen is None else bool(chosen)


def install(session: Session, module: Any) -> None:
    # We wrap the private methods, since the public ones miss aliases and `with wandb.init()`.
    runs = module.Run
    log, footer, on_ready, finish = runs._log, runs._footer, runs._on_ready, runs._finish

    @functools.wraps(log)
    @uncompiled
    def merging_log(run: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        merged = None if guard.is_being_traced() else _logging(session, run, data)
        return log(run, merged or data, *arguments, **options)

    @functools.wraps(footer)
    def plain_footer(*arguments: Any, **options: Any) -> Any:
        return footer(*arguments, **(_without_ours(session, options) or options))

    runs._log = merging_log
    runs._footer = staticmethod(plain_footer)
    runs._on_ready = timed(session, PROBE, on_ready, guard.first_argument, _started)
    runs._finish = timed(session, PROBE, finish, _finishing, lambda _, ours, *__: ours.finished())
    when_imported(_INTERFACE, functools.partial(guarded(PROBE)(_install_history), session))
    terminal: Any = sys.modules.get("wandb.errors.term")
    if terminal is not None:
        terminal.termwarn = timed(session, PROBE, terminal.termwarn, _warning)
    if isinstance(run := vars(sys.modules["wandb"]).get("run"), runs):
        _link(session, run)


def _install_history(session: Session, module: Any) -> None:
    hooks.before(session, PROBE, module.InterfaceShared, "_publish_partial_history", _publishing)


def _publishing(session: Session, interface: Any, partial_history: Any) -> None:
    if _is_wanted(session):
        history.record(session, partial_history)


def _link(session: Session, run: Any, is_new: bool = False) -> Reporter[WandbScriptRun] | None:
    """Returns the run's reporter, which is started at the first call, unless the run is over."""
    reporters = session.state(_Reporters)
    if id(run) not in reporters and not run.disabled and not getattr(run, "_is_finished", False):
        reporters[id(run)] = Reporter(session, WandbScriptRun(session, run), is_new)
    return reporters.get(id(run))


def _started(session: Session, run: Any, result: Any, raised: BaseException | None) -> None:
    if raised is None:
        _link(session, run, is_new=True)


def _warning(session: Session, arguments: Arguments, options: Options) -> None:
    if arguments and isinstance(arguments[0], str) and GAVE_UP in arguments[0]:
        for reporter in list(session.state(_Reporters).values()):
            reporter.run.has_given_up = True


def _finishing(session: Session, arguments: Arguments, options: Options) -> WandbScriptRun | None:
    if (reporter := session.state(_Reporters).pop(id(arguments[0]), None)) is None:
        return None
    reporter.close()
    return reporter.run


@guarded(PROBE, is_timing=False)
def _logging(session: Session, run: Any, data: Any) -> dict[str, Any] | None:
    if not isinstance(data, dict) or session.publisher is None:
        return None
    if (reporter := _link(session, run)) is None or not reporter.run.is_wanted():
        return None
    # An empty dict may make no row, and must not begin to.
    figures = reporter.take_figures() if data else None
    return {**figures, **data} if figures else None


@guarded(PROBE, is_timing=False)
def _without_ours(session: Session, options: dict[str, Any]) -> dict[str, Any]:
    """Takes our keys out of W&B's closing list of ten, where they would push out the script's."""
    options = dict(options)
    for name in ("sampled_history", "final_summary"):
        if options.get(name) is not None:
            options[name] = listing = copy.deepcopy(options[name])
            for index in reversed(range(len(listing.item))):
                if listing.item[index].key.startswith(PREFIX):
                    del listing.item[index]
    return options
