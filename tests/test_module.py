import copy
import functools
import inspect
import io
import pickle
from typing import ClassVar
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import framejit
from tests.helpers.differential import scenario

jit = functools.partial(framejit.jit, backend="eager")
X = torch.ones(2, 3)


def stack():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


class Registered(nn.Module):
    kinds: ClassVar[list] = []

    def __init_subclass__(cls, *, key):
        cls.kinds.append(key)


class Repeater(Registered, key="repeater"):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.calls = 0

    def forward(self, x, *, gain=1):
        return self.layer(x) * gain

    def generate(self, x):
        self.calls += 1
        return self.forward(self(x))


def test_it_is_the_original_in_all_but_speed():
    model = stack()
    fast = jit(model)
    assert isinstance(fast, framejit.OptimizedModule)
    assert isinstance(fast, nn.Sequential)
    assert (len(fast), bool(fast), fast[0], repr(fast)) == (3, True, model[0], repr(model))
    assert list(fast.state_dict()) == list(model.state_dict())
    assert type(fast[:2]) is type(type(fast)()) is fast.__class__ is nn.Sequential
    assert fast.eval() is fast
    assert not model.training
    assert not jit(nn.ModuleList())


def test_the_original_stays_unjitted():
    model = stack()
    fast = jit(model)
    expected = model(X)
    assert framejit.stats(fast).graphs == 0
    assert torch.equal(fast(X), expected)
    assert (framejit.stats(fast).graphs, framejit.stats(fast).breaks) == (1, 0)
    assert type(model) is nn.Sequential


def test_methods_reach_compiled_code():
    model = Repeater()
    fast = jit(model)
    assert torch.equal(fast.generate(X), model.generate(X))
    assert (framejit.stats(fast).graphs, model.calls, Registered.kinds) == (2, 2, ["repeater"])
    assert str(inspect.signature(fast.forward)) == "(x, *, gain=1)"


def test_hooks_registered_on_either_get_the_original():
    model, seen = stack(), []
    fast = jit(model)
    fast(X)
    handle = fast.register_forward_hook(lambda module, args, out: seen.append(module) or out * 0)
    assert not fast(X).any()
    handle.remove()
    assert fast(X).any()
    assert seen == [model]


def test_forward_can_be_patched_and_put_back():
    model = stack()
    fast = jit(model)
    before, expected = fast.forward, model(X)
    fast.forward = lambda x: before(x) + 1
    assert torch.equal(fast(X), expected + 1)
    fast.forward = before
    assert torch.equal(fast(X), expected)
    assert inspect.ismethod(model.forward)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast)), saved_and_loaded])
def test_copies_are_jitted_and_own_their_weights(duplicate):
    fast = jit(stack())
    expected, twin = fast(X), duplicate(fast)
    nn.init.zeros_(fast[0].weight)
    assert torch.equal(twin(X), expected)
    assert framejit.stats(twin).graphs == 1


def test_shallow_copy_shares_weights_but_not_attributes():
    fast = jit(Repeater())
    twin = copy.copy(fast)
    twin.calls = 9
    assert (twin.layer, fast.calls) == (fast.layer, 0)


def test_parametrising_the_wrapper_changes_the_original():
    model = nn.Linear(3, 3)
    fast = jit(model)
    fast(X)
    parametrizations.weight_norm(fast)
    with torch.no_grad():
        model.parametrizations.weight.original0.mul_(2)
    assert torch.equal(fast(X), model(X))
    assert torch.equal(fast.weight, model.weight)
    parametrize.remove_parametrizations(fast, "weight")
    assert type(model) is nn.Linear
    assert torch.equal(fast(X), model(X))


def test_slots_are_shared():
    class Scale(nn.Module):
        __slots__ = ("factor",)

        def forward(self, x):
            return x * self.factor

    model = Scale()
    fast = jit(model)
    fast.factor = 5
    assert (model.factor, fast.factor, fast(X)[0, 0]) == (5, 5, 5)


def test_module_that_is_a_dict_is_refused_clearly():
    class Table(nn.Module, dict):
        pass

    with pytest.raises(TypeError, match="wrap its forward instead"):
        jit(Table())


def test_load_hook_outlives_the_wrapper():
    model, seen = stack(), []
    jit(model).register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    model.load_state_dict(model.state_dict())
    assert seen == [model]


def test_lazy_module():
    model = nn.LazyLinear(5)
    fast = jit(model)
    assert [fast(X).shape for _ in range(2)] == [(2, 5)] * 2
    assert fast.__class__ is nn.Linear
    assert framejit.stats(fast).graphs >= 1


def test_jitted_child_is_traced_through():
    model = stack()
    expected = model(X)
    model[0] = jit(model[0])
    fast = jit(jit(model), fullgraph=True)
    assert torch.equal(fast(X), expected)
    assert (framejit.stats(fast).graphs, framejit.stats(model[0]).graphs) == (1, 0)


def test_disabled_child_runs_in_cpython():
    model = stack()
    expected = model(X)
    model[1] = framejit.disable(model[1])
    fast = jit(model)
    assert torch.equal(fast(X), expected)
    assert [cause.kind for cause in framejit.report(fast).breaks] == ["disabled"]


@scenario
def test_writes_to_the_wrappers_type_reach_the_original(wrap):
    class Scale(nn.Module):
        factor = 1

        @classmethod
        def configure(cls, factor):
            cls.factor = factor

        def forward(self, x):
            return x * self.factor

    scale, traced = wrap(Scale()), wrap(torch.fx.symbolic_trace(lambda x: torch.relu(x)))
    scale.configure(5)
    traced.graph.find_nodes(op="call_function", target=torch.relu)[0].target = torch.neg
    traced.recompile()
    with mock.patch.object(type(scale), "factor", 7):
        patched = scale(X)
    return patched, scale(X), type(scale).forward(scale, X), traced(X)


@scenario
def test_initialisers_and_parametrisations_reach_a_jitted_layer(wrap):
    layer = nn.Linear(3, 3)
    model = nn.Sequential(wrap(layer))
    model.apply(lambda module: nn.init.ones_(module.bias) if type(module) is nn.Linear else None)
    nn.utils.parametrizations.weight_norm(layer)
    model[0].weight = torch.ones(3, 3)
    return model(X)


def test_a_class_derived_from_the_wrappers_type_keeps_its_methods():
    kind = type(jit(nn.Linear(2, 2)))

    class Doubled(kind):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = Doubled(2, 2), torch.ones(2)
    assert type(model) is Doubled and isinstance(model, kind) and issubclass(Doubled, kind)
    torch.testing.assert_close(jit(model)(x), 2 * nn.Linear.forward(model, x))


def test_a_hook_finds_its_module_in_a_table_made_from_the_wrapper():
    fast, seen = jit(nn.Sequential(nn.Linear(2, 2))), []
    names = {module: name for name, module in fast.named_modules()}
    for module in names:
        module.register_forward_hook(lambda module, *_: seen.append(names[module]))
    fast(torch.ones(2))
    assert seen == ["0", ""]
