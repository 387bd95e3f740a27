"""A graph that does not finish: bad data, an operator's own error, a signal, short memory, or a fault."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import signal
import sys
import sysconfig
import threading
import traceback
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import framejit
from conformance import faults
from framejit.backends import resolve_backend
from framejit.support import records
from tests.helpers.differential import Differential, outcome, scenario

X = torch.arange(4.0)
BAD, GOOD = torch.tensor([9]), torch.tensor([1])


@pytest.fixture(autouse=True)
def _fresh():
    framejit.reset()


@contextlib.contextmanager
def raising_on_signal(kind):
    def handler(*arguments):
        signal.signal(signal.SIGUSR1, earlier)  # so that it is no longer known as a handler
        raise kind

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def send_signal():
    signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)


def disturbed(name, disturb):
    """A backend that calls `disturb()` as each of its graphs ends."""
    backend = resolve_backend(name)

    def compile_fn(module, inputs):
        compiled = backend.compile_fn(module, inputs)
        return lambda *inputs: (compiled(*inputs), disturb())[0]

    return dataclasses.replace(backend, name="disturbed", compile_fn=compile_fn)


def signal_in_first_graph(name="native"):
    pending = [send_signal]
    return disturbed(name, lambda: pending and pending.pop()())


def library(source, **names):
    """A module that passes for an installed package's."""
    module = types.ModuleType("library")
    vars(module).update(names, torch=torch)
    exec(compile(source, sysconfig.get_path("purelib") + "/library.py", "exec"), vars(module))
    return module


@pytest.mark.filterwarnings("ignore:framejit compiled nothing")
@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_with_a_fault_ends_as_eager_can(seed):
    assert faults.FAULTS[seed % len(faults.FAULTS)] in faults.check(seed, "native")


# Signals


