"""Finds the model that a called module belongs to, and lists that model's modules by name.

It holds no module, since a script that drops one model to make another must get the memory back.
"""

import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import Any, Final, NamedTuple

from gpuwatch.probes.torch.frame_locals import locals_of
from gpuwatch.records.modules import Unseen

_MOST_MODELS: Final = 256
_MOST_FRAMES: Final = 24
_CONTAINERS: Final = ("ModuleList", "ModuleDict")
_WRAPPERS: Final[dict[str, Unseen]] = {"OptimizedModule": "compiled", "DataParallel": "threads"}


class WeightKind(NamedTuple):
    dtype: str
    is_trainable: bool


Weights = Counter[WeightKind]  # how many parameters there are of each kind


@dataclass(eq=False, slots=True)
class NamedModule:
    model: str  # the variable that holds its model, or else that model's class
    name: str  # as in `named_modules()`
    type: str
    parent: "NamedModule | None"
    weights: Weights  # its own, without its children's
    forward_at: tuple[str, int] | None  # the file and line of its `forward`
    unseen: Unseen | None
    device: str | None  # where its parameters are, if it has any

    @property
    def parameters(self) -> int:
        return self.weights.total()


@dataclass
class ModuleTree:
    """The models that were called in one step."""

    modules: list[NamedModule] = field(default_factory=list)  # each comes after its parent
    _by_id: dict[int, tuple["weakref.ref[Any]", NamedModule]] = field(default_factory=dict)
    _roots: dict[str, NamedModule] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        return len(self._roots) >= _MOST_MODELS

    def find(self, module: Any) -> NamedModule | None:
        known = self._by_id.get(id(module))
        return known[1] if known is not None and known[0]() is module else None

    def add_model_of(self, module: Any) -> NamedModule:
        """Lists the model of a module that is being called, and returns the module's entry."""
        # A script's function mode must not see the parameters being counted.
        with sys.modules["torch"]._C.DisableTorchFunction():
            if is_model(module):
                label, root = _model_of(module)
                if self.find(root) is None:
                    self._add(root, self._unused(label))
                if self.find(module) is None:  # It has joined its model during this step.
                    self._add(module, self._unused(type(module).__name__))
                return self._by_id[id(module)][1]
            # A loss may be made anew for each call, so all of one class share an entry.
            label = type(module).__name__
            if label not in self._roots:
                self._add(module, label)
            self._by_id[id(module)] = weakref.ref(module), self._roots[label]
            return self._roots[label]

    def _unused(self, label: str) -> str:
        unused, number = label, 1
        while unused in self._roots:
            number += 1
            unused = f"{label} {number}"
        return unused

    def _add(self, root: Any, label: str) -> None:
        counted: set[int] = set()
        places: dict[type, tuple[str, int] | None] = {}
        flattened: dict[int, Weights] = {}
        waiting: list[tuple[str, Any, NamedModule | None]] = [("", root, None)]
        while waiting:
            name, module, parent = waiting.pop()
            if parent is not None and self.find(module) is not None:
                continue  # A shared module keeps its first name.
            kind = type(module)
            if kind not in places:
                places[kind] = _forward_at(kind)
            own = [
                each
                for _, each in module._parameters.items()
                if each is not None and id(each) not in counted
            ]
            counted.update(map(id, own))
            flattened |= _flattened_weights(module)
            entry = NamedModule(
                label,
                name,
                kind.__name__,
                parent,
                flattened[id(module)] if id(module) in flattened else weights_of(own),
                places[kind],
                _why_unseen(module),
                str(own[0].device) if own else None,
            )
            self.modules.append(entry)
            self._by_id[id(module)] = weakref.ref(module), entry
            self._roots.setdefault(label, entry)
            prefix = f"{name}." if name else ""
            waiting += [(prefix + key, child, entry) for key, child in _children(module)[::-1]]


def is_model(module: Any) -> bool:
    """Says whether it has parts. A loss, a transform or a metric has none."""
    parts = module.__dict__
    return bool(parts.get("_modules") or parts.get("_parameters"))


def is_the_compilers(module: Any) -> bool:
    """Says whether the compiler made it, to run a graph that holds the script's modules."""
    kind = type(module)
    if kind.__module__.startswith("torch.fx."):  # The script's own traced model has parameters.
        return next(module.parameters(), None) is None
    return kind.__module__.startswith("torch._dynamo.") and kind.__name__ not in _WRAPPERS


