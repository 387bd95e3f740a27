"""Complex arithmetic, as pairs of real formulas that fuse with their neighbours. Only on the CPU.

A complex tensor is two storages until something needs it in memory. A kernel sees that memory as twice as many floats.
The formulas are eager's, also where those spread a NaN further than they must.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from framejit.compiler import ops
from framejit.compiler.index import Index, dot, hint, product
from framejit.compiler.ir import Store
from framejit.compiler.layout import Layout, dim_order, positions
from framejit.compiler.lowering import movement, pointwise
from framejit.compiler.lowering.context import Context, Position, require, variables
from framejit.compiler.lowering.elements import differs, equal, exp, hypot, log, multiply_add, wrap_dim
from framejit.compiler.lowering.operand import Operand, Storage
from framejit.compiler.lowering.registry import COMPLEX_LOWERINGS, lowering, overloads
from framejit.compiler.ops import Scalar, apply, where
from framejit.compiler.program import Loop
from framejit.support.dtypes import COMPLEX, FLOATS
from framejit.support.nested import leaves, map_leaves

_F = TypeVar("_F", bound=Callable[..., Any])
_lowering = functools.partial(lowering, table=COMPLEX_LOWERINGS)


class Pair(NamedTuple):
    real: Scalar
    imag: Scalar

    def plus(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def times(self, other: Pair) -> Pair:
        (a, b), (c, d) = self, other
        return Pair(a * c - b * d, a * d + b * c)

    def over(self, other: Pair) -> Pair:
        """Smith's method, which squares neither part."""
        (a, b), (c, d) = self, other
        is_flat, is_zero = apply("abs", c) >= apply("abs", d), equal(c, 0) & equal(d, 0)
        large, small = where(is_flat, c, d), where(is_flat, d, c)
        ratio = small / large
        scale = 1 / multiply_add(small, ratio, large)
        real = where(is_flat, multiply_add(b, ratio, a), multiply_add(a, ratio, b)) * scale
        imag = where(is_flat, multiply_add(-a, ratio, b), multiply_add(b, ratio, -a)) * scale
        return Pair(where(is_zero, a * math.inf, real), where(is_zero, b * math.inf, imag))


def _part(x: Operand, side: int) -> Operand:
    """The real or the imaginary part."""
    buffer, parts = x.storage.buffer, x.storage.parts
    if buffer is None:
        return replace(x, storage=parts[side])
    value = _element(x, positions(x.sizes), side)
    return Storage(Layout.dense(x.sizes, value.dtype, dim_order(x.strides)), x.storage.device, formula=value).whole


def _element(z: Operand, index: Sequence[Index], side: Any) -> Scalar:
    """One of its two floats. Only for a tensor in memory can `side` be a variable."""
    if z.storage.buffer is None:
        return _part(z, side).load(index)
    return ops.load(z.storage.buffer, 2 * (dot(index, z.strides) + z.offset) + side)


def _joined(cx: Context, real: Callable[[Position], Scalar], imag: Callable[[Position], Scalar]) -> Operand:
    require(cx.result.dtype in COMPLEX)
    layout = cx.result._replace(dtype=cx.result.dtype.to_real())
    parts = tuple(cx.pointwise(element, layout).storage for element in (real, imag))
    return Storage(cx.result, cx.device, operators=cx.operators, parts=parts).whole


def _pair(cx: Context, x: Any, dtype: torch.dtype) -> Pair:
    """An argument, broadcast to the result's sizes, with parts of this dtype."""
    if isinstance(x, complex):
        return Pair(cx.number(x.real, dtype), cx.number(x.imag, dtype))
    if not isinstance(x, Operand) or x.dtype not in COMPLEX:
        return Pair(pointwise.element(cx, x, dtype), ops.constant(0, dtype))
    if hint(x.numel) < hint(product(cx.result.sizes)):
        cx.reused(x)
    return Pair(*(ops.cast(_part(x, side).load(positions(cx.result.sizes)), dtype) for side in (0, 1)))


def _result(cx: Context, value: Pair | Scalar) -> Operand:
    if isinstance(value, Scalar):
        return cx.pointwise(lambda _: value)
    return _joined(cx, lambda _: value.real, lambda _: value.imag)


