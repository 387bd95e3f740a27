"""Gradients after something has changed since the forward, and those that several backward passes share."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import framejit
from framejit.aten.autograd import stages
from tests.helpers.differential import assert_same, outcome

grad = torch.autograd.grad


@pytest.fixture(autouse=True)
def _many_stages(monkeypatch):
    monkeypatch.setattr(stages, "_LEAST_STAGE_BYTES", 0)


def leaf(*sizes):
    return torch.randn(sizes, dtype=torch.float64, requires_grad=True)


def same_story(function, story, backend="aten", compiles=True):
    framejit.reset()
    seen = []
    for callee in (function, framejit.jit(function, backend=backend, fullgraph=True)):
        torch.manual_seed(0)
        seen.append(story(callee))
    assert_same(seen[1], seen[0])
    assert (not framejit.report(callee).fallbacks) == compiles


READERS = {
    "itself": lambda x, w: (x @ w).sin() * w,
    "a view": lambda x, w: F.linear(x, w).sin(),
    "both": lambda x, w: (x * w.T * w).sin() + w @ w.T,
    "a result": lambda x, w: (w + 1).sin() * x + w.sin(),
    "a checkpoint": lambda x, w: checkpoint(lambda x: F.linear(x, w).sin() * w, x, use_reentrant=False),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("batched", [False, True])
def test_assigned_data_is_read_where_eager_reads_it(reader, batched):
    def story(function):
        y = function(x := leaf(3, 3), w := leaf(3, 3))
        w.data = torch.randn(3, 3, dtype=w.dtype).T
        tangent = torch.randn(2, 3, 3, dtype=w.dtype)
        gradients = grad(y, (x, w), tangent if batched else tangent[0], is_grads_batched=batched)
        return [gradient.contiguous() for gradient in gradients]

    same_story(READERS[reader], story)


def dual(y, inputs, tangents):
    with forward_ad.dual_level():
        return [tuple(forward_ad.unpack_dual(g)) for g in grad(y, inputs, forward_ad.make_dual(*tangents))]


TRANSFORMS = {
    "batched": lambda y, inputs, tangents: grad(y, inputs, tangents, is_grads_batched=True),
    "vmap": lambda y, inputs, tangents: torch.vmap(lambda t: grad(y, inputs, t))(tangents),
    "dual": dual,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_gradients_after_an_input_is_overwritten(transform):
    def story(function):
        x, w, offset = leaf(64, 64), leaf(64, 64), torch.randn(64, 64)
        y = function(x, w, offset)
        offset.zero_()
        return TRANSFORMS[transform](y, (x, w), torch.randn(2, *y.shape, dtype=y.dtype))

    same_story(lambda x, w, offset: (F.layer_norm((x + offset).tanh() @ w, (64,)) @ w).T[1:].softmax(0), story)


def test_batched_gradients_of_a_graph_that_saves_nothing_come_again():
    def story(function):
        y = function(x := leaf(3))
        y.sum().backward()
        return grad(y, x, torch.eye(2, dtype=x.dtype), is_grads_batched=True, create_graph=True)

    same_story(lambda x: (x + x.flip(0))[1:] - x.sum(), story)


def test_batched_gradients_are_added_in_the_grad_dtype():
    def story(function):
        weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
        weight.grad_dtype = torch.float32
        return grad(function(weight), weight, torch.eye(2).to(weight), is_grads_batched=True)

    same_story(lambda weight: sum(weight * factor for factor in (1.0, -256.0, 1.0, 256.0)), story)


def custom(backward):
    methods = {"forward": lambda ctx, x: x.view_as(x), "backward": lambda ctx, gradient: backward(gradient)}
    return type("Custom", (torch.autograd.Function,), {name: staticmethod(f) for name, f in methods.items()}).apply


def penalised(function):
    first, second = function(x := leaf(4))
    (slope,) = grad(first.sum() + second.sum(), x, create_graph=True)
    return slope, grad(slope.square().sum() + first.sum(), x)


@pytest.mark.parametrize(
    ("backward", "nodes"), [(lambda g: g.clamp(-0.5, 0.5), 4), (lambda g: g + 1, 4), (lambda g: g.mean() - g * 2, 3)]
)
def test_a_shared_custom_backward_gets_the_sum_of_its_gradients(backward, nodes):
    apply = custom(backward)

    def heads(x):
        shared = apply(x.sin()).exp()
        return shared.cos(), shared * x

    same_story(heads, penalised)
    pending, seen = [y.grad_fn for y in framejit.jit(heads, backend="aten")(leaf(4))], set()
    while pending:
        seen.add(node := pending.pop())
        pending += [other for other, _ in node.next_functions if other]
    assert sum(node.name() == "CompiledBackward" for node in seen) == nodes


def in_a_long_loop(block, x):
    for row in torch.ones(65, 4):
        x = block(x + row) / 4
    return x


@pytest.mark.parametrize("around", [functools.partial(checkpoint, use_reentrant=False), in_a_long_loop])
def test_a_custom_backward_that_cannot_be_shown_to_autograd_stays_eager(around):
    apply = custom(lambda g: g.clamp(-0.5, 0.5))

    def heads(x):
        shared = around(lambda y: apply((x * y).sin()).exp(), x)
        return shared.cos(), shared * x

    same_story(heads, penalised, compiles=False)


@pytest.mark.parametrize("order", ["first second", "second first", "second other", "both second"])
def test_a_backward_through_gradients_frees_the_first_graph(order):
    def story(function):
        y = function(x := leaf(3, 3)).sum()
        slope, other = (grad(y, x, create_graph=True)[0].sum() for _ in range(2))
        losses = {"first": y, "second": slope, "other": other, "both": y + other}
        outcomes = [outcome(grad, losses[name], x) for name in order.split()]
        return outcomes[0], isinstance(outcomes[1][1], RuntimeError)

    same_story(lambda x: (x.sin() @ x).cos().square(), story)
