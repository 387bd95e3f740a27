import math

import pytest
import torch

from tests.helpers.schedules import Compiled, generated

EXACT = {"rtol": 0, "atol": 0}


def with_ties(*sizes, dtype=torch.float32):
    """Half the rows have few distinct values."""
    x = torch.randn(sizes, dtype=torch.float64) * 1000
    x[::2] = (x[::2] / 400).round()
    if dtype.is_floating_point:
        special = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42], dtype=torch.float64)
        x = torch.where(torch.rand(sizes) < 0.03, special[torch.randint(7, sizes)], x)
    return x.to(dtype) if dtype.is_floating_point else x.long().mul(1 << 33 if dtype == torch.int64 else 1).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
def test_sort_breaks_ties_as_eager_does(dtype):
    compiled = Compiled(lambda x: (*x.sort(), *x.sort(descending=True, stable=True)), dynamic=True)
    for length in (7, 2, 17, 128, 129, 1000, 4097):
        compiled.check(with_ties(5, length, dtype=dtype), **EXACT)
    assert compiled.templates and not compiled.fallbacks


@pytest.mark.parametrize("sizes", [(33, 3, 5), (130, 2, 1), (5000, 1, 1)])
def test_sort_along_any_dim_of_a_formula(sizes, isa):
    generated(lambda x: (*(x * 2).sort(0), x.transpose(0, 2).argsort(descending=True)), with_ties(*sizes), **EXACT)


@pytest.mark.parametrize("length", [40, 999, 30000])
def test_sort_of_rows_with_a_pattern(length):
    """The last rows make bad pivots, until eager turns to a heap."""
    ramp, half = torch.arange(length), length // 2
    few_ties = torch.randperm(length).where(torch.rand(length) < 0.99, torch.randint(length, (length,)))
    killer = torch.cat([torch.where(ramp[:half] % 2 == 0, ramp[:half], half + ramp[:half]), 2 * ramp[: length - half]])
    rows = [ramp * 0, ramp // 2, -ramp // 3, ramp % 5, few_ties, (ramp - half).abs(), -(ramp - half).abs(), killer // 2]
    generated(lambda x: (*x.sort(), *x.sort(descending=True)), torch.stack(rows).float(), **EXACT)


def test_sort_keeps_the_sign_of_zero():
    generated(lambda x: x.sort().values.signbit(), torch.tensor([0.0, -0.0, 1.0, -0.0, 0.0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int16])
@pytest.mark.parametrize("count", [1, 2, 7, 32])
def test_topk_breaks_ties_as_eager_does(count, dtype):
    x = with_ties(6, 64 * count + 13, dtype=dtype)
    generated(lambda x: (*x.topk(count), *x.T.topk(count, 0, largest=False, sorted=False)), x, **EXACT)


def test_topk_of_a_short_row_calls_aten():
    assert Compiled(lambda x: x.topk(2)).check(with_ties(6, 16), **EXACT).fallbacks == ["aten.topk.default"]
