import contextlib
import sys
import types

import pytest
import torch

import framejit
from framejit.frames import resume
from framejit.guards.sources import MISSING
from framejit.tracer import decoder
from tests.helpers.differential import Differential

needs_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="syntax of Python 3.15")
X = torch.arange(3.0)


def module_of(source):
    module = types.ModuleType("written_here")
    exec(compile(source, __file__, "exec"), vars(module))
    return module


def test_a_generator_expression_takes_its_iterator_at_once():
    def step(x, table):
        keys = (key for key in table)
        table["new"] = 1
        try:
            return x + 1, list(keys)
        except RuntimeError as error:
            return x + 2, str(error)

    Differential(step).check(X, {"old": 0})


def test_breaks_inside_loops_over_lists_and_generators():
    def step(x, rows):
        for row in rows:
            for value in list(2 * item for item in row):  # noqa: C400
                try:
                    framejit.graph_break()
                    x = x + 6 // value
                except ZeroDivisionError:
                    break
            else:
                x = x * 2
        return x

    Differential(step).check(X, [(1, 2), [3, 0, 5], range(1, 3)])


def test_cpython_can_take_over_a_frame_with_every_kind_of_loop():
    def step(rows):
        found = [any(item > 1 for item in row) for row in rows], all(item for item in rows[0])
        for row in rows:
            with contextlib.suppress(ValueError):
                if any(item == 3 for item in row):
                    raise ValueError
                found += (tuple(item for item in row),)
            if len(row) == 3:
                break
        return found

    rows, listing = [(0, 2), [3], range(3), ()], decoder.decode(step.__code__)
    rest = types.FunctionType(resume.remainder_code(listing, 0, ()), globals())
    values = [rows, *[MISSING] * (len(listing.local_names) - 1)]
    assert rest(*values, list(values)) == step(rows)


@needs_3_15
@pytest.mark.parametrize("fullgraph", [False, True])
def test_lazy_imports_are_carried_out_and_then_traced_whole(fullgraph):
    library = module_of("lazy from operator import neg")
    user = module_of("lazy import math\ndef step(x): return library.neg(x.sin()) * math.pi")
    user.library = library
    jitted = framejit.jit(user.step, backend="eager", fullgraph=fullgraph)
    for _ in range(3):
        assert torch.equal(jitted(X), -X.sin() * torch.pi)
    assert sum(framejit.report(jitted).graphs[-1].operators.values()) == 3


@needs_3_15
def test_unpacking_in_comprehensions():
    step = module_of("def step(x, rows): return x * sum([*row for row in rows]), {**{r[0]: 1} for r in rows}").step
    Differential(step, fullgraph=True).check(X, [(1, 2), [3]], new_graphs=1)