def _children(module: Any) -> list[tuple[str, Any]]:
    return [(key, child) for key, child in module._modules.items() if child is not None]


def weights_of(parameters: Iterable[Any]) -> Weights:
    weights: Weights = Counter()
    for parameter in parameters:
        weights[_kind(parameter)] += _size(parameter)
    return weights


def _kind(parameter: Any) -> WeightKind:
    return WeightKind(str(parameter.dtype).removeprefix("torch."), parameter.requires_grad)


def _size(parameter: Any) -> int:
    """DeepSpeed leaves a sharded parameter empty, and notes its size beside it."""
    return int(vars(parameter).get("ds_numel") or parameter.numel())


def _flattened_weights(module: Any) -> dict[int, Weights]:
    """Returns, by id, the parameters of the modules that this wrapper of the older FSDP has
    flattened into one tensor. The modules themselves hold only this rank's part, or nothing."""
    flat = getattr(module.__dict__.get("_handle"), "flat_param", None)
    if flat is None or type(module).__name__ != "FullyShardedDataParallel":
        return {}
    sizes = {id(module._modules["_fsdp_wrapped_module"]): 0}
    sizes |= {id(shared.module): 0 for shared in flat._shared_param_infos}
    for info, size in zip(flat._param_infos, flat._numels, strict=True):
        sizes[id(info.module)] = sizes.get(id(info.module), 0) + size
    return {key: Counter({_kind(flat): size}) for key, size in sizes.items()}


def _forward_at(kind: type) -> tuple[str, int] | None:
    forward = inspect.getattr_static(kind, "forward", None)
    if not inspect.isfunction(forward):
        return None
    code = getattr(inspect.unwrap(forward), "__code__", forward.__code__)
    return code.co_filename, code.co_firstlineno


def _why_unseen(module: Any) -> Unseen | None:
    parts = module.__dict__
    if parts.get("_compiled_call_impl") is not None:
        return "compiled"
    if issubclass(type(module), sys.modules["torch"].jit.ScriptModule):
        return "script"
    if inspect.isfunction(forward := parts.get("forward")):
        if "_torchdynamo_orig_callable" in vars(forward):
            return "compiled"
        if forward.__module__ == "torch.cuda.graphs":
            return "graph"
    return _WRAPPERS.get(type(module).__name__)


def _model_of(module: Any) -> tuple[str, Any]:
    """Returns the model's label and its root. A script may call a model's parts and never the
    model, as Lightning's `training_step` does, so the callers' variables are searched for it."""
    variables = list(_modules_of_callers())
    is_named = any(each is module for name, each in variables if name != "self")
    root = module
    for name, candidate in {(name, id(each)): (name, each) for name, each in variables}.values():
        parent = None if candidate is root else _parent_within(candidate, root)
        # A model with a variable of its own stays a root, though an average of it may hold it too.
        if parent is not None and (
            name == "self" or not is_named or type(parent).__name__ in _CONTAINERS
        ):
            root = candidate
    names = [name for name, each in variables if each is root and name != "self"]
    return names[-1] if names else type(root).__name__, root


def _parent_within(root: Any, wanted: Any) -> Any:
    waiting, seen = [root], {id(root)}
    while waiting:
        parent = waiting.pop()
        for _, child in _children(parent):
            if child is wanted:
                return parent
            if id(child) not in seen:
                seen.add(id(child))
                waiting.append(child)
    return None


def _modules_of_callers() -> Iterator[tuple[str, Any]]:
    """Yields the modules that the calling frames hold, with their names, from the inside out."""
    base = sys.modules["torch"].nn.Module
    for frame in islice(_callers(), _MOST_FRAMES):
        for name, value in _variables(frame):
            # `isinstance` would run the script's code, in a proxy that has its own `__class__`.
            if issubclass(type(value), base) and "_modules" in value.__dict__:
                yield name, value


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("gpuwatch", "torch"):
            yield frame
        frame = frame.f_back


def _variables(frame: FrameType) -> list[tuple[str, Any]]:
    """Returns its locals, the globals that it uses, and the attributes of its `self`."""
    found = locals_of(frame)
    names = frame.f_code.co_names
    found += [(name, frame.f_globals[name]) for name in names if name in frame.f_globals]
    for name, value in found[:]:
        if name == "self" and type(value).__dictoffset__ and not isinstance(value, type):
            attributes = object.__getattribute__(value, "__dict__")
            found += [(name, attributes[name]) for name in names if name in attributes]
    return found
