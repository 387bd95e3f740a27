import pytest
import torch

from tests.helpers.ulps import BINARY, UNARY, generated, samples, worst_error

FUNCTIONS = {**UNARY, **BINARY}
DTYPES = [torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_the_documented_ulps(name, dtype):
    operands = 1 + (name in BINARY)
    inputs = samples(dtype, 5000, operands)
    error, where = worst_error(name, generated(name, dtype, operands)(*inputs), inputs)
    assert error <= FUNCTIONS[name][1], where


@pytest.mark.parametrize("dtype", DTYPES)
def test_exp_of_nonpositive_loses_less_than_rounding_its_argument_does(dtype):
    x, info = -samples(dtype, 5000, 1)[0].abs(), torch.finfo(dtype)
    result, exact = generated("exp_of_nonpositive", dtype, 1)(x), x.double().exp()
    allowed = (2 - x.clamp(min=-1000) / 4) * info.eps * exact + info.tiny * info.eps
    assert torch.where(x.isnan(), result.isnan(), (result - exact).abs() <= allowed).all()
    assert result[x == 0].eq(1).all() and result[x.isinf()].eq(0).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exponent", [1, -1, 2, 4, 7, -3, -12, 64, -63, 1.5, -1.5, 6.5, -63.5, 0.5, 2.25, 65])
def test_constant_exponents_are_as_accurate(exponent, dtype):
    (x,) = samples(dtype, 5000, 1)
    result = generated("power", dtype, 1, exponent)(x)
    error, where = worst_error("power", result, (x, torch.full_like(x, exponent)))
    assert error <= BINARY["power"][1], where


def test_float64_powers_are_exact_where_they_can_be():
    pairs = [(base, exponent) for base in range(2, 200) for exponent in range(53) if base**exponent < 1 << 53]
    bases, exponents = torch.tensor(pairs, dtype=torch.float64).T.contiguous()
    assert generated("power", torch.float64, 2)(bases, exponents).tolist() == [b**e for b, e in pairs]
    tens = torch.tensor([float(f"1e{n}") for n in range(-300, 300)], dtype=torch.float64)
    assert generated("log10", torch.float64, 1)(tens).tolist() == list(range(-300, 300))
    assert generated("log10", torch.float32, 1)(tens[263:339].float()).tolist() == list(range(-37, 39))


def test_float64_powers_near_overflow():
    x = torch.linspace(0.6, 1.5, 20_000, dtype=torch.float64)
    inputs = x, 700 / x.log()
    assert worst_error("power", generated("power", torch.float64, 2)(*inputs), inputs)[0] <= BINARY["power"][1]


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_saturates_at_exactly_one(name):
    assert generated(name, torch.float32, 1)(torch.tensor([-1e30, -10, 10, 1e30])).tolist() == [-1, -1, 1, 1]
