"""Lists the rules. Each is a module here whose `check` is marked with `@rule`."""

from importlib import import_module
from typing import Final

from gpuwatch_tui.diagnosis.rule import Rule

# Findings that cost the same are shown in this order.
_MODULES: Final = (
    "hang",
    "gpu_fault",
    "out_of_memory",
    "non_finite",
    "divergence",
    "memory_pressure",
    "resource_growth",
    "deadline",
    "input_bound",
    "worker_startup",
    "transfer",
    "hot_spot",
    "host_code",
    "environment",
    "evaluation",
    "checkpoint",
    "garbage",
    "recompile",
    "debug_setting",
    "small_batch",
    "precision",
    "cpu_contention",
    "slowdown",
    "memory_growth",
    "gpu_throttled",
    "idle_gpu",
    "straggler",
    "communication",
)
RULES: Final[list[Rule]] = [import_module(f"{__name__}.{name}").check for name in _MODULES]
