"""What lies behind torch's symbolic numbers, as far as it can be named without importing sympy."""

from __future__ import annotations

from torch.fx.experimental.sym_node import SymNode as SymNode

# They log a traceback before they raise.
LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
)


def is_decision_on_data(error: BaseException) -> bool:
    """Whether a branch was taken on a symbol that has no value yet."""
    return type(error).__name__ == "GuardOnDataDependentSymNode"


def needs_data(error: BaseException) -> bool:
    by_operator = type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException")
    return by_operator or is_decision_on_data(error)


def branches_needlessly(function: object, error: BaseException) -> bool:
    """In torch 2.11 the C++ of these branches on sizes that depend on data, and their Python versions do not."""
    name = getattr(function, "__name__", "").strip("_")
    return name in ("matmul", "broadcast_tensors") and is_decision_on_data(error)
