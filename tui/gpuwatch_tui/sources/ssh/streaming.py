"""The host's end of the link. It reads and forwards, and lives only while a viewer listens."""

import contextlib
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO, Final

from gpuwatch.records.requests import decode_request
from gpuwatch.records.structs import clean_text
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.model.brief import Describe
from gpuwatch_tui.sources.briefs import read_brief
from gpuwatch_tui.sources.journal.catalog import Catalog, Entry
from gpuwatch_tui.sources.live.job_socket import runs_with_sockets
from gpuwatch_tui.sources.live.this_machine import ThisMachine
from gpuwatch_tui.sources.live.watcher import PERIOD_S
from gpuwatch_tui.sources.ssh import messages
from gpuwatch_tui.sources.ssh.forwarder import Forwarder
from gpuwatch_tui.sources.ssh.messages import Ask, Find, Found, Listed, Subscribe, Unsubscribe
from gpuwatch_tui.sources.ssh.pipes import PipeReader
from gpuwatch_tui.sources.ssh.window import SendWindow

# When a laptop sleeps or changes network, sshd can take hours to notice.
PATIENCE_S = 60.0
_POLL_PERIOD_S: Final = 0.5  # a job's heartbeat
_ROOM_CHECK_S: Final = 0.05
_MOST_ENDED_RUNS: Final = 100
_MOST_SUBSCRIPTIONS: Final = 128


