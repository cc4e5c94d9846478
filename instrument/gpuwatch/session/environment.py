"""What the job ran with: its command, commit, versions and the variables that bear on speed."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from gpuwatch.records import redaction
from gpuwatch.records.structs import AnyRecord, Environment, clean_text
from gpuwatch.session import edits, identity, slurm, versions

_VARIABLES: Final = re.compile(
    r"(OMP|MKL|OPENBLAS|NUMEXPR|GOMP|KMP|NCCL|GLOO|CUBLAS|CUDNN|XLA|TORCH_NCCL|TORCH_CUDNN)_\w+"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING|MODULE_LOADING|DEVICE_MAX_CONNECTIONS)"
    r"|(HIP|ROCR)_VISIBLE_DEVICES|HIP_LAUNCH_BLOCKING|HSA_OVERRIDE_GFX_VERSION|(RCCL|MIOPEN)_\w+"
    r"|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|PYTORCH_NO_CUDA_MEMORY_CACHING|NVIDIA_TF32_OVERRIDE"
    r"|TORCH_(DISTRIBUTED_DEBUG|LOGS|COMPILE_DEBUG|USE_CUDA_DSA)|TORCHDYNAMO_DISABLE"
    r"|TOKENIZERS_PARALLELISM|MALLOC_ARENA_MAX|(LOCAL_)?WORLD_SIZE"
    r"|SLURM_(JOB_ID|CPUS_PER_TASK|NTASKS|NNODES)"
)
_MAX_ARGUMENTS: Final = 512


def secrets() -> list[str]:
    return redaction.known_secrets(identity.command(), dict(os.environ))


def records(directory: str, is_whole: bool) -> Iterator[AnyRecord]:
    """What needs another program is asked for once a job: by rank 0, as training begins."""
    yield describe(directory)
    if is_whole:
        if (deadline := slurm.deadline()) is not None:
            yield deadline
        yield edits.describe(_folder(directory), _repository(directory))


def _folder(directory: str) -> Path:
    """A working folder that has been removed has no name, and no path can be relative to it."""
    return Path(directory or os.sep)


def _repository(directory: str) -> Path | None:
    """Returns the script's work tree, or else that of the working folder."""
    for start in (_folder(directory) / (sys.argv[0] if sys.argv else ""), _folder(directory)):
        path = Path(os.path.realpath(start))
        for folder in (path, *path.parents):
            if os.path.exists(folder / ".git"):
                return folder
    return None


def describe(directory: str) -> Environment:
    hidden = secrets()
    command = redaction.redact_command(identity.command()[:_MAX_ARGUMENTS], hidden)
    repository = _repository(directory)
    return Environment(
        [clean_text(argument) for argument in command],
        clean_text(directory),
        git_commit(repository) if repository else None,
        versions.imported(),
        {
            clean_text(name): clean_text(redaction.redact_text(value, hidden))
            for name, value in sorted(dict(os.environ).items())
            if _VARIABLES.fullmatch(name) and not redaction.names_a_secret(name)
        },
    )


def git_commit(repository: Path) -> str | None:
    """Reads the commit from git's files, since a container may hold those and no `git`."""
    try:
        git = repository / ".git"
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
