"""Says with each heartbeat what a rank that stands still is waiting in. It runs on the publishing
thread, and does nothing at all while the rank moves."""

import re
import time
from functools import partial
from typing import Final

from msgspec.structs import replace

from gpuwatch.probes.guard import guarded
from gpuwatch.probes.torch import peers
from gpuwatch.probes.torch.collectives import PROBE, flight_recorder, groups
from gpuwatch.probes.torch.collectives.messages import Messages
from gpuwatch.probes.torch.collectives.reading import Reading, read
from gpuwatch.probes.torch.torch_state import TorchState
from gpuwatch.records.collectives import NCCL, Collectives
from gpuwatch.records.goals import IDLE
from gpuwatch.records.structs import AnyRecord, Progress
from gpuwatch.sampling.stacks.capture import RawStack
from gpuwatch.sampling.stacks.sites import locate, without_ours
from gpuwatch.session.session import Session

_FIRST_LOOK_NS: Final = 1_000_000_000
_FIRST_READING_NS: Final = 2_000_000_000
# Readings hold the GIL. Together they may take this long, and this share of the run's time.
_ALLOWED_NS: Final = 500_000_000
_ALLOWED_SHARE: Final = 0.005
# A thread whose innermost frame is in one of these files may be waiting for other ranks.
_CALLS_FOR_PEERS: Final = re.compile(r"/torch/distributed/distributed_c10d\.py$")
_MAY_WAIT_FOR_PEERS: Final = re.compile(
    r"/torch/(distributed/(?!checkpoint/)|nn/parallel/|autograd/|futures/|_ops\.py|_library/)"
)


class _Standstill:
    """The time since the training thread last passed a probe."""

    def __init__(self, moved_ns: int) -> None:
        self.moved_ns = moved_ns  # when a call last began or finished
        self.position: object = None
        self.statuses: dict[str, object] = {}
        self.stack: RawStack = ()
        self.reading: Reading | None = None


class _Watch:
    def __init__(self) -> None:
        self.is_installed = False
        self.standstill: _Standstill | None = None
        self.spent_ns = 0


def install(session: Session) -> None:
    watch = session.state(_Watch)
    if session.publisher is not None and not watch.is_installed:
        watch.is_installed = True
        session.publisher.contributors.append(partial(_records, session))


@guarded(PROBE, is_timing=False)
def _records(session: Session, now: Progress) -> list[AnyRecord]:
    watch, publisher = session.state(_Watch), session.publisher
    if now.quiet_ns < _FIRST_LOOK_NS or now.activity == IDLE or publisher is None:
        watch.standstill = None
        return []
    if watch.standstill is None:
        watch.standstill = _Standstill(now.t_ns - _FIRST_LOOK_NS)
    still, messages = watch.standstill, session.state(Messages)
    counts, sent = groups.counts(), messages.counts.copy()
    awaited = messages.awaited.get(session.detector.thread)
    # Only the recorder shows that a call has finished.
    statuses = {backend: flight_recorder.status(backend).pg_status for backend in still.statuses}
    if still.position not in (None, (counts, sent, awaited)) or statuses != still.statuses:
        still.moved_ns, still.reading = now.t_ns, None
    still.position, still.statuses = (counts, sent, awaited), dict(statuses)
    stack = publisher.profile.training_stack.now()
    is_blocked, still.stack = stack == still.stack and not now.computing, stack
    still_ns = now.t_ns - still.moved_ns
    can_afford = watch.spent_ns < _ALLOWED_NS + _ALLOWED_SHARE * now.t_ns
    if still.reading is None and is_blocked and still_ns >= _FIRST_READING_NS and can_afford:
        began_ns = time.thread_time_ns()
        still.reading = read(counts, sent, awaited, session.state(TorchState).capturing, still_ns)
        watch.spent_ns += time.thread_time_ns() - began_ns
        still.statuses |= still.reading.statuses if still.reading else {}
    if (reading := still.reading) is None:
        return [Collectives(now.t_ns, still_ns)]
    # Autograd's threads make calls with no Python frame, while the script waits in `backward`.
    line = located.place if (located := locate(stack)) is not None else None
    calls = [replace(call, place=call.place or line) for call in reading.unfinished]
    waits = is_blocked and _may_wait_for_peers(stack, reading)
    return [Collectives(now.t_ns, still_ns, waits, reading.entered, calls)]


def _may_wait_for_peers(stack: RawStack, reading: Reading) -> bool:
    """A rank may also leave a call unfinished, and be blocked in work of its own."""
    if not (frames := without_ours(stack)):
        return False
    file = frames[0][0].co_filename
    if stack[0][0].co_filename == peers.__file__ or _CALLS_FOR_PEERS.search(file):
        return True
    if NCCL in reading.unrecorded or any(call.on_device for call in reading.unfinished):
        # The stream waits, and the host stops at whichever line next needs the device.
        return (located := locate(stack)) is not None and not located.without_torch
    may_have_a_call = bool(reading.unfinished or reading.unrecorded)
    return may_have_a_call and _MAY_WAIT_FOR_PEERS.search(file) is not None
