"""What stack samples taken from outside say of a process: its lines, with no steps or phases."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from gpuwatch.records.structs import Place

MAIN: Final = "main"
WORKERS: Final = "workers"
_LOADERS_LOOP: Final = "_worker_loop"
# These only pass a call on, so the one beneath them says more.
_GO_BETWEENS: Final = ("_wrapped_call_impl", "_call_impl", "<locals>")

Frames = tuple[Place, ...]  # outermost first


class Thread(NamedTuple):
    pid: int
    name: str  # The main thread's is `MAIN`.


class Samples(NamedTuple):
    thread: Thread
    stacks: list[Frames]  # oldest first


class LineShare(NamedTuple):
    """The innermost line of the user's code, or else of any code, and its most common call."""

    who: str  # `MAIN`, `WORKERS` or a thread's name
    share: float  # of their samples
    place: Place
    call: Place | None


def line_shares(pid: int, taken: Iterable[Samples]) -> list[LineShare]:
    """Lists the main thread's lines, then the workers', then those of other threads.

    Threads and processes that run none of the user's code are left out. They are libraries'
    helpers, which mostly wait.
    """
    by_thread: defaultdict[Thread, list[Frames]] = defaultdict(list)
    for thread, stacks in taken:
        by_thread[thread] += stacks
    groups: dict[str, list[Frames]] = {MAIN: by_thread.pop(Thread(pid, MAIN), []), WORKERS: []}
    for thread, stacks in by_thread.items():
        if any(map(_is_of_the_job, set(stacks))):
            if thread.pid == pid:
                groups.setdefault(thread.name, []).extend(stacks)
            elif thread.name == MAIN:
                groups[WORKERS] += stacks
    return [line for who, stacks in groups.items() for line in _shares(who, stacks)]


def _is_of_the_job(stack: Frames) -> bool:
    return any(not place.library or place.function == _LOADERS_LOOP for place in stack)


def _shares(who: str, stacks: Sequence[Frames]) -> list[LineShare]:
    calls: defaultdict[Place, Counter[Place | None]] = defaultdict(Counter)
    for stack, count in Counter(stacks).items():
        own = [depth for depth, place in enumerate(stack) if not place.library]
        depth = own[-1] if own else len(stack) - 1
        telling = (p for p in stack[depth + 1 :] if not any(w in p.function for w in _GO_BETWEENS))
        calls[stack[depth]][next(telling, None)] += count
    lines = [
        LineShare(who, counts.total() / len(stacks), place, counts.most_common(1)[0][0])
        for place, counts in calls.items()
    ]
    return sorted(lines, key=lambda line: -line.share)