def _formula(names: str) -> Callable[[_F], _F]:
    """Lower by a formula on pairs, which have the precision of the result."""

    def register(formula: _F) -> _F:
        @_lowering(names)
        def lower(cx: Context, *args: Any, **kwargs: Any) -> Operand:
            dtype = cx.result.dtype.to_real()
            require(dtype in FLOATS and all(type(x) in (int, float, complex) for x in kwargs.values()))
            pairs = [_pair(cx, x, dtype) for x in args]
            return _result(cx, formula(*pairs, **{name: _pair(cx, x, dtype) for name, x in kwargs.items()}))

        return formula

    return register


def _real_number(number: float, like: Pair) -> Pair:
    return Pair(ops.constant(number, like.real.dtype), ops.constant(0, like.real.dtype))


@_formula("add.Tensor add.Scalar")
def _add(a: Pair, b: Pair, alpha: Pair | None = None) -> Pair:
    return a.plus((alpha or _real_number(1, a)).times(b))


@_formula("sub.Tensor sub.Scalar")
def _subtract(a: Pair, b: Pair, alpha: Pair | None = None) -> Pair:
    return _add(a, b, Pair(-alpha.real, -alpha.imag) if alpha else _real_number(-1, a))


_formula("rsub.Tensor rsub.Scalar")(lambda a, b, alpha=None: _subtract(b, a, alpha))
_formula("mul.Tensor mul.Scalar")(Pair.times)
_formula("div.Tensor div.Scalar")(Pair.over)
_formula("reciprocal")(lambda z: _real_number(1, z).over(z))
_formula("neg")(lambda z: Pair(-z.real, -z.imag))
_formula("_conj_physical conj_physical")(lambda z: Pair(z.real, -z.imag))
_formula("abs")(lambda z: hypot(*z))
_formula("angle")(lambda z: apply("atan2", z.imag, z.real))
_formula("log")(lambda z: Pair(_log_of_length(*z), apply("atan2", z.imag, z.real)))
_formula("complex")(lambda real, imag: Pair(real.real, imag.real))
_formula("polar")(lambda length, angle: Pair(*(length.real * apply(name, angle.real) for name in ("cos", "sin"))))


def _log_of_length(a: Scalar, b: Scalar) -> Scalar:
    """Near the unit circle the length itself is too coarse, and far from it the length may overflow."""
    large, small = (apply(pick, apply("abs", a), apply("abs", b)) for pick in ("maximum", "minimum"))
    near = apply("log1p", multiply_add(small, small, (large - 1) * (large + 1))) * 0.5
    is_huge = large > 1e30
    scale = where(is_huge, 0.5, ops.constant(1, a.dtype))
    far = log(hypot(a * scale, b * scale)) + where(is_huge, math.log(2), ops.constant(0, a.dtype))
    return where((large > 0.5) & (large < 2), near, far)


@_formula("sgn")
def _direction(z: Pair) -> Pair:
    length = hypot(*z)
    return Pair(*(where(equal(length, 0), 0, part / length) for part in z))


@_formula("exp")
def _exp(z: Pair) -> Pair:
    """Infinities give the C library's results. A large length is two factors, since a part of it may still fit."""
    a, b = z
    is_large, is_lost = a > 80, ~(apply("abs", b) < math.inf)
    first = exp(where(is_large, a * 0.5, a))
    second = where(is_large, first, 1)
    real, imag = (first * apply(name, b) * second for name in ("cos", "sin"))
    vanishes = is_lost & equal(a, -math.inf)
    real = where(vanishes, 0, where(is_lost & equal(a, math.inf), a, real))
    return Pair(real, where(equal(b, 0), b, where(vanishes, 0, imag)))


@_lowering("pow.Tensor_Scalar")
def _power(cx: Context, base: Operand, exponent: Any) -> Operand:
    require(base.dtype in COMPLEX and type(exponent) in (int, float) and exponent in (1, 2, 3))
    return _result(cx, functools.reduce(Pair.times, [_pair(cx, base, base.dtype.to_real())] * int(exponent)))


@_lowering("_to_copy clone lift_fresh_copy")
def _convert(cx: Context, x: Operand, **options: Any) -> Operand:
    require(cx.result.dtype in COMPLEX)
    return _result(cx, _pair(cx, x, cx.result.dtype.to_real()))


@_lowering("full")
def _full(cx: Context, sizes: Any, value: Any, **options: Any) -> Operand:
    require(type(value) in (int, float, complex))
    return _result(cx, _pair(cx, value, cx.result.dtype.to_real()))


@_lowering("where.self")
def _select(cx: Context, condition: Operand, *choices: Any) -> Operand:
    require(condition.dtype == torch.bool)
    holds = pointwise.element(cx, condition, torch.bool)
    pairs = [_pair(cx, x, cx.result.dtype.to_real()) for x in choices]
    return _result(cx, Pair(*(where(holds, *parts) for parts in zip(*pairs, strict=True))))


