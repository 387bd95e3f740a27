"""After a break, tracing goes on: in loops, handlers and nested calls, with effects once and in order."""

import logging
import sys
import traceback
import warnings

import pytest
import torch

import framejit
from framejit import graph_break
from framejit.tracer import interpreter
from tests.helpers import python_programs
from tests.helpers.differential import Differential

X = torch.arange(4.0)


def in_try(x):
    try:
        x = x + 1
        graph_break()
        return x * 2
    finally:
        pass


def in_except(x):
    try:
        raise KeyError("k")
    except KeyError as error:
        x = x + 1
        graph_break()
        return x * 2, sys.exception() is error


def in_finally(x):
    try:
        return [x]
    finally:
        x.add_(1)
        graph_break()
        x.mul_(2)


def in_with(x):
    with torch.no_grad(), torch.autocast("cpu"):
        x = x[None] @ x[:, None]
        graph_break()
        return x @ x, torch.is_grad_enabled()


def in_inference_mode(x):
    with torch.inference_mode():
        x = x + 1
        graph_break()
        return x * 2


def in_nested_calls(x):
    def inner(y):
        y = y + 1
        graph_break()
        return y * x

    return [x, (lambda: inner(x.sin()))() - 1]


@pytest.mark.parametrize("function", [in_try, in_except, in_finally, in_with, in_inference_mode, in_nested_calls])
def test_both_sides_of_a_break_are_compiled(function):
    run = Differential(function)
    run.check(X, new_graphs=2)
    run.check(X, new_graphs=0)
    assert run.break_kinds == ["explicit"]
    assert sys.exception() is None


def test_a_break_under_a_protocol_compiles_the_callee_on_its_own():
    class Layer:
        def __init__(self, x):
            self.before = x + 1
            graph_break()
            self.after = x * 2

    Differential(lambda x: Layer(x.sin()).after - 1).check(X, new_graphs=4)


def for_loop(x, trips):
    log = []
    for step in range(trips):
        x = x + step
        if x.sum() > -1:
            log.append(f"step {step}")
        x = x * 0.5
    return x, log


def while_loop(x, trips):
    while trips:
        x, trips = x + 1, trips - 1
        graph_break()
    return x


def layer_loop(x, trips):
    weights = [torch.full((4,), 2.0)] * 50
    for position, _ in enumerate(range(trips)):
        x = x + weights[position]
        graph_break()
    return x


@pytest.mark.parametrize("function", [for_loop, while_loop, layer_loop])
def test_a_loop_with_a_break_compiles_the_same_for_any_trip_count(function):
    run = Differential(function)
    run.check(X, 4)
    assert 0 < run.stats.graphs <= 4
    run.check(X, 40, new_graphs=0)


def test_a_long_loop_is_compiled_once_not_unrolled():
    def simulate(x):
        for _ in range(3000):
            x = x * 0.99 + 0.01
        return x

    run = Differential(simulate)
    run.check(X, new_graphs=1)
    assert framejit.report(run.jitted).graphs[0].code.count(" = ") < 10
    assert run.stats.breaks == 0


def test_endless_recursion_raises_as_in_eager():
    def forever(x):
        return forever(x + 1)

    with pytest.raises(RecursionError):
        framejit.jit(forever, backend="eager")(X)


def test_printing_and_logging_happen_once_and_in_order(capsys, caplog):
    logger = logging.getLogger("resuming")

    @framejit.jit(backend="eager")
    def chatty(x):
        print("first", x[1].item())
        logger.debug("off")
        logger.warning("size %d", x.shape[0])
        print("second", (x * 2)[1])
        return x + 1

    for _ in range(2):
        chatty(X)
    assert capsys.readouterr().out == "first 1.0\nsecond tensor(2.)\n" * 2
    assert [(r.getMessage(), r.funcName) for r in caplog.records if r.name == logger.name] == [("size 4", "chatty")] * 2
    assert framejit.stats(chatty).breaks == 3


def test_the_breaking_instruction_sees_the_users_frames():
    @framejit.disable
    def look():
        warnings.warn("here", stacklevel=3)
        return sorted(sys._getframe(2).f_locals), sys._getframe(3).f_code.co_name

    def inner(x, unused=1):
        cell = x + 1
        return look(), (lambda: cell)(), locals()["unused"]

    def outer(x):
        return inner(x)

    with pytest.warns(UserWarning, match="here") as caught:
        assert framejit.jit(outer, backend="eager")(X)[0] == (["cell", "look", "unused", "x"], "outer")
    assert caught[0].filename == __file__


