"""What is known of an operator, or of one call of it, from its schema and its record in `table.py`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from framejit.operators.facts import Condition, Facts
from framejit.operators.facts import Cost as Cost
from framejit.operators.table import CUSTOM, NAMESPACES, RECORDS
from framejit.support.nested import tensors_in
from framejit.torch_internals.dispatch import is_composite
from framejit.torch_internals.tensors import has_symbolic_sizes, is_from_data

_UNKNOWN = Facts()
# Autograd names a node after its operator: `NativeLayerNormBackward0`.
_BY_NODE_NAME = {name.replace("_", ""): facts for name, facts in RECORDS.items()}


class Traits(NamedTuple):
    """An operator's record, with what its schema and tags say."""

    name: str
    facts: Facts
    positions: Mapping[str, int]  # of the arguments, by name
    written: tuple[str, ...]
    scalars: frozenset[int]  # positions at which a number is data, and decides no size
    is_aten: bool
    is_composite: bool  # defined by other operators
    is_pointwise: bool  # this overload broadcasts its arguments, and takes numbers for tensors
    is_view: bool
    reshapes: bool  # changes its first argument's metadata
    has_out: bool  # has `out=` arguments, which it may resize
    reads_offset: bool
    reads_number: bool  # returns a Python number from a tensor's data
    is_seeded: bool  # is declared to draw random numbers


def facts_named(name: str) -> Facts:
    """The record for a name such as `add`, `add_` or `add.Tensor`."""
    name = name.partition(".")[0]
    return RECORDS.get(name) or RECORDS.get(name.removesuffix("_"), _UNKNOWN)


def facts_of_node(node: Any) -> Facts:
    """The record of the operator that made an autograd node."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):  # a class of any name
        return _UNKNOWN
    return _BY_NODE_NAME.get(node.name().rpartition("Backward")[0].lower(), _UNKNOWN)


@functools.cache
def traits(op: OpOverload) -> Traits:
    name, arguments, is_aten = op._opname, op._schema.arguments, op.namespace == "aten"
    facts = facts_named(name) if is_aten else NAMESPACES.get(op.namespace, CUSTOM)
    reshapes = torch.Tag.inplace_view in op.tags
    is_view = is_aten and (op.is_view or reshapes or facts.is_view)
    written = tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write)
    scalars = [at for at, item in enumerate(arguments) if "Tensor" in str(item.type) or "number" in str(item.type)]
    return Traits(
        name=name,
        facts=facts,
        positions={argument.name: index for index, argument in enumerate(arguments)},
        written=() if reshapes else written + facts.writes,
        scalars=frozenset(() if facts.numbers_give_size else scalars),
        is_aten=is_aten,
        is_composite=is_composite(op),
        is_pointwise=torch.Tag.pointwise in op.tags,
        is_view=is_view,
        reshapes=reshapes and name != "detach_",
        has_out=any(argument.is_out for argument in arguments),
        reads_offset=is_view or facts.reads_offset,
        reads_number=is_aten and torch.Tag.data_dependent_output in op.tags,
        is_seeded=torch.Tag.nondeterministic_seeded in op.tags and facts.draws is not False,
    )


def argument(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
    """The argument of that name, or None if it was not given."""
    position = traits(op).positions.get(name)
    return args[position] if position is not None and position < len(args) else kwargs.get(name)


def call_meets(condition: Condition, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if isinstance(condition, bool):
        return condition

    def given_or_default(name: str) -> Any:
        given, position = argument(op, args, kwargs, name), traits(op).positions.get(name)
        return op._schema.arguments[position].default_value if given is None and position is not None else given

    return condition(given_or_default)


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors whose data the call overwrites, whether or not the operator's schema says so."""
    known = traits(op)
    if not known.written or (known.facts.writes and argument(op, args, kwargs, "training") is False):
        return []
    return tensors_in([argument(op, args, kwargs, name) for name in known.written])


def is_fallible(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call can raise for some data although its sizes and dtypes are right."""
    known = traits(op)
    if call_meets(known.facts.fails, op, args, kwargs):
        return True
    if known.is_view or known.is_pointwise:
        return False
    return any(map(has_size_from_data, tensors_in(args)))  # `max` refuses an empty tensor


def has_size_from_data(tensor: torch.Tensor) -> bool:
    return has_symbolic_sizes(tensor) and any(map(is_from_data, tensor.shape))


def is_random(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call may draw random numbers."""
    known = traits(op)
    if not known.is_seeded:
        return bool(known.facts.draws)
    return "dropout_p" not in known.positions or bool(argument(op, args, kwargs, "dropout_p"))


def is_sized_by_data(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    condition = traits(op).facts.sized_by_data
    return torch.Tag.dynamic_output_shape in op.tags if condition is None else call_meets(condition, op, args, kwargs)


def is_capturable(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a CUDA graph can hold the call. Its tensors may be any stand-ins."""
    has_generator = argument(op, args, kwargs, "generator") is not None
    return not has_generator and call_meets(traits(op).facts.capturable, op, args, kwargs)
