"""Counts sends and receives, and notes which one a thread waits for. The Flight Recorder leaves
out gloo's, and numbers NCCL's in a way that two ranks cannot compare."""

import sys
import time
import weakref
from collections import Counter
from threading import get_ident
from typing import Any, NamedTuple

from gpuwatch.probes.guard import Arguments, guarded
from gpuwatch.probes.torch.collectives import PROBE
from gpuwatch.session.session import Session


class Route(NamedTuple):
    operation: str
    group: str
    peer: int  # by its rank in the group
    on_device: bool


class Message(NamedTuple):
    route: Route
    number: int
    dtype: object
    shape: tuple[int, ...]
    size_bytes: int


class Messages:
    def __init__(self) -> None:
        self.counts: Counter[Route] = Counter()
        self.by_work: weakref.WeakKeyDictionary[Any, Message] = weakref.WeakKeyDictionary()
        self.awaited: dict[int, tuple[Message, int]] = {}  # by thread, with when the wait began


@guarded(PROBE, is_timing=False)
def note(session: Session, operation: str, group: Any, arguments: Arguments, work: Any) -> None:
    torch = sys.modules["torch"]
    # A subclass in Python has its own idea of these calls.
    if type(group) is not torch.distributed.ProcessGroup or len(arguments) < 2:
        return
    messages, (tensor, *_), peer = session.state(Messages), arguments[0], arguments[1]
    with torch._C.DisableTorchFunction():  # A tensor's subclass would see each question.
        route = Route(operation, group.group_name, int(peer), not tensor.is_cpu)
        messages.counts[route] += 1
        if work is not None and not route.on_device:
            size_bytes = tensor.numel() * tensor.element_size()
            messages.by_work[work] = Message(
                route, messages.counts[route], tensor.dtype, tuple(tensor.shape), size_bytes
            )


@guarded(PROBE, is_timing=False)
def wait_began(session: Session, work: Any) -> bool:
    messages = session.state(Messages)
    if not messages.counts or (message := messages.by_work.get(work)) is None:
        return False
    messages.awaited[get_ident()] = message, time.time_ns()
    return True


@guarded(PROBE, is_timing=False)
def wait_ended(session: Session) -> None:
    session.state(Messages).awaited.pop(get_ident(), None)
