"""Times backward passes, at the one call that `backward` and `autograd.grad` both go through."""

import sys
from functools import partial
from threading import get_ident
from typing import Any, Final, NamedTuple

from gpuwatch.probes import guard
from gpuwatch.probes.guard import Arguments, Options, guarded, opaque, timed
from gpuwatch.probes.torch import graphs, inputs, peers, sampled_step, torch_state
from gpuwatch.probes.torch.memory import gauge
from gpuwatch.probes.torch.numerics import probe as numerics
from gpuwatch.probes.torch.sampled_step import SampledStep, TimedPass
from gpuwatch.probes.torch.step_sampler import StepSampler
from gpuwatch.session.session import Session

PROBE: Final = "the backward probe"


class _Running(NamedTuple):
    is_outermost: bool = True
    is_functional: bool = False
    final_wait: peers.FinalWait | None = None
    sampled: tuple[SampledStep, TimedPass] | None = None


_USUAL: Final = _Running()
_INNER: Final = _Running(is_outermost=False)
_FUNCTIONAL: Final = _Running(is_functional=True)


@guarded(PROBE)
def install(session: Session, torch: Any) -> None:
    run = torch.autograd._engine_run_backward
    plain = timed(session, PROBE, run, _began, _ended)
    call = session.fast_path.around_backward(run, plain, partial(guarded(PROBE)(_ended), session))
    torch.autograd._engine_run_backward = opaque(guard.in_place_of(run)(call))


def _began(session: Session, arguments: Arguments, options: Options) -> _Running | None:
    running = _tell_timeline(session, arguments, options)
    step = session.state(StepSampler).step
    if step is not None and step.follower is not None:
        step.follower.backward_begins(step, arguments)
    if step is not None and step.is_timed and (timed_pass := _time_nodes(session, step, arguments)):
        return (running or _INNER)._replace(sampled=(step, timed_pass))
    return running


@guarded(sampled_step.PROBE)
def _time_nodes(session: Session, step: SampledStep, arguments: Arguments) -> TimedPass | None:
    roots, wanted = arguments[0], arguments[4]
    return step.backward_begins(roots, runs_every_node=not wanted)


@guarded(sampled_step.PROBE)
def _nodes_timed(session: Session, step: SampledStep, timed_pass: TimedPass) -> None:
    step.backward_ended(timed_pass)


def _tell_timeline(session: Session, arguments: Arguments, options: Options) -> _Running | None:
    detector, roots, has_optimizer = session.detector, arguments[0], session.counter.has_optimizer
    is_functional = False
    if not options.get("accumulate_grad"):
        # On a model in eval mode, `autograd.grad` is an attack or a saliency map.
        if has_optimizer and detector.phases.is_probing_model:
            return None
        # With `create_graph` it computes a term of the loss, such as a gradient penalty.
        is_functional = bool(arguments[3])
        if is_functional and not _is_a_final_func_grad(roots, arguments[4], has_optimizer):
            return None
    counts_inputs = detector.batches.inputs.is_wanted or not session.counter.has_run_backward
    if not detector.backward_began():
        if get_ident() != detector.thread and not peers.is_in_backward_pass():
            detector.backward_elsewhere()
        if (graph := graphs.being_captured(session)) is not None:
            graph.note_backward()
        # Reentrant checkpointing nests passes, and DDP may wait at the end of any of them.
        if detector.has_peers and detector.in_backward and peers.is_in_backward_pass():
            return _Running(is_outermost=False, final_wait=peers.expect_final_wait(session, roots))
        return None
    if counts_inputs:
        inputs.pass_ended(session, roots)
    if torch_state.work_begins(session, roots):
        session.state(StepSampler).start(session)
        detector.has_peers |= bool(peers.has_peers(session))
    gauge.backward_begins(session, roots)
    # Beside an optimizer, `autograd.grad` may be of anything.
    if options.get("accumulate_grad") or not session.counter.has_updated:
        numerics.backward_begins(session, roots)
    if detector.has_peers:
        return _Running(True, is_functional, peers.expect_final_wait(session, roots))
    return _FUNCTIONAL if is_functional else _USUAL


def _is_a_final_func_grad(roots: Any, wanted: Any, has_optimizer: bool) -> bool:
    """`torch.func.grad` always sets `create_graph`. Its result is a term of a loss if another
    transform differentiates it, or if it leads back to weights that an optimizer may train."""
    torch = sys.modules["torch"]
    transforms = torch._C._functorch
    kinds = [level.key().name for level in transforms.get_interpreter_stack() or ()]
    if kinds.count("Grad") != 1 or "Jvp" in kinds:
        return False

    def plain(tensor: Any) -> Any:
        while transforms.is_functorch_wrapped_tensor(tensor):
            tensor = transforms.get_unwrapped(tensor)
        return tensor

    if not any(plain(root).requires_grad for root in roots):
        return True
    is_of_weights = all(isinstance(plain(each), torch.nn.Parameter) for each in wanted)
    return is_of_weights and not has_optimizer


def _ended(
    session: Session, running: _Running | None, gradients: Any, raised: BaseException | None
) -> None:
    running = running or _USUAL  # The fast path has no token.
    if running.final_wait is not None:
        running.final_wait.end()
    if running.sampled is not None:
        step, timed_pass = running.sampled
        timed_pass.unhook()
        _nodes_timed(session, step, timed_pass)
    if running.is_outermost:
        session.detector.backward_ended(raised is None, running.is_functional)
        gauge.backward_ended(session)
