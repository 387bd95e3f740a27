import math

import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.schedules import generated
from tests.helpers.templates import assert_matches, check, check_gradients


@pytest.mark.parametrize("aligns", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_sampling_and_its_gradients(padding, aligns):
    def sample(image, grid):
        return F.grid_sample(image, grid, padding_mode=padding, align_corners=aligns)

    image, grid = torch.randn(2, 5, 7, 12), torch.randn(2, 9, 10, 2) * 1.5
    check_gradients(sample, (image, grid))
    grid[0, 0, :6, 0] = grid[1, :6, 1, 1] = torch.tensor([math.nan, math.inf, -math.inf, 1e20, -1, 1])
    check(sample, (image.contiguous(memory_format=torch.channels_last), grid), (image[:, :1, :1], grid))


def warp(image, theta):
    return F.grid_sample(image, F.affine_grid(theta, image.shape, align_corners=False), align_corners=False)


def test_warping_with_symbolic_sizes_is_one_graph():
    sizes = [(2, 3, 8, 9), (4, 5, 30, 11), (3, 2, 6, 40)]
    calls = [(torch.randn(size), torch.eye(2, 3) + 0.1 * torch.randn(size[0], 2, 3)) for size in sizes]
    assert check(warp, *calls, dynamic=True).graphs == 1
    jitted = framejit.jit(lambda image, theta: warp(image, theta), dynamic=True)
    for image, theta in calls:
        theta.requires_grad_()
        assert_matches(*(torch.autograd.grad(f(image, theta).square().sum(), theta) for f in (jitted, warp)))
    assert (framejit.stats(jitted).graphs, framejit.stats(jitted).fallbacks) == (1, 0)


@pytest.mark.parametrize("sizes", [(2, 3, 28, 28), (1, 2, 13, 50)])
def test_the_identity_has_eagers_gradient(sizes):
    """Every sample lies on a pixel, where rounding decides from which side the slope is taken."""
    check_gradients(warp, (torch.randn(sizes), torch.eye(2, 3).repeat(sizes[0], 1, 1)))


def test_grids_in_three_dims():
    generated(lambda theta: F.affine_grid(theta, (2, 1, 3, 4, 5), align_corners=True), torch.randn(2, 3, 4))
