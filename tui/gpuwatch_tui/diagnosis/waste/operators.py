"""Lines and layers that take far more time than their arithmetic or their size explains."""

from collections.abc import Iterator
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.rule import COMPUTING
from gpuwatch_tui.diagnosis.waste.cause import (
    BACKWARD_WORK,
    ELEMENT_S,
    OPERATOR_S,
    Waste,
    grouped,
    lines_in_step,
    unnamed,
)
from gpuwatch_tui.diagnosis.waste.tree import StepPart, StepTree, seconds_of

_LAYER_EFFICIENCY: Final = 0.9  # A layer gets this share of the speed of a bare product.
_SLOW_LAYER_RATIO: Final = 5
_SLOW_ELEMENT_S: Final = 40e-9
_LARGE_BROADCAST: Final = 500_000
_LEFT_OF_A_BROADCAST: Final = 0.05


def slow_lines(tree: StepTree) -> Iterator[Waste]:
    with_operators = [part for part in lines_in_step(tree) if part.node.operators.count]
    lines = [part for part in with_operators if not part.node.operators.has_model_arithmetic]
    # A product can broadcast too, by copying one matrix for each item of a batch.
    broadcasting = [part for part in with_operators if part.node.operators.broadcast_elements]
    for parts in grouped(list(dict.fromkeys(lines + broadcasting)), lambda part: part.function):
        size = max(part.node.operators.broadcast_elements for part in parts)
        if size >= _LARGE_BROADCAST:
            large = [part for part in parts if part.node.operators.elements >= size]
            yield Waste(
                f"A broadcast to {size:,} elements takes {{share}} of the time, at {{where}}",
                "Rewrite {line} so that it does not build that tensor: try torch.einsum, a matrix "
                "product or torch.cdist.",
                large,
                _LEFT_OF_A_BROADCAST * seconds_of(large),
                least_share=0.4,
            )
    for parts in grouped(lines, lambda part: part.place) + grouped(lines, tree.helper_or_line):
        operators = units.count(sum(part.node.operators.count for part in parts), "operator")
        if _is_slow_for_its_size(parts):
            yield unnamed(parts, f"in {operators}, too slow for the tensors' size", least_share=0.3)
        else:
            yield unnamed(parts, f"in {operators} outside the model's layers", least_share=0.5)


def slow_layers_without_weights(tree: StepTree) -> Iterator[Waste]:
    """These pool, resample or reparametrise, and should cost little beside the others."""
    for part in tree.parts:
        module, operators = part.node.module, part.node.operators
        if part.node.kind != "layer" or not module or module.has_weights or not operators.count:
            continue
        if _is_slow_for_its_size([part]):
            yield unnamed([part], "a layer that is slow for its size", least_share=0.4)


def _is_slow_for_its_size(parts: list[StepPart]) -> bool:
    count = sum(part.node.operators.count for part in parts)
    elements = sum(part.node.operators.elements for part in parts)
    return seconds_of(parts) > elements * _SLOW_ELEMENT_S + count * 10 * OPERATOR_S


def slow_layers(tree: StepTree) -> Iterator[Waste]:
    if not (rate := tree.step.float32_flops_per_s):
        return

    def explained_s(part: StepPart) -> float:
        module, work = part.node.module, 1 + BACKWARD_WORK * bool(part.node.operators.count)
        assert module is not None
        read = module.result_elements + module.weight_elements * tree.repeats(part) * tree.passes
        arithmetic_s = max(module.flops / rate / _LAYER_EFFICIENCY, read * ELEMENT_S)
        return work * (arithmetic_s + 2 * part.node.runs * OPERATOR_S)

    layers = [part for part in tree.parts if part.node.module and part.node.module.flops]
    layers = [part for part in layers if part.phase in COMPUTING]
    for parts in grouped(layers, lambda part: part.module and part.module.dtype):
        dtype = _plain(str(parts[0].module and parts[0].module.dtype))
        if dtype == "float32":
            parts = [p for p in parts if p.seconds > _SLOW_LAYER_RATIO * 2 * explained_s(p)]
            summary = "Layers that are far too slow for their size take"
            advice = (
                "At {line}, try torch.set_flush_denormal(True), contiguous or channels-last "
                "inputs, or another shape of layer."
            )
            left_s = None
        else:
            summary = f"Layers in {dtype}, which is slow on this CPU, take"
            advice = "Run the model in float32."
            left_s = sum(map(explained_s, parts))
            if dtype == "float64":
                advice = "Run the model in float32, unless it needs the precision."
                left_s = max(left_s, seconds_of(parts) / 2)
            elif seconds_of(parts) < _SLOW_LAYER_RATIO / 2 * left_s:
                continue
        if parts:
            flops = sum(part.module.flops for part in parts if part.module)
            reached = flops / (sum(part.own_s for part in parts) or 1)
            yield Waste(
                summary + " {share} of the time, most of all at {where}",
                advice,
                parts,
                left_s,
                least_share=0.3 if left_s else 0.5,
                evidence=[
                    f"They reach {reached / 1e9:,.1f} GFLOP/s. A plain float32 matrix product "
                    f"reaches {rate / 1e9:,.0f} GFLOP/s here."
                ],
            )


def _plain(text: str) -> str:
    """Keeps a name from the script from being read as a field to fill in."""
    return text.replace("{", "{{").replace("}", "}}")
