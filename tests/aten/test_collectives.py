import traceback

import pytest
import torch

import framejit
from framejit.aten.record.graphs import Consumer
from framejit.backends.functional import compile_functional
from framejit.support.backend_contract import CannotUndo
from tests.helpers.captured import capture

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no torch.distributed")


def start(x):
    return torch.ops._c10d_functional.all_reduce(x, "sum", "group")


def all_reduce(x):
    return torch.ops._c10d_functional.wait_tensor(start(x))


def order_of(function):
    """The calls of the functional graph, but for views and copies. Nothing runs, so it needs no process group."""
    graphs, inputs = [], [torch.ones(4, 4)]
    compile_functional(capture(function, inputs), inputs, Consumer(graphs.append))
    names = [node.target.__name__.partition(".")[0] for node in graphs[0].nodes if node.op == "call_function"]
    return [name for name in names if name not in ("slice", "view", "clone")]


def test_collectives_start_early_and_are_waited_for_late():
    def step(x):
        unrelated = x @ x
        return all_reduce(x.sin()).exp(), unrelated.cos()

    assert order_of(step) == ["sin", "all_reduce", "mm", "cos", "wait", "exp"]


def test_small_all_reduces_go_as_one():
    order = order_of(lambda x: all_reduce(x.sin()) + all_reduce(x.cos()))
    assert order == ["sin", "cos", "start_bucket", "wait", "add"]


def test_no_bucket_waits_for_a_matrix_product():
    order = order_of(lambda x: all_reduce(x.sin()) + all_reduce(x @ x))
    assert order == ["sin", "all_reduce", "mm", "all_reduce", "wait", "wait", "add"]


def test_a_result_that_is_not_waited_for_is_left_to_eager():
    with pytest.raises(CannotUndo, match="under way"):
        order_of(start)


def test_no_collective_starts_before_an_earlier_operator_that_can_fail():
    def step(x):
        factor = torch.cholesky_inverse(x)
        return all_reduce(x) + factor

    assert order_of(step)[:2] == ["cholesky_inverse", "all_reduce"]


def test_a_collective_that_fails_is_raised_once_in_the_users_handler():
    def step(x, log):
        log.append("before")
        try:
            return all_reduce(x + 1)
        except RuntimeError as error:
            log.append([frame.name for frame in traceback.extract_tb(error.__traceback__)][:3])

    def backend(module, inputs):
        return lambda *inputs: (log.append("graph"), module.forward(*inputs))[1]

    log = []
    framejit.jit(step, backend=backend)(torch.ones(2), log)  # there is no such group
    assert log[-3:] == ["before", "graph", ["step", "all_reduce", "start"]]
