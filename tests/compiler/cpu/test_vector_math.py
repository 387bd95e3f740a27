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
def test_exp_of_nonpositive_is_exp(dtype):
    x = -samples(dtype, 5000, 1)[0].abs()
    short, full = (generated(name, dtype, 1)(x) for name in ("exp_of_nonpositive", "exp"))
    torch.testing.assert_close(short, full, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_saturates_at_exactly_one(name):
    assert generated(name, torch.float32, 1)(torch.tensor([-1e30, -10, 10, 1e30])).tolist() == [-1, -1, 1, 1]
