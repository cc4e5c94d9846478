"""Times the waits for other ranks, and adds no collective of its own.

Collectives are wrapped at the process group's methods, under the functions of `torch.distributed`:
that sees names imported earlier and waits on asynchronous work, and the compiler, which knows those
functions by identity, finds them as they were.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import Arguments, Options, guarded, opaque, timed
from gpuwatch.probes.imports import when_imported
from gpuwatch.probes.torch.collectives import messages
from gpuwatch.probes.torch.torch_state import TorchState
from gpuwatch.records.collectives import RECEIVE, SEND
from gpuwatch.session.session import Session
from gpuwatch.timeline.ledger import COMMUNICATION

PROBE: Final = "the communication probe"
_COLLECTIVES: Final = (
    "allreduce",
    "allreduce_coalesced",
    "allgather",
    "all_gather_single",
    "_allgather_base",
    "allgather_into_tensor_coalesced",
    "alltoall",
    "alltoall_base",
    "all_to_all_single",
    "barrier",
    "monitored_barrier",
    "broadcast",
    "gather",
    "scatter",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "_reduce_scatter_base",
    SEND,
    RECEIVE,
)
_FSDP_GROUPS: Final = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",  # before torch 2.6
)


@guarded(PROBE)
def install(session: Session, torch: Any) -> None:
    distributed = torch.distributed
    if not distributed.is_available():
        return
    for kind, names in ((distributed.ProcessGroup, _COLLECTIVES), (distributed.Work, ["wait"])):
        for name in names:
            if name in vars(kind):
                setattr(kind, name, _timed_method(session, getattr(kind, name), name))
    # With BatchNorm, ranks first meet here, as DDP sends its buffers round.
    parallel = torch.nn.parallel.DistributedDataParallel
    parallel._sync_buffers = timed(
        session, PROBE, parallel._sync_buffers, _call_began, guard.end_span
    )
    for module in _FSDP_GROUPS:
        when_imported(module, partial(_install_fsdp, session))


@guarded(PROBE)
def _install_fsdp(session: Session, module: Any) -> None:
    """On a GPU, FSDP's gathers run on streams of their own, and the model's stream waits here."""

    def began(session: Session, arguments: Arguments, options: Options) -> object:
        return session.state(TorchState).device and _call_began(session, arguments, options)

    group = module.FSDPParamGroup
    group.wait_for_unshard = timed(session, PROBE, group.wait_for_unshard, began, guard.end_span)


def _timed_method(session: Session, original: Callable[..., Any], name: str) -> Callable[..., Any]:
    is_message, is_wait = name in (SEND, RECEIVE), name == "wait"

    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        is_real = not guard.is_being_traced()
        counted = is_real and _began(session)
        awaits_message = is_real and is_wait and messages.wait_began(session, self)
        try:
            result = original(self, *arguments, **options)
            if is_real and is_message:
                messages.note(session, name, self, arguments, result)
            return result
        finally:
            if awaits_message:
                messages.wait_ended(session)
            if counted:
                _ended(session)

    # For a subclass written in Python, pybind11 calls back into this without end, unless the
    # calling frame has the method's name and the same first argument.
    method.__code__ = method.__code__.replace(co_name=name)
    return opaque(guard.in_place_of(original)(method))


def _call_began(session: Session, arguments: Arguments, options: Options) -> object:
    # An event on another stream would say nothing of when the model's work got there.
    device = session.state(TorchState).device
    if device is not None and not device.is_on_training_stream():
        return None
    return session.detector.waiting_began(COMMUNICATION, is_in_backward_pass()) or None


@guarded(PROBE)
def _began(session: Session) -> object:
    return _call_began(session, (), {})


@guarded(PROBE)
def _ended(session: Session) -> None:
    session.detector.span_ended()


def is_in_backward_pass() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


@guarded(PROBE)
def has_peers(session: Session) -> bool:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    group = None if c10d is None else c10d._world.default_pg
    return group is not None and group.size() > 1


class FinalWait:
    """DDP and FSDP wait for their reductions in a callback at the end of a backward pass. One of
    ours, queued as the pass begins, runs just before theirs."""

    def __init__(self, session: Session, root: Any) -> None:
        self.has_begun = False
        self._detector = session.detector
        self._hook = root.grad_fn.register_prehook(partial(_queue_final_wait, session, self))

    def end(self) -> None:
        self._hook.remove()
        if self.has_begun:
            self._detector.span_ended()


@guarded(PROBE)
def _queue_final_wait(session: Session, wait: FinalWait, gradients: Any) -> None:
    engine = sys.modules["torch"].autograd.Variable._execution_engine
    engine.queue_callback(partial(_final_wait_began, session, wait))


@guarded(PROBE)
def _final_wait_began(session: Session, wait: FinalWait) -> None:
    if not wait.has_begun:
        wait.has_begun = session.detector.waiting_began(COMMUNICATION, in_backward_pass=True)


@guarded(PROBE)
def expect_final_wait(session: Session, roots: Any) -> FinalWait | None:
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    if getattr(compiler, "compiled_autograd_enabled", False):  # It would trace the hook.
        return None
    root = next((root for root in roots if getattr(root, "grad_fn", None) is not None), None)
    return None if root is None else FinalWait(session, root)
