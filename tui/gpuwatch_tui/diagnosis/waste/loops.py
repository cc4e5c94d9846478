"""Python loops whose time goes on calling operators, and not on their arithmetic."""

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
    unnamed,
)
from gpuwatch_tui.diagnosis.waste.tree import StepPart, StepTree, seconds_of, to_blame

_USUAL_FLOPS_PER_S: Final = 50e9
_FEWEST_REPEATS: Final = 8
_FEWEST_OPERATIONS: Final = 100
_FEWEST_REPEATS_WITHOUT_GRADIENT: Final = 24
_FEWEST_IN_A_RECURRENCE: Final = 48
_RECURRENCE_SHARE: Final = 0.35  # of the step, on nothing but calling its operators
_LEFT_OF_A_RECURRENCE: Final = 0.25
_ARRAY_OPERATION_S: Final = 0.4e-6  # No operation on a tensor or an array is quicker.
_LEAST_ON_ARRAYS: Final = 0.2
_SMALL_OPERATION_S: Final = 25e-6
_LEFT_OF_A_LOOP: Final = 0.06  # where the sizes of its tensors are unknown


def in_loops(tree: StepTree) -> Iterator[Waste]:
    repeated = [part for part in tree.parts if _is_repeated(tree, part)]
    for loop in grouped(repeated, lambda part: (_loop_of(tree, part), part.phase == "other")):
        operations = sum(part.node.operators.count or _operations(part) for part in loop)
        if operations < _FEWEST_OPERATIONS and not any(part.node.module for part in loop):
            continue
        if loop[0].phase == "other" and not _works_on_arrays(loop):
            continue  # Plain Python between steps is `host_code`.
        blamed = to_blame(loop)
        repeats = max(tree.repeats(part) for part in loop)
        evidence = [f"The line runs {units.count(blamed.node.runs, 'time')} in a step."]
        if backward_s := sum(part.backward_s for part in loop):
            evidence.append(f"Its backward pass takes {units.duration(backward_s)} a step.")
        if _sequential_share(loop) > 1 / 3:
            calls_s = min(seconds_of(loop), 2 * OPERATOR_S * operations)
            if repeats >= _FEWEST_IN_A_RECURRENCE and calls_s > _RECURRENCE_SHARE * tree.seconds:
                yield _recurrence(tree, loop, evidence)
            continue
        parts = loop + _around_the_loop(tree, loop)
        left_s = sum(_batched_s(tree, part) for part in parts)
        if left_s < seconds_of(parts) / 2:
            yield Waste(
                f"A Python loop of {operations:,} small operations takes {{share}} of the time, "
                "at {where}",
                _loop_advice(tree, loop),
                parts,
                left_s,
                least_share=0.15 if not backward_s else 0.2,
                evidence=evidence,
                blamed=blamed,
            )
        elif not any(part.node.module or part.node.operators.has_model_arithmetic for part in loop):
            yield unnamed(parts, f"in a loop of {operations:,} operations", least_share=0.35)


def _works_on_arrays(loop: list[StepPart]) -> bool:
    slow = [part for part in loop if part.own_s >= _ARRAY_OPERATION_S * _operations(part)]
    return seconds_of(slow) >= _LEAST_ON_ARRAYS * seconds_of(loop)


def _around_the_loop(tree: StepTree, loop: list[StepPart]) -> list[StepPart]:
    """Returns the lines of a loop's function that prepare or gather its many small pieces."""
    places = {part.place for part in loop}

    def handles_pieces(line: StepPart) -> bool:
        count = line.node.operators.count
        is_many = not count or count >= _FEWEST_REPEATS_WITHOUT_GRADIENT
        is_in_it = not count and tree.repeats(line) >= _FEWEST_REPEATS_WITHOUT_GRADIENT
        return line.place in places or is_in_it or (is_many and _is_small(line))

    return [
        line
        for function in dict.fromkeys(part.function for part in loop)
        for line in tree.functions.get(function, [])
        if line not in loop and handles_pieces(line)
        if line.place in places or not line.node.is_in_loop_function
    ]


def _loop_advice(tree: StepTree, loop: list[StepPart]) -> str:
    if any(map(tree.has_gradient, loop)):
        return "Replace the loop around {line} with operations on whole tensors."
    if loop[0].phase == "other":
        return (
            "Do the work at {line} on all items at once, or less often. For a list of weights, "
            "use a torch._foreach_ function."
        )
    return (
        "Do the work at {line} on whole tensors. It needs no gradient, so you can also do it "
        "when you prepare the data."
    )


def _recurrence(tree: StepTree, loop: list[StepPart], evidence: list[str]) -> Waste:
    operators = sum(part.node.operators.count for part in loop)
    return Waste(
        f"A Python loop of {operators:,} operators, each needing the one before, takes {{share}} "
        "of the time, at {where}",
        "Use a fused layer such as nn.LSTM for the loop around {line}, compile its body, or give "
        "it larger batches.",
        loop,
        left_s=max(
            sum(_work_s(tree, part) for part in loop), _LEFT_OF_A_RECURRENCE * seconds_of(loop)
        ),
        least_share=0.35,
        evidence=evidence,
    )


def _batched_s(tree: StepTree, part: StepPart) -> float:
    """Returns what a repeated part would cost if its repeats were done at once."""
    operators, module = part.node.operators, part.node.module
    if not operators.count:
        calls_s = 2 * OPERATOR_S * _operations(part)  # One such as indexing is several operators.
        return max(_LEFT_OF_A_LOOP * part.seconds, part.seconds - calls_s)
    if operators.has_model_arithmetic and not (module and module.flops) and not _is_small(part):
        return part.seconds  # Its arithmetic is unknown, and may well explain its time.
    calls_s = min(part.seconds, 4 * OPERATOR_S * operators.count) * _sequential_share([part])
    return min(part.seconds, _work_s(tree, part) + calls_s)


def _work_s(tree: StepTree, part: StepPart) -> float:
    """Returns what its arithmetic and its results cost, forward and backward."""
    work_s = part.node.operators.elements * ELEMENT_S
    if (module := part.node.module) is not None:
        work_s += module.flops / (tree.step.float32_flops_per_s or _USUAL_FLOPS_PER_S)
        work_s += module.weight_elements * ELEMENT_S
    return (1 + BACKWARD_WORK) * work_s


def _operations(part: StepPart) -> int:
    return max(part.node.operations, part.node.recorded_operators, part.node.runs)


def _is_small(part: StepPart) -> bool:
    return part.own_s <= _SMALL_OPERATION_S * _operations(part)


def _sequential_share(parts: list[StepPart]) -> float:
    count = sum(part.node.operators.count for part in parts)
    return sum(part.node.operators.sequential for part in parts) / count if count else 0.0


def _is_repeated(tree: StepTree, part: StepPart) -> bool:
    node = part.node
    if node.kind not in ("line", "module", "layer") or part.update is not None:
        return False
    if part.phase not in (*COMPUTING, "other") or node.blocked_ns > node.time_ns / 2:
        return False
    if node.operators.count:
        return tree.repeats(part) >= _FEWEST_REPEATS
    is_model = node.kind != "line" and part.is_in_frozen_model
    is_often = tree.repeats(part) >= _FEWEST_REPEATS_WITHOUT_GRADIENT
    return is_often and _is_small(part) and not is_model


def _loop_of(tree: StepTree, part: StepPart) -> object:
    """Returns the function that holds the outermost loop around a part."""
    repeated = [each for each in part.ancestors() if tree.repeats(each) >= _FEWEST_REPEATS]
    return (repeated[-1] if repeated else part).function
