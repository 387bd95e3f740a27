"""Operators that work element by element. Half precision computes in float32 and rounds once per operator."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from framejit.compiler import ops
from framejit.compiler.index import Expr, hint, product
from framejit.compiler.layout import positions
from framejit.compiler.lowering.context import Context, Number, require
from framejit.compiler.lowering.elements import (
    arithmetic_dtype,
    common_dtype,
    differs,
    equal,
    exp,
    is_nan,
    log,
    maximum,
    minimum,
    multiply_add,
    rsqrt,
    widen,
)
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.ops import MATH, Scalar, ScalarArgument, apply, cast, where
from framejit.support.dtypes import BOOLS, DTYPES, FLOATS, HALVES, INTEGERS, REALS

_Formula = TypeVar("_Formula", bound=Callable[..., Scalar])
NOT_BOOL = DTYPES - BOOLS
_ROUNDINGS = {"floor", "ceil", "trunc", "round"}
_SLOWER_IN_FLOAT64 = ("erf", "log10")  # than ATen's, which use tables
_SLOWER_CASTS = {(torch.float64, torch.uint8), *itertools.product(FLOATS, (torch.int8, torch.int16))}


def element(cx: Context, x: Operand | Number, dtype: torch.dtype, *, checked: bool = False) -> Scalar:
    """An argument, broadcast to the result's sizes, in a dtype."""
    if not isinstance(x, Operand):
        return cx.number(x, dtype, checked=checked)
    if hint(x.numel) < hint(product(cx.result.sizes)):
        cx.reused(x)
    return cast(x.load(positions(cx.result.sizes)), dtype)


def _result(cx: Context, value: Scalar) -> Operand:
    return cx.pointwise(lambda _: value)


def _option(cx: Context, option: Any, dtype: torch.dtype) -> Any:
    is_number = isinstance(option, (int, float, Expr, ScalarArgument))
    return cx.number(option, arithmetic_dtype(dtype), checked=True) if is_number else option


def elementwise(
    names: str, accepts: Collection[torch.dtype], operands: int = 1, *, promotes: bool = True
) -> Callable[[_Formula], _Formula]:
    """Lower by a formula on values. `accepts` holds the result dtypes that eager has code for.

    The first `operands` arguments are rounded to the result's dtype, as eager does; later numbers are options, at full
    precision. Unless it `promotes`, eager wants all tensors in that dtype already.
    """

    def register(formula: _Formula) -> _Formula:
        @lowering(names)
        def lower(cx: Context, *args: Any, **kwargs: Any) -> Operand:
            dtype = cx.result.dtype
            require(dtype in accepts)
            if dtype == torch.float64 and names in _SLOWER_IN_FLOAT64:
                cx.require_fusion()
            require(promotes or all(x.dtype == dtype for x in args if isinstance(x, Operand)))
            values = [widen(element(cx, x, dtype)) for x in args[:operands]]
            values += [_option(cx, option, dtype) for option in args[operands:]]
            return _result(cx, formula(*values, **{key: _option(cx, x, dtype) for key, x in kwargs.items()}))

        return formula

    return register


def _rounded(name: str, x: Scalar) -> Scalar:
    return apply(name, x) if x.dtype.is_floating_point else x


for _name in sorted(MATH - _ROUNDINGS):
    elementwise(_name, REALS)(functools.partial(apply, _name))


for _name in _ROUNDINGS:
    elementwise(_name, NOT_BOOL)(functools.partial(_rounded, _name))

