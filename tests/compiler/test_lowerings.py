"""Operators other than pointwise ones, on transposed inputs, with static and symbolic sizes."""

import math

import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.schedules import Compiled, generated
from tests.helpers.templates import check_gradients

CASES = {
    "sums": lambda x, i: (x.sum(), x.sum((0, 2)), x.mean(1, keepdim=True), (x > 0).sum(0), x.prod(-1), (x > 2).any(1)),
    "extremes": lambda x, i: (x.round().max(1), x.round().argmin(), x.amin((1, 2))),
    "spreads": lambda x, i: (torch.var_mean(x, 2), x.std(), x.norm(dim=1), x.logsumexp(0)),
    "scans": lambda x, i: (x.cumsum(1), (x > 0).cumsum(-1), x.cumprod(0)),
    "softmax": lambda x, i: (x.softmax(-1), x.log_softmax(1)),
    "norms": lambda x, i: (F.layer_norm(x, x.shape[1:], x[0], x[1]), F.batch_norm(x, x[0, :, 0], x[0, :, 1].exp())),
    "loss": lambda x, i: F.cross_entropy(x[:3, :, 0], i, x[0, :, 0].abs(), ignore_index=2),
    "joins": lambda x, i: (torch.cat([-x[..., 2:], x[..., :2]], -1) * x, torch.stack([x, x + 1, x > 0], 1)),
    "borders": lambda x, i: (F.pad(x, (2, -1, 1, 0), value=3), x.tril(1), x.flip(0, 2)),
    "edges": lambda x, i: (F.pad(x, (3, 1, 0, 5), mode="reflect"), F.pad(x, (0, 30), mode="replicate")),
    "resizing": lambda x, i: (
        F.interpolate(x[None], scale_factor=4),
        F.interpolate(x[None], scale_factor=1.5, mode="bilinear"),
        F.interpolate(x[None], (6, 7), mode="bilinear", align_corners=True),
        F.interpolate(x, 30, mode="linear"),
        F.interpolate(x[None, None], scale_factor=(2, 0.5, 1.5), mode="trilinear"),
    ),
    "cycles": lambda x, i: (x.roll((1, -2), (0, 2)), x.roll(-7), x.repeat(2, 1, 3)),
    "diagonals": lambda x, i: (x[0].trace(), x.diag_embed(-2), x.diag_embed(1, 3, 0), x.diag_embed(-1, 2, 1)),
    "cross products": lambda x, i: (torch.linalg.cross(x[..., :3], x[:1, :, 1:4]), x[:3].cross(-x[1:4], dim=0)),
    "members": lambda x, i: (torch.isin(x.round(), i[:2]), torch.isin(i[:2], x.round(), invert=True)),
    "gathers": lambda x, i: (
        x[i],
        x[i, :, -i],
        x.index_select(1, i),
        x.gather(2, (x > 0).long()),
        F.embedding(i, x[0]),
    ),
    "scatters": lambda x, i: (x.index_add(0, i, x[:3]), x.scatter_add(1, (x > 0).long(), x), x.index_fill(2, i, 7)),
    "view writes": lambda x, i: (x.slice_scatter(x[:, 1::2] * 2, 1, 1, None, 2), x.select_scatter(x[0], 0, -1)),
    "pools": lambda x, i: (
        F.max_pool2d(x.round(), 3, 2, 1, return_indices=True),
        F.avg_pool2d(x, 4, 2, 1, True, False),
    ),
    "volumes": lambda x, i: (
        F.max_pool3d(x[None].round(), (2, 3, 2), (1, 2, 2), (1, 1, 0), return_indices=True),
        F.avg_pool3d(x[None], 3, 2, 1, True, False),
        F.adaptive_avg_pool3d(x[None], (2, 3, 1)),
    ),
    "patches": lambda x, i: F.unfold(x, (2, 3), dilation=(2, 1), padding=(3, 1), stride=(1, 2)).sum(0),
    "creation": lambda x, i: torch.arange(x.shape[2]) * torch.eye(x.shape[1], x.shape[2]) + torch.full_like(x, 2),
}


def sample(*sizes):
    return torch.randn(sizes[::-1]).permute(2, 1, 0), torch.tensor([2, 0, 2])


