"""What each card can do at best."""

import re
from typing import Final

# The makers' figures for dense 16-bit tensor arithmetic, in TFLOP/s. The first match wins.
_PEAKS: Final = {
    r"V100-PCIE": 112,
    r"V100-(SXM|DGXS)": 125,
    r"\bT4\b": 65,
    r"\bA[18]00\b": 312,
    r"\bA10\b": 125,
    r"\bA40\b": 150,
    r"\bL4\b": 121,
    r"\bL40S\b": 362,
    r"\bH100 PCIe": 756,
    r"\bH[12]00 NVL": 835,
    r"\bG?H[12]00\b": 989,
    r"\bB200\b": 2250,
}


def peak_flop_per_s(device: str | None) -> float | None:
    if device is None or "MIG" in device:
        return None
    return next((1e12 * peak for name, peak in _PEAKS.items() if re.search(name, device)), None)
