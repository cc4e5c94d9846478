"""What the tracer needs to know of a function's code, before it runs."""

import dis
import functools
from collections import Counter
from enum import Enum, auto
from types import CodeType
from typing import Final, NamedTuple

from gpuwatch.probes.torch.frame_locals import may_hold_its_locals
from gpuwatch.sampling.stacks.origins import OWN_FOLDER, STANDARD_LIBRARY
from gpuwatch.sampling.stacks.sites import UNCOUNTED

_OURS: Final = (OWN_FOLDER, f"<{UNCOUNTED}>")
_UPKEEP: Final = ("optim/lr_scheduler.py", "amp/grad_scaler.py", "nn/utils/clip_grad.py")
_OPERATIONS: Final = ("CALL", "BINARY_", "INPLACE_", "STORE_SUBSCR", "STORE_SLICE", "COMPARE_OP")
_PRODUCTS: Final = frozenset(
    {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "linear", "conv1d", "conv2d", "conv3d"}
    | {"scaled_dot_product_attention", "softmax"}
)


class Treatment(Enum):
    """What the tracer does when a function is called."""

    TRACE_LINES = auto()
    COUNT = auto()  # Its time is that of the line that calls it.
    IGNORE = auto()  # It is ours.
    GIVE_UP = auto()
    OPERATOR = auto()  # It carries out an operator, for a mode or a subclass of Tensor.
    MODULE_CALL = auto()
    MODULE_BUILT = auto()
    CUSTOM_FUNCTION = auto()
    BACKWARD = auto()
    UPDATE = auto()
    FETCH = auto()
    UPKEEP = auto()


_IN_TORCH: Final = {
    ("nn/modules/module.py", "_call_impl"): Treatment.MODULE_CALL,
    ("nn/modules/module.py", "__init__"): Treatment.MODULE_BUILT,
    ("nn/modules/module.py", "__setstate__"): Treatment.MODULE_BUILT,
    ("nn/modules/module.py", "zero_grad"): Treatment.UPKEEP,
    ("autograd/function.py", "apply"): Treatment.CUSTOM_FUNCTION,
    ("autograd/graph.py", "_engine_run_backward"): Treatment.BACKWARD,
    ("optim/optimizer.py", "wrapper"): Treatment.UPDATE,
    ("optim/optimizer.py", "zero_grad"): Treatment.UPKEEP,
    ("utils/data/dataloader.py", "__iter__"): Treatment.FETCH,
    ("utils/data/dataloader.py", "__next__"): Treatment.FETCH,
    ("distributed/c10d_logger.py", "wrapper"): Treatment.UPKEEP,
    # These run a model to record it, and would record what we ask of its tensors.
    ("_dynamo/eval_frame.py", "compile_wrapper"): Treatment.GIVE_UP,
    ("__init__.py", "compile"): Treatment.GIVE_UP,
    ("_dynamo/convert_frame.py", "__call__"): Treatment.GIVE_UP,
    ("export/__init__.py", "export"): Treatment.GIVE_UP,
    ("fx/_symbolic_trace.py", "trace"): Treatment.GIVE_UP,
    ("jit/_trace.py", "trace"): Treatment.GIVE_UP,
    ("jit/_trace.py", "trace_module"): Treatment.GIVE_UP,
    ("jit/_trace.py", "_get_trace_graph"): Treatment.GIVE_UP,
}


def treatment_of(code: CodeType, torch_folder: str) -> Treatment:
    file = code.co_filename
    if file.startswith(_OURS):
        return Treatment.IGNORE
    if code.co_name == "__torch_dispatch__":
        return Treatment.OPERATOR
    if file.startswith(torch_folder):
        inside = file.removeprefix(torch_folder)
        # A scheduler puts a wrapper of its own around the optimizer's step, which is no upkeep.
        if inside in _UPKEEP and code.co_name != "wrapper":
            return Treatment.UPKEEP
        return _IN_TORCH.get((inside, code.co_name), Treatment.COUNT)
    is_standard = file.startswith(STANDARD_LIBRARY) and "-packages/" not in file
    if is_standard or file.startswith("<frozen") or "-packages/numpy/" in file:
        return Treatment.COUNT
    return Treatment.COUNT if may_hold_its_locals(code) else Treatment.TRACE_LINES


class LineFacts(NamedTuple):
    operations: Counter[int]  # by line
    with_products: set[int]  # the lines that multiply matrices


@functools.lru_cache(maxsize=256)
def line_facts(code: CodeType) -> LineFacts:
    """Reads the bytecode, since an operator on tensors raises no event of its own."""
    facts, line = LineFacts(Counter(), set()), code.co_firstlineno
    starts = dict(dis.findlinestarts(code))
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname.startswith(_OPERATIONS):
            facts.operations[line] += 1
        is_named = instruction.opcode in dis.hasname and instruction.argval in _PRODUCTS
        if is_named or instruction.argrepr == "@" or "MATRIX" in instruction.opname:
            facts.with_products.add(line)
    return facts
