"""Elementary functions of float32 and float64 values, written inline. docs/numerics.md gives their errors.

Each takes scalars or vectors, and a lane's result never depends on its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from framejit.compiler.cpu.builder import F32, F64, I32, LlvmValue, Operand


class _Format(NamedTuple):
    """A float format's constants. The polynomials are Chebyshev fits, with the constant term first."""

    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # a sum whose first term is short enough to multiply by any exponent exactly
    half_pi: tuple[float, float, float]
    trig_limit: float  # beyond it, three terms of pi/2 are too few
    exp: Sequence[float]  # (exp(r) - 1 - r) / r**2 on |r| < ln(2)/2
    log: Sequence[float]  # (2 atanh(s) / s - 2) / s**2, in s**2, on |s| < 0.172
    sin: Sequence[float]  # (sin(r) / r - 1) / r**2, in r**2, on |r| < pi/4
    cos: Sequence[float]  # (cos(r) - 1) / r**2, likewise
    atan: Sequence[float]  # (atan(t) / t - 1) / t**2, in t**2, on |t| < 1
    erfc: Sequence[float]  # erfc(x) exp(x**2) (1 + 2 x), in (x - 3) / (x + 3), up to erfc_limit
    erfc_limit: float  # where erfc rounds to zero


# fmt: off
_FORMATS = {
    "float": _Format(
        23, 127, (0.693359375, -2.1219444e-4), (1.5707964, -4.371139e-08, -1.7151245e-15), 1e5,
        exp=(0.5, 0.16666576, 0.041666552, 0.008363293, 0.0013926326),
        log=(0.66666687, 0.39988774, 0.29580277),
        sin=(-0.16666664, 0.0083327005, -0.00019577722),
        cos=(-0.5, 0.04166665, -0.0013887483, 2.4450232e-05),
        atan=(-0.3333333, 0.1999974, -0.14278568, 0.110337645, -0.0865688, 0.06250169, -0.03587154, 0.013507771,
              -0.0023869972),
        erfc=(1.2530081, -0.13562098, -0.047566004, 0.12964036, -0.11922188, 0.06837178, -0.024000734, 0.0021977327,
              0.0021834406, -0.00018601552),
        erfc_limit=10.5,
    ),
    "double": _Format(
        52, 1023, (0.6931471803691238, 1.9082149292705877e-10),
        (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33), 1e12,
        exp=(0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326025, 0.001388888888888367,
             0.00019841269875205077, 2.4801587325822283e-05, 2.75572549134867e-06, 2.7557273295539724e-07,
             2.5105419192016337e-08, 2.091483135138041e-09),
        log=(0.666666666666667, 0.3999999999989931, 0.2857142862606338, 0.22222211120449298, 0.18182890170313973,
             0.15331686868638383, 0.14616878919030277),
        sin=(-0.16666666666666663, 0.008333333333330428, -0.00019841269835985584, 2.7557315709635293e-06,
             -2.505105158684691e-08, 1.5912461499839465e-10),
        cos=(-0.5, 0.04166666666666663, -0.0013888888888879001, 2.4801587292340917e-05, -2.755731510594113e-07,
             2.0875815217557377e-09, -1.1363866153845828e-11),
        atan=(-0.3333333333333333, 0.19999999999999554, -0.14285714285648404, 0.11111111107234799,
              -0.09090908969557403, 0.07692305354678655, -0.06666636435777692, 0.05882074956371294,
              -0.05261265735709454, 0.047520867735766546, -0.043081196553304654, 0.038726402140426185,
              -0.033750132001619464, 0.027567942297344276, -0.02023870698639305, 0.012756172907693878,
              -0.0065756833441514145, 0.0026229778919059483, -0.0007518472526973342, 0.00013687248531480217,
              -1.1832505417554716e-05),
        erfc=(1.2530080582697296, -0.1356211061245807, -0.047562294353446374, 0.12964515870270552,
              -0.11927366341552853, 0.06830802734580459, -0.02377051491423367, 0.002529391788270445,
              0.001888690312003782, -0.0007798320379611115, -0.00010515949033775975, 0.00012509815174864322,
              4.948147875576539e-06, -2.009663087595395e-05, -7.275875746667183e-07, 3.463997532352904e-06,
              3.4899197889744293e-07, -6.050048623933503e-07, -1.311166137536459e-07, 9.186243026143847e-08,
              3.29163439676632e-08, -8.500119502115306e-09, -4.210104975119195e-09),
        erfc_limit=28,
    ),
}

# erf(x) / x for float64, in x**2, on |x| < 1.
_ERF_NEAR_ZERO = (1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
                  0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
                  1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10)
# fmt: on

