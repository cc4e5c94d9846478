"""Shows the first call of a model in each pass to the probes of memory and of NaN."""

import sys
from typing import Any

from gpuwatch.probes.guard import Arguments, Options, guarded
from gpuwatch.probes.torch.input_layout import main_tensor
from gpuwatch.probes.torch.memory import failure, gauge
from gpuwatch.probes.torch.numerics import probe as numerics
from gpuwatch.session.session import Session


@guarded(gauge.PROBE, is_timing=False)
def called(
    session: Session, model: Any, trains: bool, args: Arguments, kwargs: Options, is_quick: bool
) -> None:
    """A step that `is_quick` is on the fast path, where its end would not be seen."""
    state = session.state(gauge.Gauge)
    with sys.modules["torch"]._C.DisableTorchFunction():
        given = main_tensor(args, kwargs)
        is_largest = state.call.note(model, given, trains, session.counter.steps)
    if not is_quick:
        gauge.model_called(session, model, is_largest)
    if state.is_on_gpu:
        if not session.fast_path.is_on_gpu:
            session.fast_path.is_on_gpu = True
            failure.observe(session)
        if trains:
            numerics.model_called_on_gpu(session, model, given)
