"""Finds the files that differ from the commit, and gives each a digest of what it holds."""

import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from gpuwatch.records.setup import Settings
from gpuwatch.records.structs import clean_text
from gpuwatch.sampling.stacks.origins import is_library, namespace_of
from gpuwatch.session.programs import output_of

_MOST_FILES: Final = 200
_LARGEST_BYTES: Final = 1 << 20
_DIGITS: Final = 8
# It takes no lock and starts no daemon, so the user's own git never finds us in its way.
_STATUS: Final = "--no-optional-locks -c core.fsmonitor=false status --porcelain -z --no-renames"
_CONFIGS: Final = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".py")


def describe(directory: Path, repository: Path | None) -> Settings:
    """Of files that git does not track, it lists only those that the job is seen to use."""
    used = sorted(set(_used_files(directory)))
    if repository is None:
        files = {os.path.relpath(path, directory): _digest(path) for path in used[:_MOST_FILES]}
    else:
        files = _against_the_commit(repository, used)
    return Settings("files", {clean_text(name, 200): text for name, text in files.items()})


def _against_the_commit(repository: Path, used: list[Path]) -> dict[str, str]:
    command = ["git", "-C", str(repository), *_STATUS.split(), "--untracked-files=normal"]
    if (status := output_of(command, dict(os.environ))) is None:
        return {"edits": "unknown, since git gave no answer"}
    changed: dict[Path, str] = {}
    for entry in filter(None, os.fsdecode(status).split("\0")):
        code, path = entry[:2], repository / entry[3:]
        if code == "??":
            changed |= {each: "untracked" for each in used if each.is_relative_to(path)}
        else:
            changed[path] = "added" if "A" in code else "edited"
    listed = sorted(changed, key=lambda path: path not in used)[:_MOST_FILES]
    return {
        str(path.relative_to(repository)): (
            f"{changed[path]} {_digest(path)}" if path.exists() else "deleted"
        )
        for path in listed
    }


def _used_files(directory: Path) -> Iterator[Path]:
    """Yields the script's own modules, and the configs that its command names."""
    for module in list(sys.modules.values()):
        file = namespace_of(module).get("__file__")
        is_own = type(file) is str and file.endswith(".py") and not is_library(file)
        if is_own and (path := (directory / str(file)).resolve()).is_file():
            yield path
    for argument in sys.argv[1:]:
        name = argument.rpartition("=")[2]
        if name.endswith(_CONFIGS) and os.path.isfile(directory / name):
            yield (directory / name).resolve()


def _digest(path: Path) -> str:
    try:
        if not path.is_file():  # It may be a submodule, or a pipe that would block.
            return "not a file"
        if (size := path.stat().st_size) > _LARGEST_BYTES:
            return f"{size:,} bytes"
        return hashlib.sha256(path.read_bytes()).hexdigest()[:_DIGITS]
    except OSError:
        return "unreadable"
