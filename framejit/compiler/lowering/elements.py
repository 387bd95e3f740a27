"""Eager's rules for dtypes, and formulas on single elements that several lowerings share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from framejit.compiler import ops
from framejit.compiler.index import Expr
from framejit.compiler.lowering.context import Number, require
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.ops import Scalar
from framejit.support.dtypes import HALVES


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which eager computes on this one."""
    return torch.float32 if dtype in HALVES else torch.uint8 if dtype == torch.bool else dtype


def widen(value: Scalar) -> Scalar:
    return ops.cast(value, arithmetic_dtype(value.dtype))


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def common_dtype(operands: Sequence[Operand | Number]) -> torch.dtype:
    """As `torch.result_type`: a 0-d tensor or a number counts only if it is of a higher kind than what outranks it."""
    ranks: tuple[list[torch.dtype], ...] = ([], [], [])
    for x in operands:
        if isinstance(x, Operand):
            ranks[0 if x.rank else 1].append(x.dtype)
        elif isinstance(x, (int, Expr)):
            ranks[2].append(torch.bool if isinstance(x, bool) else torch.int64)
        else:
            ranks[2].append(torch.get_default_dtype())
    return max((functools.reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes), key=_category)


def wrap_dim(dim: int, rank: int) -> int:
    rank = max(rank, 1)
    require(isinstance(dim, int) and -rank <= dim < rank)
    return dim % rank


def _operation(name: str) -> Callable[..., Scalar]:
    return functools.partial(ops.apply, name)


equal, differs, maximum, minimum, exp, log = map(_operation, ("eq", "ne", "maximum", "minimum", "exp", "log"))


def is_nan(x: Scalar) -> Scalar:
    return differs(x, x) if x.dtype.is_floating_point else ops.FALSE


def rsqrt(x: Scalar) -> Scalar:
    return 1 / ops.apply("sqrt", x)


def hypot(a: Scalar, b: Scalar) -> Scalar:
    """Scaling by a power of two keeps the squares in range, and changes no digit."""
    a, b, bound = ops.apply("abs", a), ops.apply("abs", b), 2.0 ** (500 if a.dtype == torch.float64 else 60)
    factor, one = bound * 2.0 ** (100 if a.dtype == torch.float64 else 30), ops.constant(1, a.dtype)
    is_large, is_small = a + b > bound, a + b < 1 / bound
    scale, back = (ops.where(is_large, 1 / by, ops.where(is_small, by, one)) for by in (factor, 1 / factor))
    length = ops.apply("sqrt", multiply_add(a * scale, a * scale, (b * scale) * (b * scale))) * back
    return ops.where(equal(a, math.inf) | equal(b, math.inf), math.inf, length)


def multiply_add(a: Scalar, b: Scalar | float, c: Scalar) -> Scalar:
    return ops.apply("fma", a, b, c) if a.dtype.is_floating_point else a * b + c
