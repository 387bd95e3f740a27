"""Tensor subclasses and function modes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

import framejit
from tests.helpers.differential import assert_same, outcome

seen = []


class Bare(torch.Tensor):
    pass


class Logging(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        seen.append((func, [kind.__name__ for kind in types], len(args), [*(kwargs or ())]))
        return super().__torch_function__(func, types, args, kwargs)


class Derived(Logging):
    pass


class Units(torch.Tensor):
    """It carries an attribute, and has its own `sin`."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = args[0].cos() if func is torch.sin else func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            result = result.as_subclass(cls)
            result.unit = "m"
        return result


class Weight(nn.Parameter):
    pass


class Recording(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        seen.append((func, len(types), len(args), [*(kwargs or ())]))
        return torch.sub(*args) if func is torch.add else func(*args, **(kwargs or {}))


def in_place(x, y):
    z = x * 2
    z[0] = y[1]
    z += 1
    return z, z.mul_(y) is z, z.contiguous() is z


PROGRAMS = {
    "operators": lambda x, y: (x + y, y * x, 2 - x, -x, x**2, x > y, x @ y.T, x / 2, 1 + x),
    "functions": lambda x, y: (torch.sin(x), torch.cat([y, x], dim=1), F.relu(x), F.mse_loss(x, y), torch.add(x, y)),
    "methods": lambda x, y: (x.view(3, 2), x.sum(dim=0), x.max(1), x.split(1), x.double(), x[0, 1:], y[x.detach() > 9]),
    "metadata": lambda x, y: (y * x.shape[0], x.size(1), x.dtype, x.ndim, len(x), x.T, x.requires_grad, x.data),
    "in place": in_place,
    "casts": lambda x, y: (y.as_subclass(type(x)) + 1, x.as_subclass(torch.Tensor) + 1, torch.ops.aten.mul(x, y)),
}


def compare(function, make_arguments, *, is_whole=True, **options):
    framejit.reset()
    observed, jitted = [], framejit.jit(function, backend="aten", fullgraph=is_whole, **options)
    for run in (function, jitted, jitted):
        torch.manual_seed(0)
        arguments = make_arguments()
        seen.clear()
        result = outcome(run, *arguments)
        calls = list(seen)
        with torch._C.DisableTorchFunctionSubclass():
            observed.append((result, calls, arguments))
            assert observed[-1][1] == observed[0][1]
            assert_same(observed[-1][::2], observed[0][::2])
    assert not is_whole or (framejit.stats(jitted).graphs == 1 and result[0] == "returned")
    return result[1]


@pytest.mark.parametrize("kind", [Bare, Logging, Units])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_subclass_sees_what_it_sees_in_eager(name, kind):
    compare(PROGRAMS[name], lambda: (torch.randn(2, 3).as_subclass(kind), torch.randn(2, 3)))


def test_the_most_derived_class_is_asked_first():
    result = compare(PROGRAMS["operators"], lambda: [torch.randn(2, 3).as_subclass(k) for k in (Logging, Derived)])
    assert type(result[0]) is Derived


def test_attributes_are_kept():
    assert compare(lambda x: x * 2, lambda: [torch.ones(2).as_subclass(Units)]).unit == "m"


@pytest.mark.parametrize("kind", [Bare, Weight])
def test_gradients_reach_a_subclass(kind):
    gradients = []
    for wrap in (lambda function: function, lambda function: framejit.jit(function, fullgraph=True)):
        weight = Weight(torch.ones(3, 3)) if kind is Weight else torch.ones(3, 3).as_subclass(kind).requires_grad_()
        x = torch.arange(3.0, requires_grad=True)

        def loss(x, weight=weight):
            with torch.enable_grad():
                return F.linear(x, weight).square().sum()

        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                result = wrap(loss)(x)
            result.backward()
        gradients.append((result, weight.grad, x.grad))
    assert_same(*gradients)


def test_sizes_of_a_subclass_become_symbolic():
    jitted = framejit.jit(lambda x: x.view(x.shape[0] * 2, -1) + 1, backend="aten", fullgraph=True)
    for rows in range(2, 8):
        assert jitted(torch.ones(rows, 4).as_subclass(Bare)).shape == (rows * 2, 2)
    assert framejit.stats(jitted).graphs == 2


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_mode_sees_what_it_sees_in_eager(name):
    def under_mode(x, y):
        with Recording(), torch.no_grad():
            return PROGRAMS[name](x, y), torch.ones(2)

    compare(under_mode, lambda: (torch.randn(2, 3), torch.randn(2, 3)))


def test_the_default_device_of_a_block():
    def make(x):
        with torch.device("meta"):
            inside = torch.ones(2), torch.ones(2, device="cpu"), torch.get_default_device()
        return inside[0].device, inside[1:], torch.zeros(2) + x

    compare(make, lambda: [torch.ones(2)])


@pytest.mark.parametrize("manager", [Recording, lambda: torch.device("meta"), torch._C.DisableTorchFunctionSubclass])
@pytest.mark.parametrize("fails", [False, True])
def test_a_break_or_an_error_inside_a_block(manager, fails):
    def run(x):
        y = x + 1
        with manager():
            y = torch.add(y, x)
            framejit.graph_break()
            device = torch.ones(1).device
            if fails:
                raise KeyError(device)
        return y * 2, device, torch.ones(1).device

    compare(run, lambda: [torch.ones(2).as_subclass(Logging)], is_whole=False)
    assert torch._C._is_torch_function_enabled() and not torch._C._len_torch_function_stack()


class Scaled(torch.Tensor):
    """A wrapper that keeps a factor apart."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, scale):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype)

    def __init__(self, values, scale):
        self.numbers, self.scale = values, scale

    def __tensor_flatten__(self):
        return ["numbers"], self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        seen.append(func)
        if func in (torch.ops.aten.t.default, torch.ops.aten.detach.default):
            return return_and_correct_aliasing(func, args, kwargs, Scaled(func(args[0].numbers), args[0].scale))
        return func(*tree_map_only(Scaled, lambda tensor: tensor.numbers * tensor.scale, args), **kwargs)


def test_a_wrapper_gets_eagers_operators():
    def apply(x, weight):
        turned = weight.t()
        return F.linear(x, weight, x[0, 0]), weight[1] + weight.shape[0], turned.numbers, turned.stride()

    weight = Scaled(torch.randn(3, 3), 2.0)
    compare(lambda x: apply(x, weight), lambda: [torch.randn(4, 2, 3)])


@pytest.mark.filterwarnings("ignore:framejit compiled nothing")
def test_a_wrapper_with_other_metadata_is_traced_again():
    def describe(weight):
        return weight.shape, weight.stride(), weight.dtype, weight.requires_grad

    jitted, numbers = framejit.jit(describe, fullgraph=True), torch.ones(2, 3)
    weights = [Scaled(x, 2.0) for x in (numbers, numbers[:1], numbers.T.contiguous().T, numbers.double(), numbers)]
    for weight in [*weights, Scaled(numbers, 2.0).requires_grad_()]:
        assert jitted(weight) == describe(weight)
    reasons = [recompile.reason for recompile in framejit.report(jitted).recompiles]
    assert len(reasons) == 4 and reasons[0] == "weight.shape[0] changed from 2 to 1"


def test_a_wrapper_is_a_result():
    result = framejit.jit(lambda x: Scaled(x + 1, 3.0).t(), backend="aten", fullgraph=True)(torch.ones(2, 3))
    assert type(result) is Scaled and result.shape == (3, 2) and torch.equal(result + 0, torch.full((3, 2), 6.0))


def test_a_wrapper_that_cannot_be_put_together_runs_in_eager_under_autograd():
    weight, x = Scaled(torch.ones(3, 3), 2.0), torch.ones(2, 3, requires_grad=True)
    framejit.jit(lambda x: F.linear(x * 2, weight).sum(), backend="aten")(x).backward()
    assert torch.equal(x.grad, torch.full((2, 3), 12.0))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_a_model_quantised_by_torchao_is_one_graph(config):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8, bias=False)).requires_grad_(False)
    quantization.quantize_(model, getattr(quantization, config)())
    compare(model, lambda: [torch.randn(2, 3, 32)])


@pytest.mark.parametrize("breaks", [False, True])
def test_a_mode_around_the_call_sees_nothing_of_the_compiler(breaks):
    layer = nn.Linear(3, 3)

    def model(x, /, *rest, scale=2, **options):
        y = torch.add(layer(x), rest[0]).view(x.shape[0], -1)
        if breaks:
            framejit.graph_break()
        return y * scale * options["more"]

    jitted, observed = framejit.jit(model, fullgraph=not breaks), []
    for function in (model, jitted):
        inputs, results = [torch.ones(rows, 3) for rows in range(2, 6)], []
        seen.clear()
        for x in inputs:
            with Recording():
                results.append(function(x, x, more=3))
        observed.append((list(seen), results, function(x, x, more=3)))
    assert observed[1][0] == observed[0][0] and not torch._C._len_torch_function_stack()
    assert_same(observed[1][1:], observed[0][1:])
    assert breaks or framejit.stats(jitted).graphs == 3
