"""Keeps the shapes that the model's main input has had."""

import statistics
from collections import Counter, deque
from typing import Final

from gpuwatch.records.memory import Shape, Shapes, size_of

_RECENT: Final = 64
_STEADY_SHARE: Final = 0.8


class ShapeHistory:
    def __init__(self) -> None:
        self.latest: Shape = ()  # The job may not get through this one.
        self._recent: deque[Shape] = deque(maxlen=_RECENT)
        self._largest: Shape = ()
        self._largest_size = self._times_largest = 0

    def add(self, shape: Shape, has_trained_on_the_last: bool) -> bool:
        """Returns whether it is larger than any that has been trained on."""
        last, self.latest = self.latest, shape
        if last and has_trained_on_the_last:
            self._recent.append(last)
            if last == self._largest:
                self._times_largest += 1
            elif (size := size_of(last)) > self._largest_size:
                self._largest, self._largest_size, self._times_largest = last, size, 1
        return shape != last and size_of(shape) > self._largest_size

    def summary(self) -> Shapes | None:
        if not self._recent:
            return None
        size = statistics.median_low(map(size_of, self._recent))
        usual = next(shape for shape in self._recent if size_of(shape) == size)
        [(_, with_same_rows)] = Counter(shape[0] for shape in self._recent).most_common(1)
        is_steady = with_same_rows >= _STEADY_SHARE * len(self._recent)
        return Shapes(usual, self._largest, self._times_largest, is_steady)
