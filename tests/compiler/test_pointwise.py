"""Each test compiles many operators as one graph, on every special value or pair of them."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.schedules import Compiled, generated

FLOATS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -3.0, 7.0, 0.1, 30.0, -30.0, 1e4, math.inf, -math.inf, math.nan]
UNARY = [
    *(getattr(torch, name) for name in "neg abs sign floor ceil round trunc frac reciprocal rsqrt sigmoid".split()),  # noqa: SIM905
    *(F.relu, F.silu, F.mish, F.elu, F.softplus, F.hardswish, F.hardsigmoid, F.relu6, F.leaky_relu, torch.nan_to_num),
    *(torch.isnan, torch.isinf, torch.isneginf, torch.logical_not, torch.Tensor.bool),
    *(lambda x, exponent=exponent: x**exponent for exponent in (0, 2, 3, -1, -2, 1.5)),
    *(lambda x: 2**x, lambda x: 0.3 - x, lambda x: x / 0.3, lambda x: x.clamp(-1, 0.3), lambda x: x > 0.1),
]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, torch.fmin, torch.eq, torch.lt, torch.ge, torch.logical_xor]
DIVISIONS = [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")]


def pairs(values, dtype, others=None):
    return torch.tensor(list(itertools.product(values, others or values)), dtype=dtype).T.contiguous()


def all_of(operators):
    return lambda *args: [operator(*args) for operator in operators]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_unary_operators_on_special_values(dtype):
    generated(all_of(UNARY), torch.tensor(FLOATS, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_binary_operators_on_special_values(dtype):
    more = [torch.div, torch.copysign, torch.xlogy, torch.pow, *(DIVISIONS if dtype == torch.float32 else ())]
    generated(all_of(BINARY + more), *pairs(FLOATS, dtype))


def test_zeros_keep_their_sign():
    operators = [torch.neg, torch.abs, torch.relu, torch.trunc, lambda x: x + 0, lambda x: x * 1, lambda x: x // 3]
    generated(lambda x: [1 / operator(x) for operator in operators], torch.tensor([0.0, -0.0, 0.25, -0.25]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8])
def test_integers_wrap_around(dtype):
    info = torch.iinfo(dtype)
    values = [n for n in (info.min + 1, -7, -1, 0, 1, 2, 7, 9, 64, info.max) if n >= info.min]
    bitwise = [torch.bitwise_and, torch.bitwise_left_shift, torch.bitwise_right_shift, lambda a, b: ~a + a * a * 200]
    generated(all_of(BINARY + bitwise), *pairs(values, dtype))
    generated(all_of(DIVISIONS), *pairs(values, dtype, [n for n in values if n]))


def test_integer_division_by_zero_raises_even_if_that_element_is_unused():
    compiled = generated(lambda a, b: (a // b)[:1] + 1, torch.tensor([7, 8]), torch.tensor([2, 3]))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.tensor([7, 8]), torch.tensor([2, 0]))


def test_promotion_ranks_tensors_above_scalars():
    def mix(small, half, lone):
        return small + lone, half * lone, small > 2.5, small == 259, half + small, (small > 0) + (half > 0), small / 2

    small = torch.tensor([1, 3, 200], dtype=torch.uint8)
    generated(mix, small, torch.randn(3).half(), torch.tensor(0.1, dtype=torch.float64), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_after_every_operator(dtype):
    x = torch.randn(200).to(dtype)
    generated(lambda x: ((x * 1.37 + 0.013) * x - x / 3).float() - x.float().mul(1.1).to(dtype), x, rtol=0, atol=0)


def test_bit_views_keep_their_dtype():
    generated(lambda x: ((x * 2).view(torch.int32) & -65536).view(torch.float32) + 1, torch.randn(9), rtol=0, atol=0)


@pytest.mark.parametrize(
    "rejected",
    [
        lambda x: (x > 0) - (x > 1),
        lambda x: -(x > 0),
        lambda x: x.long().add(1, alpha=0.5),
        lambda x: x.half().masked_fill(x > 0, 1e9),
        lambda x: F.gelu(x.long()),
        lambda x: x.long() ** -1,
    ],
)
def test_what_eager_rejects_is_rejected(rejected):
    for function in (rejected, framejit.jit(rejected)):
        with pytest.raises(RuntimeError):
            function(torch.randn(3))


def test_floats_that_change_are_arguments():
    compiled = Compiled(lambda x, slope: F.leaky_relu(x, slope).add(x, alpha=slope) * slope, dynamic=True)
    for slope in (0.1, 0.7, -2.5):
        compiled.check(torch.randn(5), slope)
    assert len(compiled.schedules) == 1
    assert all(len(kernel.scalars) == 1 for kernel in compiled.kernels)


def test_a_number_that_does_not_fit_raises_at_run_time():
    compiled = Compiled(lambda x, value: x.masked_fill_(x > 0, value), dynamic=True).check(torch.randn(5).half(), 2.5)
    compiled.check(torch.randn(5).half(), -math.inf)
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(torch.randn(5).half(), 1e6)
    assert (len(compiled.schedules), compiled.fallbacks) == (1, [])
