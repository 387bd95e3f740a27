"""Symbolic sizes that are divided, by strides or into windows, still give generated code alone."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import framejit
from framejit.shapes.probes import FakeProbe
from tests.helpers.schedules import Compiled


def windows(x, side):
    batch, channels, height, width = x.shape
    split = (
        x.permute(0, 2, 3, 1).roll((-1, -1), (1, 2)).view(batch, height // side, side, width // side, side, channels)
    )
    rows = split.transpose(2, 3).reshape(-1, side * side, channels)
    return ((rows @ rows.mT).softmax(-1) @ rows).view(batch, -1, width // side, side, side, channels).transpose(
        2, 3
    ) + 1


def skip_connection(x):
    return F.interpolate(F.avg_pool2d(x, 4), scale_factor=4) + x


EVEN, ANY = [(2, 16, 24), (3, 20, 12), (5, 8, 32)], [(2, 15, 24), (3, 20, 13), (5, 11, 17)]
CASES = {
    "windows": (lambda x: windows(x, 4), EVEN),
    "padded windows": (lambda x: windows(F.pad(x, (0, -x.shape[3] % 5, 0, -x.shape[2] % 5)), 5), ANY),
    "skip connection": (skip_connection, EVEN),
    "pairs": (lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * x, EVEN),
    "instance norm": (nn.Sequential(nn.Conv2d(4, 6, 3), nn.InstanceNorm2d(6), nn.Tanh()), ANY),
    "group norm": (nn.Sequential(nn.Conv2d(4, 6, 3, 2), nn.GroupNorm(2, 6), nn.SiLU()), ANY),
    "wide stride": (nn.Conv2d(4, 20, (5, 2), (3, 2), (2, 0)), ANY),
    "mixed strides": (nn.Conv2d(4, 4, (1, 3), (2, 1), 1, groups=4), ANY),
}


@pytest.mark.parametrize("name", CASES)
def test_one_graph_without_aten_serves_other_sizes(name):
    function, sizes = CASES[name]
    jitted = framejit.jit(function, fullgraph=True)
    for batch, height, width in [(4, 28, 28), *sizes]:
        x, outcomes = torch.randn(batch, 4, height, width, requires_grad=True), []
        for call in jitted, function:
            result = call(x)
            outcomes.append((result, torch.autograd.grad(result, x, result.detach().cos())))
        torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-3)
    assert (framejit.stats(jitted).graphs, framejit.stats(jitted).fallbacks) == (2, 0)


def test_a_size_that_does_not_divide_raises_eagers_error():
    jitted = framejit.jit(lambda x: (x * 2).view(len(x), x.shape[1] // 4, 4).sum(-1), dynamic=True)
    assert jitted(torch.ones(3, 12)).tolist() == [[8] * 3] * 3
    with pytest.raises(RuntimeError, match="is invalid for input of size 42"):
        jitted(torch.ones(3, 14))


@pytest.mark.parametrize("seed", range(12))
def test_random_views(seed):
    rng = random.Random(seed)
    order, first, second = rng.sample(range(3), 3), rng.choice([2, 3, 4]), rng.choice([1, 2, 6])
    forms = [
        lambda x, a, b, c: x.view(a, b // first, first, 1, c),
        lambda x, a, b, c: x.view(-1, second, a // second, b, c),
        lambda x, a, b, c: x.reshape(a * b // first, -1),
        lambda x, a, b, c: x.reshape(1, c, -1, first),
        lambda x, a, b, c: x[:, ::2].view(a, -1, 1, c // second, second),
        lambda x, a, b, c: x[-1:, -1:, -4:].view(2, 2),
        lambda x, a, b, c: x[a // 2 :, -1].view(-1, 1, c // second, second),
        lambda x, a, b, c: x.unflatten(0, (-1, first)).reshape(-1, c, 1),
    ]

    def function(x):
        y = (x + 1).permute(order)
        views = [form(y, *y.shape) for form in forms]
        return [view.sin().sum(-1) for view in views], views

    compiled = Compiled(function, dynamic=True)
    for _ in range(4):
        compiled.check(torch.randn([12 * rng.randint(1, 3) for _ in range(3)]), rtol=1e-4, atol=1e-3)


def test_windows_at_several_scales_need_no_fake_view():
    """FakeTensor's sizes would grow with each scale, and the third would take minutes."""

    def pyramid(x):
        for _ in range(3):
            height, width = x.shape[2:]
            padded = F.pad(x, (0, -width % 3, 0, -height % 3))
            x = windows(padded, 3).reshape(len(x), *padded.shape[2:], -1).permute(0, 3, 1, 2)[..., :height, :width]
            x = F.pad(x, (0, width % 2, 0, height % 2))[..., ::2, ::2]
        return x

    compiled, asked, ask = Compiled(pyramid, dynamic=True), set(), FakeProbe.call
    with mock.patch.object(FakeProbe, "call", lambda probe, *call: asked.add(probe.signature.op) or ask(probe, *call)):
        for sizes in (2, 4, 37, 50), (3, 4, 49, 62):
            compiled.check(torch.randn(sizes), rtol=1e-3, atol=1e-3)
    assert torch.ops.aten.view.default not in asked and len(compiled.schedules) == 1


def test_a_view_of_the_last_row_follows_the_length():
    weight = torch.randn(5, 8)
    compiled = Compiled(lambda x: F.linear((x * 2)[:, -1:], weight), dynamic=True)
    for length in 4, 7, 3:
        compiled.check(torch.randn(1, length, 8))
    assert len(compiled.schedules) == 1
