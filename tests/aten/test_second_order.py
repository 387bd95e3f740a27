"""Under `create_graph=True` the backward is compiled too, and starts from what the forward saved."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import hessian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from framejit.aten.autograd import stages
from framejit.aten.run.rerun import Rerun
from tests.helpers.captured import compiled, twins

grad = torch.autograd.grad


@pytest.fixture(params=[0, 1 << 20], ids=["many stages", "one stage"])
def staging(request, monkeypatch):
    monkeypatch.setattr(stages, "LEAST_STAGE_BYTES", request.param)


@pytest.fixture
def no_rerun(monkeypatch):
    monkeypatch.setattr(Rerun, "backward", lambda *_: pytest.fail("the forward ran again"))


def network(x, first, second):
    hidden = F.dropout(F.layer_norm(x @ first, (4,), second[0], second[1]).tanh(), 0.25)
    return ((F.silu(hidden @ second) + x).sigmoid(),)


def two_heads(x, first, second):
    features = (x @ first).tanh()
    return (features @ second).sin() * x, features, features[1:]


def leaves(rows=3):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((rows, 4), (4, 4), (4, 4))]


def same_as_eager(function, use, *later, **options):
    graph = compiled(function, *(inputs := leaves()), **options)
    for arguments in (inputs, *later):
        seen = []
        for callee in (graph, function):
            torch.manual_seed(0)
            seen.append(use(callee, *twins(arguments)))
        assert_close(*seen)


def penalty(function, x, *weights):
    outputs = function(x, *weights)
    (slope,) = grad(sum(output.square().sum() for output in outputs), x, create_graph=True)
    return slope, grad(slope.square().sum() + outputs[0].sum(), (*weights, *outputs))


@pytest.mark.parametrize("function", [network, two_heads])
def test_gradient_penalty(function, staging, no_rerun):
    same_as_eager(function, penalty)


def test_generated_kernels_with_symbolic_sizes(no_rerun):
    same_as_eager(network, penalty, leaves(7), backend="native", dynamic=True)


def test_third_derivative(staging, no_rerun):
    def third(function, x, *weights):
        (y,) = function(x, *weights)
        for _ in range(2):
            (y,) = grad(y, x, torch.ones_like(y), create_graph=True)
        return y, grad(y.square().sum(), weights)

    same_as_eager(lambda x, first, second: (((x @ first).tanh() @ second).sin(),), third)


def test_a_hook_on_an_output_sees_the_second_backward(no_rerun):
    def hooked(function, x, *weights):
        (y,) = function(x, *weights)
        (slope,) = grad(y.sum(), x, create_graph=True)
        y.register_hook(lambda gradient: gradient * 3)
        return grad(slope.square().sum(), weights)

    same_as_eager(network, hooked)


def test_inside_a_checkpoint(staging, no_rerun):
    same_as_eager(network, lambda f, *inputs: penalty(lambda *args: checkpoint(f, *args, use_reentrant=False), *inputs))


def test_batched_gradients_of_a_compiled_derivative(staging):
    same_as_eager(network, lambda f, x, *weights: hessian(lambda x: f(x, *weights)[0].sum(), x, vectorize=True))


def test_a_weight_that_changes_between_the_two_backwards_is_noticed(no_rerun):
    x, first, second = leaves()
    (y,) = compiled(network, x, first, second)(x, first, second)
    (slope,) = grad(y.sum(), x, create_graph=True)
    first.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        slope.sum().backward()


def test_a_graph_that_saves_nothing_needs_no_retaining(no_rerun):
    def twice(function, x, *weights):
        (y,) = function(x, *weights)
        grad(y.sum(), x)
        tangent = torch.ones_like(y, requires_grad=True)
        return grad(grad(y, x, tangent, create_graph=True)[0].square().sum(), tangent)

    same_as_eager(lambda x, first, second: ((x + first[0]).sum(0),), twice)