def test_a_traceback_has_the_users_lines():
    def inner(x):
        return x + 1 + torch.ones(3)

    def outer(x):
        return inner(x * 2)

    with pytest.raises(RuntimeError, match="must match") as caught:
        framejit.jit(outer, backend="eager")(X)
    lines = [entry.line for entry in traceback.extract_tb(caught.tb)]
    assert lines[-2:] == ["return inner(x * 2)", "return x + 1 + torch.ones(3)"]


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_an_operator_that_fails_on_its_data_is_replayed(backend):
    def lookup(counter, index, log):
        log.append(torch.rand(2))
        counter.add_(1)
        try:
            found = X[index]
            counter.add_(10)
        except IndexError as error:
            found = str(error)
        return found

    run = Differential(lookup, backend=backend)
    for index in (1, 9, 2):
        run.check(torch.zeros(2), torch.tensor([index]), [])
    assert run.stats.graphs > 0
    assert run.stats.breaks == 0


def test_a_replay_closes_an_abandoned_generator_before_the_handler_runs():
    def steps(log):
        try:
            yield torch.tensor([9])
        finally:
            log.append("closed")

    def consume(x, log):
        try:
            for index in steps(log):
                graph_break()
                x = x[index]
        except IndexError:
            log.append("handled")

    Differential(consume).check(X, [], new_graphs=1)


def test_fullgraph_refuses_a_break_before_anything_has_run():
    log = []

    @framejit.jit(backend="eager", fullgraph=True)
    def branch(x):
        log.append("ran")
        return x if x.sum() > 0 else -x

    with pytest.raises(framejit.GraphBreakError, match="tensor-branch"):
        branch(X)
    assert not log


@pytest.mark.parametrize("function", [lambda x: x + torch.ones(3), lambda x: [x + 1][1]])
def test_fullgraph_gives_eagers_own_error(function):
    assert isinstance(Differential(function, fullgraph=True).check(X, new_graphs=0), RuntimeError | IndexError)


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_programs(first):
    assert sum(python_programs.check(seed) for seed in range(first, first + 20)) > 0


@pytest.mark.filterwarnings("ignore::framejit.FramejitWarning")
def test_the_size_of_a_container_in_memory_is_cpythons():
    def function(x):
        table = dict.fromkeys(range(100))
        for key in range(99):
            del table[key]
        return x + sys.getsizeof(table)

    Differential(function).check(torch.zeros(1), new_graphs=0)


@pytest.mark.filterwarnings("ignore::framejit.FramejitWarning")
def test_data_too_deep_to_trace_is_reported():
    def function(x):
        nest = ()
        for _ in range(100):
            nest = ((((((nest,),),),),),)
        return x + len(repr(nest))

    fast = framejit.jit(function, backend="eager")
    assert fast(torch.zeros(1)).item() == 1802
    assert [cause.kind for cause in framejit.report(fast).breaks] == ["limit"]


@pytest.mark.parametrize(
    "rows",
    [iter, lambda x: (x[i] for i in range(1, len(x))), lambda x: map(sum, zip(x[1:], x[:-1], strict=True)), list],
)
def test_a_loop_whose_length_keeps_changing_is_compiled_once(rows):
    def smooth(x):
        total = x[0]
        for row in rows(x):
            total = total * 0.5 + row
        return total

    run = Differential(smooth)
    with warnings.catch_warnings(action="ignore"):
        for n in range(3, 24):
            run.check(torch.randn(n, 2), new_graphs=0 if n > 12 else None)
    assert run.stats.graphs > 0 and "recompile-limit" not in run.break_kinds


def test_a_large_loop_is_unrolled_only_if_each_trip_has_weights_of_its_own(monkeypatch):
    def apply(x, weights):
        for weight in weights:
            x = (x * weight).sin()
        return x

    monkeypatch.setattr(interpreter, "LONG_LOOP_OPERATORS", 20)
    for weights, operators in [([X + n for n in range(30)], 60), ([X + 1] * 30, 2)]:
        framejit.reset()
        run = Differential(apply)
        run.check(X, weights, new_graphs=1)
        assert framejit.report(run.jitted).graphs[0].code.count(" = ") == operators


def test_models_of_different_depths_each_get_one_graph():
    run = Differential(lambda model, x: model(x).sum())
    models = [torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(depth))) for depth in range(2, 7)]
    for model in models:
        run.jitted(model, torch.ones(2))
    assert (run.stats.graphs, run.stats.recompiles) == (5, 4)
