"""Tells from an error's text what a job ran out of. Single phrases are matched, since the sentences
around them vary between versions."""

import re
from typing import Final, Literal

Lacking = Literal["gpu", "shm", "host", "descriptors", "threads", "disk"]

# The first that matches counts: a full /dev/shm is also "no space left".
_PHRASES: Final[dict[Lacking, re.Pattern[str]]] = {
    "gpu": re.compile(
        r"(CUDA|HIP|XPU|MPS backend)( error:)? out of memory|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED"
    ),
    "descriptors": re.compile(r"Too many open files|received 0 items of ancdata"),
    "shm": re.compile(
        r"insufficient shared memory|out of shared memory|unable to allocate shared memory"
        r"|unable to (write to|resize) file </torch_"
    ),
    "host": re.compile(
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|^[\w.]*MemoryError\b"
        r"|Cannot allocate memory|std::bad_alloc",
        re.MULTILINE,
    ),
    "threads": re.compile(r"can't start new thread"),
    "disk": re.compile(
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing"
    ),
}
_WORKER: Final = re.compile(r"in DataLoader worker process|DataLoader worker \(pid")
_KILLED_WORKER: Final = re.compile(r"DataLoader worker \(pid \d+\) is killed by signal: Killed")


def of(text: str) -> Lacking | None:
    return next((lacking for lacking, phrase in _PHRASES.items() if phrase.search(text)), None)


def is_from_a_worker(text: str) -> bool:
    return _WORKER.search(text) is not None


def is_of_a_killed_worker(text: str) -> bool:
    return _KILLED_WORKER.search(text) is not None
