"""Backward passes that want only some gradients, come more than once, or follow a write."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import framejit
from framejit.aten.autograd import stages
from tests.helpers.captured import compiled, twins

grad = torch.autograd.grad


@pytest.fixture(params=["one stage", "many stages", "native", "symbolic", "hooks"])
def same_as_eager(request, monkeypatch):
    """Compares what `use(outputs, *inputs)` returns, or whether it raises."""
    if request.param == "many stages":
        monkeypatch.setattr(stages, "LEAST_STAGE_BYTES", 0)
    options = {"backend": "native" if request.param == "native" else "aten", "dynamic": request.param == "symbolic"}
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor)

    def outcome(graph, use, inputs):
        with hooks if request.param == "hooks" else contextlib.nullcontext():
            outputs = graph(*inputs)
        try:
            return use(*outputs, *inputs)
        except RuntimeError:
            return None

    def compare(function, use, raises=False):
        inputs = [torch.randn(3, 3, requires_grad=True) for _ in range(2)]
        expected = outcome(function, use, twins(inputs))
        assert (expected is None) == raises
        assert_close(outcome(compiled(function, *inputs, **options), use, twins(inputs)), expected)

    return compare


def two_towers(a, b):
    return (((a @ a).tanh() @ a).sum() + ((b @ b).tanh() @ b).sum(),)


def test_disjoint_gradients_need_no_retained_graph(same_as_eager):
    same_as_eager(two_towers, lambda loss, a, b: (grad(loss, a), grad(loss, b)))


def test_the_same_gradient_twice_raises(same_as_eager):
    same_as_eager(two_towers, lambda loss, a, b: (grad(loss, a), grad(loss, a)), raises=True)


def test_a_graph_that_saves_nothing_runs_twice(same_as_eager):
    same_as_eager(lambda a, b: ((a + b.t()).sum(),), lambda loss, a, b: (grad(loss, (a, b)), grad(loss, (a, b))))


def test_only_the_wanted_gradient_accumulates(same_as_eager):
    def use(loss, a, b):
        calls = []
        b.register_hook(calls.append)
        loss.backward(inputs=[a])
        return a.grad, b.grad, calls

    same_as_eager(two_towers, use)


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_update_of_one_tower_leaves_the_other_differentiable(same_as_eager, create_graph):
    def use(loss, a, b):
        a.detach().sub_(grad(loss, a)[0])
        return grad(loss, b, create_graph=create_graph)

    same_as_eager(two_towers, use)


def test_an_unwanted_gradient_is_not_computed():
    class Counted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * torch.rand(3))

    a, b = (torch.ones(3, requires_grad=True) for _ in range(2))
    (loss,) = compiled(lambda a, b: (a.sin() + Counted.apply(b)).sum(), a, b)(a, b)
    state = torch.get_rng_state()
    with torch.autograd.set_detect_anomaly(True):
        assert_close(grad(loss, a)[0], a.cos())
    assert torch.equal(state, torch.get_rng_state())


def test_tensors_that_no_other_gradient_can_use_are_freed():
    x, weight = (torch.randn(3, 3, requires_grad=True) for _ in range(2))
    (loss,) = compiled(lambda x, weight: (x @ weight).sin().sum(), x, weight)(x, weight)
    grad(loss, x)
    assert (loss.grad_fn.saved.tensors, loss.grad_fn.saved.history) == ([], ())


def test_many_routes():
    inputs = [torch.randn(2, requires_grad=True) for _ in range(6)]
    (loss,) = compiled(lambda *xs: sum(x.sin().sum() for x in xs), *inputs)(*inputs)
    assert_close([grad(loss, x)[0] for x in inputs], [x.cos() for x in inputs])


@pytest.mark.parametrize(("size", "written"), [(3, "bias"), (3, "offset"), (5000, "offset")])
def test_second_derivative_after_a_write_that_eager_allows(size, written):
    def step(x, bias, offset):
        return ((x + bias).sin() + offset,)

    def run(graph, x, bias, offset):
        (y,) = graph(x, bias, offset)
        {"bias": bias, "offset": offset}[written].add_(1)
        (slope,) = grad(y.sum(), x, create_graph=True)
        return slope, grad(slope.sum(), x)

    inputs = [torch.randn(size, requires_grad=True), torch.randn(size), torch.randn(size)]
    assert_close(run(compiled(step, *inputs), *twins(inputs)), run(step, *inputs))


def test_second_derivative_sees_the_strides_that_the_forward_saw():
    def step(x, state):
        state.add_(1).contiguous().zero_()
        return (x.sin() * state,)

    x, state = torch.randn(3, requires_grad=True), torch.ones(6)[::2]
    (y,) = compiled(step, x, state)(x, state)
    assert_close(grad(y.sum(), x, create_graph=True)[0], 2 * x.cos())


def test_second_derivative_uses_the_old_value_of_a_large_input():
    x, bias = torch.randn(5000, requires_grad=True), torch.randn(5000)
    (y,) = compiled(lambda x, bias: (x + bias).sin(), x, bias)(x, bias)
    expected = (x + bias).cos()
    bias.add_(1)
    assert_close(grad(y.sum(), x, create_graph=True)[0], expected)


def test_what_is_kept_for_later_routes_holds_no_input():
    step = framejit.jit(lambda x, weight: (x @ weight).sin().sum())
    inputs = [torch.randn(3, 3, requires_grad=True) for _ in range(2)]
    step(*inputs).backward()
    references = [weakref.ref(tensor) for tensor in inputs]
    del inputs
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert len(framejit.report(step).graphs) == 1
