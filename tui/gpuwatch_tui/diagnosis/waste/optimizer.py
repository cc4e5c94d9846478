"""An optimizer whose step costs more than its weights explain."""

from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.waste.cause import Waste
from gpuwatch_tui.diagnosis.waste.tree import StepTree, seconds_of, to_blame

_ADAM_ELEMENT_S: Final = 8e-9
_ADAM_TENSOR_S: Final = 60e-6
_ADAM_ELEMENT_ON_A_GPU_S: Final = 0.1e-9
_MANY_TENSORS: Final = 600


def in_optimizer(tree: StepTree, device_s: float | None) -> Waste | None:
    """Sets an optimizer's time against that of an ordinary Adam on the same weights. `device_s` is
    its time in a step on a device."""
    parts, weights = [part for part in tree.parts if part.update is not None], tree.step.weights
    if not parts or not weights.tensors or any(part.node.kind == "backward" for part in parts):
        return None  # With a closure, the step holds the model too.
    seconds = seconds_of(parts) if device_s is None else device_s
    element_s = _ADAM_ELEMENT_S if device_s is None else _ADAM_ELEMENT_ON_A_GPU_S
    adam_s = weights.elements * element_s + weights.tensors * _ADAM_TENSOR_S
    sizes = f"It updates {weights.elements:,} weights in {units.count(weights.tensors, 'tensor')}."
    unread = weights.unread_elements / max(1, weights.elements)
    extra_s, blamed, least_share = seconds - seconds_of(parts), to_blame(parts), 0.3
    if seconds > 2.5 * adam_s:
        what, left_s = "The optimizer", adam_s / 2
        advice = "Do the work at {line} less often than every step, or use a simpler optimizer."
    elif unread > 0.8:
        what, left_s, least_share = "Updating whole embedding tables", (1 - unread) * seconds, 0.45
        advice = "A step reads few of their rows: use sparse=True, with SparseAdam or plain SGD."
        if weights.table_node in range(len(tree.parts)) and device_s is None:
            extra_s += tree.parts[weights.table_node or 0].backward_s
    elif weights.tensors >= _MANY_TENSORS and weights.tensors * _ADAM_TENSOR_S > adam_s / 2:
        what, left_s, least_share = "Updating many small tensors", seconds / 5, 0.35
        advice = "Give the optimizer fused=True, or keep the weights in fewer, larger tensors."
    else:
        return None
    summary = what + " takes {share} of the time, at {where}"
    return Waste(summary, advice, parts, left_s, least_share, [sizes], blamed, extra_s, False)
