"""`pow` and `log10`, which need more precision than their arguments have.

A float32 power is computed in float64, and float64 in pairs of floats. Exact results come out exactly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from framejit.compiler.cpu.builder import F32, F64, LlvmValue, Operand
from framejit.compiler.cpu.vector_math import (
    absolute,
    copysign,
    exp,
    format_of,
    log,
    logarithm,
    nearest,
    or_special_logarithm,
    polynomial,
    split_exponent,
    sqrt,
    times_power_of_two,
)

_LARGEST_MULTIPLIED = 64  # the size of an exponent
_TWO_THIRDS = (2 / 3, 3.700743415417188e-17)
_INVERSE_LN10 = (0.4342944819032518, 1.098319650216765e-17)
_LOG10_2 = (0.30078125, math.log10(2) - 0.30078125)  # the first is short enough to multiply by an exponent exactly
_ATANH = [2 / odd for odd in range(5, 27, 2)]  # Taylor's series of (2 atanh(s) - 2 s - 2 s**3 / 3) / s**5, in s**2

_Number = TypeVar("_Number")


def _fma(left: Operand, right: Operand, addend: LlvmValue) -> LlvmValue:
    return addend.builder.intrinsic("fma", left, right, addend)


class _Pair(NamedTuple):
    """A float64 and its rounding error."""

    high: LlvmValue
    low: LlvmValue

    @staticmethod
    def of(x: LlvmValue) -> _Pair:
        return _Pair(x, x.builder.constant(0, x.type))

    @staticmethod
    def sum(larger: LlvmValue, smaller: LlvmValue) -> _Pair:
        total = larger + smaller
        return _Pair(total, smaller - (total - larger))

    def times(self, other: tuple[Operand, Operand]) -> _Pair:
        high = self.high * other[0]
        low = _fma(self.high, other[0], -high)
        for factor, error in ((self.high, other[1]), (other[0], self.low)):
            if not isinstance(error, LlvmValue) or error.constant != 0:
                low = _fma(factor, error, low)
        return _Pair(high, low)

    def inverse(self) -> _Pair:
        high = 1 / self.high
        return _Pair(high, high * _fma(-high, self.low, _fma(-high, self.high, high.builder.constant(1, high.type))))

    def rounded(self) -> LlvmValue:
        """The error of a zero or an infinity means nothing."""
        size = absolute(self.high)
        return size.builder.select((size > 0) & (size < math.inf), self.high + self.low, self.high)


def _in_double(function: Callable[..., LlvmValue], *operands: LlvmValue) -> LlvmValue:
    b = operands[0].builder
    return b.resize(function(*(b.resize(operand, F64) for operand in operands)), F32)


def _log(x: LlvmValue) -> _Pair:
    """To 64 bits, as `e ln 2 + 2 atanh(s)`."""
    b, (ln2_high, ln2_low) = x.builder, format_of(x).ln2
    e, f = split_exponent(x)
    divisor = _Pair.sum(b.constant(2, x.type), f)
    inverse = 1 / divisor.high
    s = f * inverse
    s_error = _fma(-s, divisor.low, _fma(-s, divisor.high, f)) * inverse
    square = _Pair.of(s).times(_Pair.of(s))
    series = _Pair.sum(b.constant(_TWO_THIRDS[0], x.type), square.high * polynomial(square.high, _ATANH))
    rest = square.times(_Pair.of(s)).times((series.high, series.low + _TWO_THIRDS[1]))
    near_one = _Pair.sum(s + s, rest.high)
    whole = _Pair.sum(e * ln2_high, near_one.high)
    errors = _fma(s_error, polynomial(square.high, (2, 2, 2)), rest.low) + near_one.low + whole.low
    result = _Pair.sum(whole.high, _fma(e, ln2_low, errors))
    return _Pair(or_special_logarithm(result.high, x), result.low)


def _exp(x: _Pair) -> LlvmValue:
    b, form = x.high.builder, format_of(x.high)
    limit = 1.25 * form.bias * math.log(2)
    high, low = b.minimum(limit, b.maximum(-limit, x.high)), b.select(absolute(x.high) < limit, x.low, 0)
    n, pattern = nearest(high, 1 / math.log(2), 2 * form.bias)
    r = _Pair.sum(_fma(n, -form.ln2[0], high), _fma(n, -form.ln2[1], low))
    linear = _Pair.sum(b.constant(1, high.type), r.high)
    rest = _fma(r.high * r.high, polynomial(r.high, form.exp), _fma(r.low, linear.high, linear.low))
    return times_power_of_two(linear.high + rest, pattern)


def log10(x: LlvmValue) -> LlvmValue:
    if x.type.element == "double":
        return _log(x).times(_INVERSE_LN10).rounded()
    return logarithm(x, lambda e, rest: _fma(e, _LOG10_2[0], _fma(rest, _INVERSE_LN10[0], e * _LOG10_2[1])))


def is_multiplied(exponent: float) -> bool:
    """Whether a power with this constant exponent is a few products, and perhaps a root."""
    return 1 <= abs(exponent) <= _LARGEST_MULTIPLIED and (2 * exponent) % 1 == 0


def _by_squaring(base: _Number, count: int, times: Callable[[_Number, _Number], _Number]) -> _Number:
    result = base
    for bit in f"{count:b}"[1:]:
        result = times(result, result)
        result = times(result, base) if bit == "1" else result
    return result


def _multiplied(exponent: float, x: LlvmValue, *, in_pairs: bool) -> LlvmValue:
    """The inverse is taken first, so that no step overflows unless the result does."""
    count, base = abs(exponent), _Pair.of(x)
    if exponent % 1:
        x = x.builder.select(x.eq(-math.inf), math.inf, x + 0)  # unlike sqrt, pow ignores the sign of these
        root = sqrt(x)
        count, base = 2 * count, _Pair(root, _fma(-root, root, x) / (root + root)) if in_pairs else _Pair.of(root)
    if not in_pairs:
        return _by_squaring(1 / base.high if exponent < 0 else base.high, int(count), LlvmValue.__mul__)
    return _by_squaring(base.inverse() if exponent < 0 else base, int(count), _Pair.times).rounded()


def power(base: LlvmValue, exponent: LlvmValue) -> LlvmValue:
    b, is_double = base.builder, base.type.element == "double"
    if exponent.constant is not None and is_multiplied(exponent.constant):
        multiplied = functools.partial(_multiplied, exponent.constant, in_pairs=is_double)
        return multiplied(base) if is_double else _in_double(multiplied, base)
    base, exponent = b.unify(base, exponent)
    size = absolute(base)
    if is_double:
        result = _exp(_log(size).times(_Pair.of(exponent)))
    else:
        result = _in_double(lambda x, y: exp(log(x) * y), size, exponent)
    result = b.select(exponent.eq(0) | size.eq(1) & (base.eq(1) | absolute(exponent).eq(math.inf)), 1, result)
    whole = b.intrinsic("trunc", exponent).eq(exponent)
    odd = whole & b.intrinsic("trunc", exponent * 0.5).ne(exponent * 0.5)
    result = b.select(odd, copysign(result, base), result)
    return b.select((base < 0) & (size < math.inf) & ~whole, math.nan, result)
