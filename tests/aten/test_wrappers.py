"""Gradients through wrapper subclasses, and jagged nested tensors. DTensor is in `test_distributed.py`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

import framejit

aten = torch.ops.aten
settings, seen = {"factor": 1.0, "logs": False}, []


class Pair(torch.Tensor):
    """Two tensors that every operator acts on alike. Its gradients are pairs too."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, first, second):
        return torch.Tensor._make_wrapper_subclass(cls, first.shape, first.stride(), dtype=first.dtype)

    def __init__(self, first, second):
        self.first, self.second = first, second

    def __repr__(self):
        return f"{type(self).__name__}({self.first}, {self.second})"

    def __tensor_flatten__(self):
        return ["first", "second"], type(self)

    @staticmethod
    def __tensor_unflatten__(parts, kind, sizes, strides):
        return kind(parts["first"], parts["second"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if settings["logs"]:
            seen.append(func)
        first = func(*tree_map_only(Pair, lambda pair: pair.first, args), **kwargs)
        second = func(*tree_map_only(Pair, lambda pair: pair.second, args), **kwargs)
        return args[0] if func._schema.is_mutable else cls(first, second)


class Watched(Pair):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        seen.append(func)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class Sum(Pair):
    """It stands for the sum of its parts, as a quantised weight stands for a plain one. Its gradients are plain."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (aten.t.default, aten.detach.default, aten.view.default):
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*tree_map_only(Sum, lambda pair: pair.first + pair.second * settings["factor"], args), **kwargs)


def wrapper(kind, *shape, requires_grad=True):
    tensor = kind(torch.randn(shape), torch.randn(shape))
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.requires_grad_(requires_grad)


def plain(*shape):
    return torch.randn(shape, requires_grad=True)


def opened(tensor):
    if isinstance(tensor, Pair):
        return {type(tensor).__name__: (tensor.first, tensor.second), "has a history": tensor.requires_grad}
    return {"values": tensor.values(), "offsets": tensor.offsets()} if getattr(tensor, "is_nested", False) else tensor


def backward_from_last(results, inputs):
    results[-1].backward(torch.ones_like(results[-1]))


def compare(function, *makers, then=backward_from_last, graphs=1, backend="aten", parameters=()):
    """With `graphs`, there must be no break, and no graph may run as it was captured."""
    framejit.reset()
    jitted = framejit.jit(function, backend=backend, fullgraph=graphs is not None)
    for make_inputs in makers:
        observed = []
        for run in (function, jitted, jitted):
            torch.manual_seed(0)
            inputs = make_inputs()
            seen.clear()
            results = run(*inputs)
            calls = list(seen)
            with torch._C.DisableTorchFunctionSubclass():
                more = then(results, inputs)
                leaves = [tensor for tensor in (*inputs, *parameters) if tensor.is_leaf]
                observed.append((calls, tree_map(opened, [results, more, inputs, [leaf.grad for leaf in leaves]])))
            for parameter in parameters:
                parameter.grad = None
            assert calls == observed[0][0]
            assert_close(observed[-1][1], observed[0][1], atol=1e-4, rtol=1e-4)
    if graphs is not None:
        recorded = framejit.report(jitted).graphs
        assert len(recorded) == graphs
        assert not any(name.startswith("wrapped_") for graph in recorded for name in graph.fallbacks)
        assert backend != "native" or all(graph.kernels for graph in recorded)


def layer(x, weight):
    hidden = F.linear(x.sin(), weight).tanh()
    return hidden, hidden.cos(), (hidden * hidden).sum(0)


INPUTS = {
    "a trained weight": lambda: (plain(4, 3), wrapper(Pair, 5, 3)),
    "a frozen weight": lambda: (plain(4, 3), wrapper(Pair, 5, 3, requires_grad=False)),
    "an input with a history": lambda: (wrapper(Pair, 4, 3) * 2, plain(5, 3)),
    "plain gradients": lambda: (plain(4, 3), wrapper(Sum, 5, 3)),
    "overrides": lambda: (wrapper(Watched, 4, 3), wrapper(Watched, 5, 3)),
}


@pytest.mark.parametrize("name", INPUTS)
def test_gradients_have_eagers_types(name):
    compare(layer, INPUTS[name])


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_the_other_backends(backend):
    compare(layer, INPUTS["overrides"], backend=backend)


BACKWARDS = {
    "a plain gradient for a wrapper": lambda results, inputs: results[1].backward(torch.ones(4, 5)),
    "towards another result": lambda results, inputs: torch.autograd.grad(results[1].sum(), results[0]),
    "towards one input": lambda results, inputs: torch.autograd.grad(results[1].sum() + results[0].sum(), inputs[1]),
    "twice": lambda results, inputs: [result.sum().backward(retain_graph=True) for result in results],
    "of second order": lambda results, inputs: (
        torch.autograd.grad(results[2].sum(), inputs[1], create_graph=True)[0].sum().backward()
    ),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_other_backward_passes(name):
    compare(layer, INPUTS["a trained weight"], then=BACKWARDS[name])


@pytest.mark.parametrize("position", [1, 2])
def test_a_write_to_a_saved_wrapper_is_noticed(position):
    def overwrite(results, inputs):
        with torch.no_grad():
            (*inputs, *results)[position].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            results[1].sum().backward()
        for tensor in inputs:
            tensor.grad = None
        for result in results[1:]:
            result.detach_()

    compare(layer, INPUTS["a trained weight"], then=overwrite)


def test_a_compiled_update_of_a_wrapper_counts_as_a_write():
    weight = wrapper(Pair, 3, 3)
    (weight * weight).sum().backward()
    loss, expected = (weight * weight).sum(), weight.first * -1
    framejit.jit(torch.no_grad()(lambda: weight.sub_(weight.grad)), backend="aten", fullgraph=True)()
    assert_close(weight.first, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.5, 0.5)


def test_a_shared_custom_backward_gets_the_sum_of_its_gradients():
    def heads(x, weight):
        shared = F.linear(Clipped.apply(x.sin()), weight)
        return shared.cos(), shared.exp()

    def slope(results, inputs):
        return torch.autograd.grad(sum(results).sum(), inputs[0], create_graph=True)

    compare(heads, INPUTS["plain gradients"], then=slope)


def test_repeated_layers():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3, bias=False), nn.Tanh()) for _ in range(4)))
    for linear, _ in layers:
        linear.weight = nn.Parameter(wrapper(Sum, 3, 3, requires_grad=False))
    compare(lambda x: [layers(x)], lambda: [plain(2, 3)], parameters=list(layers.parameters()))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ (weight.first + weight.second).T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.saved_tensors[0] * 2, None


PROGRAMS = {
    "a wrapper made inside": lambda x, weight: [(Pair(weight.first, weight.second * 2) @ x.T).exp()],
    "a result's parts": lambda x, weight: [(y := Pair(x.detach(), x.detach()) * x).second + 1, y.mul_(2)],
    "a checkpoint": lambda x, weight: [checkpoint(lambda x: F.linear(x, weight).sin(), x, use_reentrant=False)],
    "a custom Function": lambda x, weight: [Product.apply(x.sin(), weight).cos()],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    compare(PROGRAMS[name], lambda: (plain(4, 3), wrapper(Sum, 5, 3, requires_grad=False)))


def test_what_a_dispatch_reads_is_guarded(monkeypatch):
    def with_factor(factor):
        return lambda: monkeypatch.setitem(settings, "factor", factor) or INPUTS["plain gradients"]()

    compare(layer, with_factor(1.0), with_factor(3.0), with_factor(5.0), graphs=None)


def test_a_dispatch_with_effects_runs_in_eager(monkeypatch):
    monkeypatch.setitem(settings, "logs", True)
    compare(layer, INPUTS["a trained weight"], graphs=None)


def test_a_view_of_an_input_stays_one():
    def write_through(results, inputs):
        results[0].mul_(3)
        inputs[0].sum().backward()
        return results[0]._base is inputs[0]

    compare(lambda x, y: [x.t(), x * y], lambda: (wrapper(Pair, 3, 3) * 2, plain(3)), then=write_through, graphs=None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_adapters_train_over_a_base_quantised_by_torchao(config):
    quantization = pytest.importorskip("torchao.quantization")
    base, down, up = nn.Linear(32, 32).requires_grad_(False), nn.Linear(32, 4), nn.Linear(4, 32)
    quantization.quantize_(base, getattr(quantization, config)())
    adapters = [*down.parameters(), *up.parameters()]
    compare(lambda x: [base(base(x) + up(down(x))).tanh()], lambda: [plain(2, 3, 32)], parameters=adapters)


# Jagged tensors


def jagged(*lengths):
    parts = lambda: [torch.randn(length, 8) for length in lengths]  # noqa: E731
    return lambda: [torch.nested.nested_tensor(parts(), layout=torch.jagged, requires_grad=True)]


def backward_through_values(results, inputs):
    results[-1].values().square().sum().backward()
    assert inputs[0].grad.shape == inputs[0].shape and results[-1].shape[1] == inputs[0].shape[1]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.last_norm = nn.LayerNorm(8), nn.RMSNorm(8)
        self.projections = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        batch, length, width = x.shape
        normed = self.norm(x)
        heads = [project(normed).view(batch, length, 2, width // 2).transpose(1, 2) for project in self.projections]
        mixed = x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(-2)
        return mixed.sin(), self.last_norm(F.gelu(mixed))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_jagged_transformer_block_is_compiled_once_for_all_lengths():
    block, batches = Block(), (jagged(3, 5, 2), jagged(9, 2, 4), jagged(2, 7, 7))
    compare(block, *batches, then=backward_through_values, parameters=list(block.parameters()))


def test_a_jagged_tensor_made_inside():
    def shift(x):
        return [torch.nested.nested_tensor_from_jagged(x.values().sin(), x.offsets()).softmax(-1) + x]

    compare(shift, jagged(3, 0, 2), jagged(9, 2, 4), then=backward_through_values, backend="native", graphs=2)


def test_a_jagged_tensor_with_holes_runs_in_eager():
    x = torch.nested.narrow(torch.randn(2, 5, 3), 1, torch.tensor([0, 1]), torch.tensor([2, 3]), layout=torch.jagged)
    with pytest.warns(framejit.FramejitWarning, match="unusual-tensor"):
        assert_close(framejit.jit(lambda x: x.sin() * 2)(x).unbind(), (x.sin() * 2).unbind())
