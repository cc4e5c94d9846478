"""Builds the NVML and CUDA stand-ins, and puts processes on them.

As a program it runs a command there: python tests/support/standins.py --gpus 2 -- python train.py
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
BUILD_FOLDER = TESTS.parent / "build/standins"
CUDA_LIBRARY, NVML_LIBRARY = "libcuda.so.1", "libnvidia-ml.so.1"

# tests/cuda_standin/README.md says what each means.
DEFAULTS = {
    "gpus": 1,
    "memory_mib": 81920,
    "others_mib": 0,
    "kernel_ns": 2000,
    "flop_per_ns": 50000,
    "queue_depth": 1024,
    "spin": False,
    "copies_idle": False,
    "utilization": True,
}
# These keep torch away from cuBLASLt and Triton, and its compiled kernels out of the home folder.
TORCH_VARIABLES = {
    "DISABLE_ADDMM_CUDA_LT": "1",
    "TORCH_DISABLE_NATIVE_JIT": "1",
    "USE_PYTORCH_KERNEL_CACHE": "0",
}
NO_UTILIZATION = {
    "NVML_STANDIN_FAIL": "nvmlDeviceGetUtilizationRates=NOT_SUPPORTED,nvmlDeviceGetProcessUtilization=NOT_SUPPORTED",
    "NVML_STANDIN_GPM": "0",
}


class CannotBuild(Exception):
    """The machine lacks a compiler or headers. An error in the sources is not this."""


def build_nvml(folder=BUILD_FOLDER):
    """Gives the library's path. It is compiled only if it is missing or older than its source."""
    library, source = Path(folder, NVML_LIBRARY), TESTS / "nvml_standin/nvml_standin.c"
    if _is_stale(library, [source]):
        compiler = shutil.which("cc") or shutil.which("gcc")
        if compiler is None:
            raise CannotBuild("the NVML stand-in needs a C compiler")
        _compile(library, [compiler, source])
    return library


def build_cuda(folder=BUILD_FOLDER):
    """Like `build_nvml`, and builds that stand-in too, since torch loads both."""
    build_nvml(folder)
    library, sources = Path(folder, CUDA_LIBRARY), TESTS / "cuda_standin"
    units, exports = sorted(sources.glob("*.cpp")), sources / "exports.map"
    if _is_stale(library, [*units, *sources.glob("*.h"), exports]):
        compiler = shutil.which("g++")
        if compiler is None:
            raise CannotBuild("the CUDA stand-in needs g++")
        command = [compiler, "-std=c++17", "-Wall", "-Wextra"]
        command += [f"-isystem{headers}" for headers in _cuda_headers()]
        command += [f"-Wl,-soname,{CUDA_LIBRARY}", f"-Wl,--version-script={exports}"]
        # As one unit, the large headers are read once, which is several times faster.
        command += [word for unit in units for word in ("-include", unit)]
        _compile(library, [*command, "-x", "c++", os.devnull, "-ldl", "-lrt"])
    return library


def cuda_environment(folder, state_file, **settings):
    """The variables that put a process on both stand-ins, once `build_cuda(folder)` has run.

    Processes with the same `state_file` see each other's load in NVML. It need not exist.
    """
    if unknown := settings.keys() - DEFAULTS.keys():
        raise TypeError(f"the CUDA stand-in has no setting {', '.join(sorted(unknown))}")
    folder, chosen = Path(folder).resolve(), DEFAULTS | settings
    variables = {} if chosen.pop("utilization") else dict(NO_UTILIZATION)
    for name, value in chosen.items():
        variables[f"CUDA_STANDIN_{name.upper()}"] = str(
            int(value) if isinstance(value, bool) else value
        )
    return (
        variables
        | TORCH_VARIABLES
        | {
            "LD_PRELOAD": _put_first("LD_PRELOAD", folder / CUDA_LIBRARY),
            "LD_LIBRARY_PATH": _put_first("LD_LIBRARY_PATH", folder),
            "NVML_STANDIN_STATE": str(Path(state_file).resolve()),
            "NVML_STANDIN_GPUS": str(chosen["gpus"]),
            "NVML_STANDIN_MEM_TOTAL_MIB": str(chosen["memory_mib"]),
            # What NVML says until a process uses a GPU.
            "NVML_STANDIN_UTIL": "0",
            "NVML_STANDIN_MEM_USED_MIB": "0",
        }
    )


def _put_first(name, path):
    return os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))


def _cuda_headers():
    """NVIDIA's wheels leave out the folder crt/, and Triton's has it."""
    torch = importlib.util.find_spec("torch")
    packages = Path(torch.origin).parents[1] if torch else Path(sys.prefix)
    names = ["nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include"]
    if not all((packages / name).is_dir() for name in names):
        raise CannotBuild(
            "the CUDA stand-in needs PyPI's CUDA 13 build of torch: run make test-cuda"
        )
    return [packages / name for name in names]


def _is_stale(library, sources):
    newest = max(path.stat().st_mtime for path in [*sources, Path(__file__)])
    return not library.exists() or library.stat().st_mtime < newest


def _compile(library, command):
    """The library is renamed into place, since other processes may be running on the old one."""
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        draft = Path(scratch, library.name)
        subprocess.run([*command, "-O2", "-shared", "-fPIC", "-pthread", "-o", draft], check=True)
        draft.replace(library)


def main():
    parser = argparse.ArgumentParser(description="Runs a command on the CUDA and NVML stand-ins.")
    for name, default in DEFAULTS.items():
        kind = (
            {"action": argparse.BooleanOptionalAction}
            if isinstance(default, bool)
            else {"type": int}
        )
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, **kind)
    parser.add_argument("command", nargs="+", help="what to run, after --")
    settings = vars(parser.parse_args())
    command = settings.pop("command")
    try:
        build_cuda()
    except CannotBuild as error:
        sys.exit(str(error))

    with tempfile.TemporaryDirectory(prefix="standins-") as scratch:
        state_file = os.environ.get("NVML_STANDIN_STATE") or Path(scratch, "nvml-state")
        variables = os.environ | cuda_environment(BUILD_FOLDER, state_file, **settings)
        # The command finds this environment's programs, and can import support.standin_truth.
        variables["PATH"] = _put_first("PATH", Path(sys.executable).parent)
        variables["PYTHONPATH"] = _put_first("PYTHONPATH", TESTS)
        try:
            process = subprocess.Popen(command, env=variables)
        except OSError as error:
            sys.exit(f"cannot run {command[0]}: {error.strerror}")
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        code = process.wait()
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
