"""Figures as people read them. Unknown is a dash, never 0."""

import math
import os
import unicodedata

from gpuwatch.records.structs import Place

DASH = "–"
_BINARY_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def number(value: float | None) -> str:
    """Writes three significant digits, or all the digits before the point."""
    if value is None:
        return DASH
    if not math.isfinite(value) or abs(value) >= 1e12 or 0 < abs(value) < 1e-3:
        return f"{value:.3g}"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def precise(value: float | None) -> str:
    """Writes five significant digits, as a metric needs for two runs to be told apart."""
    return DASH if value is None else f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.5g}"


def compact(value: float) -> str:
    """Writes a figure short enough for the label of an axis."""
    value = float(f"{value:.3g}")  # Rounding comes first, since 999.9 is 1k.
    for suffix, unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if 1e12 > abs(value) >= unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"


def metric(value: float | None) -> str:
    """Writes a figure and the prefix of its unit, as in "1.2 T" + "FLOP"."""
    if value is None:
        return DASH
    scale = min(6, int(math.log(max(1.0, value * 1.0005), 1000)))
    return f"{value / 1000**scale:.3g} {' kMGTPE'[scale].strip()}"


def count(value: int | None, noun: str = "") -> str:
    text = DASH if value is None else f"{value:,}"
    return f"{text} {noun}{'' if value == 1 else 's'}" if noun else text


def percent(share: float | None) -> str:
    if share is None:
        return DASH
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def with_unit(value: float | None, unit: str) -> str:
    return DASH if value is None else f"{value:,.0f}{unit}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return DASH
    if seconds >= 99.95:
        return elapsed(seconds)
    if seconds >= 0.9995 or seconds == 0:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.0f} µs"


def duration_beside(seconds: float | None, largest_s: float, digits: int = 4) -> str:
    """Writes a time in the unit and decimals that suit the largest, so that a column lines up."""
    if seconds is None:
        return DASH
    unit, scale = (
        ("s", 1.0) if largest_s >= 10 else ("ms", 1e3) if largest_s >= 1e-3 else ("µs", 1e6)
    )
    decimals = 0 if unit == "µs" else max(0, min(2, digits - len(f"{largest_s * scale:.0f}")))
    if 0 < seconds * scale < 0.5 / 10**decimals:  # It would be rounded to nothing.
        return f"<{1 / 10**decimals:.{decimals}f} {unit}"
    return f"{seconds * scale:.{decimals}f} {unit}"


def elapsed(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour:02}h"
    if hours:
        return f"{hour}h{minute:02}m"
    return f"{minute}m{second:02}s" if minutes else f"{second}s"


def _scale(size_bytes: float) -> int:
    return min(len(_BINARY_UNITS) - 1, int(math.log(max(1.0, size_bytes), 1024) + 1e-9))


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 9.95 or value == 0 else f"{value:.1f}"


def size(size_bytes: float | None) -> str:
    if size_bytes is None:
        return DASH
    scale = _scale(size_bytes)
    return f"{_short(size_bytes / 1024**scale)} {_BINARY_UNITS[scale]}"


def size_of(used_bytes: float | None, total_bytes: float | None) -> str:
    if used_bytes is None or not total_bytes:
        return size(used_bytes)
    scale = _scale(total_bytes)
    if scale == _BINARY_UNITS.index("TiB") and total_bytes < 9 << 40:
        scale -= 1  # A tenth of a TiB is too coarse a step.
    used, total = (_short(each / 1024**scale) for each in (used_bytes, total_bytes))
    return f"{used}/{total} {_BINARY_UNITS[scale]}"


def byte_rate(per_s: float | None) -> str:
    if per_s is None:
        return DASH
    scale = min(3, int(math.log(max(1.0, per_s), 1000) + 1e-9))
    return f"{_short(per_s / 1000**scale)} {('B', 'kB', 'MB', 'GB')[scale]}/s"


def speedup(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 2 else f"{ratio:.1f}×" if ratio < 10 else f"{ratio:.0f}×"


def line_of(place: Place) -> str:
    return f"{os.path.basename(place.file)}:{place.line}"


def printable(text: str) -> str:
    """Replaces all that a terminal would act on, in text from a job or another's process."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() else " " if unicodedata.category(c)[0] == "Z" or c in "\t\n" else "?"
        for c in text
    )
