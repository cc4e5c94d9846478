"""What the job ran with: its command, commit, versions and the variables that bear on speed."""

import os
import platform
import re
import sys
from pathlib import Path
from typing import Any, Final

from gpuwatch.records import redaction
from gpuwatch.records.structs import Environment, clean_text

_VARIABLES: Final = re.compile(
    r"(OMP|MKL|OPENBLAS|NUMEXPR|GOMP|KMP|NCCL|GLOO|CUBLAS|CUDNN|XLA|TORCH_NCCL|TORCH_CUDNN)_\w+"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING|MODULE_LOADING|DEVICE_MAX_CONNECTIONS)"
    r"|(HIP|ROCR)_VISIBLE_DEVICES|HIP_LAUNCH_BLOCKING|HSA_OVERRIDE_GFX_VERSION|(RCCL|MIOPEN)_\w+"
    r"|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|PYTORCH_NO_CUDA_MEMORY_CACHING|NVIDIA_TF32_OVERRIDE"
    r"|TORCH_(DISTRIBUTED_DEBUG|LOGS|COMPILE_DEBUG|USE_CUDA_DSA)|TORCHDYNAMO_DISABLE"
    r"|TOKENIZERS_PARALLELISM|MALLOC_ARENA_MAX|(LOCAL_)?WORLD_SIZE"
    r"|SLURM_(JOB_ID|CPUS_PER_TASK|NTASKS|NNODES)"
)
_PACKAGES: Final = (
    "gpuwatch",
    "torch",
    "numpy",
    "torchvision",
    "triton",
    "transformers",
    "accelerate",
    "diffusers",
    "datasets",
    "lightning",
    "pytorch_lightning",
    "deepspeed",
    "ray",
    "jax",
    "keras",
    "tensorflow",
    "wandb",
)
_MAX_ARGUMENTS: Final = 512


def secrets() -> list[str]:
    return redaction.known_secrets(sys.orig_argv, dict(os.environ))


def describe(directory: str) -> Environment:
    hidden = secrets()
    command = redaction.redact_command(sys.orig_argv[:_MAX_ARGUMENTS], hidden)
    script = Path(directory, sys.argv[0] if sys.argv else "")
    return Environment(
        [clean_text(argument) for argument in command],
        clean_text(directory),
        git_commit(script) or git_commit(Path(directory)),
        _versions(),
        {
            clean_text(name): clean_text(redaction.redact_text(value, hidden))
            for name, value in sorted(dict(os.environ).items())
            if _VARIABLES.fullmatch(name) and not redaction.names_a_secret(name)
        },
    )


def _versions() -> dict[str, str]:
    found = {name: _version_of(name) for name in _PACKAGES}
    found |= {"python": platform.python_version(), "cuda": _held_by("torch.version").get("cuda")}
    found["rocm"] = _held_by("torch.version").get("hip")
    return {name: clean_text(version, 64) for name, version in found.items() if version}


def _held_by(module: str) -> dict[str, Any]:
    """Returns a module's own dict, if the script has imported it. That imports nothing lazily."""
    return getattr(sys.modules.get(module), "__dict__", {})


def _version_of(name: str) -> object:
    """Returns a package's version, even from a lazy module, which gives it only when asked."""
    held = _held_by(name)
    if version := held.get("__version__"):
        return version
    if isinstance(extras := held.get("_objects"), dict) and "__version__" in extras:
        return str(extras["__version__"])  # Hugging Face's have this, even in a checkout.
    if not isinstance(file := held.get("__file__"), str):
        return None
    found = list(Path(file).parent.parent.glob(f"{name}-*.dist-info"))
    return found[0].stem.partition("-")[2] if len(found) == 1 else None


def git_commit(start: Path) -> str | None:
    """Reads the commit from git's files. Starting `git` would fork a process that may be huge."""
    try:
        start = start.resolve()
        git = next(f / ".git" for f in (start, *start.parents) if (f / ".git").exists())
        if git.is_file():  # This is a worktree or a submodule.
            git = git.parent / git.read_text().removeprefix("gitdir:").strip()
        head = (git / "HEAD").read_text().strip()
        if head.startswith("ref:"):
            reference = head.removeprefix("ref:").strip()
            if (git / "commondir").exists():
                git = git / (git / "commondir").read_text().strip()
            if (git / reference).exists():
                head = (git / reference).read_text().strip()
            else:
                packed = (git / "packed-refs").read_text().splitlines()
                head = next(line for line in packed if line.endswith(f" {reference}")).split()[0]
    except (OSError, StopIteration, ValueError):
        return None
    return head if re.fullmatch(r"[0-9a-f]{40,64}", head) else None
