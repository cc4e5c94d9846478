"""Which moment the screen shows, and how much time its charts cover."""

from dataclasses import dataclass
from typing import Final

_SECOND: Final = 1_000_000_000
_MINUTE: Final = 60 * _SECOND
_HOUR: Final = 60 * _MINUTE
_SPANS: Final = (
    *(n * _SECOND for n in (1, 2, 5, 10, 30)),
    *(n * _MINUTE for n in (1, 2, 5, 10, 30)),
    *(n * _HOUR for n in (1, 3, 6, 12, 24, 72, 168, 720, 2160)),
)
# A young run's span grows in small stages. Each stage moves every column, so there are not many.
_LIVE_SPANS: Final = tuple(
    n * _SECOND for n in (1, 2, 3, 4, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 60, 75, 90, 105, 120)
)


@dataclass
class Timeframe:
    first_ns: int = 0
    last_ns: int = 0
    training_ns: int | None = None  # when the first step began
    is_live: bool = True
    cursor_ns: int | None = None  # None follows the present
    chosen_span_ns: int | None = None

    @property
    def end_ns(self) -> int:
        return self.last_ns if self.cursor_ns is None else self.cursor_ns

    @property
    def _length_ns(self) -> int:
        return max(_SECOND // 10, self.last_ns - self.first_ns)

    @property
    def span_ns(self) -> int:
        if self.chosen_span_ns is not None:
            return self.chosen_span_ns
        busy_ns = max(_SECOND // 10, self.last_ns - (self.training_ns or self.first_ns))
        if not self.is_live:
            return busy_ns
        return max((span for span in _LIVE_SPANS if span <= busy_ns), default=_LIVE_SPANS[0])

    def press(self, key: str) -> bool:
        """Moves in time or zooms, and returns whether the key was one for that."""
        match key:
            case "space":
                self.cursor_ns = self.last_ns if self.cursor_ns is None else None
            case "left" | "h" | "right" | "l":
                self.scroll(-1 if key in ("left", "h") else 1)
            case "+" | "=" | "-":
                self.zoom(1 if key == "-" else -1)
            case "home":
                self.scroll(-1)
                self.cursor_ns = self._earliest_end_ns()
            case "end":
                self.cursor_ns = None
            case "a":
                self.cursor_ns = None
                fitting = (span for span in _SPANS if span >= self._length_ns)
                self.chosen_span_ns = (
                    next(fitting, self._length_ns) if self.is_live else self._length_ns
                )
            case _:
                return False
        return True

    def scroll(self, direction: int) -> None:
        if self.span_ns >= self._length_ns and direction < 0:
            self.zoom(-1)  # With everything in view, there would be nothing to scroll to.
        self.chosen_span_ns = self.span_ns
        end_ns = max(self._earliest_end_ns(), self.end_ns + direction * self.span_ns // 4)
        self.cursor_ns = end_ns if end_ns < self.last_ns else None

    def _earliest_end_ns(self) -> int:
        return min(self.last_ns, self.first_ns + self.span_ns)

    def zoom(self, direction: int) -> None:
        if direction < 0:
            limit_ns = min(self.span_ns, self._length_ns)
            self.chosen_span_ns = max((s for s in _SPANS if s < limit_ns), default=_SPANS[0])
        elif self.span_ns < self._length_ns:
            self.chosen_span_ns = min((s for s in _SPANS if s > self.span_ns), default=self.span_ns)
            if self.cursor_ns is not None:
                self.cursor_ns = max(self.cursor_ns, self._earliest_end_ns())
