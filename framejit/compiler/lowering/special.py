"""Special functions, as formulas over the elementary ones. docs/numerics.md gives their errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from framejit.compiler import ops
from framejit.compiler.lowering.context import Context, require
from framejit.compiler.lowering.elements import equal, exp, hypot, is_nan, log, maximum, multiply_add, widen
from framejit.compiler.lowering.operand import Operand
from framejit.compiler.lowering.pointwise import element, elementwise
from framejit.compiler.lowering.registry import lowering
from framejit.compiler.ops import Scalar, apply, where
from framejit.support.dtypes import FLOATS, REALS

# fmt: off
# Chebyshev fits of lgamma(2 + t) / t on |t| <= 1/2, with the constant term first.
_LOG_GAMMA_NEAR_TWO = {
    torch.float32: (0.422784335, 0.322467033, -0.0673522815, 0.0205807995, -0.00738617416, 0.00289079532,
                    -0.00118586003, 0.000506517143, -0.000253817096, 0.00011347282),
    torch.float64: (0.42278433509846713, 0.3224670334241132, -0.06735230105319814, 0.02058080842778457,
                    -0.0073855510286681535, 0.002890510330738737, -0.0011927539120010226, 0.0005096695248853096,
                    -0.00022315475074520367, 9.945750909889392e-05, -4.4926351103833334e-05, 2.050726741605779e-05,
                    -9.438458716242811e-06, 4.374374916915131e-06, -2.0449201467015115e-06, 9.578663334114758e-07,
                    -4.303558760359961e-07, 2.0304806751615227e-07, -1.3412819758517287e-07, 6.379047507619774e-08),
}
# Of erfinv(y) / y in float32, where w = -log(1 - y**2): in w - 2.5 up to w = 5, and beyond it in sqrt(w) - 3.
_ERFINV_NEAR = (
    1.50140935, 0.246640766, -0.00417734652, -0.00125375888, 0.00021831298,
    -4.38034671e-06, -3.45477951e-06, 3.42224709e-07, 2.26059777e-08,
)
_ERFINV_FAR = (
    2.83297679, 1.00167507, 0.00944574382, -0.00763913903, 0.00568267852,
    -0.00358781577, 0.00149722251, -7.60479013e-05, -0.000319926673, 0.000129241754,
)
# fmt: on
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4 and so on
_ASYMPTOTIC_FROM = {torch.float32: 5, torch.float64: 10}
_BERNOULLI_TERMS = {torch.float32: 3, torch.float64: 8}


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    terms = [ops.constant(coefficient, x.dtype) for coefficient in reversed(coefficients)]
    return functools.reduce(lambda total, term: multiply_add(total, x, term), terms)


elementwise("hypot", REALS, 2)(hypot)
elementwise("special_entr", REALS)(lambda x: where(x < 0, -math.inf, where(equal(x, 0), 0, -x * log(x))))


@elementwise("special_xlog1py special_xlog1py.other_scalar special_xlog1py.self_scalar", REALS, 2)
def xlog1py(x: Scalar, y: Scalar) -> Scalar:
    return where(equal(x, 0) & ~is_nan(y), 0, x * apply("log1p", y))


def _log_add_exp(power: str, scale: float, a: Scalar, b: Scalar) -> Scalar:
    rest = apply("log1p", apply(power, -apply("abs", a - b))) * scale
    return where(equal(a, b) & equal(apply("abs", a), math.inf), a, maximum(a, b) + rest)


elementwise("logaddexp", REALS, 2)(functools.partial(_log_add_exp, "exp", 1))
elementwise("logaddexp2", REALS, 2)(functools.partial(_log_add_exp, "exp2", 1 / math.log(2)))


@elementwise("lgamma", REALS)
def log_gamma(given: Scalar) -> Scalar:
    """A small argument is moved to near 2, a large one takes Stirling's series, and a negative one is reflected."""
    x, limit = apply("abs", given), _ASYMPTOTIC_FROM[given.dtype]
    whole = apply("round", x)
    t, is_large = x - whole, whole > limit
    moved = where(whole < 1, x * (x + 1), where(whole < 2, x, 1))
    for step in range(2, limit):
        moved = where(whole > step, moved * (t + step), moved)
    logarithm = log(where(is_large, x, moved))
    small = multiply_add(t, _polynomial(t, _LOG_GAMMA_NEAR_TWO[x.dtype]), where(whole < 2, -logarithm, logarithm))
    series = [b / ((2 * n + 2) * (2 * n + 1)) for n, b in enumerate(_BERNOULLI[: _BERNOULLI_TERMS[x.dtype]])]
    inverse = 1 / x
    tail = _polynomial(inverse * inverse, series) * inverse + (math.log(2 * math.pi) - 1) / 2
    positive = where(is_large, multiply_add(x - 0.5, logarithm - 1, tail), small)
    sine = apply("abs", apply("sin", t * math.pi)) * (1 / math.pi)
    reflected = where(x < 1e-18, positive, -log(x * sine) - positive)  # that product could underflow
    return where(equal(x, math.inf), math.inf, where(given < 0, reflected, positive))


