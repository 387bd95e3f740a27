"""Selection by a boolean mask is generated code, whatever the mask selects."""

import pytest
import torch

import framejit
from tests.helpers.differential import Differential
from tests.helpers.hand_kernels import threads


def add_in_place(x, mask):
    x[mask] += 1


def put_other(x, mask):
    x[:, mask[0]] = x.flip(0)[:, mask[0]] * 2


def masks(*shape):
    return [torch.rand(shape) < share for share in (0.5, 0, 1, 0.03)]


@pytest.mark.parametrize(
    ("function", "dynamic"),
    [
        (lambda x, mask: (x[mask], (x * 2)[mask].sum(0), x.T[mask.T]), False),
        (lambda x, mask: (x[mask], x[mask[:, 0]], x[:, mask[0]]), True),
        (lambda x, mask: (x[None, :, :, None].expand(2, -1, -1, 3)[:, mask], x[mask][x[mask] > 0]), False),
        (lambda x, mask: ((x * mask).nonzero(), mask[0].nonzero(), torch.where(mask[None])), False),
        (lambda x, mask: (mask.nonzero(), x.masked_select(mask[0]), x[0].masked_select(mask)), True),
        (lambda x, mask: (x.masked_scatter(mask, x.T * 2), x.masked_scatter(mask[0], x)), False),
        (add_in_place, False),
        (put_other, True),
    ],
)
def test_selection(function, dynamic):
    run = Differential(function, backend="native", fullgraph=True, dynamic=dynamic)
    for mask in masks(5, 37):
        assert not isinstance(run.check(torch.randn(5, 37), mask), Exception)
    assert (run.stats.graphs, run.stats.fallbacks) == (1, 0)


def test_threads_list_their_own_parts():
    run = Differential(lambda x, mask: (x[mask], mask.nonzero()), backend="native")
    with threads(3):
        for mask in masks(200_003):
            run.check(torch.randn(200_003), mask)
    assert run.stats.fallbacks == 0


def test_the_number_of_values_is_one_or_the_masks():
    def put(x, mask, values, keep):
        x[mask] = values[keep]

    run = Differential(put, backend="native", fullgraph=True)
    for selected, given in [(3, 3), (3, 1), (0, 1), (0, 0), (3, 2), (3, 0), (1, 4)]:
        result = run.check(torch.randn(6, 2), torch.arange(6) < selected, torch.randn(5, 2), torch.arange(5) < given)
        assert isinstance(result, RuntimeError) == (given not in (1, selected))
    assert (run.stats.graphs, run.stats.fallbacks) == (1, 0)


def test_masked_scatter_refuses_too_few_values():
    run = Differential(torch.masked_scatter, backend="native")
    for selected in (2, 3, 4):
        result = run.check(torch.randn(6), torch.arange(6) < selected, torch.randn(3))
        assert isinstance(result, RuntimeError) == (selected > 3)


def test_gradients():
    def loss(x, mask):
        y = x.clone()
        y[mask] = x[mask].sin()
        return (y * y).sum() + x.masked_select(mask).exp().sum() + x[mask[:, 0]].square().sum()

    fast, x = framejit.jit(loss, fullgraph=True), torch.randn(5, 7, requires_grad=True)
    for mask in masks(5, 7):
        torch.testing.assert_close(*(torch.autograd.grad(f(x, mask), x) for f in (fast, loss)))
    assert (framejit.stats(fast).graphs, framejit.stats(fast).fallbacks) == (1, 0)
