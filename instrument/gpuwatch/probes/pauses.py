"""Times checkpoints and compilation."""

import functools
from collections.abc import Callable
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import guarded, opaque, uncompiled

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
            setattr(module, name, _timed_saver(getattr(module, name)))
    if module.__name__ == "torch":
        module.serialization.save = module.save


def _timed_saver(original: Callable[..., Any]) -> Callable[..., Any]:
    @opaque
    @functools.wraps(original)
    @uncompiled
    def save(*arguments: Any, **options: Any) -> Any:
        # Pickling a tensor, as a queue or `broadcast_object` does, goes through the old format.
        is_pickling = options.get("_use_new_zipfile_serialization") is False and hasattr(
            arguments[1] if len(arguments) > 1 else None, "getvalue"
        )
        if is_pickling or not _saving_began():
            return original(*arguments, **options)
        try:
            return original(*arguments, **options)
        finally:
            _saving_ended()

    return save


@guarded(CHECKPOINT_PROBE)
def _saving_began() -> bool:
    return guard.session.detector.span_began("checkpoint", automatic=True)


@guarded(CHECKPOINT_PROBE)
def _saving_ended() -> None:
    guard.session.detector.span_ended()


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
