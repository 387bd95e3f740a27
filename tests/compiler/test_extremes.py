"""Values at the ends of a dtype's range, and switches that change what a kernel must give."""

import math

import pytest
import torch

import framejit
from tests.helpers.schedules import generated


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "x",
    [
        torch.linspace(-1e18, 1e18, 8000).view(2, -1),
        torch.linspace(-1e18, 1e18, 8000).view(2, -1).bfloat16(),
        torch.full((2, 4000), 3e38),
        torch.full((2, 4000), 1.1e307, dtype=torch.float64),
        torch.linspace(1e-21, 1e-20, 8000).view(2, -1),
        torch.tensor([[1, 2, 3, math.inf, 5]]),
    ],
    ids=["large", "bfloat16", "constant", "float64", "tiny", "infinite"],
)
def test_variances_overflow_only_where_eagers_do(x, dynamic):
    generated(lambda x: (x.var(1), x.std(1)), x, dynamic=dynamic, rtol=1e-2 if x.itemsize == 2 else 1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.uint8, torch.bool])
def test_empty_is_filled_in_deterministic_mode(dtype):
    def empties(x):
        partly = x.new_empty(5)
        partly[1:3] = x[:2]
        return torch.empty_like(x), torch.empty_strided((2, 3), (1, 2), dtype=dtype), partly

    jitted, x = framejit.jit(empties, fullgraph=True), torch.ones(4, dtype=dtype)
    jitted(x)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(jitted(x), empties(x), equal_nan=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert framejit.stats(jitted).kernels


def test_float16_converts_without_instructions_for_it(monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", "baseline")
    every = torch.arange(1 << 16).to(torch.int16).view(torch.float16)
    between = torch.cat([every.float() * factor for factor in (1, 1 + 2**-11, 1 + 2**-11 + 2**-20, 0.5, 1e3)])
    generated(lambda half, x: (half.float(), x.half(), x.half().signbit() | x.isnan()), every, between, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["native", "aten"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_a_nan_constant_keeps_its_sign(backend, dtype):
    def signs(x, nan):
        return x.copysign(nan), torch.full_like(x, nan).signbit(), x.masked_fill(x > 0, nan).signbit(), x.copysign(-nan)

    x = torch.ones(3, dtype=dtype)
    for first in (math.nan, -math.nan):  # the second finds the programs of the first on disk
        framejit.reset()
        jitted = framejit.jit(signs, backend=backend, fullgraph=True)
        for nan in (first, -first, first):
            torch.testing.assert_close(jitted(x, nan), signs(x, nan))
