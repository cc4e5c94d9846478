"""Hooks the writers of `torch.utils.tensorboard` and tensorboardX, which have the same shape.

Every summary passes `FileWriter.add_summary` as a message, so its tensor has been read by then.
"""

import math
import os
import sys
import time
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from threading import get_ident
from typing import Any, Final

from gpuwatch import settings
from gpuwatch.probes import guard
from gpuwatch.probes.frameworks import hooks
from gpuwatch.probes.guard import Arguments, Options, timed
from gpuwatch.session.session import Session
from gpuwatch.timeline.scalars import Source
from gpuwatch.trackers import scalars
from gpuwatch.trackers.reporter import Reporter
from gpuwatch.trackers.script_run import SteppedRun

PROBE: Final = "the TensorBoard probe"
_SOURCE: Final = Source("TensorBoard")
_STRING: Final = 7  # TensorFlow's number for that type
_SHORTEST_GAP_S: Final = 2.0  # between two reporters, since a script may open a writer each step


def event_of(events: Any, values: Mapping[str, object], step: int, unix_s: float) -> Any:
    """Returns the numbers as scalars, and the strings as texts. `events` is an `event_pb2`."""
    event = events.Event(wall_time=unix_s, step=step)
    for tag, value in values.items():
        if isinstance(value, str):
            entry = event.summary.value.add(tag=tag)
            entry.metadata.plugin_data.plugin_name = "text"
            entry.tensor.dtype = _STRING
            entry.tensor.string_val.append(value.encode(errors="replace"))
        elif isinstance(value, (float, int)):
            event.summary.value.add(tag=tag, simple_value=value)
    return event


class TensorBoardScriptRun(SteppedRun):
    """Adds our events to the script's own file. TensorBoard follows only one file in a folder."""

    title = "TensorBoard"

    def __init__(self, writer: Any, events: Any) -> None:
        super().__init__()
        self.writer = weakref.ref(writer)
        self._events = events

    def write(self, values: Mapping[str, object], step: int) -> None:
        if (writer := self.writer()) is not None:
            writer.event_writer.add_event(event_of(self._events, values, step, time.time()))

    def is_wanted(self) -> bool:
        # W&B would make rows of our events, and so renumber the script's.
        patched = getattr(sys.modules.get("wandb"), "patched", {})
        return settings.is_on("GPUWATCH_TENSORBOARD") and not patched.get("tensorboard")


class _Writers:
    def __init__(self) -> None:
        self.reporter: Reporter[TensorBoardScriptRun] | None = None
        self.linked_at = -math.inf
        self.first_of_tag: dict[str, tuple[weakref.ref[Any], str]] = {}  # a writer and its folder
        self.closed: weakref.WeakSet[Any] = weakref.WeakSet()
        self.group_names: dict[int, Iterator[str]] = {}  # by thread, while in `add_scalars`


def install(session: Session, module: Any) -> None:
    files, summaries = module.FileWriter, module.SummaryWriter
    link = partial(_link, module.event_pb2)
    files.__init__ = timed(session, PROBE, files.__init__, guard.first_argument, link)
    hooks.before(session, PROBE, files, "add_summary", partial(_adding, module.event_pb2))
    hooks.before(session, PROBE, files, "close", _closing)
    summaries.add_scalars = timed(session, PROBE, summaries.add_scalars, _group_began, _group_ended)


def _link(
    events: Any, session: Session, writer: Any, _: Any = None, raised: BaseException | None = None
) -> None:
    """Starts a reporter, unless another open writer has one."""
    writers = session.state(_Writers)
    if raised is not None or get_ident() in writers.group_names:
        return
    if (earlier := writers.reporter) is not None and earlier.run.writer() is not None:
        return
    if time.monotonic() - writers.linked_at < _SHORTEST_GAP_S or writer in writers.closed:
        return
    if earlier is not None:
        earlier.close()
    run = TensorBoardScriptRun(writer, events)
    writers.reporter = Reporter(session, run, is_new=math.isfinite(writers.linked_at))
    writers.linked_at = time.monotonic()


def _closing(session: Session, writer: Any) -> None:
    writers = session.state(_Writers)
    writers.closed.add(writer)
    if (reporter := writers.reporter) is not None and reporter.run.writer() is writer:
        writers.reporter = None
        reporter.close()


def _group_began(session: Session, arguments: Arguments, options: Options) -> bool:
    def names(_: Any, main_tag: str, tag_scalar_dict: Any, *__: Any, **___: Any) -> list[str]:
        return [f"{main_tag}/{tag}" for tag in tag_scalar_dict]

    session.state(_Writers).group_names[get_ident()] = iter(names(*arguments, **options))
    return True


def _group_ended(session: Session, *_: Any) -> None:
    session.state(_Writers).group_names.pop(get_ident(), None)


def _adding(
    events: Any,
    session: Session,
    writer: Any,
    summary: Any,
    global_step: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    writers = session.state(_Writers)
    if writers.reporter is None or writers.reporter.run.writer() is None:
        _link(events, session, writer)
    for entry in getattr(summary, "value", ()):
        if (number := _number(entry)) is not None:
            group = writers.group_names.get(get_ident())
            name = next(group, entry.tag) if group else _name(writers, writer, entry.tag)
            scalars.record(session, _SOURCE, [(name, number)], global_step)


def _number(entry: Any) -> float | None:
    if entry.HasField("simple_value"):
        return float(entry.simple_value)
    if entry.metadata.plugin_data.plugin_name == "scalars":  # from `new_style=True`
        return next((float(n) for n in (*entry.tensor.float_val, *entry.tensor.double_val)), None)
    return None


def _name(writers: _Writers, writer: Any, tag: str) -> str:
    """One tag in two open writers is two metrics, as for training and validation. The second
    gets the name of its folder."""
    first, its_folder = writers.first_of_tag.get(tag, (None, ""))
    if first is not None and first() is writer:
        return tag
    folder = os.path.normpath(writer.get_logdir())
    if first is not None and folder != its_folder:
        named = f"{tag}/{os.path.basename(folder)}"
        is_open = first() is not None and first() not in writers.closed
        if is_open or named in writers.first_of_tag:
            writers.first_of_tag[named] = weakref.ref(writer), folder
            return named
    writers.first_of_tag[tag] = weakref.ref(writer), folder
    return tag
