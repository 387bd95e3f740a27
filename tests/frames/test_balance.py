"""A callable is left to CPython while its breaks cost more than its graphs gain."""

import pytest
import torch

import framejit
from framejit.frames.balance import MOST_LOST
from framejit.frames.detours import LOOK_AGAIN_EVERY


@pytest.fixture(autouse=True)
def usual_limit(monkeypatch):
    monkeypatch.setattr("framejit.frames.balance.MOST_LOST", MOST_LOST)


def choppy(x):
    for _ in range(40):
        x = x + 1
        framejit.graph_break()
    return x, torch.compiler.is_compiling()


def traced_calls(jitted, x, count):
    results = [jitted(x) for _ in range(count)]
    assert all(torch.equal(result, x + 40) for result, _ in results)
    return [is_traced for _, is_traced in results]


def test_small_graphs_between_breaks_are_given_up_and_tried_again():
    traced = traced_calls(framejit.jit(choppy), torch.ones(2), LOOK_AGAIN_EVERY + 100)
    first_eager = traced.index(False)
    assert 2 < first_eager < 50 and sum(traced[first_eager:]) == 1


def test_large_arguments_stay_compiled():
    jitted = framejit.jit(choppy, dynamic=False)
    assert not traced_calls(jitted, torch.ones(2), 50)[-1]
    assert all(traced_calls(jitted, torch.ones(1 << 19), 8))


def test_other_backends_get_every_call():
    assert all(traced_calls(framejit.jit(choppy, backend="eager"), torch.ones(2), 50))


def test_a_function_that_only_makes_a_view_is_given_up():
    jitted, x = framejit.jit(lambda x: x[1:]), torch.ones(3)
    assert all(jitted(x)._base is x for _ in range(4000))
    assert framejit.stats(jitted).cache_hits < 1000


def test_explain_says_so():
    assert "breaks cost more" in str(framejit.explain(choppy, torch.ones(2)))
    assert not framejit.explain(choppy, torch.ones(1 << 19)).loses_to_breaks


def test_a_tiny_training_step_repays_its_break():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    assert not framejit.explain(step, torch.ones(3, 4)).loses_to_breaks
