import asyncio
import copy
import functools
import inspect
import logging
import pickle
import subprocess
import sys
import typing
import warnings

import pytest
import torch
from torch import nn

import framejit

jit = functools.partial(framejit.jit, backend="eager")
X = torch.arange(3.0)


@pytest.fixture(autouse=True)
def _fresh():
    framejit.reset()


@jit
def decorated(x, scale=2, *, shift=1):
    """Scale and shift."""
    return x * scale + shift


def plain(x, scale: int = 2):
    return x * scale


class Scaler:
    factor = 3

    def __init__(self, scale=2):
        self.scale = scale

    def __call__(self, x):
        return x * self.scale

    @jit
    def method(self, x):
        return x * self.scale

    @jit
    @staticmethod
    def static(x):
        return x * 2

    @jit
    @classmethod
    def of_class(cls, x):
        return x * cls.factor

    @classmethod
    @jit
    def of_class_outside(cls, x):
        return x * cls.factor


@pytest.mark.parametrize(
    "target",
    [plain, lambda x: x * 2, Scaler(), Scaler().__call__, functools.partial(plain, scale=5), torch.sin, X.add],
    ids=["function", "lambda", "object", "method", "partial", "torch", "tensor method"],
)
def test_every_kind_of_callable_compiles_once(target):
    fast = jit(target)
    for _ in range(3):
        assert torch.equal(fast(X), target(X))
    stats = framejit.stats(fast)
    assert (stats.graphs, stats.breaks, stats.cache_hits) == (1, 0, 2)
    assert fast.__wrapped__ is target


def test_methods_in_a_class_body():
    scaler = Scaler(5)
    results = [scaler.method(X), scaler.static(X), Scaler.of_class(X), scaler.of_class_outside(X)]
    assert [result[1].item() for result in results] == [5, 2, 3, 3]
    assert framejit.stats(scaler.method).graphs == framejit.stats(Scaler.method).graphs == 1
    assert framejit.stats().graphs == 4


def test_arguments_bind_as_in_python():
    assert [decorated(X)[1], decorated(X, 3)[1], decorated(shift=5, x=X)[1]] == [3, 4, 7]
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        decorated()
    assert jit(functools.partial(lambda x, target: x * target))(X, target=4)[1] == 4


def test_it_looks_like_its_target():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Scale and shift.")
    assert str(inspect.signature(decorated)) == "(x, scale=2, *, shift=1)"
    assert str(inspect.signature(jit(Scaler().__call__))) == str(inspect.signature(Scaler().method)) == "(x)"
    assert typing.get_type_hints(jit(plain)) == {"scale": int}
    scaler = Scaler()
    fast = jit(scaler)
    fast.scale += 5
    assert (scaler.scale, fast(X)[1]) == (7, 7)


def test_signature_of_a_decorated_method_has_no_self():
    class Model:
        @torch.no_grad()
        def forward(self, x):
            return x

    assert str(inspect.signature(jit(Model().forward))) == "(x)"


def test_replaced_code_is_noticed():
    def function(x):
        return x + 1

    fast = jit(function)
    first = fast(X)
    function.__code__ = (lambda x: x - 1).__code__
    assert (first[0], fast(X)[0]) == (1, -1)


def test_pickle_and_deepcopy():
    assert pickle.loads(pickle.dumps(decorated)) is copy.deepcopy(decorated) is decorated
    for fast in (jit(plain), jit(Scaler()), jit(Scaler().__call__), Scaler().method):
        for twin in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
            assert twin(X)[1] == 2
            assert framejit.stats(twin).graphs == 1


def test_copy_of_a_model_with_a_jitted_forward_uses_its_own_weights():
    model = nn.Linear(3, 1)
    model.forward = jit(model.forward)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = model(X)
    nn.init.zeros_(model.weight)
    assert all(torch.equal(twin(X), expected) for twin in twins)


