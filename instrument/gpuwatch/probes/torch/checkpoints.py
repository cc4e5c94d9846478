"""Notes each checkpoint that is written whole: its step, its path, and the room left there."""

import os
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any, Final

from gpuwatch.probes.guard import Arguments, Options, guarded, opaque, timed
from gpuwatch.records.incidents import Checkpoint
from gpuwatch.records.structs import AnyRecord, clean_text
from gpuwatch.sampling.host.rates import optional
from gpuwatch.session.session import Session

PROBE: Final = "noting checkpoints"

PathOf = Callable[[Arguments, Options], Any]


def _of_a_zip_file(arguments: Arguments, options: Options) -> Any:
    writer, error = arguments[:2]
    return None if error else vars(writer).get("name") or getattr(writer.buffer, "name", None)


def _of_a_folder(arguments: Arguments, options: Options) -> Any:
    return getattr(options.get("storage_writer") or arguments[1], "path", None)


# The calls that finish a file, each with the way to its path.
WRITERS: Final[dict[str, PathOf]] = {
    "_open_zipfile_writer_file.__exit__": _of_a_zip_file,
    "_open_zipfile_writer_buffer.__exit__": _of_a_zip_file,
    "_legacy_save": lambda arguments, _: getattr(arguments[1], "name", None),
    "_save_state_dict": _of_a_folder,
    "serialize_file": lambda arguments, options: options.get("filename") or arguments[1],
}


class _Saves:
    def __init__(self) -> None:
        self.latest: Checkpoint | None = None
        self.sent: Checkpoint | None = None


def noting(session: Session, save: Callable[..., Any], path_of: PathOf) -> Callable[..., Any]:
    def began(session: Session, arguments: Arguments, options: Options) -> tuple[int, str] | None:
        # A dataset may fill its cache in the same way.
        if not session.counter.steps or get_ident() in session.detector.fetching:
            return None
        path = path_of(arguments, options)
        if not isinstance(path, (str, os.PathLike)):
            return None
        return session.counter.steps, os.fsdecode(path)

    return opaque(timed(session, PROBE, save, began, _saved))


def _saved(session: Session, token: tuple[int, str], _: Any, raised: BaseException | None) -> None:
    saves, (step, path) = session.state(_Saves), token
    if raised is not None or session.publisher is None:
        return
    if saves.latest is None:
        session.publisher.sources.append(partial(_news, session))
    free_bytes = None
    if "://" not in path:
        path = os.path.abspath(path)
        disk = optional(partial(os.statvfs, os.path.dirname(path)))  # It has only just answered.
        free_bytes = disk.f_bavail * disk.f_frsize if disk else None
    if (earlier := saves.latest) is not None and earlier.step == step:
        folder = os.path.dirname(path)
        path = (
            folder
            if folder in (earlier.path, os.path.dirname(earlier.path)) and path != earlier.path
            else path
        )
    saves.latest = Checkpoint(session.detector.now_ns(), step, clean_text(path), free_bytes)
    if earlier is not None and earlier.step != step and earlier is not saves.sent:
        session.emit(earlier)


@guarded(PROBE, is_timing=False)
def _news(session: Session, t_ns: int, is_last: bool) -> list[AnyRecord]:
    saves = session.state(_Saves)
    sent, latest = saves.sent, saves.latest
    saves.sent = latest
    return [] if latest is sent or latest is None else [latest]
