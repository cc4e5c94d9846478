"""Says where a file of code comes from: the user's project or a library, and which module."""

import contextlib
import functools
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Final

OWN_FOLDER: Final = str(Path(__file__).parents[2]) + os.sep
STANDARD_LIBRARY: Final = os.path.dirname(os.__file__) + os.sep
_INSTALLED: Final = re.compile(r".*/(?:site|dist)-packages/")
_PROJECT_MARKERS: Final = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_MADE_BY_INDUCTOR: Final = re.compile(r".*/[a-z2-7]{2}/c[a-z2-7]{51}\.py")  # named by its hash
_MOST_FILES: Final = 4096

Namespace = dict[str, Any]

_watching_file = ""


def note_script(file: str) -> None:
    """Takes the file that called `watch()`, whose project is the user's as the script's is."""
    global _watching_file
    _watching_file = file


def is_installed(file: str) -> bool:
    """Whether its path alone shows it to be a library's. That holds for another process too."""
    if file.startswith("<"):
        return file not in ("<string>", "<stdin>")
    # A program that is itself installed, and run with `python -m`, is still the user's code.
    main_package = namespace_of(sys.modules.get("__main__")).get("__package__") or ""
    if installed := _INSTALLED.match(file):
        return file[installed.end() :].split("/")[0] != main_package.split(".")[0]
    return file.startswith((STANDARD_LIBRARY, OWN_FOLDER)) or bool(_MADE_BY_INDUCTOR.match(file))


def is_library(file: str) -> bool:
    """Whether this process's file is installed, in another project, or brought in from outside by
    `PYTHONPATH`. A loose file that the script reaches by itself is the user's."""
    # Under `gpuwatch run`, samples may come before Python has opened the script.
    main_file = namespace_of(sys.modules.get("__main__")).get("__file__")
    return _is_library(file, str(main_file), _watching_file)


@functools.lru_cache(maxsize=_MOST_FILES)
def _is_library(file: str, *scripts: str) -> bool:
    if is_installed(file):
        return True
    if file.startswith("<"):  # Beside a script, it is code that a library made, as for a dataclass.
        return os.path.isfile(scripts[0])
    if _INSTALLED.match(file):
        return False
    try:
        path = Path(os.path.realpath(file))
    except OSError:  # The name is relative to a working folder that is gone.
        return False
    project, own = _project_of(path.parent), _projects_of(scripts)
    # A folder that holds the user's project brings nothing in from outside.
    entries = [each for each in _python_path() if path.is_relative_to(each)]
    entries = [entry for entry in entries if not _holds_any(entry, own)]
    if any(map(_holds_installed_packages, entries)):
        return True
    is_in_another_project = project is not None and not _holds_any(project, own)
    if any(path.is_relative_to(folder) for folder in own):
        return is_in_another_project and os.path.exists(path.parent / "__init__.py")
    return is_in_another_project or bool(entries)


def _holds_any(folder: Path, others: frozenset[Path]) -> bool:
    return any(other.is_relative_to(folder) for other in others)


@functools.lru_cache(maxsize=8)
def _projects_of(scripts: tuple[str, ...]) -> frozenset[Path]:
    files = [file for file in scripts if os.path.isfile(file) and not is_installed(file)]
    folders = [Path(os.path.realpath(file)).parent for file in files]
    if not folders:  # A notebook has no script, and a framework's command is none of the user's.
        with contextlib.suppress(OSError):
            folders = [Path.cwd()]
    return frozenset(_project_of(folder) or folder for folder in folders)


@functools.lru_cache(maxsize=_MOST_FILES)
def _project_of(folder: Path) -> Path | None:
    if any(os.path.exists(folder / marker) for marker in _PROJECT_MARKERS):
        return folder
    return None if folder == folder.parent else _project_of(folder.parent)


def _python_path() -> list[Path]:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    # Python has made each entry absolute, as it stood when the process began.
    wanted = {os.path.basename(os.path.normpath(entry)) for entry in entries if entry}
    found = [each for each in sys.path if type(each) is str and os.path.basename(each) in wanted]
    return [Path(os.path.realpath(each)) for each in (*entries, *found) if os.path.isabs(each)]


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    """Whether it is what `pip install --target` makes."""
    return any(folder.glob("*.dist-info"))


@functools.lru_cache(maxsize=_MOST_FILES)
def module_name(file: str) -> str:
    """Returns the name by which a file is imported."""
    if file.startswith("<"):
        return file.removeprefix("<frozen ").strip("<>")
    if installed := _INSTALLED.match(file):
        inside = file[installed.end() :]
    elif file.startswith(STANDARD_LIBRARY):
        inside = file.removeprefix(STANDARD_LIBRARY)
    else:
        return str(globals_of(file).get("__name__") or Path(file).stem)
    return inside.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def globals_of(file: str) -> Namespace:
    """Returns the globals of a file's module. A notebook's cells share those of `__main__`."""
    if _INSTALLED.match(file) or file.startswith((STANDARD_LIBRARY, "<frozen ")):
        return namespace_of(sys.modules.get(module_name(file)))
    name = _loaded_as(file) or ("" if is_library(file) else "__main__")
    return namespace_of(sys.modules.get(name))


@functools.lru_cache(maxsize=_MOST_FILES)
def _loaded_as(file: str) -> str | None:
    modules = sys.modules.copy().items()
    return next((name for name, m in modules if namespace_of(m).get("__file__") == file), None)


def namespace_of(module: object) -> Namespace:
    """Returns a module's globals, or none for anything else. It wakes no lazy module."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: Namespace = object.__getattribute__(module, "__dict__")
    return namespace
