"""Finds the version of each distribution that the script has imported. It imports nothing.

`importlib.metadata` would parse the list of files of all that is installed, and hold the GIL for
much of a second. This reads a list only where a module is not named as its distribution is.
"""

import os
import platform
import sys
from collections import defaultdict
from typing import Final

from gpuwatch.records.structs import clean_text
from gpuwatch.sampling.stacks.origins import Namespace, namespace_of

_SUFFIX: Final = ".dist-info"
_LOADED_BY_US: Final = ("pynvml",)  # It comes on another thread, so runs would differ by chance.


def imported() -> dict[str, str]:
    modules = {name: namespace_of(module) for name, module in sys.modules.copy().items()}
    found: dict[str, str] = {}
    by_folder: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, held in modules.items():
        if not isinstance(file := held.get("__file__"), str) or not _is_outermost(name, modules):
            continue
        if version := _own_version(held):
            found[name] = version
        folder, is_there, _ = file.rpartition(f"/{name.replace('.', '/')}")
        if is_there:
            by_folder[folder][name] = file.removeprefix(f"{folder}/")
    for folder, files in by_folder.items():
        for module, (distribution, version) in _distributions(folder, files).items():
            own = found.pop(module, None)  # torch's says which build it is.
            found[distribution] = own if own and module == distribution else version
    found["python"] = platform.python_version()
    found["cuda"] = modules.get("torch.version", {}).get("cuda") or ""
    found["rocm"] = modules.get("torch.version", {}).get("hip") or ""
    return {
        clean_text(name, 64): clean_text(version, 64)
        for name, version in sorted(found.items())
        if version
    }


def _is_outermost(name: str, modules: dict[str, Namespace]) -> bool:
    """Says whether it is a package, or the first part with files in a namespace such as google."""
    top, parent = name.partition(".")[0], name.rpartition(".")[0]
    if top in sys.stdlib_module_names or top.startswith("_") or top in _LOADED_BY_US:
        return False
    return not parent or (parent == top and not modules.get(parent, {}).get("__file__"))


def _own_version(held: Namespace) -> str | None:
    """A lazy module of Hugging Face's keeps its version among its `_objects`."""
    lazy = held.get("_objects")
    version = held.get("__version__") or (lazy.get("__version__") if type(lazy) is dict else None)
    return str(version) if isinstance(version, str) else None


def _distributions(folder: str, files: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Returns the name and version of the distribution that installed each module's file."""
    try:
        entries = [entry for entry in os.listdir(folder) if entry.endswith(_SUFFIX)]
    except OSError:
        return {}
    installed = {entry.partition("-")[0].lower(): entry for entry in sorted(entries)}
    owners = {module: module.lower() for module in files if module.lower() in installed}
    lines = {module: os.fsencode(f"\n{files[module]},") for module in files.keys() - owners.keys()}
    for name in installed.keys() - owners.values():
        if not lines:
            break
        record = b"\n" + _read(f"{folder}/{installed[name]}/RECORD")
        for module in [module for module, line in lines.items() if line in record]:
            owners[module] = name
            del lines[module]
    return {
        module: (name, installed[name].removesuffix(_SUFFIX).partition("-")[2])
        for module, name in owners.items()
    }


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