elementwise("neg", NOT_BOOL)(lambda x: -x)
elementwise("abs", NOT_BOOL)(lambda x: apply("abs", x))
elementwise("reciprocal", REALS)(lambda x: 1 / x)
elementwise("rsqrt", REALS)(rsqrt)
elementwise("frac", REALS, promotes=False)(lambda x: x - apply("trunc", x))
elementwise("sign sgn", DTYPES)(lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype))
elementwise("deg2rad", REALS)(lambda x: x * (math.pi / 180))
elementwise("rad2deg", REALS)(lambda x: x * (180 / math.pi))
elementwise("sinc", REALS)(lambda x: where(equal(x, 0), 1, apply("sin", x * math.pi) / (x * math.pi)))
elementwise("heaviside", DTYPES, 2, promotes=False)(
    lambda x, at_zero: where(equal(x, 0), at_zero, cast(x > 0, x.dtype))
)
elementwise("maximum", DTYPES, 2)(maximum)
elementwise("minimum", DTYPES, 2)(minimum)
elementwise("fmax", DTYPES, 2)(lambda a, b: where(is_nan(a), b, where(is_nan(b), a, maximum(a, b))))
elementwise("fmin", DTYPES, 2)(lambda a, b: where(is_nan(a), b, where(is_nan(b), a, minimum(a, b))))
elementwise("atan2", REALS, 2)(lambda a, b: apply("atan2", a, b))
elementwise("copysign.Tensor copysign.Scalar", REALS, 2)(lambda a, b: apply("copysign", a, b))
elementwise("relu", NOT_BOOL)(lambda x: where(x < 0, 0, x))
elementwise("sigmoid", REALS)(lambda x: 1 / (1 + exp(-x)))
elementwise("silu", REALS, promotes=False)(lambda x: x / (1 + exp(-x)))
elementwise("mish", REALS, promotes=False)(lambda x: x * apply("tanh", apply("log1p", exp(x))))
elementwise("hardsigmoid", REALS, promotes=False)(lambda x: minimum(maximum(x + 3, 0), 6) / 6)
elementwise("hardswish", REALS, promotes=False)(lambda x: x * minimum(maximum(x + 3, 0), 6) / 6)
elementwise("leaky_relu", REALS, promotes=False)(lambda x, slope=0.01: where(x > 0, x, x * slope))
elementwise("_prelu_kernel", REALS, 2, promotes=False)(lambda x, slope: where(x > 0, x, x * slope))


@elementwise("gelu", REALS, promotes=False)
def gelu(x: Scalar, *, approximate: str = "none") -> Scalar:
    require(approximate in ("none", "tanh"))
    if approximate == "none":
        return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))
    # 1 + tanh(u) is 2 / (1 + exp(-2u)), which is cheaper and does not cancel.
    scale = -2 * math.sqrt(2 / math.pi)
    return x / (1 + exp(x * apply("fma", x * x, 0.044715 * scale, scale)))


