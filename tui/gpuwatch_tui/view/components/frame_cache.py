"""What need not be worked out again for every frame."""

import math
import time
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, Final, ParamSpec, TypeVar, cast

from gpuwatch_tui.diagnosis.verdict import Verdict

P = ParamSpec("P")
T = TypeVar("T")

_FRESH_S: Final = 1.5
_OLDEST_S: Final = 4.5


def per_verdict(work: Callable[Concatenate[Verdict, P], T]) -> Callable[Concatenate[Verdict, P], T]:
    """Keeps the last result, which callers must not change: a verdict outlasts several frames."""
    last: tuple[weakref.ref[Verdict], object, T] | None = None

    def kept(verdict: Verdict, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        nonlocal last
        if last is None or last[0]() is not verdict or last[1] != (arguments, keywords):
            result = work(verdict, *arguments, **keywords)
            last = weakref.ref(verdict), (arguments, keywords), result
        return last[2]

    return kept


class FrameNotWantedError(Exception):
    """A key has come while a frame was drawn, and the key's own frame will replace that one."""


class FrameCache:
    """Keeps results that read every rank. With a thousand ranks, a key cannot wait for them all. So
    a frame makes do with one that is a little old, and each is renewed by itself afterwards."""

    def __init__(self, is_frame_wanted: Callable[[], bool] = lambda: True) -> None:
        self._is_frame_wanted = is_frame_wanted
        self._kept: dict[str, tuple[float, Any]] = {}
        self._due: dict[str, Callable[[], object]] = {}

    def get(self, name: str, work: Callable[[], T]) -> T:
        if not self._is_frame_wanted():
            raise FrameNotWantedError
        made, _ = self._kept.get(name, (-math.inf, None))
        age_s = time.monotonic() - made
        if age_s > _OLDEST_S:
            self._renew(name, work)
        elif age_s > _FRESH_S:
            self._due[name] = work
        return cast(T, self._kept[name][1])

    @property
    def has_old_results(self) -> bool:
        return bool(self._due)

    def renew_one(self) -> bool:
        """Returns False if none was due."""
        if not self._due:
            return False
        self._renew(*self._due.popitem())
        return True

    def _renew(self, name: str, work: Callable[[], object]) -> None:
        self._due.pop(name, None)
        self._kept[name] = time.monotonic(), work()
