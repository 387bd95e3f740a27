"""What a call with no compiled version does, how many versions there are, and the methods of a jitted module."""

import gc
import inspect
import itertools
import subprocess
import sys
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import framejit
from framejit.frames import _hook
from tests.helpers.differential import Differential
from tests.helpers.forks import in_forked_child

X = torch.arange(4.0)
pytestmark = pytest.mark.usefixtures("fresh_state")


def smooth(x):
    return x.tanh() * 2 + 1


def held_backend():
    """It compiles nothing until the event is set."""
    started, may_go = threading.Event(), threading.Event()

    def backend(module, inputs):
        started.set()
        assert may_go.wait(60)
        return module.forward

    return backend, started, may_go


# on_miss


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="on_miss must be one of 'compile', 'background'"):
        framejit.jit(smooth, on_miss="later")
    with pytest.raises(ValueError, match="on_miss"):
        framejit.set_on_miss(framejit.jit(smooth), None)
    with pytest.raises(TypeError, match="not jitted"):
        framejit.wait(smooth)
    for value, error in ((0, ValueError), (10**6, ValueError), (True, TypeError), (2.0, TypeError)):
        with pytest.raises(error, match="max_versions"):
            framejit.jit(smooth, max_versions=value)


def test_a_frozen_callable_keeps_its_versions_and_compiles_no_other():
    fast = framejit.jit(smooth)
    fast(X), fast(X.half())
    framejit.set_on_miss(fast, "raise")
    with pytest.raises(framejit.NotCompiledError, match=r"smooth .* x.shape\[0\] changed from 4 to 5"):
        fast(torch.ones(5, dtype=torch.half))
    framejit.set_on_miss(fast, "eager")
    torch.testing.assert_close([fast(X.double()), fast(X)], [smooth(X.double()), smooth(X)])
    assert (framejit.stats(fast).graphs, framejit.stats(fast).cache_hits) == (2, 1)
    torch.testing.assert_close(framejit.jit(smooth)(X.double()), smooth(X.double()))
    assert framejit.stats().graphs == 3


def test_a_branch_that_the_warm_up_never_took_is_a_miss():
    def step(x):
        return x.sin() if x.sum() > 0 else x.cos()[1:]  # the shapes differ, so the branch is a graph break

    fast = framejit.jit(step)
    fast(X)
    framejit.set_on_miss(fast, "raise")
    with pytest.raises(framejit.NotCompiledError, match="nothing has been compiled there"):
        fast(-X)
    framejit.set_on_miss(fast, "eager")
    torch.testing.assert_close(fast(-X), step(-X))


def test_a_call_does_not_wait_for_the_background():
    backend, started, may_go = held_backend()
    fast = framejit.jit(smooth, backend=backend, on_miss="background")
    torch.testing.assert_close(fast(X), smooth(X))
    assert started.wait(60)
    with torch.inference_mode(), torch.autocast("cpu"):
        fast(X.double())
    assert not framejit.wait(fast, timeout=0)
    may_go.set()
    assert framejit.wait(fast)
    with torch.inference_mode(), torch.autocast("cpu"):
        fast(X.double())
    torch.testing.assert_close(fast(X), smooth(X))
    assert (framejit.stats(fast).graphs, framejit.stats(fast).cache_hits) == (2, 2)


def test_the_background_compiles_the_state_that_the_call_found_and_changes_nothing():
    def step(x, cache):
        noisy = x + torch.rand(4)
        cache.rows = noisy if cache.rows is None else torch.cat([cache.rows, noisy])
        cache.steps.append(len(cache.rows))
        x.add_(1)
        return cache.rows.sum()

    def story(step):
        torch.manual_seed(0)
        x, cache = X.clone(), types.SimpleNamespace(rows=None, steps=[])
        results = [step(x, cache) for _ in range(6)]
        return results, x, vars(cache)

    fast, expected, after = framejit.jit(step, on_miss="background"), story(step), torch.rand(1)
    for _ in range(4):  # each finds the code after one more pause
        results = story(fast)
        framejit.wait(fast)
        torch.testing.assert_close((results, torch.rand(1)), (expected, after))
    framejit.set_on_miss(fast, "raise")
    torch.testing.assert_close(story(fast), expected)