@elementwise("elu", REALS, promotes=False)
def elu(x: Scalar, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Scalar:
    return where(x < 0, apply("expm1", x * input_scale) * (alpha * scale), x * scale)


@elementwise("softplus", REALS, promotes=False)
def softplus(x: Scalar, beta: Any = 1, threshold: Any = 20) -> Scalar:
    return where(x * beta > threshold, x, apply("log1p", exp(x * beta)) / beta)


@elementwise("threshold", FLOATS, promotes=False)
def threshold(x: Scalar, limit: Scalar, value: Scalar) -> Scalar:
    return where(x <= limit, value, x)


@lowering("nan_to_num")
def nan_to_num(
    cx: Context, x: Operand, nan: Number | None = None, posinf: Number | None = None, neginf: Number | None = None
) -> Operand:
    require(x.dtype in REALS)
    largest = torch.finfo(x.dtype).max
    value = element(cx, x, x.dtype)
    wide = widen(value)
    for is_special, given, default in (
        (is_nan(wide), nan, 0),
        (equal(wide, math.inf), posinf, largest),
        (equal(wide, -math.inf), neginf, -largest),
    ):
        value = where(is_special, cx.number(default if given is None else given, x.dtype), value)
    return _result(cx, value)


@elementwise("celu", REALS, promotes=False)
def celu(x: Scalar, alpha: Any = 1) -> Scalar:
    require(not isinstance(alpha, Scalar) or (alpha.op == "constant" and alpha.detail != 0))
    return where(x < 0, apply("expm1", x / alpha) * alpha, x)


@elementwise("hardshrink", FLOATS, promotes=False)
def hardshrink(x: Scalar, limit: Any = 0.5) -> Scalar:
    return where(apply("abs", x) <= limit, 0, x)


@elementwise("softshrink", FLOATS, promotes=False)
def softshrink(x: Scalar, limit: Any = 0.5) -> Scalar:
    require(not isinstance(limit, Scalar) or limit.op == "constant")  # eager refuses some
    return where(x > limit, x - limit, where(x < -limit, x + limit, x * 0))


@elementwise("logit", FLOATS)
def logit(x: Scalar, eps: Scalar | None = None) -> Scalar:
    if eps is not None:
        x = where(eps < 0, x, where(x < eps, eps, where(x > 1 - eps, 1 - eps, x)))
    return log(x / (1 - x))


@lowering("log_sigmoid_forward")
def log_sigmoid(cx: Context, x: Operand) -> tuple[Operand, Operand]:
    require(x.dtype in REALS)
    value = widen(element(cx, x, x.dtype))
    decay = exp(-apply("abs", value))  # the CPU's backward operator reads this
    return _result(cx, minimum(value, 0) - apply("log1p", decay)), cx.pointwise(lambda _: decay, cx.results[1])


@elementwise("xlogy.Tensor xlogy.Scalar_Other xlogy.Scalar_Self", REALS, 2)
def xlogy(x: Scalar, y: Scalar) -> Scalar:
    return where(equal(x, 0) & ~is_nan(y), 0, x * log(y))


def _is_bool(x: Operand | Number) -> bool:
    return x.dtype == torch.bool if isinstance(x, Operand) else isinstance(x, bool)


@lowering("add.Tensor add.Scalar")
def add(cx: Context, a: Operand | Number, b: Operand | Number, alpha: Number = 1, *, negate: bool = False) -> Operand:
    dtype = cx.result.dtype
    require(dtype.is_floating_point or not isinstance(alpha, (float, ScalarArgument)))
    require(dtype == torch.bool or not isinstance(alpha, bool))
    require(not negate or not (_is_bool(a) or _is_bool(b)))
    left, right = widen(element(cx, a, dtype)), widen(element(cx, b, dtype))
    if alpha == 1:
        return _result(cx, left - right if negate else left + right)
    scale = widen(cx.number(alpha, dtype, checked=True))
    return _result(cx, multiply_add(right, -scale if negate else scale, left))


lowering("sub.Tensor sub.Scalar")(functools.partial(add, negate=True))
lowering("rsub.Tensor rsub.Scalar")(lambda cx, a, b, alpha=1: add(cx, b, a, alpha, negate=True))


def _factors(cx: Context, a: Operand | Number, b: Operand | Number) -> tuple[Scalar, Scalar]:
    """In products and quotients, eager does not round a lone second operand to half precision."""
    dtype = cx.result.dtype
    is_lone = not isinstance(b, Operand) or b.numel == 1
    return widen(element(cx, a, dtype)), widen(element(cx, b, torch.float32 if is_lone and dtype in HALVES else dtype))


@lowering("mul.Tensor mul.Scalar")
def mul(cx: Context, a: Operand | Number, b: Operand | Number) -> Operand:
    left, right = _factors(cx, a, b)
    return _result(cx, left * right)


def _integer_division(cx: Context, a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The quotient towards zero and its remainder. Eager raises on a zero divisor on the CPU only."""
    require(cx.device.type == "cpu" or (b.op == "constant" and b.detail != 0))
    if b.op == "constant" and b.detail > 0:
        return apply("quotient", a, b), apply("remainder", a, b)
    cx.check(cx.result.sizes, lambda _: differs(b, 0))
    negates = equal(b, -1) if b.dtype.is_signed else ops.FALSE
    divisor = where(equal(b, 0) | negates, 1, b)
    return where(negates, -a, apply("quotient", a, divisor)), apply("remainder", a, divisor)


def _crosses_zero(remainder: Scalar, divisor: Scalar) -> Scalar:
    """Whether rounding the quotient down differs from rounding it towards zero."""
    return differs(remainder, 0) & ((remainder < 0) ^ (divisor < 0))


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    """As Python does for floats: the floor of the exact quotient, not of the rounded one."""
    remainder = apply("fmod", a, b)
    quotient = (a - remainder) / b
    quotient = where(_crosses_zero(remainder, b), quotient - 1, quotient)
    floor = apply("floor", quotient)
    nearest = where(quotient - floor > 0.5, floor + 1, floor)
    return where(equal(b, 0), a / b, where(equal(quotient, 0), apply("copysign", 0, a / b), nearest))


@lowering("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(cx: Context, a: Operand | Number, b: Operand | Number, *, rounding_mode: str | None = None) -> Operand:
    dtype = cx.result.dtype
    require(dtype in (REALS if rounding_mode is None else FLOATS | INTEGERS))
    require(rounding_mode in (None, "trunc", "floor"))
    left, right = _factors(cx, a, b)
    if rounding_mode is None:
        return _result(cx, left / right)
    if dtype in FLOATS:
        return _result(cx, _floor_divide(left, right) if rounding_mode == "floor" else apply("trunc", left / right))
    quotient, remainder = _integer_division(cx, left, right)
    rounded = quotient - cast(_crosses_zero(remainder, right), dtype) if rounding_mode == "floor" else quotient
    return _result(cx, rounded)


lowering("floor_divide floor_divide.Scalar")(functools.partial(div, rounding_mode="floor"))


@lowering("fmod.Tensor fmod.Scalar")
def fmod(cx: Context, a: Operand | Number, b: Operand | Number, *, floors: bool = False) -> Operand:
    dtype = cx.result.dtype
    require(dtype in NOT_BOOL)
    left, right = widen(element(cx, a, dtype)), widen(element(cx, b, dtype))
    rest = apply("fmod", left, right) if dtype in REALS else _integer_division(cx, left, right)[1]
    return _result(cx, where(_crosses_zero(rest, right), rest + right, rest) if floors else rest)


lowering("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(functools.partial(fmod, floors=True))

# Exponents for which eager does not call `pow`. The results differ at infinities and zeros.
_POWERS: dict[float, Callable[[Scalar], Scalar]] = {
    0: lambda x: ops.constant(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: apply("sqrt", x),
    -0.5: rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@lowering("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(cx: Context, base: Operand | Number, exponent: Operand | Number) -> Operand:
    dtype = cx.result.dtype
    require(dtype in REALS or (dtype in INTEGERS and exponent in (0, 1, 2, 3)))
    x = widen(element(cx, base, dtype))
    special = {} if dtype == torch.float16 else _POWERS
    if isinstance(exponent, (int, float)) and exponent in special:
        return _result(cx, special[exponent](x))
    y = widen(element(cx, exponent, dtype, checked=dtype in HALVES or not isinstance(exponent, ScalarArgument)))
    value = apply("pow", x, y)
    if isinstance(exponent, ScalarArgument):
        for number in special.keys() & {0.5, -0.5}:
            value = where(equal(y, number), special[number](x), value)
    return _result(cx, value)


def _compare(formula: Callable[..., Scalar], cx: Context, a: Operand | Number, b: Operand | Number) -> Operand:
    dtype = common_dtype((a, b))
    return _result(cx, formula(widen(element(cx, a, dtype)), widen(element(cx, b, dtype))))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _formula = {"eq": equal, "ne": differs}.get(_name) or getattr(operator, _name)
    lowering(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_compare, _formula))


def _predicate(
    of_float: Callable[[Scalar], Scalar], of_integer: Callable[[Scalar], Scalar] = lambda _: ops.FALSE
) -> Callable[..., Operand]:
    def lower(cx: Context, x: Operand) -> Operand:
        return _result(cx, (of_float if x.dtype in REALS else of_integer)(widen(element(cx, x, x.dtype))))

    return lower


lowering("signbit")(_predicate(lambda x: apply("copysign", 1, x) < 0, lambda x: x < 0))
lowering("isnan")(_predicate(is_nan))
lowering("isinf")(_predicate(lambda x: equal(apply("abs", x), math.inf)))
lowering("isposinf")(_predicate(lambda x: equal(x, math.inf)))
lowering("isneginf")(_predicate(lambda x: equal(x, -math.inf)))


def _bitwise(op: str, cx: Context, *args: Operand | Number) -> Operand:
    dtype = cx.result.dtype
    require(dtype in INTEGERS | BOOLS)
    return _result(cx, apply(op, *(element(cx, x, dtype) for x in args)))


for _name in ("and", "or", "xor", "not"):
    lowering(f"bitwise_{_name} bitwise_{_name}.Tensor bitwise_{_name}.Scalar logical_{_name}")(
        functools.partial(_bitwise, _name)
    )


def _shift(op: str, x: Scalar, count: Scalar) -> Scalar:
    """A count that is negative or too large shifts everything out."""
    width = 8 * x.dtype.itemsize
    fits = (count >= 0) & (count < width)
    shifted = apply(op, x, where(fits, count, width - 1))
    return shifted if op == "shift_right" and x.dtype.is_signed else where(fits, shifted, 0)


for _name, _short in (("left", "lshift"), ("right", "rshift")):
    elementwise(
        f"bitwise_{_name}_shift.Tensor bitwise_{_name}_shift.Tensor_Scalar __{_short}__.Tensor __{_short}__.Scalar",
        INTEGERS,
        2,
    )(functools.partial(_shift, f"shift_{_name}"))


@lowering("where.self")
def select(cx: Context, condition: Operand, chosen: Operand | Number, otherwise: Operand | Number) -> Operand:
    require(condition.dtype == torch.bool)
    dtype = cx.result.dtype
    is_chosen = element(cx, condition, torch.bool)
    return _result(cx, where(is_chosen, element(cx, chosen, dtype), element(cx, otherwise, dtype)))


@lowering("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(cx: Context, x: Operand, mask: Operand, value: Operand | Number) -> Operand:
    require(mask.dtype == torch.bool)
    require(not isinstance(value, Operand) or (value.rank == 0 and value.dtype == x.dtype))
    fill = element(cx, value, x.dtype, checked=True)
    return _result(cx, where(element(cx, mask, torch.bool), fill, element(cx, x, x.dtype)))


@lowering("clamp clamp.Tensor")
def clamp(
    cx: Context, x: Operand, low: Operand | Number | None = None, high: Operand | Number | None = None
) -> Operand:
    dtype = cx.result.dtype
    require(dtype in NOT_BOOL and (low is not None or high is not None))
    value = widen(element(cx, x, dtype))
    for bound, limit in ((low, maximum), (high, minimum)):
        if bound is not None:
            value = limit(value, widen(element(cx, bound, dtype, checked=True)))
    return _result(cx, value)


lowering("clamp_min clamp_min.Tensor")(clamp)
lowering("clamp_max clamp_max.Tensor")(lambda cx, x, high: clamp(cx, x, None, high))


@lowering("hardtanh")
def hardtanh(cx: Context, x: Operand, low: Number = -1, high: Number = 1) -> Operand:
    require(x.dtype in REALS)
    return clamp(cx, x, low, high)


@lowering("_to_copy clone lift_fresh_copy alias_copy")
def convert(cx: Context, x: Operand, **options: Any) -> Operand:
    if (x.dtype, cx.result.dtype) in _SLOWER_CASTS:
        cx.require_fusion()
    return cx.pointwise(x.load)


@lowering("copy")
def copy(cx: Context, destination: Operand, source: Operand, non_blocking: bool = False) -> Operand:
    sizes = zip(reversed(source.sizes), reversed(destination.sizes), strict=False)
    require(source.rank <= destination.rank and all(size in (1, wanted) for size, wanted in sizes))
    return _result(cx, element(cx, source, destination.dtype))


@lowering("view.dtype")
def reinterpret(cx: Context, x: Operand, dtype: torch.dtype) -> Operand:
    require(x.dtype.itemsize == dtype.itemsize and torch.bool not in (x.dtype, dtype))
    return cx.pointwise(lambda index: ops.bitcast(x.load(index), dtype))


@elementwise("angle", REALS)
def angle(x: Scalar) -> Scalar:
    """Newer releases of torch take -0.0 for negative, so ATen is asked."""
    counts_zero = bool(torch.tensor(-0.0, device="cpu").angle())
    signed = ops.apply("copysign", ops.constant(1, x.dtype), x) if counts_zero else x
    return where(is_nan(x), x, where(signed < 0, math.pi, ops.constant(0, x.dtype)))
