"""Work in a step that training does not need there."""

from collections.abc import Iterator
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.waste.cause import Waste, grouped, lines_in_step, unnamed
from gpuwatch_tui.diagnosis.waste.tree import StepPart, StepTree, seconds_of, to_blame

_FEWEST_MODULES_BUILT: Final = 4
_FEW_READ: Final = 0.05


def rebuilt_models(tree: StepTree) -> Iterator[Waste]:
    def built(part: StepPart) -> int:
        return sum(each.node.modules_built for each in part.subtree)

    if (count := sum(part.node.modules_built for part in tree.parts)) < _FEWEST_MODULES_BUILT:
        return
    # A line that builds a model, and does not also run or train one, is all set-up.
    setting_up = [
        part
        for part in tree.parts
        if built(part) and all(each.node.kind == "line" for each in part.subtree)
    ]
    if parts := list(dict.fromkeys(each for part in setting_up for each in part.subtree)):
        builder = max(setting_up, key=lambda part: seconds_of(part.subtree))
        yield Waste(
            "Building or copying a model in every step takes {share} of the time, at {where}",
            "Build and load it once, before the loop. To refresh a copy, use load_state_dict.",
            parts,
            left_s=0.0,
            least_share=0.15,
            evidence=[f"Each step makes {units.count(count, 'new module')}."],
            blamed=to_blame([builder]),
        )


def without_gradient(tree: StepTree) -> Iterator[Waste]:
    def trains_nothing(part: StepPart) -> bool:
        # Of many copies of one hook, the loss may read what one has kept.
        is_mostly_unread = part.node.operators.count < _FEW_READ * part.node.recorded_operators
        if part.node.is_in_hook and is_mostly_unread and tree.step.is_whole:
            return True
        if tree.has_gradient(part) or part.update is not None:
            return False
        if part.phase == "backward":
            return part.node.is_in_hook
        return part.node.is_in_hook or not (part.is_in_frozen_model or _infers_only(tree))

    lines = [part for part in lines_in_step(tree) if trains_nothing(part)]
    for parts in grouped(lines, _cause_of):
        evidence = ["The backward pass goes through almost none of its operators."]
        if sum(part.node.blocked_ns for part in parts) > sum(p.node.time_ns for p in parts) / 2:
            evidence.append("It spends most of that time waiting, not computing.")
        if to_blame(parts).node.is_in_hook:
            what, advice = "A hook that trains nothing", "Remove the hook, or run it less often."
        else:
            what = "Work that no gradient flows through"
            advice = "Take {line} out of the step: do it once, or in the dataset, or less often."
        summary = what + " takes {share} of the time, at {where}"
        yield Waste(summary, advice, parts, 0.0, least_share=0.22, evidence=evidence)


def _infers_only(tree: StepTree) -> bool:
    return not tree.step.weights.tensors and tree.step.is_whole


def beside_the_layers(tree: StepTree) -> Iterator[Waste]:
    """Where nothing is trained there is no graph to read, and only a large share says anything."""
    lines = [
        part
        for part in lines_in_step(tree)
        if (part.is_in_frozen_model or _infers_only(tree)) and not part.node.recorded_operators
        if not part.node.multiplies_matrices and part.update is None and not tree.has_gradient(part)
    ]
    for parts in grouped(lines, tree.helper_or_line):
        yield unnamed(parts, "outside the model's layers", least_share=0.3)


def earlier_graphs(tree: StepTree) -> Iterator[Waste]:
    earlier = tree.step.earlier_operators.count
    passes = [part for part in tree.parts if part.node.kind == "backward"]
    if passes and earlier > 2 * sum(part.node.recorded_operators for part in tree.parts) > 0:
        yield Waste(
            f"Backpropagating through {earlier:,} operators of earlier steps takes {{share}} of "
            "the time, at {where}",
            "Detach the state that one step hands to the next, and drop retain_graph=True.",
            passes,
            left_s=seconds_of(passes),
            least_share=0.25,
            extra_s=tree.earlier_backward_s,
        )


def unused_layers(tree: StepTree) -> Iterator[Waste]:
    """Finds the parts of a trained model that run with gradients, and that the loss never reads.
    A whole model that is detached may well be needed, as a GAN's generator is."""

    def is_trained(part: StepPart) -> bool:
        return any(each.node.operators.count for each in part.subtree)

    unused = [
        each
        for part in tree.parts
        if part.node.module and part.phase == "forward" and not is_trained(part)
        if part.parent and part.parent.owner and is_trained(part.parent.owner)
        if any(each.node.recorded_operators for each in part.subtree)
        for each in part.subtree
    ]
    if unused and tree.step.is_whole:
        yield Waste(
            "Layers whose results the loss does not use take {share} of the time, at {where}",
            "Skip the layers at {line} while training, if nothing else needs them.",
            unused,
            left_s=0.0,
            least_share=0.3,
        )


def discarded_results(tree: StepTree) -> Iterator[Waste]:
    for part in tree.parts:
        operators = part.node.operators
        if (share := operators.discarded_elements / max(1, operators.elements)) > 0.5:
            yield Waste(
                "A matrix product whose result is mostly unused takes {share} of the time, "
                "at {where}",
                "At {line}, pick the rows or pairs that are needed first, and multiply only those.",
                [part],
                left_s=(1 - share) * part.seconds,
                least_share=0.3,
                evidence=[f"The loss uses at most {units.percent(1 - share)} of the result."],
            )


def _cause_of(part: StepPart) -> object:
    """A helper or a hook is one cause, whatever calls it. So is one line of the training loop."""
    cause = part
    for outer in (part, *part.ancestors()):
        if outer.node.is_in_loop_function:
            return outer if outer.function == cause.function else cause.function[1:]
        if outer.node.kind != "line":
            break
        cause = outer
    return cause.function[1:]