def test_generator_and_async_functions_run_as_they_are():
    @jit
    def generate(x):
        yield x + 1

    @jit
    async def wait(x):
        return x + 1

    with pytest.warns(framejit.FramejitWarning, match="Generator and async functions run in CPython"):
        assert next(generate(X))[0] == asyncio.run(wait(X))[0] == 1
    assert inspect.isgeneratorfunction(generate)
    assert inspect.iscoroutinefunction(wait)


def test_jitting_a_remade_closure_does_not_recompile():
    def run(offset):
        return jit(lambda x: x + offset)(X)

    assert [run(torch.tensor(float(n)))[0] for n in range(20)] == list(range(20))
    assert framejit.stats().graphs == 1


def test_instances_and_closed_over_callables_share_no_recompile_limit():
    def through(layer):
        return jit(lambda x: layer(x))

    for width in range(1, 21):
        layer = nn.Linear(3, width)
        assert jit(layer)(X).shape == through(layer)(X).shape == (width,)
    assert (framejit.stats().graphs, framejit.stats().recompiles) == (40, 0)


def test_stats_and_reset():
    fast = jit(plain)
    for x in (X, X, X.double()):
        fast(x)
    for stats in (framejit.stats(fast), framejit.stats()):
        assert (stats.graphs, stats.recompiles, stats.cache_hits) == (2, 1, 1)
        assert stats.compile_seconds > 0
    framejit.reset()
    assert framejit.stats() == framejit.stats(fast) == type(stats)()
    fast(X)
    assert framejit.stats(fast).graphs == 1


def test_disabled_function_and_its_callees_are_not_traced():
    @framejit.disable
    def outside(x):
        return plain(x), torch.compiler.is_compiling()

    @jit
    def function(x):
        y, traced = outside(x + 1)
        return y - 1, traced

    result, traced = function(X)
    assert (result[0], traced, framejit.stats().graphs) == (1, False, 2)
    assert jit(outside)(X)[1] is False


def test_disable_by_environment(monkeypatch):
    monkeypatch.setenv("FRAMEJIT_DISABLE", "1")
    with warnings.catch_warnings(action="error"):
        assert jit(plain)(X)[1] == 2
    assert framejit.stats().graphs == 0


def test_log_topics(monkeypatch, caplog):
    monkeypatch.setenv("FRAMEJIT_LOG", "recompiles")
    with caplog.at_level(logging.WARNING):
        decorated(X), decorated(X.double())
    assert "x.dtype changed from torch.float32 to torch.float64" in caplog.text


@pytest.mark.parametrize("target", [lambda x: x.numpy(), nn.Identity()])
def test_compiling_nothing_is_said_once(target):
    fast = jit(target)
    with pytest.warns(framejit.FramejitWarning, match="compiled nothing") as caught:
        fast(X), fast(X)
    assert [warning.filename for warning in caught] == [__file__]


def test_mark_dynamic():
    x = torch.ones(4, 5)
    framejit.mark_dynamic(x, -1)
    fast = jit(plain)
    assert [fast(each).shape[1] for each in (x, torch.ones(4, 9))] == [5, 9]
    assert framejit.stats(fast).graphs == 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: framejit.jit(42), TypeError, "a function, a method, an nn.Module or another callable, not int"),
        (lambda: framejit.jit(None), TypeError, "not NoneType"),
        (lambda: framejit.jit(backend="nope"), ValueError, "eager"),
        (lambda: framejit.jit(plain, dynamic="yes"), TypeError, "dynamic must be True or False"),
        (lambda: jit(plain, cuda_graphs=True), ValueError, "option of the native backend"),
        (lambda: framejit.stats(plain), TypeError, "plain is not jitted"),
        (lambda: framejit.explain(3), TypeError, "framejit.explain takes"),
        (lambda: framejit.mark_dynamic(X, 1), IndexError, "out of range"),
        (lambda: framejit.mark_dynamic([1], 0), TypeError, "takes a tensor"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_every_public_name_exists_and_importing_loads_nothing():
    assert all(getattr(framejit, name) for name in framejit.__all__)
    check = "import sys, framejit; assert not {'torch', 'rich', 'bytecode'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
