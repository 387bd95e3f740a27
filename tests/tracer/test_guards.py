"""What a trace read is guarded, and what it only passed along is not."""

import gc
import math
import random
import weakref
from collections import deque
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.differential import Differential

X = torch.arange(4.0)


def test_appending_does_not_depend_on_the_length():
    run = Differential(lambda x, log: log.append(x + 1))
    run.check(X, [], new_graphs=1)
    run.check(X, [1, 2], new_graphs=0)


def test_reading_the_length_does():
    run = Differential(lambda x, history: x * len(history))
    run.check(X, [1], new_graphs=1)
    run.check(X, [1, 2], new_graphs=1, recompiles_on="len(history)")
    run.check(X, [1, 2, 3], new_graphs=0)


def test_arithmetic_and_text_on_numbers_are_replayed_without_recompiling():
    def count(x, state):
        state["calls"] += 1
        state["label"] = f"call {state['calls']:03d} at {state['rate'] * 2:.1f}"
        return x + 1 if state["calls"] < 100 else x - 1

    run = Differential(count)
    for calls in range(5):
        run.check(X, {"calls": calls, "rate": calls / 3}, new_graphs=calls == 0)
    run.check(X, {"calls": 500, "rate": 0.0}, new_graphs=1)


def test_unused_arithmetic_still_raises():
    def divide(x, divisor):
        _ = 1 / divisor
        return x + 1

    run = Differential(divide)
    run.check(X, 2)
    assert isinstance(run.check(X, 0), ZeroDivisionError)


def test_arguments_that_become_one_object():
    def write_then_read(x, first, second):
        first["k"] = 2
        return x * second["k"]

    run, shared = Differential(write_then_read), {"k": 5}
    run.check(X, {"k": 5}, {"k": 5}, new_graphs=1)
    run.check(X, shared, shared, new_graphs=1)


def test_code_defaults_and_builtins_are_guarded(monkeypatch):
    def scale(x, by=2):
        return x * by

    run = Differential(lambda x: scale(x) + abs(-1))
    run.check(X, new_graphs=1)
    scale.__defaults__ = (3,)
    run.check(X, new_graphs=1)
    scale.__code__ = (lambda x, by: x - by).__code__
    run.check(X, new_graphs=1)
    monkeypatch.setitem(globals(), "abs", lambda value: 10)
    run.check(X, new_graphs=1)


def test_an_instance_attribute_comes_to_hide_a_method():
    class Scaler:
        def scale(self, x):
            return x * 2

    scaler = Scaler()
    run = Differential(lambda x: scaler.scale(x))
    run.check(X, new_graphs=1)
    scaler.scale = torch.neg
    run.check(X, new_graphs=1)


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1), (False, 4)])
def test_sizes_and_numbers_become_symbolic_when_they_change(dynamic, graphs):
    run = Differential(lambda x, n, rate: (x[1:] * rate + n, x.shape[0] // 2, f"{x.shape[0]}"), dynamic=dynamic)
    for size in range(4, 8):
        run.check(torch.ones(size), size + 10, size / 7)
    assert run.stats.graphs == graphs


def test_comparing_multiplying_and_printing_shapes_fixes_no_size():
    def inspect(x, y):
        facts = x.shape == y.shape, math.prod(x.shape), sum(x.shape), f"{x.shape}", "%d by %d" % x.shape  # noqa: UP031
        return x + y if facts[0] else x, facts

    run = Differential(inspect)
    for rows in range(3, 8):
        run.check(torch.ones(rows, 2), torch.ones(rows, 2))
    assert run.stats.graphs == 2


def test_a_number_that_eager_refuses_is_refused_by_a_warm_function():
    run = Differential(lambda x, count, power: (count.add_(1), x.long() ** power), "native")
    assert isinstance([run.check(X, torch.zeros(1), power) for power in (3, 5, -2)][-1], RuntimeError)
    assert run.stats.graphs == 2


def test_a_recompile_is_explained_in_the_users_names():
    run = Differential(torch.nn.Linear(2, 2).requires_grad_(False))
    run.check(torch.ones(3, 5, 2))
    run.check(torch.ones(3, 9, 2), recompiles_on="changed from 5 to 9")


def test_mark_dynamic_spares_the_first_recompile():
    fast = framejit.jit(lambda x: x.sum(0) * x.shape[0], backend="eager")
    for rows in (3, 5):
        x = torch.ones(rows, 2)
        framejit.mark_dynamic(x, 0)
        assert fast(x).tolist() == [rows * rows] * 2
    assert framejit.stats(fast).graphs == 1


def test_past_the_limit_it_warns_once_and_keeps_what_it_has():
    run = Differential(lambda x, mode: x + 1 if mode.startswith("a") else x)
    with pytest.warns(framejit.FramejitWarning, match="mode changed") as caught:
        for number in range(30):
            run.check(X, f"a{number}")
    assert len(caught) == 1
    hits = run.stats.cache_hits
    run.check(X, "a0", new_graphs=0)
    assert run.stats.cache_hits == hits + 1


def test_compiling_keeps_no_input_alive():
    fast, x = framejit.jit(lambda x: x + 1, backend="eager"), torch.ones(3)
    reference = weakref.ref(x)
    gc.disable()
    try:
        fast(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::framejit.FramejitWarning")
def test_nothing_is_compiled_while_an_essential_builtin_is_replaced():
    def function(x, items):
        return x + len(items)

    fast, x = framejit.jit(function, backend="eager"), torch.zeros(1)
    with mock.patch("builtins.len", lambda _: 7):
        patched = fast(x, [0])
    assert (patched.item(), framejit.stats(fast).graphs) == (7, 0)
    assert [cause.kind for cause in framejit.report(fast).breaks] == ["replaced-builtin"]
    assert (fast(x, [0]).item(), framejit.stats(fast).graphs) == (1, 1)


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda items: torch.stack(items).sin(), lambda n: [X] * n),
        (lambda x: torch.kron(x * 2, X).sin(), lambda n: torch.ones(n)),
        (lambda a: F.cross_entropy(X[None] * 2, torch.tensor([1]), label_smoothing=a).sin(), lambda n: 1 / n),
    ],
)
def test_what_keeps_changing_and_cannot_be_symbolic_becomes_one_break(function, argument):
    run = Differential(function)
    with pytest.warns(framejit.FramejitWarning, match="one line runs uncompiled") as caught:
        for n in range(2, 12):
            run.check(argument(n))
    for n in range(12, 20):
        run.check(argument(n), new_graphs=0)
    assert run.break_kinds == ["keeps-changing"] and len(caught) == 1


def test_growing_buffers_cause_no_recompiles():
    def step(x, recent, buffer):
        recent.append(x * 2)
        random.seed(0)
        return random.choice(buffer) + len(recent)

    run = Differential(step)
    for n in range(1, 12):
        run.check(X, deque([X] * n, maxlen=8), [X * k for k in range(n)], new_graphs=0 if n > 3 else None)
