import copy

import pytest
import torch
from torch.testing import assert_close

import framejit

pytest.importorskip("triton")

from framejit.testing import triton_interpreter
from framejit.testing.backend import backend_on
from tests.helpers.gpu import CompilingInterpreter, Transformer


def test_a_transformer_trains_as_in_eager_and_each_kernel_compiles_for_sm_90():
    gpu, model, tokens = CompilingInterpreter(), Transformer(), torch.randint(50, (3, 11))
    twin = copy.deepcopy(model)
    jitted = framejit.jit(twin, backend=backend_on(gpu), fullgraph=True)
    losses = [module(tokens) for module in (jitted, model)]
    assert_close(*losses)
    torch.autograd.backward(losses)
    assert_close([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()])
    assert len(gpu.sources) >= framejit.stats(jitted).kernels >= 10


def test_it_takes_symbolic_sizes_from_jit():
    jitted = framejit.jit(lambda x: x.softmax(1) + 1, backend=triton_interpreter, dynamic=True)
    for x in (torch.randn(5, 3), torch.randn(40, 9)):
        assert_close(jitted(x), x.softmax(1) + 1)
    stats = framejit.stats(jitted)
    assert (stats.graphs, stats.kernels, stats.fallbacks) == (1, 1, 0)


def test_it_is_a_plain_backend_callable_for_any_graph():
    module, x = torch.fx.symbolic_trace(lambda x: (x.sin().sum(1),)), torch.randn(3, 5)
    assert_close(tuple(triton_interpreter(module, [x])(x)), module(x))
    assert len(module.meta["record"].kernels) == 1


@pytest.mark.parametrize("is_training", [False, True])
def test_batch_norm_of_half_precision_with_float32_weights(is_training):
    model = torch.nn.BatchNorm2d(5).train(is_training)
    torch.nn.init.normal_(model.weight)
    twin, x = copy.deepcopy(model), torch.randn(3, 5, 4, 4).bfloat16()
    jitted = framejit.jit(twin, backend=triton_interpreter, fullgraph=True)
    results = [module(x) for module in (jitted, model)]
    assert_close(*results)
    torch.autograd.backward(results, [x, x])
    assert_close([twin.weight.grad, twin.running_var], [model.weight.grad, model.running_var], rtol=1e-2, atol=1e-2)
    assert framejit.stats(jitted).kernels and not framejit.stats(jitted).fallbacks