@elementwise("digamma", REALS)
def digamma(given: Scalar) -> Scalar:
    limit, is_negative = _ASYMPTOTIC_FROM[given.dtype], given < 0
    x = where(is_negative, 1 - given, given)
    product, derivative = x, ops.constant(1, x.dtype)  # their quotient is the sum of 1 / (x + step)
    for step in range(1, limit):
        product, derivative = product * (x + step), multiply_add(derivative, x + step, product)
    large = where(x < limit, x + limit, x)
    inverse = 1 / large
    series = [0.0, *(b / (2 * n + 2) for n, b in enumerate(_BERNOULLI[: _BERNOULLI_TERMS[x.dtype]]))]
    of_large = log(large) - 0.5 * inverse - _polynomial(inverse * inverse, series)
    positive = of_large - where(x < limit, derivative / product, 0)
    fraction = given - apply("round", given)
    reflection = where(equal(fraction, 0), math.nan, math.pi / apply("tan", fraction * math.pi))
    return where(is_negative, positive - reflection, positive)


@lowering("polygamma")
def trigamma(cx: Context, order: int, given: Operand) -> Operand:
    """The series has as few terms as eager's, which in float64 gives it nine digits."""
    require(order == 1 and cx.result.dtype in FLOATS)
    value = widen(element(cx, given, cx.result.dtype))
    x = where(value < 0.5, 1 - value, value)
    inverse = 1 / (x + 6)
    total = (1 + 0.5 * inverse + _polynomial(inverse * inverse, (0, *_BERNOULLI[:3]))) * inverse
    for step in reversed(range(6)):
        total += 1 / ((x + step) * (x + step))
    sine = apply("sin", value * math.pi)
    return cx.pointwise(lambda _: where(value < 0.5, math.pi**2 / (sine * sine) - total, total))


@elementwise("erfinv", REALS - {torch.float64})
def inverse_erf(y: Scalar) -> Scalar:
    w = -log((1 - y) * (1 + y))
    ratio = where(w < 5, _polynomial(w - 2.5, _ERFINV_NEAR), _polynomial(apply("sqrt", w) - 3, _ERFINV_FAR))
    return y * where(equal(w, math.inf), w, ratio)


@elementwise("special_erfcx", FLOATS)
def scaled_erfc(x: Scalar) -> Scalar:
    square = x * x
    direct = apply("erfc", x) * exp(square)
    direct = where(direct < math.inf, multiply_add(direct, multiply_add(x, x, -square), direct), direct)
    limit, terms = (26, 7) if x.dtype == torch.float64 else (9, 5)  # erfc is about to underflow
    series = [math.prod(range(1, 2 * n, 2)) * (-0.5) ** n / math.sqrt(math.pi) for n in range(terms)]
    return where(x > limit, _polynomial(1 / square, series) / x, direct)


@elementwise("special_log_ndtr", FLOATS)
def log_normal_cdf(x: Scalar) -> Scalar:
    t = x * math.sqrt(0.5)
    return where(x < -1, log(scaled_erfc(-t) * 0.5) - t * t, apply("log1p", apply("erfc", t) * -0.5))
