"""Reads the tensor that `backward` is called on, the gradients' norm where the script computes one,
and a scaler's scale. Trainers hide NaN from their logs, so those will not do."""

import ctypes
import math
import sys
from collections.abc import Callable
from typing import Any, Final

from gpuwatch.probes.guard import Arguments, Options, guarded, timed, uncompiled
from gpuwatch.probes.torch import drawn_indices
from gpuwatch.probes.torch.known_models import Known, unseen_by_modes
from gpuwatch.probes.torch.numerics import origin
from gpuwatch.probes.torch.numerics.readings import Readings, on_host, plain
from gpuwatch.probes.torch.torch_state import TorchState
from gpuwatch.records.structs import AnyRecord
from gpuwatch.sampling.number_readings import LOSS, Kind
from gpuwatch.sampling.numerics import NumericsLog
from gpuwatch.session.session import Session

PROBE: Final = "the NaN probe"
_FREE_LOOKS: Final = 4
_LOOKING_SHARE: Final = 0.005  # of the job's time, for a job with many bad batches
# Two more sums and copies cost the host tens of microseconds, so shorter steps go without.
_SHORTEST_WITNESSED_NS: Final = 20_000_000
_MOST_UPDATERS: Final = 16
_LARGEST_WITNESS: Final = 1 << 22  # values
# These multiply the loss by a scale that we cannot see.
_OWN_SCALERS: Final = ("deepspeed.runtime.engine", "megatron.core", "apex.amp")


class _Watch:
    def __init__(self) -> None:
        self.readings = Readings()
        self.log: NumericsLog | None = None
        self.has_scaler = False
        self.awaits_update = False
        self.updaters: list[int] = []  # the optimizers that have followed a pass, the latest last
        self.has_rivals = False  # They take turns, so each has a loss of its own.
        self.last_call_ns = 0
        self._last_bad_step = -2
        self._looks = self._next_look_ns = 0

    def may_look(self, step: int, now_ns: int) -> bool:
        """Only the first of a run of bad steps is looked into."""
        earlier, self._last_bad_step = self._last_bad_step, step
        return step > earlier + 1 and (self._looks < _FREE_LOOKS or now_ns >= self._next_look_ns)

    def has_looked(self, began_ns: int, now_ns: int) -> None:
        self._looks += 1
        self._next_look_ns = now_ns + int((now_ns - began_ns) / _LOOKING_SHARE)


@guarded(PROBE)
def install(session: Session, torch: Any) -> None:
    clipping, scaler = torch.nn.utils.clip_grad, torch.amp.GradScaler
    if hasattr(clipping, "_get_total_norm"):  # from torch 2.6 on
        total_norm = timed(session, PROBE, clipping._get_total_norm, _is_of_gradients, _norm_known)
        clipping._get_total_norm = torch.nn.utils.get_total_norm = total_norm
    # FSDP's scaler has an `update` of its own, which calls this too.
    check = scaler._check_scale_growth_tracker
    scaler._check_scale_growth_tracker = timed(session, PROBE, check, _scaler_used)


def _start(session: Session, watch: _Watch) -> None:
    watch.log = NumericsLog(session.scalars.observe_steps)
    if session.publisher is not None:
        session.publisher.sources.append(lambda t_ns, is_last: _judge(session, t_ns, is_last))
    session.fast_path.before_backward = _quick_reader(session, watch)


@guarded(PROBE, is_timing=False)
def _judge(session: Session, t_ns: int, is_last: bool) -> list[AnyRecord]:
    watch = session.state(_Watch)
    if (log := watch.log) is None:
        return []
    log.is_one_loss = not watch.has_rivals
    log.is_scale_known = not any(name in sys.modules for name in _OWN_SCALERS)
    log.should_fall = not session.phases.rollouts.were_seen
    return log.read(watch.readings.arrived(), t_ns, is_last)


def _quick_reader(session: Session, watch: _Watch) -> Callable[[Any], object]:
    """Gives a reader with a short cut for the usual loss, which is one finite float on a CPU."""
    torch = sys.modules["torch"]
    tensor_class, float32, counter = torch.Tensor, torch.float32, session.counter
    has_mode, is_finite = torch._C._len_torch_function_stack, math.isfinite
    float_at, append = ctypes.c_float.from_address, watch.readings.queue.append

    @uncompiled
    def read(roots: Any) -> None:
        try:
            if (
                len(roots) == 1
                and type(root := roots[0]) is tensor_class
                and not has_mode()
                and root.dtype is float32
                and root.is_cpu
                and not root.ndim
                and (address := root.data_ptr())
                and is_finite(value := float_at(address).value)
            ):
                return append((LOSS, counter.steps, value, None))
        except RuntimeError:  # It has no memory of its own.
            pass
        return _read_any(session, roots)

    return read


@guarded(PROBE, is_timing=False)
def backward_begins(session: Session, roots: Any) -> None:
    watch = session.state(_Watch)
    if watch.log is None:
        _start(session, watch)
    watch.awaits_update = True
    session.fast_path.before_backward(roots)


@guarded(PROBE, is_timing=False)
def _read_any(session: Session, roots: Any) -> None:
    watch = session.state(_Watch)
    watch.awaits_update = True
    with unseen_by_modes():
        for root in roots:
            if (loss := plain(root)) is None or loss.numel() != 1:
                continue
            if loss.is_cpu:
                _read_loss(session, watch, loss, root)
            elif _may_launch(session):
                batch = drawn_indices.of_batch_in_use(session)
                watch.readings.send_for(LOSS, session.counter.steps, loss, batch)


def _may_launch(session: Session) -> bool:
    if session.state(TorchState).capturing:
        return False
    return not sys.modules["torch"].cuda.is_current_stream_capturing()


