"""Gradients after something has changed since the forward, and those that several backward passes share."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import framejit
from framejit.aten import pipeline
from framejit.aten.autograd import stages
from tests.helpers.differential import assert_same, outcome

grad = torch.autograd.grad


@pytest.fixture(autouse=True)
def _many_stages(monkeypatch):
    monkeypatch.setattr(stages, "LEAST_STAGE_BYTES", 0)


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


def rolled(x, w):
    for row in torch.ones(70, 3, dtype=x.dtype):
        x = (x @ w + F.linear(row, w)).sin() / 3 if row[0] > 0 else x * w
    return x


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_loop_reads_assigned_data_where_eager_does(needs_gradient):
    def story(function):
        y = function(x := leaf(3, 3), w := leaf(3, 3).requires_grad_(needs_gradient))
        w.data = torch.randn(3, 3, dtype=w.dtype)
        return grad(y.sum(), (x, w)[: 1 + needs_gradient])

    same_story(rolled, story)


RETURNED = {
    "saved as an operand": lambda x, w: (z := x + 1, z * w),
    "saved as a result": lambda x, w: (z := x.exp(), z + w),
    "saved as both": lambda x, w: (z := x.exp(), z * w * z.T),
    "a view": lambda x, w: (z := (x + 1).T, z.sin() * w),
    "a view beside its base": lambda x, w: (z := (base := x + 1).T, z.sin() * w * base, base),
    "without a history": lambda x, w: (z := x.detach() + 1, z * w + x),
    "written to": lambda x, w: (z := (x + 1).mul_(2), z * w),
    "read by a loop": lambda x, w: (z := w / 2, rolled(x, z)),
    "read by a checkpoint": lambda x, w: (z := x + 1, checkpoint(lambda: z.sin() * w, use_reentrant=False)),
}


@pytest.mark.parametrize("backend", ["aten", "native"])
@pytest.mark.parametrize("kind", RETURNED)
def test_data_assigned_to_a_result_is_read_where_eager_reads_it(kind, backend, monkeypatch):
    def story(function):
        z, y, *_ = function(x := leaf(3, 3), w := leaf(3, 3))
        z.data = torch.randn(3, 3, dtype=w.dtype)
        del z
        return [gradient.contiguous() for gradient in grad(y.sum(), (x, w))]

    monkeypatch.setattr(pipeline, "MOST_EAGER_OPERATORS", 0)
    same_story(RETURNED[kind], story, backend)


def test_the_backward_reads_an_overwritten_input_that_has_gaps():
    def story(function):
        y = function((x := leaf(4, 8)).clone()[:, 2:6], w := leaf(4, 4))
        return grad(y.sum(), (x, w))

    same_story(lambda x, w: (x.add_(w) @ w).sin().cos().tanh() * x, story, "native")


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


@pytest.mark.parametrize("change", [lambda x: x.data.zero_(), lambda x: x.untyped_storage().resize_(0)])
@pytest.mark.parametrize("size", [4, 64])
def test_batched_gradients_after_a_change_that_no_version_shows(change, size):
    def story(function):
        y = function(x := leaf(size, size), offset := torch.randn(size, size, dtype=torch.float64))
        change(offset)
        return grad(y, x, torch.randn(2, dtype=y.dtype), is_grads_batched=True)[0].contiguous()

    same_story(lambda x, offset: ((x + offset).tanh() @ x).sum(), story)


def test_a_memory_bank_is_not_copied_for_a_rerun():
    def remember(x, bank, at):
        bank[at] = x.detach()
        return (bank[:2].clone() @ x).sin().sum()

    y = framejit.jit(remember, backend="aten")(leaf(4), torch.ones(4096, 4, dtype=torch.float64), torch.tensor([1]))
    assert all(copy.numel() <= 4 for copy in y.grad_fn.saved.history[0].copies.values())


def one_by_one(y, inputs, tangents):
    layouts = [tangents[0].permute(order).contiguous().permute(order) for order in ((0, 1), (1, 0))]
    wanted = (inputs, inputs[:1], inputs[1:])
    asked = itertools.product(wanted, [*layouts, *(t.clone().requires_grad_() for t in layouts)])
    return [grad(y, some, tangent, create_graph=True)[0] for some, tangent in asked]


WITH_HISTORY = {
    "batched": lambda y, inputs, tangents: grad(y, inputs, tangents, is_grads_batched=True, create_graph=True),
    "vmap": lambda y, inputs, tangents: torch.vmap(lambda t: grad(y, inputs, t, create_graph=True))(tangents),
    "many kinds": one_by_one,
}


@pytest.mark.parametrize("transform", WITH_HISTORY)
def test_second_derivatives_after_an_input_is_overwritten(transform):
    def story(function):
        x, w, offset = leaf(64, 64), leaf(64, 64), torch.randn(64, 64, dtype=torch.float64)
        y = function(x, w, offset)
        offset.zero_()
        slopes = WITH_HISTORY[transform](y, (x, w), torch.randn(2, *y.shape, dtype=y.dtype))
        return [g.contiguous() for g in (*slopes, *grad(sum(slope.square().sum() for slope in slopes), (x, w)))]

    same_story(lambda x, w, offset: ((x + offset).tanh() @ w).sin(), story)


def test_second_derivatives_through_a_loop_after_an_input_is_overwritten():
    def story(function):
        y = function(x := leaf(1000, 3), w := leaf(3, 3), offset := torch.randn(1000, 3, dtype=torch.float64))
        offset.zero_()
        (slope,) = grad(y.sum(), w, create_graph=True)
        return slope, grad(slope.square().sum(), (x, w))

    def loop(x, w, offset):
        for row in torch.ones(70, 3, dtype=x.dtype):
            x = (x @ w + offset + row).sin() / 3
        return x

    same_story(loop, story)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_gradients_through_a_loop_that_cannot_run_again(transform):
    def story(function):
        y = function(table := torch.randn(1 << 14, 3, dtype=torch.float64), w := leaf(3, 3))
        table.zero_()
        return TRANSFORMS[transform](y, (w,), torch.randn(2, *y.shape, dtype=y.dtype))

    same_story(lambda table, w: rolled(table[:3].exp(), w), story)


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
    results = framejit.jit(heads, backend="aten")(leaf(4))
    pending, seen = [y.grad_fn for y in results], set()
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


def transformable(backward):
    methods = {"forward": lambda x: x * 1, "setup_context": lambda *_: None, "backward": lambda _, g: backward(g)}
    members = {name: staticmethod(f) for name, f in methods.items()} | {"generate_vmap_rule": True}
    return type("Custom", (torch.autograd.Function,), members).apply


@pytest.mark.parametrize(("backward", "is_linear"), [(lambda g: g.clamp(-0.5, 0.5), False), (lambda g: g * -2, True)])
def test_a_shared_custom_backward_inside_a_transform(backward, is_linear):
    apply = transformable(backward)

    def heads(x):
        shared = torch.vmap(lambda item: apply(item.sin()).exp())(x)
        return shared.cos(), shared * x

    same_story(heads, penalised, compiles=is_linear)


@pytest.mark.parametrize("order", ["first second", "second first", "second other", "both second"])
def test_a_backward_through_gradients_frees_the_first_graph(order):
    def story(function):
        y = function(x := leaf(3, 3)).sum()
        slope, other = (grad(y, x, create_graph=True)[0].sum() for _ in range(2))
        losses = {"first": y, "second": slope, "other": other, "both": y + other}
        outcomes = [outcome(grad, losses[name], x) for name in order.split()]
        return outcomes[0], isinstance(outcomes[1][1], RuntimeError)

    same_story(lambda x: (x.sin() @ x).cos().square(), story)