@pytest.mark.parametrize("kind", [TimeoutError, KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("backend", ["native", "eager"])
def test_a_signal_waits_for_writes_and_effects(kind, backend):
    def step(x, log):
        x.add_(1)
        log.append("written")
        return x.sin()

    x, log = X.clone(), []
    with raising_on_signal(kind), pytest.raises(kind):
        framejit.jit(step, backend=signal_in_first_graph(backend))(x, log)
    assert (x.tolist(), log) == ([1, 2, 3, 4], ["written"])


@pytest.mark.parametrize("kind", [TimeoutError, type("Expired", (Exception,), {})])
def test_an_exception_that_another_thread_sends_arrives_and_repeats_no_write(kind):
    def send():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(kind))

    x = X.clone()
    with pytest.raises(kind):
        framejit.jit(lambda x: x.add_(1).sin(), backend=disturbed("native", send))(x)
    assert x.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("kind", [TimeoutError, KeyboardInterrupt])
def test_a_signal_is_raised_where_eager_spends_its_time(kind):
    def product(x):
        return x @ x

    def step(x, log):
        x = x + 1
        for attempt in ("first", "second"):
            log.append(attempt)
            try:
                x = product(x)
                log.append("not reached" if attempt == "first" else "done")
            except kind:
                log.append(x.sum().item())
        return x

    fast, log, tracer = framejit.jit(step, backend=signal_in_first_graph()), [], sys.gettrace()
    with raising_on_signal(kind):
        result = fast(torch.zeros(2, 2), log)
    assert (log, result.tolist()) == (["first", 4, "second", "done"], [[2, 2], [2, 2]])
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_graph_that_writes_ends_inside_the_block_that_catches_signals(fullgraph):
    def step(x, log):
        try:
            return x.add_(1).mul(2)
        except TimeoutError:
            log.append("late")

    fast, x, log = framejit.jit(step, backend=signal_in_first_graph(), fullgraph=fullgraph), X.clone(), []
    with raising_on_signal(TimeoutError):
        assert fast(x, log) is None
    assert (x[0].item(), log, fast(x, log)[0], framejit.stats(fast).graphs) == (1, ["late"], 4, 1)


def test_a_handler_never_sees_a_write_that_eager_would_not_have_done_yet():
    def step(x, log):
        try:
            y = x.add_(1).sin()
            x[0] = y[1]
        except TimeoutError:
            log.append(x[0].item())

    log = []
    with raising_on_signal(TimeoutError):
        framejit.jit(step, backend=signal_in_first_graph())(X.clone(), log)
    assert log == [1]


def test_a_block_that_catches_only_errors_splits_no_graph():
    def step(x):
        try:
            x.add_(1)
        except (KeyError, ValueError):
            return None
        return x * 2

    Differential(step, "native").check(X, new_graphs=1)


def test_a_signal_leaves_no_lock_held():
    def step(x, lock):
        with lock:
            x.add_(1)

    lock = threading.Lock()
    with raising_on_signal(TimeoutError), pytest.raises(TimeoutError):
        framejit.jit(step, backend=signal_in_first_graph())(X.clone(), lock)
    assert not lock.locked()


@pytest.mark.filterwarnings("ignore:framejit compiled nothing")
@pytest.mark.parametrize("phase", ["trace", "record", "lower", "guards"])
def test_a_signal_in_a_compile_waits_for_a_safe_point_and_reaches_the_handler(phase, monkeypatch, tmp_path):
    def step(x):
        try:
            return x.cos() * 3
        except TimeoutError:
            return None

    @contextlib.contextmanager
    def disturbed_phase(record, name, original=records.Record.phase):
        with original(record, name):
            if name == phase and not reached:
                send_signal()
                reached.append(name)
            yield

    monkeypatch.setenv("FRAMEJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(records.Record, "phase", disturbed_phase)
    fast, reached = framejit.jit(step), []
    with raising_on_signal(TimeoutError):
        assert fast(X) is None
    torch.testing.assert_close(fast(X), step(X))
    assert (reached, framejit.stats(fast).graphs) == ([phase], 1)


def test_a_backend_and_the_users_code_can_set_handlers_and_be_interrupted():
    def backend(module, inputs):
        with raising_on_signal(ValueError):
            send_signal()
        pytest.fail("the signal was held back")

    def step(x):
        with raising_on_signal(KeyError):
            send_signal()
        return x

    with pytest.raises(ValueError, match=r"^$"):
        framejit.jit(torch.sin, backend=backend)(X)
    with pytest.raises(KeyError):
        framejit.jit(lambda x: step(x + 1))(X)


def test_a_loop_that_never_ends_can_be_interrupted():
    def step(x, count):
        count.add_(1)
        return torch.while_loop(lambda x: x.sum() >= 0, lambda x: (x * 1,), (x,))

    fast, count = framejit.jit(step), torch.zeros(())
    fast(-X, count)
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1))
    with raising_on_signal(TimeoutError), pytest.raises(TimeoutError):
        timer.start()
        fast(X, count)
    timer.join()
    assert count in (1, 2)


def test_an_interrupted_loop_keeps_the_writes_and_draws_before_it():
    def step(x, total, trips):
        total.add_(torch.rand(()))
        try:
            for _ in range(trips):
                x = x.sin()
        except TimeoutError:
            return None
        return x

    fast, total = framejit.jit(step), torch.zeros(())
    for trips in (300, 400, 500):
        fast(X, total, trips)
    graphs, timer = framejit.stats(fast).graphs, threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1))
    torch.manual_seed(0)
    with raising_on_signal(TimeoutError):
        timer.start()
        assert fast(X, total.zero_(), 2_000_000_000) is None
    timer.join()
    after = torch.rand(())
    torch.manual_seed(0)
    assert (total, after, framejit.stats(fast).graphs) == (torch.rand(()), torch.rand(()), graphs)


# Faults


def _fail():
    raise RuntimeError("the backend is broken")


def _looks_up(x, index, log):
    log.append("once")
    try:
        return x[index] * 2
    except IndexError:
        return None