# erf(x) / x for float32, as a ratio of polynomials in x**2, up to where erf rounds to 1.
_ERF_NUMERATOR = (1.1283791, 0.19040729, 0.052748837, 0.0037656536, 0.00028488378, 2.050084e-06)
_ERF_DENOMINATOR = (1.0, 0.5020768, 0.11410946, 0.014969289, 0.0011625448, 3.8091737e-05)
_ERF_LIMIT = 4.0

# exp(r) for float32 on |r| < ln(2)/2, to 1e-7.
_SHORT_EXP = (1.0, 0.9999997, 0.4999915, 0.16667637, 0.041897975, 0.008290307)

_LN2 = math.log(2)


def format_of(x: LlvmValue) -> _Format:
    return _FORMATS[x.type.element]


def polynomial(x: LlvmValue, coefficients: Sequence[float]) -> LlvmValue:
    total = x.builder.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.fma(total, x, coefficient)
    return total


def bits(x: LlvmValue) -> LlvmValue:
    return x.builder.cast("bitcast", x, x.type.as_integer)


def _from_bits(pattern: LlvmValue) -> LlvmValue:
    return pattern.builder.cast("bitcast", pattern, F32 if pattern.type.bits == 32 else F64)


def absolute(x: LlvmValue) -> LlvmValue:
    return x.builder.intrinsic("fabs", x)


def sqrt(x: LlvmValue) -> LlvmValue:
    return x.builder.intrinsic("sqrt", x)


def copysign(magnitude: Operand, sign: LlvmValue) -> LlvmValue:
    return sign.builder.intrinsic("copysign", magnitude, sign)


def is_nan(x: LlvmValue) -> LlvmValue:
    return x.builder.compare("uno", x, x)


def _clamp(x: LlvmValue, low: float, high: float) -> LlvmValue:
    """NaN stays NaN."""
    return x.builder.minimum(high, x.builder.maximum(low, x))


def _library_call(name: str, *operands: LlvmValue) -> LlvmValue:
    """Call the C library's function on each lane."""
    b = operands[0].builder
    values = b.unify(*operands)
    type = values[0].type
    name += "f" if type.element == "float" else ""
    if type.lanes == 1:
        return b.call(name, type, *values)
    with b.loop(0, type.lanes, 1, values[:1]) as lane:
        result = b.call(name, type.of(1), *(b.extract(value, lane.index) for value in values))
        lane.values = [b.pure(type, f"insertelement {lane.values[0]}, {result}, {lane.index}")]
    return lane.values[0]


def _mend(result: LlvmValue, hard: LlvmValue, name: str, *operands: LlvmValue) -> LlvmValue:
    """Replace the rare lanes that the inline code cannot do with the C library's results."""
    b = result.builder
    with b.when(b.any(hard), [result], rare=True) as mended:
        mended.values = [b.select(hard, _library_call(name, *operands), result)]
    return mended.values[0]


def nearest(x: LlvmValue, scale: float, offset: int = 0) -> tuple[LlvmValue, LlvmValue]:
    """`x * scale` rounded to a whole number: as a float, and plus `offset` in the low bits of an integer."""
    shifter = 1.5 * 2 ** format_of(x).fraction_bits + offset
    shifted = x.builder.fma(x, scale, shifter)
    return shifted - shifter, bits(shifted)


# Exponentials


def _reduce_by_ln2(x: LlvmValue, offset: int) -> tuple[LlvmValue, LlvmValue]:
    """Split x into `r + n ln 2`. Gives r, and `n + offset` in the low bits of an integer."""
    n, pattern = nearest(x, 1 / _LN2, offset)
    for term in format_of(x).ln2:
        x = x.builder.fma(n, -term, x)
    return x, pattern


def times_power_of_two(x: LlvmValue, pattern: LlvmValue) -> LlvmValue:
    """`x * 2**n`, given n plus twice the bias. Two factors reach the subnormals and infinity."""
    form = format_of(x)
    first = (pattern << (form.fraction_bits - 1)) & ((2 * form.bias + 1) << form.fraction_bits)
    second = (pattern << form.fraction_bits) - first
    return x * _from_bits(first) * _from_bits(second)


def _exp_scaled(r: LlvmValue, pattern: LlvmValue) -> LlvmValue:
    return times_power_of_two(polynomial(r, (1, 1, *format_of(r).exp)), pattern)


def exp(x: LlvmValue) -> LlvmValue:
    # At the lower limit a factor is exactly zero: -inf, common in masks, causes no slow underflow.
    bias = format_of(x).bias
    return _exp_scaled(*_reduce_by_ln2(_clamp(x, -2 * bias * _LN2, 1.25 * bias * _LN2), 2 * bias))


