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


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_saturates_at_exactly_one(name):
    assert generated(name, torch.float32, 1)(torch.tensor([-1e30, -10, 10, 1e30])).tolist() == [-1, -1, 1, 1]
