"""What inference assumes of sizes that it cannot know is checked when the graph runs."""

import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.differential import Differential


def median(x, keep):
    values = x[keep].sort(0).values
    return values[len(values) // 2] * 2


def attend(x, keep):
    keys = x[keep][None]
    return (x[None] @ keys.mT).softmax(-1) @ keys


@pytest.mark.parametrize(
    "function",
    [
        median,
        attend,
        lambda x, keep: x[keep].max() * 2,
        lambda x, keep: x[keep.nonzero().squeeze()].sum(0),
        lambda x, keep: x[keep].select(0, 2) * 2,
        lambda x, keep: x[len(x[keep])] * 2,
        lambda x, keep: x.slice_scatter(x[keep] * 2, 0, 0, 2),
    ],
)
def test_any_number_of_rows_may_be_kept(function):
    run = Differential(function, backend="native", fullgraph=True)
    for count in (2, 4, 1, 0, 3):
        run.check(torch.randn(4, 3), torch.arange(4) < count)
    assert run.stats.graphs == 1 and run.stats.kernels


@pytest.mark.parametrize(
    "function", [lambda x, y: x.slice_scatter(y, 0, 0, 3), lambda x, y: x.select_scatter(y[0], 0, 1)]
)
def test_a_scatter_refuses_a_source_of_another_symbolic_size(function):
    run = Differential(function, backend="native", dynamic=True)
    run.check(torch.randn(6, 4), torch.randn(3, 4), new_graphs=1)
    assert isinstance(run.check(torch.randn(6, 4), torch.randn(5, 7)), RuntimeError)


@pytest.mark.parametrize(
    "loss", [lambda y: F.smooth_l1_loss(y, y.detach() * 3), lambda y: y.std(0), lambda y: (y @ y.T).diagonal()]
)
@pytest.mark.filterwarnings("ignore:std")
def test_gradients_of_few_rows(loss):
    def function(x, keep):
        return loss(x[keep]).sum()

    fast, x = framejit.jit(function, fullgraph=True), torch.randn(4, 3, requires_grad=True)
    for count in (3, 1, 0):
        keep = torch.arange(4) < count
        torch.testing.assert_close(*(torch.autograd.grad(f(x, keep), x) for f in (fast, function)), equal_nan=True)
    assert framejit.stats(fast).kernels


def test_what_a_branch_needs_is_not_assumed_outside_it():
    def function(x, keep):
        rows = x[keep]
        return torch.cond(keep.sum() > 3, lambda y: y[3] * 2, lambda y: y.sum(0), (rows,)), rows[:3] * 2

    fast, x = framejit.jit(function), torch.randn(8, 3)
    assert torch.equal(fast(x, torch.arange(8) < 5)[1], x[:3] * 2)
    # With fewer rows eager's `cond` raises, which leaves Dynamo's frame evaluator installed for all later tests.
    assert [cause.kind for cause in framejit.report(fast).breaks] == ["subgraph"]
    assert "a size that depends on data" in framejit.report(fast).breaks[0].reason
    assert framejit.stats(fast).kernels


def test_batched_products_keep_their_symbolic_sizes():
    run = Differential(lambda x: x @ x.mT, backend="aten", dynamic=True)
    run.check(torch.randn(2, 3, 4), new_graphs=1)
    run.check(torch.randn(5, 7, 6), new_graphs=0)
