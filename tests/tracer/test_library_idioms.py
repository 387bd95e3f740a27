"""Small things that diffusers, torchdiffeq and GPyTorch do, which stay in one graph."""

import bisect
import pickle
from collections import OrderedDict

import pytest
import torch

import framejit
from tests.helpers.differential import Differential, traces_whole


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


double, from_keys = Double.apply, dict.fromkeys


def test_a_class_method_that_has_been_given_a_name():
    traces_whole(lambda x: from_keys("ab", double(x)), torch.ones(2, requires_grad=True))


def test_isinstance_of_a_typed_tensor():
    kinds = (torch.LongTensor, torch.FloatTensor, torch.cuda.FloatTensor, torch.sparse.FloatTensor)
    run = Differential(lambda x: (x + 1, [isinstance(y, kind) for kind in kinds for y in (x, 1)]), fullgraph=True)
    for dtype in (torch.int64, torch.float32):
        run.check(torch.ones(2, dtype=dtype), new_graphs=1)


@pytest.mark.parametrize("mapping", [dict, OrderedDict])
def test_a_view_of_a_dict_from_outside(mapping):
    options = mapping(a=1)
    keys, values = options.keys(), options.values()
    run = Differential(lambda x: (x * len(keys) + sum(values), "b" in keys), fullgraph=True)
    run.check(torch.ones(2))
    options["b"] = 5
    run.check(torch.ones(2))


def test_a_pickle_of_keyword_arguments():
    traces_whole(lambda x: (x + 1, pickle.dumps({}), pickle.dumps({"upper": True})), torch.ones(2))


def test_bisection_among_objects():
    def search(x, rows):
        found = [find(rows, 2, key=len) for find in (bisect.bisect_left, bisect.bisect_right)]
        return x + 1, found, bisect.bisect([], x), bisect.bisect(rows, 3, 1, 2, key=len)

    traces_whole(search, torch.ones(2), [[0], [0, 0], [0, 0], [0, 0, 0]])


def test_einsum_contracts_in_the_order_that_opt_einsum_chooses():
    pytest.importorskip("opt_einsum")
    run = Differential(lambda *tensors: torch.einsum("ij,jk,kl->il", *tensors), fullgraph=True)
    for rows, new_graphs in ((2, 1), (3, 1), (4, 0), (90, 1)):
        run.check(torch.randn(rows, 30), torch.randn(30, 30), torch.randn(30, 9), new_graphs=new_graphs)


def test_a_custom_function_that_breaks_has_no_more_breaks_at_its_context():
    class Exponential(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            y = x * scale
            framejit.graph_break()
            result = y.exp() * (2 if ctx.needs_input_grad[1] else 1)
            ctx.save_for_backward(result, scale)
            return result

        @staticmethod
        def backward(ctx, gradient):
            result, scale = ctx.saved_tensors
            return gradient * result * scale, None

    jitted, x = framejit.jit(lambda x, scale: Exponential.apply(x.sin(), scale), backend="aten"), torch.ones(2)
    for needs_gradient in (False, True):
        scale, observed = torch.tensor(3.0, requires_grad=needs_gradient), []
        for function in (jitted, jitted.__wrapped__):
            result = function(x.requires_grad_(), scale)
            observed.append((result, torch.autograd.grad(result.sum(), x)))
        torch.testing.assert_close(*observed)
    assert {cause.kind for cause in framejit.report(jitted).breaks} == {"explicit"}


@pytest.mark.parametrize("choose", [max, min])
def test_the_greatest_of_some_tensors(choose):
    def step(x):
        return choose(row.sum() for row in x) * 2 + choose(x[0, 0], x[1, 0])

    run = Differential(step, backend="native", fullgraph=True)
    for rows in ([1, 2, 3], [3, 3, 1], [torch.nan, 1, 2], [1, torch.nan, 2]):
        run.check(torch.tensor(rows)[:, None] * torch.ones(3, 2))
    weights = [[torch.tensor(value, requires_grad=True) for value in (1.0, 3.0, 2.0)] for _ in range(2)]
    framejit.jit(scaled := lambda weights: choose(weights) * 2, fullgraph=True)(weights[0]).backward()
    scaled(weights[1]).backward()
    assert [weight.grad for weight in weights[0]] == [weight.grad for weight in weights[1]]
    Differential(lambda x, y: (x + 1, choose(x, y)), backend="native").check(torch.ones(()), torch.zeros(()))


def test_a_multivariate_normal_checks_its_arguments_in_the_graph():
    def density(x, covariance):
        return torch.distributions.MultivariateNormal(x, covariance).log_prob(x * 2)

    run = Differential(density, backend="native", fullgraph=True)
    for covariance in ([[2.0, 1], [1, 2]], [[2.0, 1], [0, 2]], [[1.0, 2], [2, 1]]):
        run.check(torch.ones(2), torch.tensor(covariance))


def test_an_empty_out():
    def fill(x):
        out = x.new()
        return torch.cat([x, x], out=out) is out, out, torch.add(x.T, 1, out=torch.empty(0)), torch.rand(2, out=x.new())

    run = Differential(fill, fullgraph=True)
    for rows in (2, 3, 4):
        run.check(torch.randn(rows, 3))
    traces_whole(lambda x: x + torch.arange(3, out=torch.LongTensor()), torch.ones(3))
    Differential(lambda x: (x + 1, torch.arange(3, out=x.new()))).check(torch.ones(3))
    Differential(lambda x: torch.sin(x + 1, out=x.new())).check(torch.ones(3, requires_grad=True))


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_parameters_and_layers_that_are_made_inside(backend):
    def project(x):
        scale = torch.nn.Parameter(x[0] * 2)
        frozen = torch.nn.Parameter(x, requires_grad=False)
        return torch.nn.Linear(3, 2)(x * scale + frozen), type(scale), type(scale + 1), scale.is_leaf

    traces_whole(project, torch.ones(4, 3), backend=backend)
    inputs = [torch.ones(4, 3, requires_grad=True) for _ in range(2)]
    for function, x in zip((project, framejit.jit(project, backend=backend)), inputs, strict=True):
        torch.manual_seed(0)
        function(x)[0].sum().backward()
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_parameter_that_lives_on_is_a_real_one(requires_grad):
    def lazily(x):
        layer = torch.nn.Linear(3, 2)
        layer.scale = torch.nn.Parameter(x[0, :2], requires_grad)
        return layer, layer(x) * layer.scale

    layer, y = Differential(lazily, backend="native").check(torch.ones(4, 3))
    y.sum().backward()
    assert layer.weight.grad is not None and (layer.scale.grad is not None) == requires_grad
