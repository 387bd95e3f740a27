"""Whether a stretch of the tape is a linear function of some values."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.record.values import TapeValue
from framejit.operators import traits
from framejit.support.nested import leaves

aten = torch.ops.aten


def is_linear(results: Iterable[TapeValue], gradients: Collection[TapeValue], values: Sequence[TapeValue]) -> bool:
    """Whether the results are surely linear in the gradients. `values` are all that were computed in between."""
    dependent, linear = set(gradients), set(gradients)
    for value in values:
        if not dependent.isdisjoint(value.operands):
            dependent.add(value)
            if linear >= dependent.intersection(value.operands) and _keeps_linearity(value, linear):
                linear.add(value)
    return all(result in linear or _is_zero(result) for result in results)


def _keeps_linearity(value: TapeValue, linear: Collection[TapeValue]) -> bool:
    if not isinstance(value.target, OpOverload) or value.kwargs.get("rounding_mode"):
        return False
    if not (isinstance(value.example, torch.Tensor) and value.example.is_floating_point()):
        return False
    given = {at for at, argument in enumerate(value.args) if any(_is_among(item, linear) for item in leaves(argument))}
    for group in ((0,),) if value.is_view else traits(value.target).facts.linear_in:
        terms = leaves([value.args[at] for at in group])
        if given <= {*group} and all(_is_among(term, linear) or _is_zero(term) for term in terms):
            return True
    return False


def _is_among(item: Any, values: Collection[TapeValue]) -> bool:
    return type(item) is TapeValue and item in values


def _is_zero(item: Any) -> bool:
    if type(item) is TapeValue:
        item = item.base
        return item.target in (aten.full.default, aten.scalar_tensor.default) and _is_zero(item.args[-1])
    return type(item) in (int, float) and item == 0