@pytest.mark.parametrize("name", CASES)
def test_static(name):
    generated(CASES[name], *sample(4, 6, 19), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", ["sums", "softmax", "joins", "gathers", "scatters", "creation"])
def test_one_schedule_serves_other_sizes(name):
    compiled = generated(CASES[name], *sample(4, 6, 19), dynamic=True, rtol=1e-5, atol=1e-4)
    assert len(compiled.check(*sample(5, 10, 8), rtol=1e-5, atol=1e-4).schedules) == 1


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_group_norm(memory_format):
    x = torch.randn(3, 8, 5, 4).contiguous(memory_format=memory_format)
    generated(lambda x, w: F.group_norm(x, 2, w, w + 1), x, torch.randn(8))


def test_nan_is_the_extreme():
    x = torch.tensor([[1.0, math.nan, 5.0, math.nan, 2.0], [-math.inf] * 5]).repeat(2, 1)
    generated(lambda x: (x.max(1), x.argmin(1), F.max_pool2d(x[None], (2, 4), return_indices=True)), x)


def test_a_deviation_whose_square_overflows():
    generated(lambda x: x.std(1), torch.randn(2, 40) * torch.tensor([[1e25], [1e-25]]), rtol=1e-5, atol=0)


def test_a_constant_row_has_no_spread():
    x = torch.full((2, 100), 12345.678)
    generated(lambda x: (x.std(1), F.layer_norm(x, (100,))), x, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "select",
    [
        lambda x, i: F.embedding(i, x)[:1] * 2,
        lambda x, i: x[:, i].sum(),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: F.nll_loss(x[:2], i),
    ],
)
def test_a_bad_index_raises_as_in_eager(select):
    x, bad = torch.randn(4, 4), torch.tensor([1, 1 << 40])
    compiled = generated(select, x, torch.tensor([1, 3]))
    with pytest.raises((IndexError, RuntimeError)) as expected:
        select(x, bad)
    with pytest.raises(expected.type):
        compiled(x, bad)


def test_a_probability_above_one_raises_as_in_eager():
    jitted, x = framejit.jit(lambda x, y: F.binary_cross_entropy(x * 2, y)), torch.full((5,), 0.5)
    assert jitted(x, x) == 50 and not framejit.stats(jitted).fallbacks
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        jitted(x + 0.1, x)


def test_sizes_that_depend_on_data_reach_kernels():
    compiled = Compiled(lambda x: (x[x > 0] * 2 + 1).cumsum(0))
    for x in (torch.randn(20), -torch.ones(20), torch.eye(20)[3]):
        compiled.check(x)
    assert len(compiled.schedules) == 1
    assert compiled.kernels[-1].sizes


def test_a_size_is_not_trusted_before_its_check():
    def pick(x, indices):
        positive = x[x > 0]
        picked = positive[indices] + 1
        torch._check(positive.shape[0] >= 2)
        return picked

    compiled = Compiled(pick).check(torch.ones(5), torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        compiled(-torch.ones(5), torch.tensor([0, 1]))


def test_other_operators_call_aten_between_kernels():
    compiled = Compiled(lambda x: (x * 2).T.cummax(0).values.exp() + torch.linalg.pinv(x)).check(torch.randn(4, 5))
    assert "aten.cummax.default" in compiled.fallbacks
    assert len(compiled.kernels) == 2


def test_a_named_operator_is_bitwise_eagers():
    x = torch.randn(7, 300)
    jitted = framejit.jit(lambda x: (x + 1).softmax(-1), backend=framejit.backends.native(fallback=["softmax"]))
    assert torch.equal(jitted(x), (x + 1).softmax(-1))
    assert (framejit.stats(jitted).kernels, framejit.stats(jitted).fallbacks) == (1, 1)


@pytest.mark.parametrize("width", [2, 3, 4, 5, 11])
def test_masks_that_are_constant_in_one_register_of_several(width):
    images, weight = torch.randn(2, 4, 4, width, dtype=torch.float64), torch.randn(4, 1, 3, 3, dtype=torch.float64)
    generated(lambda x, w: (F.conv_transpose2d(x, w, groups=4), F.pad(x.long(), (0, 4, 1, 1))), images, weight)


def test_a_diagonal_of_another_symbolic_length_is_refused():
    fast = framejit.jit(torch.diagonal_scatter, dynamic=True)
    fast(torch.zeros(4, 6), torch.ones(4))
    with pytest.raises(RuntimeError, match="size"):
        fast(torch.zeros(9, 2), torch.ones(9))


def test_a_symbolic_size_that_is_one_broadcasts():
    def function(x, y):
        thirds = x[:, : x.shape[1] // 3]
        return thirds + y, y.clone().copy_(thirds * 2), torch.where(y > 0, thirds, y), thirds.log_softmax(1)

    compiled = Compiled(function, dynamic=True)
    for width in (4, 5, 3):
        compiled.check(torch.randn(6, width), torch.randn(6, 7))
    assert compiled.kernels


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool2d(x, 2),
        lambda x: F.avg_pool2d(x, (3, 2), (2, 3), 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
        lambda x: F.adaptive_max_pool2d(x.round(), (3, 1)) + F.adaptive_max_pool3d(x, (4, 1, 1)),
        lambda x: F.unfold(x, (2, 3), padding=(1, 2), stride=(1, 2)).sin(),
        lambda x: F.fold(x.flatten(2), (10, 18), 2, padding=(0, 1), stride=(1, 2)),
        lambda x: F.max_pool3d(x, 2) + F.avg_pool3d(x, 2),
        lambda x: F.pad(x, (9, 2, 0, 8), mode="reflect"),
        lambda x: F.pixel_shuffle(x, 2) * x.diagonal(2, 3, 1).sum(),
        lambda x: F.binary_cross_entropy(x.clamp(0.01, 1), (x.detach() > 0.5).to(x.dtype)),
        lambda x: F.soft_margin_loss(x, x.detach().flip(0).sign(), reduction="none"),
        lambda x: torch._weight_norm(x, x[:, :1, :1, :1] * 2),
    ],
)
def test_gradients(function):
    check_gradients(function, [torch.randn(2, 4, 9, 10)])


def test_products_and_means_keep_eagers_range():
    generated(lambda x: x.cumprod(0), torch.tensor([0.0] + [1e6] * 39))
    generated(lambda x: x.mean(dtype=torch.half), torch.tensor([1e5, -9e4] * 4))


def test_losses_keep_byte_targets_and_nan_in_their_gradients():
    target = torch.tensor([156, 3], dtype=torch.uint8)
    check_gradients(lambda x: F.cross_entropy(x, target), [torch.randn(2, 256)], fallbacks=1)
    check_gradients(lambda x: F.smooth_l1_loss(x, torch.zeros(4)), [torch.tensor([math.nan, 0.5, -3, math.inf])])
