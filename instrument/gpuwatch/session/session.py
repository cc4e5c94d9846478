"""Holds a process's timeline, and starts publishing it once the process turns out to be a run."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any, Final, TypeVar

from msgspec.structs import replace

from gpuwatch import settings
from gpuwatch.cluster.groups import Group
from gpuwatch.notices import say, say_is_off
from gpuwatch.records import paths
from gpuwatch.records.goals import Goal
from gpuwatch.records.structs import (
    AnyRecord,
    End,
    HostSample,
    ProbeOff,
    Progress,
    Start,
    clean_text,
)
from gpuwatch.sampling.stacks.capture import stack_of
from gpuwatch.session import ending, environment, identity, pools, room
from gpuwatch.session.signals import SignalNotes
from gpuwatch.threads import Flag, Thread
from gpuwatch.timeline.device_clock import DeviceClock
from gpuwatch.timeline.fast_path import FastPath
from gpuwatch.timeline.scalars import MetricPoints
from gpuwatch.timeline.threaded import ThreadedDetector

if TYPE_CHECKING:
    from gpuwatch.cluster.membership import Membership
    from gpuwatch.cluster.nodes import Nodes
    from gpuwatch.publishing.publisher import Publisher
    from gpuwatch.publishing.recorder import Recorder
    from gpuwatch.sampling.gpu.claim import GpuClaim
    from gpuwatch.session.captures import Captures

T = TypeVar("T")

_MAX_NAME: Final = 200
_START_PATIENCE_S: Final = 0.05
_EXIT_PATIENCE_S: Final = 0.9
_SUMMARY_PATIENCE_S: Final = 0.5
_LAST_FRAME_S: Final = 0.3


class Session:
    """There is one in a process. Each probe is given it, and keeps its state in `state`."""

    def __init__(self, collections: deque[int]) -> None:
        self.choices = settings.Choices()
        self.fast_path = FastPath()
        # The torch probes set this. It adds what the error's frames show, or gives None.
        self.explain_end: Callable[[End, BaseException | None], End | None] = lambda *_: None
        self._collections = collections
        # A forked child must not finalise its parent's sockets, CUDA events or profiler.
        self._inherited: list[dict[str, Any]] = []
        self._begin()

    def _begin(self) -> None:
        self.detector = ThreadedDetector(self._collections, self.fast_path, self.turn_off, stack_of)
        self.phases, self.counter = self.detector.phases, self.detector.counter
        self.scalars = MetricPoints(self.detector)
        self._states: dict[type, Any] = {}
        self.captures: Captures | None = None
        self.publisher: Publisher | None = None
        self.claim: GpuClaim | None = None
        self.signal_notes = SignalNotes()
        self.off: dict[str, ProbeOff] = {}
        self.dormant = True
        self._pid = os.getpid()
        self._exit_watch = ending.ExitWatch()
        self._goal: Goal | None = None
        self._describing: Thread | None = None
        self._group: Group | None = None
        self._membership: Membership | None = None
        self._nodes: Nodes | None = None
        self._program = identity.program()

    def renew(self) -> None:
        """Starts afresh, in a forked child or after an `exec` that failed."""
        has_optimizer = self.counter.has_optimizer
        self._inherited.append(vars(self).copy())
        self._collections.clear()
        self._begin()
        self.counter.has_optimizer = has_optimizer

    def state(self, kind: type[T]) -> T:
        """Returns a probe's own state, which is made at its first use and anew after a fork."""
        state: T | None = self._states.get(kind)
        if state is None:
            state = self._states.setdefault(kind, kind())
        return state

    @property
    def name(self) -> str:
        chosen = settings.text(settings.LAUNCH_NAME) or self.choices.name
        return clean_text(chosen or settings.text("GPUWATCH_NAME") or self._program, _MAX_NAME)

    def choose(self, choices: settings.Choices) -> None:
        self.choices.update(choices)
        if self.captures is not None:
            self.captures.period_s = settings.profile_period_s(self.choices.profile)
            self._set_chosen_goal()

    def set_goal(self, goal: Goal) -> None:
        """Sends the goal if it has changed, and sets its time."""
        if goal != self._goal and self.publisher is not None:
            self._goal = goal
            self.emit(replace(goal, t_ns=self.detector.now_ns()))

    def _set_chosen_goal(self) -> None:
        if (total := settings.total_steps(self.choices.total_steps)) is not None:
            self.set_goal(Goal(0, total, total))

    def wake(self) -> None:
        """Makes this process a run, unless it is a loader's worker."""
        if identity.is_being_spawned():
            return
        self.dormant = False
        if identity.is_loader_worker():
            return
        if (obstacle := room.obstacle()) is not None:
            say(f"not watching, and training goes on ({obstacle})")
            return
        # Imported here, so that helpers and workers load no ZeroMQ; and on this thread, so that a
        # fork never catches one of ours holding an import lock.
        from gpuwatch.cluster.membership import Membership
        from gpuwatch.cluster.nodes import Nodes
        from gpuwatch.publishing import readings
        from gpuwatch.publishing.publisher import Publisher
        from gpuwatch.sampling.gpu.claim import GpuClaim
        from gpuwatch.session.captures import Captures

        self._exit_watch.await_script()
        self._program = identity.program()  # By now a spawned child knows its parent's.
        alone = identity.describe(self.detector.now_ns())
        membership = self._membership = Membership(alone, self._program, lambda: self.name)
        if self._group is not None:
            membership.enter(self._group)
        start = membership.first_start()
        publisher = Publisher(start, self.detector, self.scalars, lambda: self.name, self.turn_off)
        publisher.start_for = membership.start_for
        claim = self.claim = GpuClaim(lambda: membership.start.world_size == 1)
        self.publisher = publisher
        for off in self.off.values():
            publisher.emit(off)
        captures = self.captures = Captures(self.detector, publisher)
        captures.period_s = settings.profile_period_s(self.choices.profile)
        publisher.listeners.append(lambda _: captures.request_if_due())
        self.signal_notes.arm()
        publisher.open(
            paths.runs_folder(),
            settings.journal_budget_bytes(),
            self.signal_notes,
            captures.request,
        )
        self._nodes = Nodes(publisher)
        self._join()
        self._set_chosen_goal()
        os.environ[settings.PARENT] = "/".join(publisher.recorder.path.parts[-2:])
        host_read = Flag()

        def emit_reading(record: AnyRecord) -> None:
            publisher.emit(record)
            if isinstance(record, HostSample) or not membership.samples_host:
                host_read.set()

        publisher.in_background(
            "hardware sampling",
            lambda: readings.sample_hardware(
                self.detector,
                claim,
                emit_reading,
                publisher.stopped,
                samples_host=lambda: membership.samples_host,
                counters=settings.is_on("GPUWATCH_GPM"),
                start_thread=publisher.in_background,
            ),
        )
        self.describe_environment()
        if identity.is_multiprocessing_child():
            self._exit_watch.follow_child(self.finish_at_exit)
            pools.save_after_each_task(publisher, lambda: self.counter.steps)
        # Our threads open many files as they start. A script that closes all descriptors just
        # then, and opens its own, could have one of those closed by us.
        deadline = time.monotonic() + _START_PATIENCE_S
        publisher.wait_until_open(deadline)
        host_read.wait(deadline - time.monotonic())
        self._wait_for_description(deadline)

    def _wait_for_description(self, deadline: float) -> None:
        if self._describing is not None:
            self._describing.join(deadline - time.monotonic())

    def group_changed(self, group: Group | None) -> None:
        """Follows the first group alone, since a script may destroy it and make another."""
        membership = self._membership
        if group is None and self._group is not None and membership is not None:
            membership.group_ended()
        elif group is not None and self._group is None:
            self._group = group
            if membership is not None:
                membership.enter(group)
                self._join()

    def _join(self) -> None:
        if self._membership and self._nodes and self.publisher and self._group:
            self._membership.join(self.publisher, self._nodes.link)

    def describe_environment(self) -> None:
        if (publisher := self.publisher) is not None:
            try:
                directory = os.getcwd()
            except OSError:  # it has been removed
                directory = ""
            is_whole = self._describing is not None and publisher.start.rank == 0

            def describe() -> None:
                for record in environment.records(directory, is_whole):
                    publisher.emit(record)

            self._describing = publisher.in_background("the environment's record", describe)

    def emit(self, record: AnyRecord) -> None:
        if self.publisher is not None:
            self.publisher.emit(record)

    def turn_off(self, part: str, cause: object) -> None:
        if part not in self.off:
            reason = f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else cause
            self.off[part] = ProbeOff(part, clean_text(reason, 300))
            self.emit(self.off[part])
            say_is_off(part, self.off[part].reason)

    def note_exit(self, status: object) -> None:
        self._exit_watch.note_request(status, self.counter.steps)

    def finish_at_exit(self) -> None:
        self.finish(self._exit_watch.final_error(self.counter.steps))

    def finish(self, error: BaseException | None) -> None:
        if not self.is_publishing:
            return
        self.detector.finish()
        with contextlib.suppress(RuntimeError):  # the device may be what the job died of
            self.scalars.poll()
        if isinstance(self.phases.clock, DeviceClock):
            self.phases.clock.finish()
        end = ending.describe(error)
        self._close(self.explain_end(end, error) or end)

    def finish_abruptly(self, end: End) -> None:
        """Ends the run before `os._exit` or `exec`. It touches no device, which may have hung."""
        if not self.is_publishing:
            return
        if get_ident() == self.detector.thread and not isinstance(self.phases.clock, DeviceClock):
            self.detector.finish()
        self._close(end)

    @property
    def is_publishing(self) -> bool:
        return self.publisher is not None and os.getpid() == self._pid

    def _close(self, end: End) -> None:
        publisher, self.publisher = self.publisher, None
        membership = self._membership
        if publisher is None or membership is None:
            return
        deadline = time.monotonic() + _EXIT_PATIENCE_S
        membership.close(deadline - _EXIT_PATIENCE_S / 2)
        self._wait_for_description(deadline - _EXIT_PATIENCE_S / 2)
        if self.captures is not None:
            self.captures.wait(
                min(_SUMMARY_PATIENCE_S, deadline - _LAST_FRAME_S - time.monotonic())
            )
        only_spawned = not self.counter.steps and self._group is None
        publisher.close(end, deadline, gives_way=only_spawned)
        if self._nodes is not None:
            self._nodes.close(deadline)
        recorder = publisher.recorder
        if end.exit_code_follows and recorder.working and not recorder.gave_way:
            ending.leave_exit_code(recorder.path)
        if membership.speaks and publisher.last_progress and not recorder.gave_way:
            say(_closing_line(membership.start, publisher.last_progress, end, recorder))


def _closing_line(start: Start, progress: Progress, end: End, recorder: "Recorder") -> str:
    totals = "1 step" if progress.steps == 1 else f"{progress.steps:,} steps"
    if progress.samples is not None:
        mark = "~" if progress.counting.samples_inferred else ""
        totals += f", {mark}{progress.samples:,} samples"
        if start.world_size > 1:
            totals += " on this rank"
    details = f"for details, run: gpuwatch report {start.run_id}"
    if not recorder.working:
        details = f"only its start was saved; {details}"
        details = details if recorder.has_written else "it was not saved"
    state = "ended" if end.exit_code_follows else end.state
    return f"{progress.name} {state} after {totals} in {progress.t_ns / 1e9:,.1f} s; {details}"
