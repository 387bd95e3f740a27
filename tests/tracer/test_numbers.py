"""Python's and NumPy's numbers keep their own arithmetic and types on their way into a graph."""

import numpy as np
import pytest
import torch

import framejit
from tests.helpers.differential import Differential, traces_whole

X = torch.arange(3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x + n * 2654435761 % 1000003,
        lambda x, n: x + (n * n * n + 1) // 10**12 % 97,
        lambda x, n: x + (n << 40) % 1009,
        lambda x, n: x + (len(x) * n * 6364136223846793005 + len(x)) % 1000003,
    ],
)
def test_ints_do_not_wrap_at_64_bits(function):
    run = Differential(function, backend="native")
    for step, n in enumerate([2, 3, 5, 4_000_000_000, 4_000_000_001, *range(2**61, 2**61 + 20), 7]):
        run.check(torch.arange(2 + step), n)
    assert 0 < run.stats.graphs <= 5 and run.stats.kernels


def test_ints_from_data_do_not_wrap_either():
    run = Differential(lambda t: t + (t.item() * 6364136223846793005 + 1) % 1000003, backend="native")
    for n in (0, 1, 11):
        run.check(torch.tensor(n))
    assert run.stats.graphs == 1


def test_a_product_too_large_for_an_operator_raises():
    run = Differential(lambda x, n: x * (n * n * n), backend="native")
    assert isinstance([run.check(X, n) for n in (2, 3, 2**30)][-1], OverflowError | RuntimeError)


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.float16, np.int32, np.uint8])
def test_numpy_scalars_give_tensors_their_dtype(kind):
    def function(x, n):
        return torch.tensor(np.sqrt(2)), torch.tensor([[n, n]]), torch.as_tensor([n, 1]), n * x, n < x, n - x

    framejit.reset()
    traces_whole(function, X, kind(2), backend="native")


def test_numpy_computes_with_numbers_that_change():
    def function(x, step, alpha):
        scale = np.cos(step * 0.1) * (1 - alpha)
        return x * scale + int(np.ceil(len(x) / 4)) if alpha > 0 else -alpha

    run = Differential(function)
    for step in range(2, 30):
        run.check(torch.ones(step), step, np.float64(1 / step))
    assert run.stats.graphs <= 4 and not run.stats.breaks


def test_numpy_types_convert_constants_and_changing_numbers():
    run = Differential(lambda x, t: x.softmax(np.int64(0)) * np.float32(t) + torch.tensor(np.float32([1, 2])).sum())
    for step in range(1, 8):
        run.check(torch.randn(4), step / 10, **({"new_graphs": 0} if step > 3 else {}))
    assert not run.break_kinds
