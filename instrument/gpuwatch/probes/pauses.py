"""Times checkpoints and compilation."""

import functools
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded, opaque, timed, uncompiled
from gpuwatch.timeline.detector import Detector

CHECKPOINT_PROBE: Final = "the checkpoint probe"
COMPILE_PROBE: Final = "the compile probe"

# Each public function comes with one under it, for a script that imported the name before watch().
SAVERS: Final = {
    "torch": ("save",),
    "torch.serialization": ("_save",),
    "torch.distributed.checkpoint": ("save", "async_save", "save_state_dict"),
    "torch.distributed.checkpoint.state_dict_saver": ("_save_state_dict",),
    "safetensors.torch": ("save_file", "save_model", "serialize_file"),
}


@guarded(CHECKPOINT_PROBE)
def install_savers(module: Any) -> None:
    for name in SAVERS[module.__name__]:
        if hasattr(module, name):
            save = timed(CHECKPOINT_PROBE, getattr(module, name), _saving_began, _saving_ended)
            setattr(module, name, opaque(save))
    if module.__name__ == "torch":
        module.serialization.save = module.save
        module.jit._builtins._register_builtin(module.save, "aten::save")  # for TorchScript


def _saving_began(arguments: tuple[Any, ...], options: dict[str, Any]) -> Detector | None:
    # Pickling a tensor, as a queue or `broadcast_object` does, writes the old format to memory.
    is_old_format = options.get("_use_new_zipfile_serialization") is False
    if is_old_format and len(arguments) > 1 and hasattr(arguments[1], "getvalue"):
        return None
    detector = guard.session.detector
    return detector if detector.span_began("checkpoint", automatic=True) else None


def _saving_ended(detector: Detector, result: Any, raised: BaseException | None) -> None:
    detector.span_ended()


@guarded(COMPILE_PROBE)
def install_compiler(callbacks: Any) -> None:
    """Wraps the runners of the callbacks, since `torch.compiler.reset()` drops registered ones."""
    handler = callbacks.CompilationCallbackHandler
    run_start, run_end = handler.run_start_callbacks, handler.run_end_callbacks
    counted: list[bool | None] = []

    @functools.wraps(run_start)
    @uncompiled
    def started(*arguments: Any) -> None:
        counted.append(_compiling_began())
        run_start(*arguments)

    @functools.wraps(run_end)
    @uncompiled
    def ended(*arguments: Any) -> None:
        if counted and counted.pop():
            _compiling_ended()
        run_end(*arguments)

    handler.run_start_callbacks, handler.run_end_callbacks = started, ended


@guarded(COMPILE_PROBE)
def _compiling_began() -> bool:
    return guard.session.detector.span_began("compile", automatic=True)


@guarded(COMPILE_PROBE)
def _compiling_ended() -> None:
    guard.session.detector.span_ended()
