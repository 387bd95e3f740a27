"""A call costs no more for a large tensor or container than it does in eager, if it touches only a little of it."""

import operator
from collections import deque

import pytest
import torch

import framejit
from tests.helpers.differential import Differential, assert_same

pytestmark = pytest.mark.usefixtures("fresh_state")


def traced(jitted):
    return "".join(graph.code for graph in framejit.report(jitted).graphs)


def test_only_a_short_tensor_is_listed_in_the_graph():
    for size, is_inside in ((4, True), (500, False)):
        framejit.reset()
        run = Differential(lambda x: (x * 2).tolist())
        run.check(torch.arange(size))
        assert ("tolist" in traced(run.jitted), run.stats.breaks) == (is_inside, 0)


def test_lists_of_changing_length_take_two_graphs():
    run = Differential(lambda x: (x * 2).tolist())
    for size in range(2, 9):
        run.check(torch.arange(size))
    assert run.stats.graphs == 2


@pytest.mark.parametrize("view", [lambda x: x[:, :300], lambda x: x])
def test_a_small_write_that_would_copy_its_input_is_left_to_eager(view):
    def mark(x):
        x.view(torch.int32 if x.is_contiguous() else x.dtype)[3] = 7
        return x[0] * 2

    for callee in (mark, jitted := framejit.jit(mark)):
        callee(view(x := torch.zeros(512, 512)))
        assert x.count_nonzero() == view(x).shape[1]
    assert "setitem" not in traced(jitted) and "* 2" in traced(jitted)


@pytest.mark.parametrize("make", [list, deque, lambda items: deque(items, len(items))])
def test_the_ends_of_a_long_queue_are_read_alone(make):
    def remember(queue, x):
        queue.append(x * 2)
        return queue[-1] + queue[0] + queue[-2]

    jitted, queues = framejit.jit(remember), [make([*torch.arange(2000.0)]) for _ in range(2)]
    for step in range(5):
        assert jitted(queues[0], torch.tensor(step + 0.5)) == remember(queues[1], torch.tensor(step + 0.5))
    graphs = framejit.report(jitted).graphs
    assert len(graphs) == 2
    assert not any("tuple(" in guard for graph in graphs for guard in graph.guards)


MILESTONES, HISTORY, LOSSES, SEEN = {3, 9}, {}, [0.0] * 40, set()
COUNTED = {
    "an outside set": (lambda x, step: x * 2 if step in MILESTONES else x + 1, 0),
    "a literal set": (lambda x, step: x * 2 if step in {3, 9} else x + 1, 0),
    "a range": (lambda x, step: x * 2 if step in range(3, 12, 2) else x + 1, 0),
    "divmod": (lambda x, step: x * divmod(step - 9, 4)[0] + divmod(step - 9, 4)[1], 0),
    "a name": (lambda x, step: (operator.setitem(HISTORY, f"step {step} {len(x)}", 1), x + 1), 1),
    "an item": (lambda x, step: (operator.setitem(LOSSES, step, 0.0), x + 1), 1),
    "a slice": (lambda x, step: x + len(LOSSES[step:]), 1),
    "a member": (lambda x, step: (SEEN.add(step), x + 1), 1),
}


@pytest.mark.filterwarnings("ignore:framejit stops recompiling")
@pytest.mark.parametrize("use", COUNTED)
def test_a_step_counter_does_not_use_up_the_versions(use):
    function, breaks = COUNTED[use]
    jitted = framejit.jit(function, backend="eager")
    for step in range(24):
        assert_same(jitted(torch.ones(2), step), function(torch.ones(2), step))
    assert framejit.stats(jitted).graphs <= 7
    assert [cause.kind for cause in framejit.report(jitted).breaks] == ["keeps-changing"] * breaks


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.linspace(-1, 0.7, len(x)),
        lambda x: x + torch.linspace(3, 0, steps=len(x), dtype=torch.float64),
        lambda x: x * (len(x) - 1).bit_length(),
    ],
)
def test_two_graphs_serve_every_length(function):
    run = Differential(function, backend="native")
    for length in range(3, 12):
        run.check(torch.ones(length))
    assert (run.stats.graphs, run.stats.breaks) == (2, 0)
