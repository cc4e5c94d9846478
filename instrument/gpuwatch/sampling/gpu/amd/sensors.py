"""A card's power, heat and clock, and what they say of throttling.

The firmware has flags for throttling too. They are not read, since many cards set them while idle.
"""

from typing import Final, NamedTuple

from gpuwatch.sampling.gpu.amd.files import CardFiles, names_in, text_of, whole_number

_MILLION: Final = 1_000_000
# These are the bits of `GpuSample.clock_reasons`.
_AT_POWER_CAP: Final = 0x4
_TOO_HOT: Final = 0x20
# The firmware holds a card just under each of its limits.
_NEAR_THE_CAP: Final = 0.97
_NEAR_CRITICAL_C: Final = 2.0
_HOTTEST_C: Final = 250.0
_SHOWN_FIRST: Final = ("edge", "junction")  # Instinct cards from the MI300 on have only the second.


class Sensed(NamedTuple):
    """As in `GpuSample`."""

    power_w: float | None
    power_limit_w: float | None
    power_limit_max_w: float | None
    temperature_c: float | None
    sm_clock_mhz: int | None
    clock_reasons: int | None


class _Thermometer(NamedTuple):
    file: str
    label: str
    critical_c: float | None


class Sensors:
    def __init__(self, files: CardFiles) -> None:
        self._files = files
        self._hwmon = f"hwmon/{next(iter(names_in(files.folder / 'hwmon')), 'hwmon0')}"
        self._thermometers = [
            self._thermometer(f"{self._hwmon}/{name.removesuffix('_input')}")
            for name in names_in(files.folder / self._hwmon)
            if name.startswith("temp") and name.endswith("_input")
        ]

    def _thermometer(self, stem: str) -> _Thermometer:
        label = text_of(self._files.folder / f"{stem}_label") or "edge"  # Old kernels have one.
        return _Thermometer(f"{stem}_input", label, self._files.probe(_degrees, f"{stem}_crit"))

    def read(self) -> Sensed:
        files, hwmon = self._files, self._hwmon
        power_w = files.read("power", _watts, f"{hwmon}/power1_average", f"{hwmon}/power1_input")
        limit_w = files.read("power limit", _watts, f"{hwmon}/power1_cap") or None
        shown = [t.file for label in _SHOWN_FIRST for t in self._thermometers if t.label == label]
        return Sensed(
            power_w,
            limit_w,
            files.probe(_watts, f"{hwmon}/power1_cap_max") or None,
            files.read("temperature", _degrees, *shown),
            files.read("clock", _megahertz, f"{hwmon}/freq1_input"),
            self._clock_reasons(power_w, limit_w),
        )

    def _clock_reasons(self, power_w: float | None, limit_w: float | None) -> int | None:
        """Returns the limits that the card stands at. To say "none", both must be known."""
        margins_c = [
            each.critical_c - now_c
            for each in self._thermometers
            if each.critical_c and (now_c := self._files.probe(_degrees, each.file)) is not None
        ]
        reasons = _TOO_HOT if margins_c and min(margins_c) <= _NEAR_CRITICAL_C else 0
        if power_w is None or limit_w is None:
            return reasons or None
        if power_w >= _NEAR_THE_CAP * limit_w:
            reasons |= _AT_POWER_CAP
        return reasons if reasons or margins_c else None


def _watts(text: str) -> float:
    return whole_number(text) / _MILLION


def _megahertz(text: str) -> int:
    return round(whole_number(text) / _MILLION)


def _degrees(text: str) -> float:
    if abs(degrees := int(text) / 1000) > _HOTTEST_C:
        raise ValueError(f"{degrees} is no temperature")
    return degrees