def test_a_leaf_that_is_frozen_during_a_background_compile_still_gets_its_gradient():
    def backend(module, inputs):
        held(module, inputs)
        return native.compile_fn(module, inputs)

    (held, started, may_go), native = held_backend(), framejit.backends.native()
    fast, x = framejit.jit(smooth, backend=backend, on_miss="background"), X.clone().requires_grad_()
    fast(x)
    assert started.wait(60)
    x.requires_grad_(False)
    may_go.set()
    framejit.wait(fast)
    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(function(x).sum(), x) for function in (fast, smooth)))
    assert framejit.stats(fast).cache_hits == 1


def test_wait_raises_what_the_compile_did():
    fast = framejit.jit(lambda x: x + len(str(x.sum().item())), fullgraph=True, on_miss="background")
    fast(X.long())
    with pytest.raises(framejit.GraphBreakError):
        framejit.wait(fast)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_fork_and_reset_during_a_background_compile():
    def child():
        may_go.set()
        fast(X)
        return framejit.wait(fast), framejit.stats(fast).graphs, gc.get_threshold()

    (backend, started, may_go), thresholds = held_backend(), gc.get_threshold()
    fast, x = framejit.jit(smooth, backend=backend, on_miss="background"), X.clone()
    fast(x), fast(x.double())
    assert started.wait(60)
    assert in_forked_child(child) == (True, 1, thresholds)
    threading.Timer(0.05, may_go.set).start()
    framejit.reset()
    assert (framejit.wait(fast, timeout=0), framejit.stats().graphs, gc.get_threshold()) == (True, 0, thresholds)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_a_process_can_end_during_a_background_compile():
    program = """
import time, torch, framejit
model = framejit.jit(torch.nn.Sequential(*(torch.nn.Linear(n, n + 1) for n in range(8, 300))), on_miss="background")
model(torch.ones(2, 8))
time.sleep(1)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


# Versions


def by_name(x, name):
    return x + 1 if name.startswith("a") else x


def test_versions_that_are_used_again_make_room_for_more():
    fast = framejit.jit(by_name, backend="eager")
    for number in range(50):
        fast(X, f"a{number}"), fast(X, f"a{number}")
    assert (framejit.stats(fast).graphs, framejit.stats(fast).cache_hits) == (50, 50)


@pytest.mark.parametrize("limit", [2, 20])
def test_max_versions(limit):
    fast = framejit.jit(by_name, backend="eager", max_versions=limit)
    with pytest.warns(framejit.FramejitWarning, match="name changed"):
        assert all(fast(X, f"a{number}")[0] == 1 for number in range(25))
    assert framejit.stats(fast).graphs == limit


def test_names_that_are_compared_or_put_in_a_set_share_a_version():
    def mixed(x, names):
        result = x[:, :2] * 0
        for name in set(names):
            if name != "base":
                rows = [row for row, other in enumerate(names) if other == name]
                result[rows] += adapters[name](x[rows])
        return result, {name for name in names if name != "base"} if names[0] == "adapter9" else None

    adapters = nn.ModuleDict({f"adapter{number}": nn.Linear(4, 2) for number in range(10)})
    run, x = Differential(mixed), torch.randn(2, 4)
    for number in range(9):
        run.check(x, [f"adapter{number}"] * 2)
    assert run.stats.graphs == 2
    for first, second in itertools.permutations(range(5), 2):
        run.check(x, [f"adapter{first}", f"adapter{second}"])
    assert run.stats.graphs <= 4  # a set of two has two orders
    for names in (["base", "adapter1"], ["base", "base"], ["adapter9", "adapter1"], ["adapter9", "adapter2"]):
        run.check(x, names)


def test_the_backward_graph_is_compiled_in_the_background_too():
    fast, x = framejit.jit(lambda x: (x.sin() * x).tanh().sum(), on_miss="background"), torch.randn(8).requires_grad_()
    expected = torch.autograd.grad(fast(x), x)
    framejit.wait(fast)
    kernels = framejit.stats(fast).kernels
    torch.testing.assert_close(torch.autograd.grad(fast(x), x), expected)
    assert (framejit.stats(fast).cache_hits, framejit.stats(fast).kernels) == (1, kernels)


def test_adapters_of_one_shape_share_a_version():
    def step(x, name):
        return adapters[name](x) * scales.get(name, 1.0) if name in adapters else x + 0

    adapters = nn.ModuleDict({f"adapter{number}": nn.Linear(4, 2 + number // 18) for number in range(20)})
    scales = dict.fromkeys(adapters, 0.5)
    run = Differential(step, "native")
    for name in [*adapters, "none", "nor this", "adapter3"]:
        run.check(X, name)
    assert run.stats.graphs == 4  # the first name, any other, the wider adapters, and none
    adapters["adapter3"] = nn.Linear(4, 2)
    run.check(X, "adapter3", new_graphs=0)


def test_a_changing_name_sees_an_earlier_write():
    def step(x, table, name):
        before = table[name]
        table["b"] = x * 3
        return before + table[name]

    run = Differential(step)
    for name in "abcb":
        run.check(X, dict.fromkeys("abc", X + 1), name)


# Methods


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
        self.decoder = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])

    def encode(self, x, scale=1):
        """To the latent space."""
        return self.encoder(x) * scale

    def decode(self, x):
        for layer in self.decoder:
            x = layer.forward(x)
        return x

    def stream(self, x):
        while x is not None:
            x = yield self.encode(x)

    def forward(self, x):
        return self.decode(self.encode(x))


class Adapted(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "model" else getattr(self.model, name)

    def generate(self, x):
        return self.model(x)


def test_methods_run_their_submodules_compiled_and_leave_the_original_alone():
    fast = framejit.jit(model := Autoencoder())
    for _ in range(2):
        torch.testing.assert_close(fast.decode(fast.encode(X, scale=2)), model.decode(model.encode(X, 2)))
    assert (framejit.stats(fast).graphs, framejit.stats(fast).cache_hits) == (2, 4)
    assert fast.encoder is model.encoder
    assert (inspect.signature(fast.encode), fast.encode.__doc__) == (
        inspect.signature(model.encode),
        "To the latent space.",
    )
    assert fast.encode == fast.encode
    assert type(fast).encode is Autoencoder.encode
    framejit.set_on_miss(fast, "raise")
    model.encode(X.expand(2, 4))
    with pytest.raises(framejit.NotCompiledError):
        fast.encode(X.expand(2, 4))


def test_a_generator_method_and_a_wrappers_borrowed_methods():
    fast = framejit.jit(model := Adapted(Autoencoder()))
    torch.testing.assert_close([fast.generate(X), fast.encode(X)], [model.generate(X), model.encode(X)])
    assert framejit.stats(fast).graphs == 2
    steps = (inner := framejit.jit(model.model)).stream(X)
    torch.testing.assert_close([next(steps), steps.send(-X)], [model.encode(X), model.encode(-X)])
    assert (framejit.stats(inner).graphs, framejit.stats(inner).cache_hits, _hook.is_installed()) == (1, 1, False)


def test_a_missed_module_is_one_job_and_a_patched_method_is_seen(monkeypatch):
    fast = framejit.jit(Autoencoder(), on_miss="background")
    fast.encode(X)
    framejit.wait(fast)
    assert framejit.stats(fast).graphs == 1
    monkeypatch.setattr(Autoencoder, "encode", lambda self, x: "patched")
    assert fast.encode(X) == "patched"


def test_traced_code_inlines_the_methods_of_a_jitted_module():
    inner, adapted = framejit.jit(Autoencoder()), framejit.jit(Adapted(Autoencoder()))
    Differential(lambda x: inner.decode(adapted.encode(x)), fullgraph=True).check(X, new_graphs=1)
