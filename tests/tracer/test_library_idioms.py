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