def exp_of_nonpositive(x: LlvmValue) -> LlvmValue:
    """A shorter `exp`, for an element less its row's maximum: NaN, or x <= 0.

    Its error grows with |x|, but more slowly than the one that rounding that difference has already caused.
    """
    b, form = x.builder, format_of(x)
    lift = form.fraction_bits + 4  # keeps 2**n normal; the polynomial takes it out again
    x = b.maximum(-(form.bias + lift) * _LN2, x)
    n, pattern = nearest(x, 1 / _LN2, form.bias + lift)
    coefficients = _SHORT_EXP if x.type.element == "float" else (1, 1, *form.exp)
    lowered = polynomial(b.fma(n, -_LN2, x), [coefficient * 2.0**-lift for coefficient in coefficients])
    return lowered * _from_bits(pattern << form.fraction_bits)


def exp2(x: LlvmValue) -> LlvmValue:
    bias = format_of(x).bias
    x = _clamp(x, -1.25 * bias, 1.25 * bias)
    n, pattern = nearest(x, 1, 2 * bias)
    return _exp_scaled((x - n) * _LN2, pattern)


def _expm1_moderate(x: LlvmValue) -> LlvmValue:
    """`exp(x) - 1`, for |x| < 80."""
    b, form = x.builder, format_of(x)
    r, pattern = _reduce_by_ln2(x, form.bias)
    scale = _from_bits(pattern << form.fraction_bits)
    return b.fma(scale, b.fma(r * r, polynomial(r, form.exp), r), scale - 1)


def expm1(x: LlvmValue) -> LlvmValue:
    moderate = copysign(_expm1_moderate(_clamp(x, -50, 50)), x)
    return x.builder.select(x > 50, exp(x), moderate)


def tanh(x: LlvmValue) -> LlvmValue:
    size = x.builder.minimum(20, absolute(x))
    grown = _expm1_moderate(size + size)
    return copysign(grown / (grown + 2), x)


def _half_exp(size: LlvmValue) -> LlvmValue:
    """`exp(size) / 2`, which is finite a little further than exp is."""
    root = exp(size * 0.5)
    return root * 0.5 * root


def sinh(x: LlvmValue) -> LlvmValue:
    size = absolute(x)
    grown = _expm1_moderate(x.builder.minimum(50, size))
    return copysign(x.builder.select(size > 50, _half_exp(size), 0.5 * (grown + grown / (grown + 1))), x)


def cosh(x: LlvmValue) -> LlvmValue:
    half = _half_exp(absolute(x))
    return half + 0.25 / half


def _erfc_of_size(x: LlvmValue) -> LlvmValue:
    b, form = x.builder, format_of(x)
    size = b.minimum(form.erfc_limit, absolute(x))
    scaled, square = polynomial((size - 3) / (size + 3), form.erfc) / b.fma(size, 2, 1), size * size
    lost = b.intrinsic("fma", size, size, -square)
    return b.fma(-lost, scaled, scaled) * exp(-square)


def erfc(x: LlvmValue) -> LlvmValue:
    tail = _erfc_of_size(x)
    return x.builder.select(x < 0, 2 - tail, x.builder.select(x.eq(0), 1, tail))


def erf(x: LlvmValue) -> LlvmValue:
    if x.type.element == "double":
        near_zero = x * polynomial(x * x, _ERF_NEAR_ZERO)
        return x.builder.select(absolute(x) < 1, near_zero, copysign(1 - _erfc_of_size(x), x))
    square = x.builder.minimum(_ERF_LIMIT**2, x * x)
    return _clamp(x * polynomial(square, _ERF_NUMERATOR) / polynomial(square, _ERF_DENOMINATOR), -1, 1)


# Logarithms


