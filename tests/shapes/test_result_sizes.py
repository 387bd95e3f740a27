"""Sizes stay symbolic through resizing, and across the thresholds at which ATen picks another kernel."""

import random

import pytest
import torch
from torch.nn import functional as F

import framejit
from tests.helpers.differential import Differential


def check_sizes(function, shapes, layout=torch.contiguous_format, dtype=torch.float32):
    """Compares values, strides and gradients."""
    framejit.reset()
    jitted = framejit.jit(function, backend="aten", dynamic=True, fullgraph=True)
    for shape in shapes:
        x = (torch.rand(shape) * 99).to(dtype, memory_format=layout).requires_grad_(dtype.is_floating_point)
        results = [call(x) for call in (jitted, function)]
        torch.testing.assert_close(*results, check_stride=True)
        if x.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results))
    assert framejit.stats(jitted).graphs == 1 and not framejit.stats(jitted).fallbacks


IMAGES = [(2, 3, 6, 8), (3, 3, 9, 7), (4, 3, 30, 33)]


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 2},
        {"scale_factor": (0.7, 1.3), "mode": "nearest-exact"},
        {"scale_factor": 1.5, "mode": "bilinear", "align_corners": True},
        {"scale_factor": 0.5, "mode": "bicubic", "antialias": True},
        {"size": (5, 4), "mode": "bilinear"},
    ],
)
def test_resizing(options):
    check_sizes(lambda x: F.interpolate(x, **options), IMAGES)


def test_resizing_other_ranks_layouts_and_dtypes():
    check_sizes(lambda x: F.interpolate(x, scale_factor=1.1, mode="linear"), [(2, 3, 10), (2, 3, 50)])
    check_sizes(lambda x: F.interpolate(x, scale_factor=2.0), [(2, 3, 4, 5, 6), (2, 3, 7, 3, 2)])
    check_sizes(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), IMAGES, torch.channels_last, torch.uint8)


def test_resizing_down_to_nothing_raises_as_in_eager():
    run = Differential(lambda x: F.interpolate(x, scale_factor=0.25), backend="aten", dynamic=True)
    for size, new_graphs in ((16, 1), (20, 0), (5, 1), (3, None)):
        run.check(torch.randn(1, 2, size), new_graphs=new_graphs)


def fixed_channels(function):
    return lambda x: function(x.view(x.shape[0], 3, *x.shape[2:]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolution_across_atens_thresholds(layout, transposed):
    weight, convolve = torch.randn(3, 3, 3, 3) / 99, F.conv_transpose2d if transposed else F.conv2d
    shapes = [(2, 3, 7, 8), (20, 3, 9, 6), (2, 3, 90, 101)]
    check_sizes(fixed_channels(lambda x: convolve(x, weight, stride=2, padding=1)), shapes, layout)


def test_a_long_signal_needs_no_new_graph_and_a_short_one_raises():
    weight = torch.randn(4, 1, 10)
    run = Differential(lambda x: F.conv1d(x, weight, stride=5).relu(), backend="native", dynamic=True)
    for length, new_graphs in ((1000, 1), (30_000, 0), (12, 1), (9, None)):
        run.check(torch.randn(1, 1, length), new_graphs=new_graphs)


def _laid_out(choices, sizes):
    """A function that makes a tensor of these sizes, or one that broadcasts to them, in a random layout."""
    sizes = [size if choices.random() < 0.8 else "1" for size in sizes][choices.choice([0, 0, 1]) :]
    order, gap = choices.sample(range(len(sizes)), len(sizes)), choices.choice([0, 0, 0, 2])

    def make(**symbols):
        stored = [eval(sizes[dim], symbols) for dim in order]
        whole = torch.zeros(*stored[:-1], stored[-1] + gap)
        return whole[..., : stored[-1]].permute([order.index(dim) for dim in range(len(sizes))])

    return make


@pytest.mark.parametrize("seed", range(4))
def test_common_operators_have_eagers_layout_at_other_sizes(seed):
    def function(x, y):
        both = x * y
        return both, x.clone(), torch.where(y > 0, y, x), torch.cat([both, both.exp()], 1), torch.cat([x, x], -1)

    choices = random.Random(seed)
    for _ in range(3):
        sizes = choices.choices(["a", "b", "3", "1"], k=choices.choice([3, 4]))
        makers, run = [_laid_out(choices, sizes) for _ in range(2)], Differential(function, backend="aten")
        for a, b in ((2, 4), (4, 5), (7, 2), (3, 3)):
            run.check(*(make(a=a, b=b) for make in makers))
