import itertools
import operator
import random
import sys
import weakref

import pytest

from framejit.compiler import index
from framejit.compiler.index import at_most, dot, exact_quotient, stride, substitute, symbol, var
from framejit.compiler.layout import dense_strides, positions, unravel

BATCH, LENGTH = symbol("batch", 2, 4), symbol("length", 2, 9)


def random_expression(rng, leaves, depth):
    """An expression, and a function that computes it without simplifying anything."""
    if depth == 0:
        leaf = rng.choice([*leaves, rng.randint(-4, 12)])
        return leaf, lambda values: values.get(leaf, leaf)
    left, compute_left = random_expression(rng, leaves, depth - 1)
    combine, plain = rng.choice(
        [(op, op) for op in (operator.add, operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)]
        + [(index.minimum, min), (index.maximum, max)]
    )
    if combine in (operator.mul, operator.floordiv, operator.mod):
        scale, power = rng.choice((1, 2, 3, 4, 6, 12)), rng.choice((0, 0, 1))
        right = scale * (LENGTH if power else 1)
        return combine(left, right), lambda values: plain(compute_left(values), scale * values[LENGTH] ** power)
    right, compute_right = random_expression(rng, leaves, rng.randrange(depth))
    return combine(left, right), lambda values: plain(compute_left(values), compute_right(values))


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_every_value_and_bounds_hold(seed):
    rng = random.Random(seed)
    row, column = var("row", LENGTH), var("column", 6)
    for _ in range(60):
        expression, compute = random_expression(rng, [row, column, LENGTH], 5)
        for length in (2, 5):
            low, high = (substitute(bound, {LENGTH: length}) if bound else bound for bound in index.bounds(expression))
            for at in itertools.product(range(length), range(6)):
                values = {row: at[0], column: at[1], LENGTH: length}
                assert eval(str(expression), {str(k): v for k, v in values.items()}) == compute(values)
                assert (low is None or low <= compute(values)) and (high is None or compute(values) <= high)


def test_equal_expressions_are_one_object():
    x, y = var("x", 4), var("y", 5)
    assert (x + y) * (x - y) is x * x - y * y
    assert x + 3 - x == 3


@pytest.mark.parametrize("sizes", [(4, 9, 6, 8), (BATCH, LENGTH, 6, 8), (BATCH, 6, LENGTH + 1, LENGTH + 1)])
def test_a_reshape_and_its_inverse_leave_no_division(sizes):
    strides, own = dense_strides(sizes), positions(sizes)
    assert unravel(dot(own, strides), sizes, strides) == own
    flat = var("flat", index.product(sizes))
    assert dot(unravel(flat, sizes, strides), strides) is flat


def test_only_certain_facts_are_proved():
    assert at_most(var("i", LENGTH) + 1, LENGTH * BATCH)
    assert not at_most(LENGTH, BATCH * 4)
    assert not at_most(0, symbol("anything", None, 5))
    assert exact_quotient(6 * BATCH * LENGTH + 6 * BATCH, LENGTH + 1) is 6 * BATCH
    assert exact_quotient(6 * BATCH, 4) is None


def test_stride_is_known_only_where_it_is_constant():
    x, y = var("x", 8), var("y", 8)
    assert (stride(x * LENGTH + y // 2, x), stride(x * LENGTH + y // 2, y), stride(x * y, x)) == (LENGTH, None, None)


def test_freeing_runs_no_python_code_in_which_a_signal_could_be_lost():
    class Part:
        def __init__(self, number):
            self.number = number

    calls, part = [], index.intern(Part, 1)
    assert index.intern(Part, 1) is part
    reference = weakref.ref(part)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    del part
    sys.setprofile(None)
    assert reference() is None
    assert not calls
    assert index.intern(Part, 2).number == 2
    assert (Part, 1) not in index._interned