def test_a_backend_that_always_fails_is_reported(monkeypatch):
    monkeypatch.setenv("FRAMEJIT_STRICT", "1")
    with pytest.raises(framejit.InternalError, match="is broken"):
        framejit.jit(_looks_up, backend=disturbed("eager", _fail))(X, GOOD, [])
    monkeypatch.delenv("FRAMEJIT_STRICT")
    runs, log = [], []
    fast = framejit.jit(_looks_up, backend=disturbed("eager", lambda: (runs.append(1), _fail())))
    with pytest.warns(framejit.FramejitWarning, match="is broken"):
        assert [fast(X, GOOD, log).item() for _ in range(3)] == [2, 2, 2]
    assert (len(runs), log) == (1, ["once"] * 3)


def test_bad_data_is_no_fault():
    run = Differential(_looks_up, "native")
    for index in (BAD, GOOD, BAD):
        run.check(X, index, [])
    assert not framejit.report(run.jitted).internal_errors
    assert run.stats.cache_hits == 2


def test_a_fault_after_a_write_is_not_replayed(monkeypatch):
    monkeypatch.delenv("FRAMEJIT_STRICT", raising=False)
    x = X.clone()
    with pytest.warns(framejit.FramejitWarning), pytest.raises(RuntimeError, match="is broken"):
        framejit.jit(lambda x: x.add_(1), backend=disturbed("eager", _fail))(x)
    assert x[0] == 1


@pytest.mark.parametrize("backend", ["native", "aten", "eager"])
def test_short_memory_is_eagers_error_and_repeats_no_write(backend):
    def step(x, count, log):
        log.append("before")
        x.add_(1)
        try:
            return x.new_ones(count).cumsum(0).sort()[0][-1]
        except RuntimeError:
            log.append("too large")

    run = Differential(step, backend)
    for count in (4, 5, 1 << 50):
        run.check(X, count, [])


# Random numbers


@pytest.mark.parametrize("inference", [False, True])
def test_a_failed_call_draws_as_eager_does_and_rewinds_nothing_under_another_thread(inference):
    def step(x, index):
        noisy = F.dropout(x, 0.5) + torch.rand(4)
        try:
            return noisy[index] + torch.randn(1)
        except IndexError:
            return noisy + torch.randn(4)

    finished = threading.Event()
    bystander = threading.Thread(target=finished.wait)
    bystander.start()
    try:
        with torch.inference_mode(inference):
            run = Differential(step, "native")
            run.check(X, BAD, new_graphs=1)
            run.check(X, GOOD, new_graphs=0)

            def draw_then_fail():
                others.append(torch.rand(8))
                raise IndexError

            others = []
            fast = framejit.jit(lambda x: torch.rand(4)[x], backend=lambda *_: lambda x: draw_then_fail())
            assert isinstance(outcome(fast, BAD)[1], IndexError)
            assert not torch.isin(torch.rand(8), others[0]).any()
    finally:
        finished.set()
        bystander.join()


# Custom operators

_OPERATOR = """
@torch.library.custom_op(name, mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    state.calls += 1
    if state.calls == state.fails_at:
        raise ConnectionError("no answer")
    return x * (state.factor + state.calls)

scale.register_fake(torch.empty_like)
"""


def _counted_operator(owner):
    state = types.SimpleNamespace(calls=0, fails_at=0, factor=1.0)
    names = {"name": f"framejit_failures::{owner}", "state": state, "torch": torch}
    if owner == "library":
        return library(_OPERATOR, **names).scale, state
    exec(_OPERATOR, names)
    return names["scale"], state


@pytest.fixture(params=["user", "library", "fullgraph"])
def operator_and_jit(request):
    jit = functools.partial(framejit.jit, fullgraph=request.param == "fullgraph")
    return functools.partial(_counted_operator, request.param), jit


