"""Time by module, worded for the view, the JSON and the report."""

from collections.abc import Iterator
from typing import Any, Final

from gpuwatch.records.modules import Limit, Unseen
from gpuwatch_tui import units
from gpuwatch_tui.model.modules import ModuleTrees, TimedModule
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.outputs.documents.blocks import Block, Heading, PageOnly, Remark, TableBlock
from gpuwatch_tui.outputs.printing import clipped

_MOST_IN_TEXT: Final = 8
_MOST_ON_A_PAGE: Final = 60
_NAME_IN_TEXT: Final = 36
_NAME_ON_A_PAGE: Final = 80
_MOST_NAMED: Final = 3
_LONGEST_KIND: Final = 40

WHY_UNSEEN: Final[dict[Unseen, str]] = {
    "compiled": "compiled by torch.compile",
    "script": "TorchScript",
    "graph": "run as a CUDA graph",
    "threads": "run on DataParallel's threads",
    "too_many": "the model is too large to list whole",
}
_LIMITS: Final[dict[Limit, str]] = {
    "no_modules": "No module's call was seen in the sampled steps: the job uses none, or calls "
    "them from inside a compiled function.",
    "compiled": "Modules that a compiled function calls cannot be seen.",
    "graph": "Modules inside the step's CUDA graph cannot be seen.",
    "too_large": "Modules are not timed: a step calls too many, or its graph is too large.",
    "device": "The model is on a device that is not being timed, so its modules have no times.",
    "devices": "The model spans several GPUs. Only the GPU that computes the loss is timed. A "
    "module on another GPU shows as a wait in the module after it.",
    "compiled_backward": "The backward pass is compiled whole, so its time by module is unknown.",
}


def full_name(trees: ModuleTrees, module: TimedModule) -> str:
    """Names a module, with its model if that is needed to tell which is meant."""
    if not module.name:
        return module.model
    return f"{module.model}.{module.name}" if trees.has_several_models else module.name


def kind(module: TimedModule, width: int = _LONGEST_KIND) -> str:
    """Gives its class and the number of copies, which is never cut."""
    copies = f" ×{module.copies:,}" if module.copies > 1 else ""
    return clipped(module.type, max(1, width - len(copies))) + copies


def share(trees: ModuleTrees, seconds: float) -> float:
    return seconds / trees.total_s if trees.total_s else 0.0


def notes(run: Run) -> list[str]:
    """Says where it cannot see."""
    if (trees := run.lead.modules) is None:
        return []
    unseen: dict[Unseen, list[str]] = {}
    for root in trees.folded_roots:
        for why, module in _outermost_unseen(root):
            unseen.setdefault(why, []).append(full_name(trees, module))
    found = [_LIMITS[limit] for limit in trees.record.limits]
    for why, names in unseen.items():
        listed = ", ".join(names[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            listed += f" and {len(names) - _MOST_NAMED:,} more"
        found.append(
            f"Cannot see inside {listed} ({WHY_UNSEEN[why]}). The time shown includes the parts."
        )
    return found


def _outermost_unseen(module: TimedModule) -> Iterator[tuple[Unseen, TimedModule]]:
    if module.unseen is not None:
        yield module.unseen, module
    else:
        for child in module.children:
            yield from _outermost_unseen(child)


def method(run: Run, trees: ModuleTrees) -> str:
    """Says where the times come from, as in "5 sampled steps, timed on the GPU"."""
    text = units.count(trees.record.sampled_steps, "sampled step")
    if run.world_size > 1:
        text += f" of rank {run.lead.rank}"
    return f"{text}, timed on the GPU" if trees.record.device_timed else text


def as_objects(run: Run) -> list[dict[str, Any]] | None:
    if (trees := run.lead.modules) is None or not trees.roots:
        return None
    return [
        {
            "name": module.name,
            "type": module.type,
            "forward_s": module.forward_s,
            "backward_s": module.backward_s,
            "model": module.model,
        }
        for module in trees.largest_first()
    ]


def section(run: Run) -> Iterator[Block]:
    if (trees := run.lead.modules) is None:
        return
    yield Heading("Modules")
    if modules := trees.largest_first(folded=True):
        yield Remark(
            f"Modules take ~{units.duration(trees.total_s)} of a step, from {method(run, trees)}. "
            "Each one's time leaves out the modules that it calls."
        )
        yield _table(trees, modules[:_MOST_IN_TEXT], "Module", _NAME_IN_TEXT)
        if rest := modules[_MOST_IN_TEXT:_MOST_ON_A_PAGE]:
            yield PageOnly(_table(trees, rest, "Smaller modules", _NAME_ON_A_PAGE))
    yield from map(Remark, notes(run))


def _end_of(name: str, width: int) -> str:
    """Cuts a long name's start, since its end says most."""
    return clipped(units.printable(name)[::-1], width)[::-1]


def _table(
    trees: ModuleTrees, modules: list[TimedModule], title: str, name_width: int
) -> TableBlock:
    rows = [
        (
            _end_of(full_name(trees, module), name_width),
            kind(module),
            units.duration_beside(module.forward_s, modules[0].self_s),
            units.duration_beside(module.backward_s, modules[0].self_s),
            units.percent(share(trees, module.self_s)),
        )
        for module in modules
    ]
    header = (title, "type", "forward", "backward", "share")
    return TableBlock(header, rows, "<<>>>", elastic=[1])
