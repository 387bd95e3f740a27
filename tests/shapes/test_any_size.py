"""Functions that torch would fix at one size."""

import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.differential import Differential, assert_same

pytestmark = pytest.mark.usefixtures("fresh_state")
WEIGHT, WINDOW = torch.randn(4, 8), torch.hann_window(6)


def spectrum(x, **options):
    return torch.stft(x[..., 0], 8, window=WINDOW, win_length=6, return_complex=True, **options)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool1d(x.mT, 2),
        lambda x: torch.max_pool1d(x[0].T, [3], stride=2, padding=(1,), dilation=2),
        lambda x: x.take_along_dim(x.argsort(1)[:1, :3] - 2, dim=1),
        lambda x: torch.take_along_dim(x[:, :, :1], x.argsort(1), -2),
        lambda x: spectrum(x, hop_length=2),
        lambda x: spectrum(x[0], center=False, normalized=True),
        lambda x: (x * 2).masked_select(x[0] > 0),
        lambda x: F.hardshrink(x) + F.softshrink(x * 2),
        lambda x: F.max_pool1d(x.mT, x.size(1)) + F.avg_pool1d(x.mT, (x.size(1),)),
        lambda x: F.avg_pool2d(x.permute(2, 0, 1)[None], x.shape[:2]),
        lambda x: F.max_pool2d(x.permute(2, 0, 1)[None], kernel_size=x.shape[:2]),
        lambda x: F.linear(x, WEIGHT),
        lambda x: F.linear(x.transpose(0, 1), WEIGHT, WEIGHT[:, 0]),
        lambda x: F.scaled_dot_product_attention(x, x, x),
    ],
)
def test_two_graphs_serve_all_lengths(function, needs_gradient):
    def observe(call, x):
        result = call(x)
        return result, needs_gradient and torch.autograd.grad(result.abs().sum(), x)

    jitted = framejit.jit(function, fullgraph=True, backend="aten")
    for sizes in (2, 12), (3, 16), (5, 24), (6, 28):
        x = torch.randn(*sizes, 8, requires_grad=needs_gradient)
        assert_same(observe(jitted, x), observe(function, x))
    assert framejit.stats(jitted).graphs == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool1d(x, 9),
        lambda x: F.max_pool1d(x, 2, padding=2),
        lambda x: F.max_pool1d(x, x.size(-1), dilation=0),
        lambda x: F.max_pool2d(x, x.shape[-2:], dilation=0),
        lambda x: F.max_pool1d(x, 3, 2, ceil_mode=True),
        lambda x: x.take_along_dim(x.argsort(1)[:, :, :2], 1),
        lambda x: x.take_along_dim(x.argsort(1), 3),
        lambda x: x.take_along_dim(x.argsort(1)),
        lambda x: F.avg_pool1d(x, x.size(1)),
        lambda x: F.avg_pool2d(x, x.shape[1:], None, 1),
        lambda x: F.avg_pool2d(x, x.shape[1:], divisor_override=2),
        lambda x: F.max_pool2d(x, x.shape[1:], dilation=2),
        lambda x: x.masked_select(x[:2] > 0),
        lambda x: spectrum(x, center=False),
        lambda x: spectrum(x, onesided=False),
    ],
)
def test_other_calls_give_eagers_results_and_errors(function):
    Differential(lambda x: function(x + 1), dynamic=True).check(torch.randn(3, 7, 8))