def _compare(is_equality: bool, cx: Context, a: Operand, b: Any) -> Operand:
    require(a.dtype in COMPLEX and (not isinstance(b, Operand) or b.dtype == a.dtype))
    left, right = (_pair(cx, x, a.dtype.to_real()) for x in (a, b))
    different = differs(left.real, right.real) | differs(left.imag, right.imag)
    return _result(cx, ~different if is_equality else different)


_lowering("eq.Tensor eq.Scalar")(functools.partial(_compare, True))
_lowering("ne.Tensor ne.Scalar")(functools.partial(_compare, False))


@_lowering("view_as_real")
def _as_real(cx: Context, z: Operand) -> Operand:
    if z.storage.buffer is not None:
        return cx.pointwise(lambda index: _element(z, index[:-1], index[-1]))
    real, imag = (_part(z, side) for side in (0, 1))
    return cx.pointwise(
        lambda index: where(ops.nonnegative(index[-1] - 1), imag.load(index[:-1]), real.load(index[:-1]))
    )


@_lowering("view_as_complex")
def _as_complex(cx: Context, x: Operand) -> Operand:
    return _joined(cx, lambda index: x.load((*index, 0)), lambda index: x.load((*index, 1)))


def _on_each_part(lower: Any, cx: Context, *args: Any, **kwargs: Any) -> Operand:
    """Apply an operator that only moves or adds up elements to the real and the imaginary part separately."""
    result = cx.result
    values = [x for x in leaves(args) if isinstance(x, Operand) and (x.dtype.is_floating_point or x.dtype in COMPLEX)]
    require(values and all(x.dtype == result.dtype for x in values) and not kwargs.get("dtype"))

    def side_of(side: int) -> Operand:
        parts = map_leaves(lambda x: _part(x, side) if isinstance(x, Operand) and x in values else x, args)
        return cx.inline(lower, result._replace(dtype=result.dtype.to_real()), *parts, **kwargs)

    return _joined(cx, side_of(0).load, side_of(1).load)


for _operator in overloads(
    "flip roll repeat triu tril index.Tensor index_select gather slice_backward select_backward "
    "sum sum.dim_IntList mean mean.dim"
):
    COMPLEX_LOWERINGS[_operator] = functools.partial(_on_each_part, _operator)


@_lowering("constant_pad_nd")
def _pad(cx: Context, z: Operand, pad: Any, value: Any = 0) -> Operand:
    require(type(value) in (int, float) and value == 0)
    cx.require_fusion()
    return _on_each_part(movement.constant_pad, cx, z, pad)


@_lowering("cat")
def _join(cx: Context, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    sizes, strides, dtype = cx.result
    require(all(z.dtype == dtype and z.rank == len(sizes) for z in tensors))
    if cx.is_inlined and len(tensors) <= movement.MAX_INLINED_PIECES:
        return _on_each_part(movement.cat, cx, tensors, dim)
    buffer, pieces = cx.buffer(cx.result), [z for z in tensors if 0 not in z.sizes]
    starts = itertools.accumulate((z.sizes[dim] * strides[dim] for z in pieces), initial=0)
    for z, start in zip(pieces, starts, strict=False):
        *index, side = positions((*z.sizes, 2))
        for at in (side,) if z.storage.buffer else (0, 1):  # from memory, it is a plain copy of floats
            store = Store(buffer, 2 * (dot(index, strides) + start) + at, _element(z, index, at))
            cx.add(Loop(variables((*index, at)), (), store, cx.device, cx.operators, is_piece=True))
    return cx.stored(buffer)


@_lowering("stack")
def _stack(cx: Context, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    require(all(z.sizes == tensors[0].sizes for z in tensors))
    return _join(cx, [z.unsqueeze(wrap_dim(dim, z.rank + 1)) for z in tensors], dim)


@_lowering("slice_scatter")
def _write_slice(
    cx: Context, base: Operand, source: Operand, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Operand:
    require(base.rank and step == 1)
    start, end = movement.slice_bounds(base, source, dim := wrap_dim(dim, base.rank), start, end, step)
    before = replace(base, sizes=movement.replaced(base.sizes, dim, start))
    rest = movement.replaced(base.sizes, dim, base.sizes[dim] - end)
    return _join(cx, [before, source, replace(base, sizes=rest, offset=base.offset + end * base.strides[dim])], dim)
