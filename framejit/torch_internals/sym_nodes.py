"""What lies behind torch's symbolic numbers, as far as it can be named without importing sympy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode as SymNode

from framejit.support.nested import tensors_in
from framejit.torch_internals.tensors import has_symbolic_sizes

_IS_BEFORE_2_13 = torch.__version__ < "2.13"

# They log a traceback before they raise.
LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
)
_FIX_SIZES_BEFORE_2_13 = ("broadcast_tensors", "linear", "matmul", "scaled_dot_product_attention")


def is_decision_on_data(error: BaseException) -> bool:
    """Whether a branch was taken on a symbol that has no value yet."""
    return type(error).__name__ == "GuardOnDataDependentSymNode"


def needs_data(error: BaseException) -> bool:
    by_operator = type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException")
    return by_operator or is_decision_on_data(error)


def fixes_sizes(function: Any, args: Sequence[Any]) -> bool:
    """Whether its C++ would fix or branch on symbolic sizes, which its Python version leaves alone."""
    if function is torch.nn.functional.interpolate:
        return bool(args) and has_symbolic_sizes(args[0])
    if not _IS_BEFORE_2_13 or torch._C._are_functorch_transforms_active():
        return False
    name = getattr(function, "__name__", "").strip("_")
    return name in _FIX_SIZES_BEFORE_2_13 and any(map(has_symbolic_sizes, tensors_in(args)))
