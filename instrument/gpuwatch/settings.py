"""The GPUWATCH_* variables."""

import math
import os
from typing import Final

from gpuwatch.notices import say

# Set by `gpuwatch run` for the processes that it starts; not for users.
LAUNCH_PID: Final = "_GPUWATCH_LAUNCH_PID"
LAUNCH_NAME: Final = "_GPUWATCH_LAUNCH_NAME"

_DEFAULT_JOURNAL_MIB: Final = 256
_NO: Final = frozenset({"0", "false", "no", "off"})
_YES: Final = frozenset({"", "1", "true", "yes", "on"})


def text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def is_on(variable: str) -> bool:
    value = text(variable).lower()
    if value not in _NO | _YES:
        say(f"{variable}={value!a} is neither 0 nor 1, so it is ignored")
    return value not in _NO


def journal_budget_bytes() -> int:
    value = text("GPUWATCH_JOURNAL_MIB")
    try:
        mib = float(value or _DEFAULT_JOURNAL_MIB)
    except ValueError:
        mib = math.nan
    if not 0 < mib < math.inf:
        say(f"GPUWATCH_JOURNAL_MIB={value!a} is not a positive number, so it is ignored")
        mib = _DEFAULT_JOURNAL_MIB
    return max(1, int(mib * 2**20))
