"""A call costs no more for a large tensor or container than it does in eager, if it touches only a little of it."""

from collections import deque

import pytest
import torch

import framejit
from tests.helpers.differential import Differential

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