def _read_loss(session: Session, watch: _Watch, loss: Any, root: Any) -> None:
    value, ended, queue = on_host(loss), session.counter.steps, watch.readings.queue
    detail = None if math.isfinite(value) else drawn_indices.of_batch_in_use(session)
    if detail is not None and watch.may_look(ended, began_ns := session.detector.now_ns()):
        found = origin.of_loss(session.state(Known), root)
        bad = math.nan if found.is_nan else math.inf
        detail.clue = found.clue
        if found.origin is not None:
            queue.append((Kind.LOOKED, ended, 0.0, None))
        if found.origin == "batch":
            queue.append((Kind.INPUT, ended, bad, None))
        elif found.origin == "gradients":
            earlier = drawn_indices.of_batch_in_use(session, back=1)
            earlier.clue = found.clue
            queue.append((Kind.WEIGHTS, ended, bad, earlier))
        watch.has_looked(began_ns, session.detector.now_ns())
    queue.append((LOSS, ended, value, detail))


@guarded(PROBE, is_timing=False)
def model_called_on_gpu(session: Session, model: Any, given: Any) -> None:
    """Sums the model's input and its first small weight, which later tell where a NaN began."""
    watch, now_ns, ended = session.state(_Watch), session.detector.now_ns(), session.counter.steps
    since_ns, watch.last_call_ns = now_ns - watch.last_call_ns, now_ns
    torch = sys.modules["torch"]
    if since_ns < _SHORTEST_WITNESSED_NS or watch.log is None or torch.autograd._profiler_enabled():
        return
    with unseen_by_modes():
        if given is not None and not given.is_floating_point():
            watch.readings.queue.append((Kind.INPUT, ended, 0.0, None))
        for kind, tensor in ((Kind.INPUT, given), (Kind.WEIGHTS, _first_small_weight(model))):
            values = plain(tensor)
            # To sum any other type as 32 bits, torch would first make a copy.
            is_summable = values is not None and values.element_size() in (2, 4)
            if is_summable and values.is_cuda and _may_launch(session):
                watch.readings.send_for(kind, ended, values.sum(dtype=torch.float32))


def _first_small_weight(model: Any) -> Any:
    """Bad gradients from any later layer reach all of it. They reach few rows of an embedding."""
    torch = sys.modules["torch"]
    for module, _ in zip(torch.nn.Module.modules(model), range(16), strict=False):
        for _, weight in vars(module)["_parameters"].items():
            if type(weight) is not torch.nn.Parameter or isinstance(module, torch.nn.Embedding):
                continue
            # A library that shards or moves weights marks them. Hugging Face's mark is harmless.
            is_unmarked = vars(weight).keys() <= {"_is_hf_initialized"}
            if is_unmarked and weight.requires_grad and weight.numel() <= _LARGEST_WITNESS:
                return weight
    return None


def _is_of_gradients(session: Session, arguments: Arguments, options: Options) -> bool | None:
    """A script may take the norm of its weights too."""
    tensors = arguments[0] if arguments else None
    if type(tensors) not in (list, tuple) or not tensors:
        return None
    return None if isinstance(tensors[0], sys.modules["torch"].nn.Parameter) else True


def _norm_known(session: Session, token: object, total: Any, raised: BaseException | None) -> None:
    watch, ended = session.state(_Watch), session.counter.steps
    if watch.log is None:
        return
    with unseen_by_modes():
        if (norm := plain(total)) is None or norm.numel() != 1:
            return
        if norm.is_cuda:
            if _may_launch(session):
                watch.readings.send_for(Kind.NORM, ended, norm)
            return
        value, detail, began_ns = on_host(norm), None, session.detector.now_ns()
        if not math.isfinite(value) and not watch.has_scaler and watch.may_look(ended, began_ns):
            # Clipping will spread the bad values to every gradient.
            detail = drawn_indices.of_batch_in_use(session)
            detail.clue = origin.of_gradients(session.state(Known))
            watch.has_looked(began_ns, session.detector.now_ns())
        watch.readings.queue.append((Kind.NORM, ended, value, detail))


def _scaler_used(session: Session, arguments: Arguments, options: Options) -> None:
    watch, ended = session.state(_Watch), session.counter.steps
    watch.has_scaler = True
    if watch.log is None or arguments[1:] != ("update",):
        return
    with unseen_by_modes():
        if (scale := plain(arguments[0]._scale)) is not None and scale.is_cpu:
            watch.readings.queue.append((Kind.SCALE, ended, on_host(scale), None))
        elif scale is not None and _may_launch(session):
            watch.readings.send_for(Kind.SCALE, ended, scale)


def optimizer_made(session: Session, optimizer: int) -> None:
    watch = session.state(_Watch)  # A new object can have the id of an old one.
    watch.updaters = [each for each in watch.updaters[-_MOST_UPDATERS:] if each != optimizer]


def update_ended(session: Session, optimizer: int, has_ended_a_step: bool) -> None:
    watch, ended = session.state(_Watch), session.counter.steps
    follows_a_pass, watch.awaits_update = watch.awaits_update, False
    if not follows_a_pass:
        return
    if optimizer not in watch.updaters[-1:]:
        watch.has_rivals = optimizer in watch.updaters
        watch.updaters = [*(each for each in watch.updaters if each != optimizer), optimizer]
        if not watch.has_rivals and ended > 1:
            watch.readings.queue.append((Kind.NEW_OPTIMIZER, ended, 0.0, None))
    if not has_ended_a_step and not session.counter.is_by_hand:
        watch.readings.queue.append((Kind.JOINED, ended, 0.0, None))
