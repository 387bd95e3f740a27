"""The records name real operators, default to the safe answer, and cover what models and optimisers run."""

import pytest
import torch

from framejit import operators
from framejit.operators.facts import Cost, Facts
from framejit.operators.table import RECORDS

aten = torch.ops.aten

FLOATS, INTS = torch.ones(3), torch.ones(3, dtype=torch.int64)
NOT_IN_EVERY_TORCH = {"_foreach_clone", "_foreach_powsum", "linalg__powsum"}


def test_every_record_names_an_operator():
    unknown = {name for name in RECORDS if not hasattr(aten, name) and not hasattr(aten, f"{name}_")}
    assert unknown <= NOT_IN_EVERY_TORCH


def test_an_operator_with_no_record_gets_the_safe_answers():
    assert "mvlgamma" not in RECORDS  # it is tagged as pointwise, but checks its data
    call = aten.mvlgamma.default, (FLOATS, 2), {}
    assert operators.traits(call[0]).facts == Facts()
    assert operators.is_fallible(*call) and not operators.is_capturable(*call)


def test_a_custom_operator_gets_no_record_from_its_name():
    @torch.library.custom_op("records::add", mutates_args=())
    def add(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    call = torch.ops.records.add.default, (FLOATS,), {}
    assert operators.is_fallible(*call) and operators.is_random(*call) and not operators.is_capturable(*call)


@pytest.mark.parametrize(
    ("op", "args", "kwargs", "fails"),
    [
        (aten.add_.Tensor, (FLOATS, FLOATS), {}, False),
        (aten.div.Tensor, (INTS, INTS), {}, False),
        (aten.div.Tensor_mode, (INTS, INTS), {"rounding_mode": "floor"}, True),
        (aten.div.Tensor_mode, (FLOATS, INTS), {"rounding_mode": "floor"}, False),
        (aten.remainder.Scalar, (INTS, 3), {}, False),
        (aten.remainder.Scalar_Tensor, (3, INTS), {}, True),
        (aten.bernoulli.default, (FLOATS,), {}, True),
        (aten.bernoulli_.float, (FLOATS, 0.3), {}, False),
        (aten.bernoulli_.float, (FLOATS,), {}, False),
        (aten.normal.Tensor_Tensor, (FLOATS, FLOATS), {}, True),
        (aten.normal_.default, (FLOATS,), {}, False),
        (aten.masked_fill.Tensor, (INTS, INTS > 0, FLOATS[0]), {}, True),
        (aten.masked_fill.Tensor, (INTS, INTS > 0, INTS[0]), {}, False),
        (aten.searchsorted.Tensor, (FLOATS, FLOATS), {"sorter": INTS}, True),
        (aten.searchsorted.Tensor, (FLOATS, FLOATS), {}, False),
    ],
)
def test_failing_can_depend_on_the_arguments(op, args, kwargs, fails):
    assert operators.is_fallible(op, args, kwargs) is fails


def test_autograd_nodes_find_their_operators():
    x = torch.ones(2, 2, requires_grad=True)
    assert operators.facts_of_node(torch.addmm(x, x, x).grad_fn).cost is Cost.HEAVY
    assert operators.facts_of_node(x.split([1, 1])[0].grad_fn).takes_zeros
    assert not operators.facts_of_node(torch.linalg.svd(x).S.grad_fn).takes_zeros
