"""Times checkpoints and compilation."""

import functools
import io
from typing import Any, Final

from gpuwatch.probes import guard
from gpuwatch.probes.guard import Arguments, Options, guarded, opaque, timed, uncompiled
from gpuwatch.probes.torch import checkpoints, transfers
from gpuwatch.session.session import Session

CHECKPOINT_PROBE: Final = "the checkpoint probe"
COMPILE_PROBE: Final = "the compile probe"
_saving_began: Final = guard.pause("checkpoint")

# Only what the public functions call. A script may have imported one of those before watch(), and
# a function that is no longer the one under its name cannot be pickled.
SAVERS: Final = {
    "torch.serialization": (
        "_save",
        "_legacy_save",
        "_open_zipfile_writer_file.__init__",  # to empty a large file is slow, as is to close one
        "_open_zipfile_writer_file.__exit__",
        "_open_zipfile_writer_buffer.__exit__",
    ),
    "torch.distributed.checkpoint.state_dict_saver": (
        "_stateful_to_state_dict",
        "_save_state_dict",
    ),
    "torch.distributed.checkpoint.staging": ("BlockingAsyncStager.stage", "DefaultStager.stage"),
    "safetensors.torch": ("_flatten", "_flatten_as_ptr", "serialize_file"),
}


@guarded(CHECKPOINT_PROBE)
def install_savers(session: Session, module: Any) -> None:
    for path in SAVERS[module.__name__]:
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if owner is not None and hasattr(owner, name):  # each release has some of them
            began = _old_format_began if name == "_legacy_save" else _saving_began
            save = getattr(owner, name)
            if (path_of := checkpoints.WRITERS.get(path)) is not None:
                save = checkpoints.noting(session, save, path_of)
            save = timed(session, CHECKPOINT_PROBE, save, began, guard.end_span)
            setattr(owner, name, opaque(save))


def _old_format_began(session: Session, arguments: Arguments, options: Options) -> object:
    # Pickling a tensor, as a queue or `broadcast_object` does, writes the old format to memory.
    is_to_memory = len(arguments) > 1 and isinstance(arguments[1], io.BytesIO)
    return None if is_to_memory else _saving_began(session, arguments, options)


@guarded(COMPILE_PROBE)
def install_compiler(session: Session, callbacks: Any) -> None:
    """Wraps the runners of the callbacks, since `torch.compiler.reset()` drops registered ones."""
    handler = callbacks.CompilationCallbackHandler
    run_start, run_end = handler.run_start_callbacks, handler.run_end_callbacks
    counted: list[bool] = []

    @functools.wraps(run_start)
    @uncompiled
    def started(*arguments: Any) -> None:
        transfers.hide()
        counted.append(bool(_compiling_began(session)))
        run_start(*arguments)

    @functools.wraps(run_end)
    @uncompiled
    def ended(*arguments: Any) -> None:
        if counted and counted.pop():
            _compiling_ended(session)
        transfers.show()
        run_end(*arguments)

    handler.run_start_callbacks, handler.run_end_callbacks = started, ended


@guarded(COMPILE_PROBE)
def _compiling_began(session: Session) -> bool:
    return session.detector.span_began("compile", automatic=True)


@guarded(COMPILE_PROBE)
def _compiling_ended(session: Session) -> None:
    session.detector.span_ended()
