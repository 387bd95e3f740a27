"""Loops, branches, derivatives, subclasses and rarer operators through `jit`, on a GPU or with the GPU's kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import framejit
from framejit.testing import triton_interpreter
from framejit.tracer.regions import counted
from tests.helpers.gpu import needs_cuda


class Marked(torch.Tensor):
    pass


class Scaled(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(Scaled, lambda x: x.codes * x.scale, args), **kwargs)


def long_loop(x, weight):
    state, states = x[0], []
    for step in range(x.shape[0]):
        state = torch.tanh(state * weight + x[step])
        states.append(state)
    return torch.stack(states)


def until_small(x):
    while x.abs().max() > 0.1:
        x = x * 0.5
    return x + 1


def branches(x):
    return (x.sin() if x.sum() > 0 else x.cos()) * torch.cond(x.sum() < 0, torch.exp, torch.tanh, (x,))


def penalty(x, weight):
    (slope,) = torch.autograd.grad((x @ weight).tanh().sum(), x, create_graph=True)
    return slope.square().sum()


def per_sample(x, weight):
    gradient = torch.func.grad(lambda weight, row: (row @ weight).sin().sum())
    return torch.vmap(gradient, (None, 0))(weight, x), torch.func.jacfwd(torch.tanh)(x[0])


def small_matrices(x):
    matrices = x @ x.mT + torch.eye(3, device=x.device)
    return torch.linalg.inv(matrices), torch.linalg.det(matrices), torch.linalg.cholesky(matrices) + 1


def searches(x):
    edges, order = x.sort(1)
    return order, torch.searchsorted(edges, x * 0.9), x.topk(2).values, x.abs().lgamma(), x.digamma().clamp(-3, 3)


def randn(*sizes, grad=False):
    return torch.randn(sizes, requires_grad=grad)


PROGRAMS = {
    long_loop: lambda: (randn(12, 3, grad=True), randn(3, grad=True)),
    until_small: lambda: (randn(5),),
    branches: lambda: (randn(5),),
    penalty: lambda: (randn(4, 3, grad=True), randn(3, 2, grad=True)),
    per_sample: lambda: (randn(4, 3), randn(3, 2)),
    small_matrices: lambda: (randn(4, 3, 3),),
    searches: lambda: (randn(4, 6),),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


def jit(function, device, **options):
    return framejit.jit(function, backend="native" if device == "cuda" else triton_interpreter, **options)


def observe(function, inputs):
    torch.manual_seed(1)
    results = [x for x in tree_leaves(function(*inputs)) if x is not None]
    sources = [*(x for x in inputs if x.requires_grad), *getattr(function, "parameters", list)()]
    roots = [x.float().square().sum() for x in results if x.requires_grad]
    return results, torch.autograd.grad(roots, sources) if roots else ()


@pytest.mark.parametrize("function", PROGRAMS)
def test_programs_match_eager(function, device, monkeypatch):
    monkeypatch.setattr(counted, "LONG_TRIPS", 8)
    jitted = jit(function, device)
    for _ in range(2 if device == "cuda" else 1):
        inputs = [x.detach().to(device).requires_grad_(x.requires_grad) for x in PROGRAMS[function]()]
        assert_close(observe(jitted, inputs), observe(function, inputs), atol=1e-4, rtol=1e-3)
    assert framejit.stats(jitted).kernels
    if function in (long_loop, until_small) and device == "cpu":  # a loop over tensors on a GPU is not rolled
        assert "loop" in [kind for graph in framejit.report(jitted).graphs for kind, _ in graph.regions]


def test_subclasses_match_eager(device):
    def function(x, weight):
        return x.sin() * 2, (x.as_subclass(torch.Tensor) @ weight).relu()

    x, codes = torch.randn(4, 3, device=device), torch.randint(-9, 9, (3, 2), dtype=torch.int8, device=device)
    inputs, jitted = (x.as_subclass(Marked), Scaled(codes, x[0, :2].clone())), jit(function, device, fullgraph=True)
    actual, expected = jitted(*inputs), function(*inputs)
    assert_close(actual, expected)
    assert [*map(type, actual)] == [Marked, torch.Tensor] and framejit.stats(jitted).kernels


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.sin())[0].tanh()


class TestOnHardware:
    """These reach cuDNN, or kernels whose meta rules might not follow them."""

    pytestmark = needs_cuda

    @pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
    def test_recurrent_layers_keep_cudnns_dropout_state(self, kind):
        model = Tagger(kind(8, 8, 2, dropout=0.3)).cuda()
        inputs = [torch.randn(5, 3, 8, device="cuda")]
        assert_close(observe(framejit.jit(model), inputs), observe(model, inputs), atol=1e-3, rtol=1e-3)

    @pytest.mark.parametrize("needs_grad", [False, True])
    @pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
    def test_each_attention_kernel_stays_in_the_graph(self, kernel, needs_grad):
        def function(x):
            return F.scaled_dot_product_attention(x.sin(), x, x, is_causal=True).transpose(1, 2).flatten(2) + 1

        inputs = [torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.half, requires_grad=needs_grad)]
        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, kernel)):
            actual = observe(framejit.jit(function, fullgraph=True), inputs)
            assert_close(actual, observe(function, inputs), atol=0.1, rtol=0.02)

    @pytest.mark.parametrize("is_training", [False, True])
    def test_batch_norm_on_half_precision_is_generated(self, is_training):
        model = nn.Sequential(nn.BatchNorm2d(8), nn.Tanh()).cuda().train(is_training)
        inputs = [torch.randn(4, 8, 6, 6, device="cuda", dtype=torch.half, requires_grad=True)]
        jitted = framejit.jit(twin := copy.deepcopy(model), fullgraph=True)
        assert_close(observe(jitted, inputs), observe(model, inputs), atol=0.02, rtol=0.01)
        assert_close(twin.state_dict(), model.state_dict())
        assert not framejit.stats(jitted).fallbacks

    def test_packed_attention_and_a_scaled_product_stay_in_the_graph(self):
        from torch.nn.attention.varlen import varlen_attn

        def function(x, starts, weight, scale):
            x = varlen_attn(x * 2, x, x, starts, starts, 44, 44).flatten(1).to(torch.float8_e4m3fn)
            whole = F.ScalingType.TensorWise
            return F.scaled_mm(x, weight.to(x.dtype).T, scale, whole, scale, whole) + 1

        if torch.cuda.get_device_capability() < (8, 9):
            function = lambda x, starts, *_: varlen_attn(x * 2, x, x, starts, starts, 44, 44)  # noqa: E731
        with torch.device("cuda"):
            x, starts = torch.randn(64, 2, 32, dtype=torch.half), torch.tensor([0, 20, 64], dtype=torch.int32)
            inputs = x, starts, torch.randn(16, 64), torch.tensor(0.5)
        assert_close(framejit.jit(function, fullgraph=True)(*inputs), function(*inputs))
