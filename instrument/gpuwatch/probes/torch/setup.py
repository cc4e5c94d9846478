"""Records the model's size, the optimizers' settings, and how torch is set to compute."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any, Final

from gpuwatch.probes import settings_log
from gpuwatch.probes.guard import guarded
from gpuwatch.probes.torch.arithmetic.tally import allows_tf32
from gpuwatch.probes.torch.module_tree import NamedModule, Weights, weights_of
from gpuwatch.records.setup import ModelSize
from gpuwatch.session.session import Session

PROBE: Final = "recording the set-up"
_MOST_OPTIMIZERS: Final = 4
_MOST_VALUES: Final = 8  # of one setting, over an optimizer's groups
_MOST_SIZES: Final = 256


class _Setup:
    def __init__(self) -> None:
        self.optimizers = 0
        self.compiler = "off"
        self.optimized: Weights = Counter()  # those of the first optimizer
        self.size: ModelSize | None = None
        self.sizes_sent = 0


@guarded(PROBE, is_timing=False)
def look(session: Session) -> None:
    torch = sys.modules["torch"]
    settings = {
        "TF32 in products": allows_tf32(for_convolutions=False),
        "TF32 in convolutions": allows_tf32(for_convolutions=True),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "compile": session.state(_Setup).compiler,
    }
    settings_log.note(session, "torch", settings)


@guarded(PROBE, is_timing=False)
def note_autocast(session: Session, dtype: str) -> None:
    settings_log.note(session, "torch", {"autocast": dtype})


@guarded(PROBE, is_timing=False)
def note_compiler(session: Session, backend: Any) -> None:
    """Notes the backend's name, and the options that its mode stands for."""
    inner = getattr(backend, "_torchdynamo_orig_backend", backend)
    name = getattr(inner, "compiler_name", None) or getattr(backend, "_compiler_name", None)
    options = getattr(inner, "config", None)
    chosen = sorted(key for key, value in options.items() if value) if type(options) is dict else []
    session.state(_Setup).compiler = ", ".join([settings_log.text_of(name or "on"), *chosen])
    look(session)


@guarded(PROBE, is_timing=False)
def note_optimizer(session: Session, optimizer: Any) -> None:
    """Is called at an optimizer's first update."""
    setup, groups = session.state(_Setup), getattr(optimizer, "param_groups", ())
    setup.optimizers += 1
    if setup.optimizers > _MOST_OPTIMIZERS:
        return
    values: dict[str, dict[str, None]] = {"class": {type(optimizer).__name__: None}}
    for group in groups:
        # A scheduler has changed `lr` by now, and keeps what the script asked for beside it.
        asked = {**group, "lr": group.get("max_lr", group.get("initial_lr", group.get("lr")))}
        for name, value in asked.items():
            if name not in ("params", "param_names", "initial_lr") and value is not None:
                values.setdefault(name, {})[settings_log.text_of(value)] = None
    suffix = f" of optimizer {setup.optimizers}" if setup.optimizers > 1 else ""
    joined = {f"{name}{suffix}": ", ".join([*seen][:_MOST_VALUES]) for name, seen in values.items()}
    settings_log.note(session, "optimizer", joined)
    if setup.size is None:  # This stands until a sampled step shows the models whole.
        with sys.modules["torch"]._C.DisableTorchFunction():
            setup.optimized = weights_of(weight for group in groups for weight in group["params"])
        _note_size(session, setup.optimized)


@guarded(PROBE, is_timing=False)
def note_models(session: Session, modules: Iterable[NamedModule]) -> None:
    weights: Weights = Counter()
    for module in modules:
        weights.update(module.weights)
    # Where a whole function is compiled, the models that it calls are out of sight.
    setup = session.state(_Setup)
    if setup.optimizers != 1 or weights.total() >= setup.optimized.total():
        _note_size(session, weights)


def _note_size(session: Session, weights: Weights) -> None:
    by_dtype: Counter[str] = Counter()
    for kind, count in weights.items():
        by_dtype[kind.dtype] += count
    trainable = sum(count for kind, count in weights.items() if kind.is_trainable)
    size = ModelSize(weights.total(), trainable, [dtype for dtype, _ in by_dtype.most_common()])
    setup = session.state(_Setup)
    if size.parameters and size != setup.size and setup.sizes_sent < _MOST_SIZES:
        setup.size, setup.sizes_sent = size, setup.sizes_sent + 1
        session.emit(size)
