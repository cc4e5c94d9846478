"""The codes in `GpuSample.missing`, which say why a reading is absent. Journals hold them."""

from typing import Final

NOT_SUPPORTED: Final = 3
NO_PERMISSION: Final = 4
FUNCTION_NOT_FOUND: Final = 13
GPU_IS_LOST: Final = 15
RESET_REQUIRED: Final = 16
UNKNOWN: Final = 999
UNREADABLE: Final = -1
SWITCHED_OFF: Final = -2
NO_FILE: Final = -3
ASLEEP: Final = -4
ASLEEP_OR_RESETTING: Final = -5
NOT_OPEN_TO_ROCM: Final = -6
NO_LIMITS: Final = -7

_REASONS: Final = {
    NOT_SUPPORTED: "not supported by this GPU",
    NO_PERMISSION: "no permission",
    FUNCTION_NOT_FOUND: "the driver is too old",
    GPU_IS_LOST: "the GPU has fallen off the bus",
    RESET_REQUIRED: "the GPU needs a reset",
    UNKNOWN: "the driver gave an unknown error",
    UNREADABLE: "the driver's answer was unreadable",
    SWITCHED_OFF: "switched off by GPUWATCH_GPM",
    NO_FILE: "the driver has no file for it",
    ASLEEP: "the GPU is asleep",
    ASLEEP_OR_RESETTING: "the GPU is asleep, or is being reset",
    NOT_OPEN_TO_ROCM: "this GPU is not open to ROCm here",
    NO_LIMITS: "the limits of its power and heat are not both known",
}


def reason(code: int) -> str:
    return _REASONS.get(code, f"driver error {code}")