class Streamer:
    def __init__(self, output: BinaryIO, describe: Describe) -> None:
        self._describe = describe
        self._output = output
        self._writing = threading.Lock()
        self._window = SendWindow()
        self._catalog = Catalog()
        self._here = ThisMachine(self._catalog)
        self._listed: dict[bytes, Listed] = {}
        self._forwarders: dict[int, Forwarder] = {}
        self._requests: queue.Queue[Find | Ask] = queue.Queue(64)
        self._to_judge: queue.Queue[messages.Judge] = queue.Queue(64)
        self._wake = threading.Event()
        self._polling: set[int] = set()
        self._next_listing = self._next_poll = 0.0

    def serve(self, from_viewer: BinaryIO) -> None:
        """Returns when the viewer has gone. This thread never writes or reads a disk, so nothing
        that blocks can keep it from noticing."""
        self._output.write(messages.GREETING)
        self._output.flush()
        for work in (self._send_readings, self._send_runs, self._send_briefs):
            threading.Thread(target=_or_exit, args=(work,), daemon=True).start()
        parser, pipe = messages.parser_on_host(), PipeReader(from_viewer)
        while data := pipe.read(PATIENCE_S):
            for message in parser.feed(data):
                self._take(message)

    def _take(self, message: messages.ToHost) -> None:
        match message:
            case Subscribe() if len(self._forwarders) < _MOST_SUBSCRIPTIONS:
                forwarder = Forwarder(message, self._send, partial(self._meanwhile, message))
                self._forwarders.setdefault(message.number, forwarder)
            case Unsubscribe() if (unwanted := self._forwarders.get(message.number)) is not None:
                unwanted.is_wanted = False
            case Find() | Ask() if not self._requests.full():
                self._requests.put(message)
            case messages.Judge() if not self._to_judge.full():
                self._to_judge.put(message)
                return
            case messages.Ping(int(received_bytes)):
                self._window.note_receipt(received_bytes)
                return
            case _:
                return
        self._wake.set()

    def _send(self, message: messages.ToViewer) -> None:
        encoded = messages.encode(message)
        with self._writing:
            self._output.write(encoded)
            self._window.sent_bytes += len(encoded)
            if not isinstance(message, messages.Recorded):  # a Polled follows those
                self._output.flush()

    def _send_readings(self) -> None:
        machine = self._here.machine
        while True:
            self._here.read_machines()
            owners = {
                pid: (owner.user and clean_text(owner.user), clean_text(owner.command))
                for pid, owner in machine.owners.items()
            }
            self._send(
                messages.Readings(
                    time.monotonic_ns(),
                    clean_text(machine.name),
                    machine.boot,
                    machine.gpu_error,
                    machine.latest_gpus(),
                    machine.host.latest,
                    owners,
                )
            )
            time.sleep(PERIOD_S)

    def _send_briefs(self) -> None:
        while True:
            wanted = self._to_judge.get()
            brief = read_brief(Path(os.fsdecode(wanted.folder)), wanted.is_running, self._describe)
            self._send(messages.Judged(wanted.folder, brief))

    def _send_runs(self) -> None:
        while True:
            self._wake.clear()
            self._serve_all()
            self._wake.wait(_POLL_PERIOD_S)

    def _serve_all(self) -> None:
        # Requests run last, so that a run has found its sockets before it is asked.
        requests = [self._requests.get() for _ in range(self._requests.qsize())]
        self._poll_all()
        for request in requests:
            self._answer(request)

    def _answer(self, request: Find | Ask) -> None:
        if isinstance(request, Find):
            self._send(self._find(os.fsdecode(request.wanted)))
        elif (forwarder := self._forwarders.get(request.number)) is None:
            return
        elif not forwarder.has_reported:  # Its own history is still being read.
            with contextlib.suppress(queue.Full):
                self._requests.put_nowait(request)
        elif asked := decode_request(request.request):
            forwarder.ask(asked)

    def _meanwhile(self, wanted: Subscribe) -> None:
        """Is called all through the reading of a run. The others' present and the user's requests
        must not wait for it, here or on the link. An outline is itself the present."""
        forwarder = self._forwarders[wanted.number]
        is_history = not (wanted.outline or forwarder.has_reported)
        while True:
            if time.monotonic() >= self._next_poll:
                self._serve_all()
            if not (is_history and forwarder.is_wanted) or self._window.wait_for_room(0):
                return
            with self._writing:
                self._output.flush()
            self._window.wait_for_room(_ROOM_CHECK_S)

    def _poll_all(self) -> None:
        self._next_poll = time.monotonic() + _POLL_PERIOD_S
        if time.monotonic() >= self._next_listing:
            self._send_listing()
            self._next_listing = time.monotonic() + PERIOD_S
        for number in list(self._forwarders):
            forwarder = self._forwarders.get(number)  # one may go while another is read
            if forwarder is None or number in self._polling:
                continue
            if forwarder.has_reported or not self._polling:
                self._poll(number, forwarder)
        self._next_poll = time.monotonic() + _POLL_PERIOD_S

    def _poll(self, number: int, forwarder: Forwarder) -> None:
        self._polling.add(number)
        try:
            forwarder.poll()
        except UsageError as error:
            self._send(messages.Unreadable(number, clean_text(error)))
            forwarder.is_wanted = False
        self._polling.remove(number)
        if forwarder.is_wanted:
            forwarder.report(time.monotonic_ns())
        else:
            self._forwarders.pop(number).close()

    def _send_listing(self) -> None:
        catalog, is_first = self._catalog, not self._next_listing
        entries = catalog.first_entries() if is_first else catalog.entries()
        here, is_partial = runs_with_sockets(catalog.runs), catalog.is_partial
        ended = [entry for entry in entries if entry.state != "running"]
        ended.sort(key=lambda entry: entry.started_unix_s + entry.wall_s)
        listed = {
            os.fsencode(entry.folder): _as_listed(entry, entry.folder.name in here)
            for entry in (*(e for e in entries if e.state == "running"), *ended[-_MOST_ENDED_RUNS:])
        }
        changed = [run for folder, run in listed.items() if run != self._listed.get(folder)]
        gone = list(self._listed.keys() - listed.keys())
        self._send(messages.RunsChanged(changed, gone, is_partial))
        self._listed = listed

    def _find(self, wanted: str) -> Found:
        try:
            folder = self._here.find(wanted)
            if (entry := self._catalog.summary(folder)) is None:
                raise UsageError(f"cannot open {folder}")
        except UsageError as error:
            return Found(None, clean_text(error))
        return Found(_as_listed(entry, folder.name in runs_with_sockets(folder.parent)))


def _as_listed(entry: Entry, is_here: bool) -> Listed:
    return Listed(
        os.fsencode(entry.folder),
        clean_text(entry.id),
        entry.name,
        entry.state,
        entry.steps,
        entry.started_unix_s,
        entry.wall_s,
        entry.pids,
        is_here,
    )


def _or_exit(work: Callable[[], None]) -> None:
    try:
        work()
    except BrokenPipeError:
        os._exit(0)
    except Exception:  # noqa: BLE001 - the viewer shows its last line, and connects again
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