def split_exponent(x: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """e and f, where `x = (1 + f) * 2**e` and f is near 0."""
    b, form = x.builder, format_of(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    pattern = bits(b.select(subnormal, x * 2.0**form.fraction_bits, x))
    root_half = int((form.bias - 2 + math.sqrt(2)) * 2**form.fraction_bits)
    exponent = (pattern - root_half) >> form.fraction_bits
    f = _from_bits(pattern - (exponent << form.fraction_bits)) - 1
    e = b.cast("sitofp", b.resize(exponent, I32), x.type)
    return b.select(subnormal, e - form.fraction_bits, e), f


def or_special_logarithm(result: LlvmValue, x: LlvmValue) -> LlvmValue:
    b = x.builder
    special = b.select(x.eq(0), -math.inf, b.select(x < 0, math.nan, x))
    return b.select((x > 0) & (x < math.inf), result, special)


def logarithm(x: LlvmValue, combine: Callable[[LlvmValue, LlvmValue], LlvmValue]) -> LlvmValue:
    """`combine(e, log(1 + f))`."""
    b, (e, f) = x.builder, split_exponent(x)
    s = f / (f + 2)
    return or_special_logarithm(combine(e, b.fma(s, b.fma(s * s, polynomial(s * s, format_of(x).log), -f), f)), x)


def log(x: LlvmValue) -> LlvmValue:
    high, low = format_of(x).ln2
    return logarithm(x, lambda e, rest: x.builder.fma(e, high, x.builder.fma(e, low, rest)))


def log2(x: LlvmValue) -> LlvmValue:
    return logarithm(x, lambda e, rest: x.builder.fma(rest, 1 / _LN2, e))


def log1p(x: LlvmValue) -> LlvmValue:
    rounded = x + 1
    lost = x.builder.select((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return x.builder.select(x.eq(0), x, log(rounded) + lost)


def _log_of_double(x: LlvmValue, small: LlvmValue, large: LlvmValue) -> LlvmValue:
    """`log1p(small)`, or `log(2 x)` where x is so large that they agree."""
    b = x.builder
    return log1p(b.select(large, x, small)) + b.select(large, b.constant(_LN2, x.type), 0)


def asinh(x: LlvmValue) -> LlvmValue:
    size = absolute(x)
    return copysign(_log_of_double(size, size + size * size / (1 + sqrt(1 + size * size)), size > 1e17), x)


def acosh(x: LlvmValue) -> LlvmValue:
    past = x - 1
    return x.builder.select(x < 1, math.nan, _log_of_double(x, past + sqrt(past * (x + 1)), x > 1e17))


def atanh(x: LlvmValue) -> LlvmValue:
    size = absolute(x)
    return copysign(0.5 * log1p((size + size) / (1 - size)), x)


# Trigonometry


def _quarter_turns(x: LlvmValue) -> tuple[LlvmValue, LlvmValue, LlvmValue]:
    """Split x into `r + n pi/2`. Gives sin r, cos r, and n in the low bits of an integer."""
    b, form = x.builder, format_of(x)
    n, pattern = nearest(x, 2 / math.pi)
    r = x
    for term in form.half_pi:
        r = b.intrinsic("fma", n, -term, r)
    square = r * r
    sine = b.select(x.eq(0), x, b.fma(r * square, polynomial(square, form.sin), r))
    return sine, polynomial(square, (1, *form.cos)), pattern


def _sine_ahead(x: LlvmValue, name: str, quarters: int) -> LlvmValue:
    sine, cosine, turns = _quarter_turns(x)
    turns += quarters
    result = bits(x.builder.select((turns & 1).eq(0), sine, cosine)) ^ ((turns & 2) << (x.type.bits - 2))
    return _mend(_from_bits(result), absolute(x) > format_of(x).trig_limit, name, x)


def sin(x: LlvmValue) -> LlvmValue:
    return _sine_ahead(x, "sin", 0)


def cos(x: LlvmValue) -> LlvmValue:
    return _sine_ahead(x, "cos", 1)


def tan(x: LlvmValue) -> LlvmValue:
    sine, cosine, turns = _quarter_turns(x)
    even = (turns & 1).eq(0)
    result = x.builder.select(even, sine, -cosine) / x.builder.select(even, cosine, sine)
    return _mend(result, absolute(x) > format_of(x).trig_limit, "tan", x)


def atan2(y: LlvmValue, x: Operand) -> LlvmValue:
    b = y.builder
    y, x = b.unify(y, x)
    up, across = absolute(y), absolute(x)
    steep = up > across
    t = b.select(steep, across, up) / b.select(steep, up, across)
    t = b.select(up.eq(across), b.select(up.eq(0), up, 1), t)  # 0/0 and inf/inf
    angle = b.fma(t * t * t, polynomial(t * t, format_of(x).atan), t)
    angle = b.select(steep, math.pi / 2 - angle, angle)
    return copysign(b.select(bits(x) < 0, math.pi - angle, angle), y)


def atan(x: LlvmValue) -> LlvmValue:
    return atan2(x, 1)


def asin(x: LlvmValue) -> LlvmValue:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: LlvmValue) -> LlvmValue:
    return atan2(sqrt((1 - x) * (1 + x)), x)


# Remainders


def fmod(x: LlvmValue, y: LlvmValue) -> LlvmValue:
    """Exact, with the sign of x."""
    b = x.builder
    x, y = b.unify(x, y)
    size, step = absolute(x), absolute(y)
    quotient = b.intrinsic("trunc", size / step)  # the true one, or one more
    rest = b.intrinsic("fma", -quotient, step, size)
    result = copysign(b.select(rest < 0, rest + step, rest), x)
    easy = (quotient < 2.0 ** format_of(x).fraction_bits) & (step < math.inf)
    return _mend(result, ~easy, "fmod", x, y)
