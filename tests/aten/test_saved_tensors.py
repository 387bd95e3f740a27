"""What happens between a compiled forward and its backward: hooks, checkpoints, other data and other settings."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import framejit
from tests.helpers.differential import outcome, scenario


def leaf(*sizes):
    return torch.randn(sizes, requires_grad=True)


def second_gradient(loss, x):
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    first.square().sum().backward()
    return x.grad


@scenario
def test_hooks_may_give_back_another_layout_or_dtype(wrap):
    x, row = leaf(6, 5), torch.randn(6).expand(5, 6)
    with saved_tensors_hooks(lambda saved: saved.detach().contiguous().double(), lambda packed: packed.float()):
        loss = wrap(lambda x, row: (F.dropout(x.T.sin()) * row).sum())(x, row)
    return torch.autograd.grad(loss, x)


def test_a_hook_that_gives_back_another_shape_is_refused():
    with saved_tensors_hooks(lambda saved: saved.detach()[:1], lambda packed: packed):
        loss = framejit.jit(lambda x: x.sin().sum())(leaf(9))
    with pytest.raises(RuntimeError, match=r"shape \[9\] was saved"):
        loss.backward()


@scenario
def test_a_weight_may_get_other_data_before_the_backward(wrap):
    layer, x = nn.Linear(40, 30), leaf(2, 40)
    loss = wrap(layer)(x).sum()
    layer.weight.data = torch.empty(0)
    return torch.autograd.grad(loss, x)


@scenario
def test_a_checkpoint_recomputes_with_the_code_that_it_first_ran(wrap):
    def repeat(x, trips):
        for _ in range(trips):
            x = (x @ weight).tanh()
        return x

    weight, x, block = leaf(4, 4), leaf(2, 4), wrap(repeat)
    loss = sum(checkpoint(block, x, trips, use_reentrant=False).sum() for trips in (1, 2, 3, 4))
    return torch.autograd.grad(loss, weight)


@scenario
def test_an_unused_result_of_an_operator_has_no_gradient_rather_than_zeros(wrap):
    x = torch.eye(3, requires_grad=True)
    _, values, _ = wrap(lambda x: torch.linalg.svd(x * 2))(x)
    return torch.autograd.grad(values.sum(), x)


@scenario
def test_a_second_gradient_uses_the_attention_backend_of_the_forward(wrap):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x).sum()

    def attend_by_math(x):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(x)

    x, y = leaf(1, 2, 3, 4).double().detach().requires_grad_(), leaf(1, 2, 3, 4).double().detach().requires_grad_()
    with sdpa_kernel([SDPBackend.MATH]):
        loss = wrap(attend)(x)
    gradients = second_gradient(loss, x), second_gradient(wrap(attend_by_math)(y), y)
    assert framejit.stats().breaks == 0 and torch.backends.cuda.flash_sdp_enabled()
    return gradients


@scenario
def test_a_custom_backward_keeps_its_own_grad_mode(wrap):
    def cube(decorate):
        class Cube(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x**3)
            backward = staticmethod(decorate(lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2))

        x = leaf(3)
        return outcome(second_gradient, wrap(lambda x: (Cube.apply(x) + x**2).square().sum())(x), x)

    return cube(torch.no_grad()), cube(once_differentiable)
