"""What each card can do at best."""

import re
from typing import Final

# The makers' figures for dense 16-bit tensor arithmetic that accumulates in fp32, in TFLOP/s. The
# first match wins. A variant with other clocks or fewer cores, such as a laptop's, must match none.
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
    r"\bH800( SXM\w*)?$": 989,
    r"\bH20\b": 148,
    r"\bB[23]00\b": 2250,
    r"\bGB[23]00\b": 2500,
    r"\bRTX A6000$": 154.85,
    r"\bRTX 3090$": 71,
    r"\bRTX 4090$": 165.2,
    r"\bRTX 5090$": 209.5,
    r"\bMI250X$": 191.5,  # for each of its two dies, which torch sees as a GPU each
    r"\bMI3(00|25)X( OAM)?$": 1300,
    r"\bMI350X( OAM)?$": 2300,
    r"\bMI355X( OAM)?$": 2500,
}


def peak_flop_per_s(device: str | None) -> float | None:
    if device is None or "MIG" in device:
        return None
    return next((1e12 * peak for name, peak in _PEAKS.items() if re.search(name, device)), None)
