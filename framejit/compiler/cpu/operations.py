"""The loop IR's operations, on LLVM values."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from framejit.compiler import ops
from framejit.compiler.cpu import powers, vector_math
from framejit.compiler.cpu.builder import LlvmValue


def _intrinsic(name: str) -> Callable[..., LlvmValue]:
    return lambda *values: values[0].builder.intrinsic(name, *values)


def _instruction(name: str) -> Callable[..., LlvmValue]:
    return lambda left, right: left.builder.binary(name, left, right)


def _extreme(pick: Callable[[LlvmValue, LlvmValue], LlvmValue], left: LlvmValue, right: LlvmValue) -> LlvmValue:
    """NaN if either is. `pick` gives its second operand's NaN; all ones is a NaN too, and cheaper than a select."""
    if left.constant is None and right.constant is not None:
        left, right = right, left
    if left.constant is not None and left.constant == left.constant:
        return pick(left, right)
    b = left.builder
    picked = vector_math.bits(pick(left, right))
    return b.cast("bitcast", picked | b.cast("sext", vector_math.is_nan(left), picked.type), left.type)


_ELEMENTARY = ops.MATH - {"sqrt", "floor", "ceil", "trunc", "round"} | {"atan2", "fmod"}
_COMMON: dict[str, Callable[..., LlvmValue]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "xor")},
    **{"eq": LlvmValue.eq, "ne": LlvmValue.ne, "and": operator.and_, "or": operator.or_, "not": operator.invert},
}
_FLOAT: dict[str, Callable[..., LlvmValue]] = {
    **_COMMON,
    **{name: getattr(vector_math, name) for name in _ELEMENTARY - {"log10"}},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign", "fma")},
    "round": _intrinsic("roundeven"),
    "abs": vector_math.absolute,
    "div": operator.truediv,
    "pow": powers.power,
    "log10": powers.log10,
    "maximum": lambda left, right: _extreme(left.builder.maximum, left, right),
    "minimum": lambda left, right: _extreme(left.builder.minimum, left, right),
}
_SIGNED: dict[str, Callable[..., LlvmValue]] = {
    **_COMMON,
    "abs": lambda x: x.builder.maximum(x, -x),
    "maximum": _intrinsic("smax"),
    "minimum": _intrinsic("smin"),
    "quotient": _instruction("sdiv"),
    "remainder": _instruction("srem"),
    "shift_left": _instruction("shl"),
    "shift_right": _instruction("ashr"),
}
_UNSIGNED: dict[str, Callable[..., LlvmValue]] = {
    **_SIGNED,
    "abs": lambda x: x,
    "lt": lambda left, right: left.builder.compare("ult", left, right),
    "le": lambda left, right: left.builder.compare("ule", left, right),
    "maximum": _intrinsic("umax"),
    "minimum": _intrinsic("umin"),
    "quotient": _instruction("udiv"),
    "remainder": _instruction("urem"),
    "shift_right": _instruction("lshr"),
}


def apply(name: str, dtype: torch.dtype, *operands: LlvmValue) -> LlvmValue:
    """One of `ops.OPERATIONS`, on operands of that dtype."""
    table = _FLOAT if dtype.is_floating_point else _UNSIGNED if dtype == torch.uint8 else _SIGNED
    return table[name](*operands)


def is_nonpositive(value: ops.Scalar) -> bool:
    """Whether it is an element less its row's maximum, as in softmax."""
    if value.op != "sub":
        return False
    element, peak = value.args
    return (peak.op, peak.detail, peak.args) == ("reduce", "maximum", (element,))


def cost(value: ops.Scalar) -> int:
    """Roughly how many instructions one vector of the value takes."""
    if value.op in ("constant", "scalar", "parameter"):
        return 0
    if value.op == "where" or (value.op == "load" and value.dtype.itemsize < 4):
        return 2
    if value.op in ("div", "sqrt"):
        return 4
    if value.op in _ELEMENTARY or value.op in ("quotient", "remainder"):
        return 60 if value.dtype.itemsize == 8 else 20
    if value.op == "pow":
        return 20 if value.args[1].op == "constant" and powers.is_multiplied(value.args[1].detail) else 120
    return 1
