"""What only the way that is not taken uses gets no gradient at all, as in eager."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F

import framejit
from tests.helpers.differential import assert_same


def observe(function, *args):
    """The results, the gradients, and which hooks were called."""
    torch.manual_seed(0)
    args, called = copy.deepcopy(args), []
    leaves = [x for x in args if x.requires_grad]
    for at, leaf in enumerate(leaves):
        leaf.register_hook(lambda _, at=at: called.append(at))
    result = function(*args)
    if result.requires_grad:
        result.sin().sum().backward()
    return result, [x.grad for x in leaves], sorted(called)


def compare(function, calls, backend="aten"):
    jitted = framejit.jit(function, backend=backend)
    for args in calls:
        assert_same(observe(jitted, *args), observe(function, *args))
    return framejit.stats(jitted)


def mixture(x, chosen, gate, *experts):
    shares, out = (x @ gate).softmax(-1), torch.zeros_like(x)
    for number, expert in enumerate(experts):
        (tokens,) = torch.where(chosen == number)
        if tokens.numel() == 0:
            continue
        out.index_add_(0, tokens, F.dropout((x[tokens] @ expert).tanh(), 0.3) * shares[tokens, number, None])
    return out


def test_experts_without_tokens():
    x, weights = torch.randn(4, 3).double(), [torch.randn(3, 3).double().requires_grad_() for _ in range(3)]
    choices = [0, 1, 1, 0], [1, 1, 1, 1], [0, 0, 9, 9], [9, 9, 9, 9]
    stats = compare(mixture, [(x, torch.tensor(chosen), *weights) for chosen in choices], "native")
    assert (stats.graphs, stats.breaks) == (1, 0)


def one_sided(x, w, first, second):
    return x * w if first > 0 else x * 2


def infinite_derivatives(x, w, first, second):
    roots = x.sqrt(), w.sqrt()
    return x + (roots[0] * 2 if first > 0 else roots[1] * 3)


def in_a_row(x, w, first, second):
    root = x.sqrt()
    y = (root * w if first > 0 else w * 2).sqrt()
    return y * 2 if second > 0 else x * 3


def gains_a_history(x, w, first, second):
    y = x.detach() * 1
    if first > 0:
        y += w
    return y * 2


def may_make_no_trip(x, w, first, second):
    y = x * (first > 0)
    while y.abs().sum() > 0.1:
        y = (y * w).sin() / 2
    return y * 2


def asks_for_the_history(x, w, first, second):
    y = x.detach() * w if first > 0 else x.detach() * 2
    return y * (2 if y.requires_grad else 3)


def every_way():
    x, w = torch.tensor([0.0, 1.0, 2.0], requires_grad=True), torch.tensor([2.0, 0.0, 1.0], requires_grad=True)
    return [(x, w, torch.tensor(first), torch.tensor(second)) for first in (1, -1) for second in (1, -1)]


@pytest.mark.parametrize("function", [one_sided, infinite_derivatives, in_a_row, gains_a_history])
def test_one_graph_serves_every_way(function):
    stats = compare(function, every_way())
    assert (stats.graphs, stats.breaks) == (1, 0)


def test_a_loop_that_may_make_no_trip():
    stats = compare(may_make_no_trip, every_way())
    # From 3.14 on, a `while` loop's test is at the start of its body, which makes that a nested branch.
    assert stats.graphs and (stats.breaks == 0 or sys.version_info >= (3, 14))


def test_a_branch_whose_history_is_asked_for_is_a_break():
    assert compare(asks_for_the_history, every_way()).breaks


def test_second_derivatives():
    def derivatives(function, x, w, *conditions):
        first = torch.autograd.grad(
            function(x, w, *conditions).sin().sum(), (x, w), None, True, True, allow_unused=True
        )
        return first, torch.autograd.grad(first[0].sum(), (x, w), allow_unused=True)

    jitted = framejit.jit(one_sided, backend="aten", fullgraph=True)
    for args in every_way():
        assert_same(derivatives(jitted, *args), derivatives(one_sided, *args))


def test_in_a_long_loop_such_a_branch_is_a_break_and_is_not_unrolled():
    def function(xs, w):
        h = xs[0] * w
        for x in xs:
            if x.sum() > 0:
                h = (h * w + x).tanh()
        return h

    jitted, args = framejit.jit(function, backend="aten"), (torch.randn(70, 3), torch.randn(3, requires_grad=True))
    assert_same(observe(jitted, *args), observe(function, *args))
    assert framejit.stats(jitted).breaks and not any(graph.regions for graph in framejit.report(jitted).graphs)
