"""Functional stand-ins for operators that write to their arguments."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.values import leaves, map_nested
from framejit.shapes import written_arguments


@functools.cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """The operator that returns what `op` writes: `add` for `add_` and for `add(..., out=)`."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    is_in_place = name.endswith("_") and not name.endswith("__")
    written = [argument for argument in op._schema.arguments if argument.is_write]
    if not (len(written) == 1 if is_in_place else all(argument.is_out for argument in written)):
        return None
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    matches = (
        candidate
        for candidate in candidates
        if not candidate._schema.is_mutable
        and len(candidate._schema.returns) == len(written)
        and _parameters(candidate) == _parameters(op)
    )
    return next(matches, None)


def out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _parameters(op: OpOverload) -> list[Hashable]:
    return [
        (str(argument.type), argument.kwarg_only and argument.name, repr(argument.default_value))
        for argument in op._schema.arguments
        if not argument.is_out
    ]


class OnCopies:
    """Calls an operator on copies of the arguments that it writes to. Returns those, then its other results."""

    def __init__(self, op: OpOverload, written_leaves: Sequence[int]) -> None:
        self._op = op
        self._written_leaves = frozenset(written_leaves)
        self.__name__ = op.overloadpacket.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        items = leaves((args, kwargs))
        copies = iter([item.clone() if index in self._written_leaves else item for index, item in enumerate(items)])
        args, kwargs = map_nested(lambda _: next(copies), (args, kwargs))
        written = written_arguments(self._op, args, kwargs)
        return (*written, *other_results(self._op(*args, **kwargs), written))

    def __str__(self) -> str:
        return str(self._op)


def other_results(result: Any, written: Sequence[torch.Tensor]) -> list[Any]:
    return [item for item in leaves(result) if item is not None and not any(item is tensor for tensor in written)]


class RandomFill:
    """Calls an operator such as `normal_` on a new tensor. Which element gets which draw depends on its strides."""

    def __init__(self, op: OpOverload, options: Mapping[str, Any], is_dense: bool) -> None:
        self._op = op
        self._options = options
        self._is_dense = is_dense
        self.__name__ = op.overloadpacket.__name__

    def __call__(self, sizes: Sequence[int], strides: Sequence[int], *args: Any, **kwargs: Any) -> torch.Tensor:
        filled: torch.Tensor = self._op(torch.empty_strided(sizes, strides, **self._options), *args, **kwargs)
        return filled if self._is_dense else filled.clone()

    def __str__(self) -> str:
        return str(self._op)
