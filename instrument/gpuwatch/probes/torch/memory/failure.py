"""Records what held the memory when a request for more was refused.

On a GPU, torch's allocator calls us at that moment. Otherwise the error's traceback keeps every
frame's variables alive until the process ends, and they are read then.
"""

import errno
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from functools import partial
from types import FrameType
from typing import Any, Final

from msgspec.structs import replace

from gpuwatch.probes.guard import guarded, uncompiled
from gpuwatch.probes.torch.known_models import unseen_by_modes
from gpuwatch.probes.torch.memory import allocator
from gpuwatch.probes.torch.memory.census import Census
from gpuwatch.probes.torch.memory.holders import Search
from gpuwatch.probes.torch.memory.moment import PATIENCE_S, Lines, describe
from gpuwatch.records import exhaustion
from gpuwatch.records.incidents import Incident
from gpuwatch.records.memory import OutOfMemory
from gpuwatch.records.structs import End
from gpuwatch.sampling.host.machine import HostReader
from gpuwatch.sampling.stacks.sites import is_ours
from gpuwatch.session.session import Session

PROBE: Final = "the search for what held memory"
_FREE_SEARCHES: Final = 3
_SEARCHING_SHARE: Final = 0.01  # of the time of a job that catches the error again and again
_REQUEST: Final = re.compile(r"(?:[Tt]ried|Unable) to allocate ([\d.]+) (bytes|[KMGT]iB)")
_UNITS: Final = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


class _Refusals:
    def __init__(self) -> None:
        self.is_observing = False
        self.last: OutOfMemory | None = None  # None if the last one was not looked into
        self.last_step = -1
        self.searches = self.next_search_ns = 0


@guarded(PROBE, is_timing=False)
def observe(session: Session) -> None:
    """Is called once the job has a GPU, since this would start CUDA."""
    refusals, torch = session.state(_Refusals), sys.modules["torch"]
    if not refusals.is_observing:
        refusals.is_observing = True
        if torch.cuda.get_allocator_backend() == "native":  # The others have no observers.
            torch._C._cuda_attach_out_of_memory_observer(partial(_observer, session))


@uncompiled
def _observer(session: Session, index: int, requested_bytes: int, *_: int) -> None:
    if session.is_publishing:
        _refused(session, index, requested_bytes)


@guarded(PROBE, is_timing=False)
def _refused(session: Session, index: int, requested_bytes: int) -> None:
    refusals, detector, began_ns = (
        session.state(_Refusals),
        session.detector,
        session.detector.now_ns(),
    )
    if refusals.last_step != session.counter.steps:
        session.emit(
            Incident(began_ns, session.counter.steps + 1, "refused memory", requested_bytes)
        )
    refusals.last, refusals.last_step = None, session.counter.steps
    if refusals.searches >= _FREE_SEARCHES and began_ns < refusals.next_search_ns:
        return
    # In a backward pass this is autograd's thread, and the training thread waits for it.
    innermost = sys._current_frames().get(detector.thread) if detector.is_in_backward else None
    # A list that held this very frame would keep the script's tensors until a garbage collection.
    lines = _without_ours(traceback.walk_stack(innermost or sys._getframe()))
    device = sys.modules["torch"].device("cuda", index)
    refusals.last = describe(session, lines, device, requested_bytes)
    refusals.searches += 1
    now_ns = detector.now_ns()
    refusals.next_search_ns = now_ns + int((now_ns - began_ns) / _SEARCHING_SHARE)


@guarded(PROBE, is_timing=False)
def explain_end(session: Session, end: End, error: BaseException | None) -> End:
    torch, refusals = sys.modules["torch"], session.state(_Refusals)
    # Whatever the script has raised or returned since, it has not got past that step.
    is_last_step = end.state == "failed" and refusals.last_step == session.counter.steps
    if is_last_step and refusals.last is not None and isinstance(error, SystemExit):
        return replace(end, out_of_memory=refusals.last)
    if exhaustion.is_of_a_killed_worker(end.traceback or ""):  # The kernel may have counted it.
        session.emit(HostReader().read(session.detector.now_ns()))
    for cause in _chain(error):
        lines = _without_ours(traceback.walk_tb(cause.__traceback__))[::-1]
        text = "".join(traceback.format_exception_only(cause))
        lacking = "host" if getattr(cause, "errno", None) == errno.ENOMEM else exhaustion.of(text)
        if lacking == "gpu" and torch.cuda.is_initialized():
            found = refusals.last if is_last_step else None
            if found is None or not isinstance(cause, torch.cuda.OutOfMemoryError):
                found = describe(session, lines, _fullest_gpu(torch), _requested_bytes(text))
            return replace(end, out_of_memory=found)
        if lacking == "host" and not exhaustion.is_from_a_worker(text):
            found = describe(session, lines, torch.device("cpu"), _requested_bytes(text))
            return replace(end, out_of_memory=found)
        if lacking in ("descriptors", "shm"):
            with unseen_by_modes():
                search = Search(
                    Census([], [], torch.device("cpu")), sys.maxsize, PATIENCE_S, _is_shared
                )
                return replace(end, shared_by=search.among([frame for frame, _ in lines]))
    return end


def _without_ours(lines: Iterable[tuple[FrameType, int]]) -> Lines:
    return [(frame, line) for frame, line in lines if not is_ours(frame.f_code)]


def _is_shared(array: Any) -> bool:
    """A worker's batch is in shared memory, for which this process holds a descriptor."""
    return hasattr(array, "is_shared") and array.is_cpu and bool(array.is_shared())


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _fullest_gpu(torch: Any) -> Any:
    reserved = {index: allocator.allocated(index) for index in range(torch.cuda.device_count())}
    index = max(reserved, key=lambda each: reserved[each].reserved_bytes)
    return torch.device(
        "cuda", index if reserved[index].reserved_bytes else torch.cuda.current_device()
    )


def _requested_bytes(text: str) -> int | None:
    found = _REQUEST.search(text)
    return int(float(found[1]) * _UNITS[found[2]]) if found else None