@pytest.mark.parametrize(("fails_at", "index"), [(1, GOOD), (2, GOOD), (3, GOOD), (0, BAD)])
def test_a_custom_operator_runs_once_and_sees_what_came_before(operator_and_jit, fails_at, index):
    def story(jit):
        def step(x, index):
            x.add_(1)
            state.factor = 5.0
            y = scale(scale(x + 1))
            try:
                y = y * 2
                y = scale(y)[index]
            except ConnectionError:
                state.factor = 7.0
            return y

        (scale, state), x = make(), X.clone()
        state.fails_at = fails_at
        return repr((outcome(jit(step), x, index), x, state))

    make, jit = operator_and_jit
    assert story(jit) == story(lambda function: function)
    assert framejit.stats().graphs > 0


def test_a_custom_operators_error_has_the_users_lines(operator_and_jit):
    def step(x):
        return scale(x + 1) * 2

    (scale, state), jit = operator_and_jit[0](), operator_and_jit[1]
    state.fails_at = 1
    frames = traceback.extract_tb(outcome(jit(step), X)[1].__traceback__)
    assert ("step", "return scale(x + 1) * 2") in [(frame.name, frame.line) for frame in frames]
    assert frames[-1].name == "scale"


def test_a_librarys_operators_share_one_graph():
    scale, _ = _counted_operator("library")
    fast = framejit.jit(lambda x: scale(scale(x + 1).sin()) * 2)
    fast(X)
    assert framejit.stats(fast).graphs == 1


def test_create_graph_does_not_run_a_custom_operator_again(operator_and_jit):
    (scale, state), jit = operator_and_jit[0](), operator_and_jit[1]
    x = torch.ones(2, requires_grad=True)
    loss = jit(lambda x: (scale(x.detach()) * x * x).sum())(x)
    assert (torch.autograd.grad(loss, x, create_graph=True)[0].tolist(), state.calls) == ([4, 4], 1)


@pytest.mark.parametrize("key", ["CPU", "CompositeImplicitAutograd"])
def test_an_operator_from_a_library_object_and_the_traced_code_see_each_others_effects(key):
    def step(x):
        calls.append("before")
        return torch.ops.framejit_library.count(x + 1) * len(calls)

    calls, registry = [], torch.library.Library("framejit_library", "FRAGMENT")
    registry.define("count(Tensor x) -> Tensor")
    registry.impl("count", lambda x: (calls.append("body"), x * len(calls))[1], key)
    try:
        assert [framejit.jit(step)(X)[0] for _ in range(2)] == [4, 16]
    finally:
        registry._destroy()


# `is_compiling()`

_SHORTCUTS = """
def raises(x):
    if torch.compiler.is_compiling():
        raise NotImplementedError
    return x + 1

def fails_on_data(x):
    index = x.long() + 9 if torch.compiler.is_compiling() else x.long()
    return x[index]

def fails_after_a_break(x):
    width = 3 if torch.compiler.is_compiling() else 4
    print(end="")
    return x + torch.ones(width)
"""


@pytest.mark.parametrize("name", ["raises", "fails_on_data", "fails_after_a_break"])
def test_a_path_for_compilers_fails_no_call_that_works_in_eager(name):
    run = Differential(getattr(library(_SHORTCUTS), name), "native")
    for _ in range(2):
        assert isinstance(run.check(X), torch.Tensor)
    run.check(X, new_graphs=0)
    assert run.stats.cache_hits > 0


@scenario
def test_a_consumers_exception_stays_out_of_a_generator(wrap):
    @wrap
    def fall_back(x):
        try:
            {}["key"]
        except KeyError:
            print(end="")
        return x * 2, type(sys.exception())

    def stream():
        while True:
            yield fall_back(X)[1], sys.exception()

    batches = stream()
    try:
        raise OSError
    except OSError:
        first = next(batches)[0]
    return first, next(batches)


def test_a_saved_tensor_hooks_error_is_the_users():
    def pack(tensor):
        calls.append(1)
        raise OSError("the disk is full")

    calls = []
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), pytest.raises(OSError, match="full"):
        framejit.jit(nn.Linear(4, 4))(X)
    assert calls == [1]
