"""What custom autograd Functions and checkpointed functions see of Python's objects, and when."""

import types
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import framejit
from tests.helpers.differential import outcome, scenario


def function(forward, backward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), members)


def leaf():
    return torch.arange(1.0, 4.0, requires_grad=True)


@scenario
def test_arguments_keep_their_identity_type_and_attributes(wrap):
    def forward(ctx, a, b):
        result = a * getattr(a, "scale", 1.0) + torch.tensor([a is b, a in table, isinstance(a, nn.Parameter)])
        result.tag = 7
        return result

    weight, custom = nn.Parameter(leaf()), function(forward, lambda ctx, g: (g, 2 * g))
    weight.scale, table = 10.0, {weight: 1}
    result = wrap(lambda: custom.apply(weight, weight))()
    result.sum().backward()
    assert framejit.stats().breaks == 0
    return result, result.tag, weight.grad


@scenario
def test_a_backward_sees_the_attributes_of_saved_tensors(wrap):
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        if hasattr(weight, "main_grad"):
            weight.main_grad.add_(gradient * x)
            return None, None
        return None, gradient * x

    custom = function(lambda ctx, x, weight: ctx.save_for_backward(x, weight) or x * weight, backward)
    weight = nn.Parameter(leaf())
    weight.main_grad = torch.zeros(3)
    wrap(lambda x: custom.apply(x, weight).sum())(torch.ones(3)).backward()
    return weight.main_grad, weight.grad


@scenario
def test_a_backward_reads_state_as_it_is_when_it_runs(wrap):
    def keep(ctx, x, held):
        ctx.held = (held,)
        return x.clone()

    def step(x):
        local, state.mask = [2.0], torch.ones(3)
        results = [by_item.apply(x, table), by_item.apply(x, local), by_mask.apply(x, state), by_flag.apply(x, None)]
        local[0], state.mask = 3.0, (x > 1).float()
        return results

    by_item = function(keep, lambda ctx, g: (g * ctx.held[0][0], None))
    by_mask = function(keep, lambda ctx, g: (g * getattr(ctx.held[0], "mask", 1), None))
    by_flag = function(keep, lambda ctx, g: (g if state.factor is None else g * state.factor, None))
    x, table, state = leaf(), {0: 1.0}, SimpleNamespace(factor=None)
    results = wrap(step)(x)
    table[0], state.factor = 5.0, 7.0
    return [torch.autograd.grad(result.sum(), x) for result in results]


@scenario
def test_a_checkpointed_function_returns_the_very_objects(wrap):
    def block(x, kept):
        y = x.sin()
        y.tag = 3
        return y, kept

    def step(x):
        y, returned = checkpoint(block, x, kept, use_reentrant=False)
        returned.append(y.tag)

    kept = []
    wrap(lambda x: step(x) or x * 2)(leaf())
    return kept


@scenario
def test_a_backward_may_get_a_gradient_of_any_layout(wrap):
    custom, x = (
        function(lambda ctx, x: x * 2, lambda ctx, g: g.contiguous().view(-1).flip(0).view(2, 3)),
        torch.ones(2, 3),
    )
    loss = wrap(lambda x: (custom.apply(x).T.contiguous() * torch.arange(6).view(3, 2)).sum())(x.requires_grad_())
    assert framejit.stats().breaks == 0
    return torch.autograd.grad(loss, x)


@scenario
def test_a_backward_raises_and_handles_its_own_errors(wrap):
    def asserting(ctx, gradient):
        if not (gradient < 0).all():
            raise ValueError("not negative")
        return gradient

    def handling(ctx, gradient):
        try:
            return torch.linalg.cholesky(-gradient.diag()).diag()
        except RuntimeError:
            return gradient

    customs, x = [function(lambda ctx, x: x * 2, backward) for backward in (asserting, handling)], leaf()
    losses = wrap(lambda x: [custom.apply(x).sum() for custom in customs])(x)
    return [outcome(torch.autograd.grad, loss, x) for loss in losses]


@scenario
def test_numbers_and_attached_tensors_leave_a_checkpoint(wrap):
    def attaching(x):
        y = x.sin()
        y.scale = x.max()
        return y

    def step(x):
        y, mean = checkpoint(lambda x: (x.cos(), x.detach().mean().item()), x, use_reentrant=False)
        return checkpoint(attaching, y * 2, use_reentrant=False), mean

    y, mean = wrap(step)(leaf())
    return y, y.scale, mean


@scenario
def test_a_backward_reads_default_arguments_and_stored_functions_when_it_runs(wrap):
    options, holder, x = {"scale": 1}, types.SimpleNamespace(apply=torch.neg), leaf()
    backwards = [lambda ctx, g, options=options: g * options["scale"], lambda ctx, g: holder.apply(g)]
    customs = [function(lambda ctx, x: x * 2, backward) for backward in backwards]
    losses = wrap(lambda x: [custom.apply(x).sum() for custom in customs])(x)
    options["scale"], holder.apply = 5, torch.exp
    return [torch.autograd.grad(loss, x) for loss in losses]


@scenario
def test_a_backward_sees_the_layout_and_history_of_its_real_gradient(wrap):
    backwards = [lambda ctx, g: g * (2 + g.is_contiguous()), lambda ctx, g: g * (2 + g.requires_grad)]
    (first, second), x = [function(lambda ctx, x: x * 2, backward) for backward in backwards], leaf()
    loss = wrap(lambda x: first.apply(x).sum() + second.apply(x).square().sum())(x)
    return torch.autograd.grad(loss, x, create_graph=True)[0].detach()


@scenario
def test_a_view_gains_history_with_its_base(wrap):
    base = torch.ones(3)
    return wrap(lambda base, view, weight: (base.mul_(weight).sum(), view.requires_grad))(base, base[:2], leaf())[1]


@pytest.mark.parametrize(
    ("block", "options", "is_traced"),
    [
        (torch.dropout, {"preserve_rng_state": True, "early_stop": False}, True),
        (lambda x, *_: x.sin().sin(), {"preserve_rng_state": False, "determinism_check": "none"}, True),
        (lambda x, *_: x.sin() * torch.rand_like(x), {"preserve_rng_state": False}, False),
        (torch.dropout, {"context_fn": torch.utils.checkpoint.noop_context_fn}, False),
    ],
)
def test_options_of_a_checkpoint(block, options, is_traced):
    def function(x):
        return checkpoint(block, x * 2, 0.5, True, use_reentrant=False, **options).cos()

    x, jitted, gradients = torch.randn(3000, requires_grad=True), framejit.jit(function), []
    for call in jitted, function:
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(call(x).sum(), x))
    torch.testing.assert_close(*gradients)
    assert [cause.kind for cause in framejit.report(jitted).breaks] == ([] if is_traced else ["subgraph"])
