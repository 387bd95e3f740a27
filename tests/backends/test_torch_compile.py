import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import framejit
from framejit.backends.torch_compile import compile_for_dynamo


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def test_forward_and_backward_get_kernels_for_changing_sizes_and_floats():
    def step(x, weight, scale):
        return F.layer_norm(F.gelu(x @ weight) * scale, (6,)).flatten()[1:]

    compiled, kernels = torch.compile(step, backend=compile_for_dynamo), framejit.stats().kernels
    for rows, scale in [(3, 0.5), (5, 2.0), (9, 3.0)]:
        inputs = torch.randn(rows, 4, requires_grad=True), torch.randn(4, 6, requires_grad=True)
        actual, expected = compiled(*inputs, scale), step(*inputs, scale)
        tangent = torch.randn_like(expected)
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(y, inputs, tangent) for y in (actual, expected)), atol=1e-4, rtol=1e-4)
        assert "Compiled" in actual.grad_fn.name()
    assert framejit.stats().kernels > kernels


def test_arguments_may_overlap_on_a_later_call():
    @torch.compile(backend=compile_for_dynamo)
    def clear_then_read(scratch, window):
        scratch.fill_(-1)
        return window * 10

    assert clear_then_read(torch.zeros(3), torch.arange(3.0)).tolist() == [0, 10, 20]
    tape = torch.arange(5.0)
    assert clear_then_read(tape[0:3], tape[1:4]).tolist() == [-10, -10, 30]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: x[x > 0] * x.max().item(),
    ],
    ids=["transforms", "cond", "sizes from data"],
)
def test_other_graphs_give_eager_results(function):
    x = torch.randn(3, 4)
    assert_close(torch.compile(function, backend=compile_for_dynamo, fullgraph=True)(x), function(x))


def test_a_checkpoint_recomputes_with_the_same_random_numbers():
    def step(x):
        return checkpoint(lambda x: F.dropout(x * 2), x, use_reentrant=False) * 3

    x = torch.ones(50, requires_grad=True)
    y = torch.compile(step, backend=compile_for_dynamo, mode="max-autotune")(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach())
