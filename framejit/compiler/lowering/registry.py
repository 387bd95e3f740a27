"""The table of lowerings that every device shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}
COMPLEX_LOWERINGS: dict[Any, Callable[..., Any]] = {}  # for calls with a complex argument or result


def overloads(names: str) -> list[Any]:
    """The ATen operators in a string such as "add.Tensor neg", less any that this version of torch lacks."""
    found = []
    for name in names.split():
        packet, _, overload = name.partition(".")
        found.append(getattr(getattr(torch.ops.aten, packet, None), overload or "default", None))
    return [operator for operator in found if operator is not None]


def lowering(names: str, table: dict[Any, Callable[..., Any]] = LOWERINGS) -> Callable[[_F], _F]:
    """Register `function(context, *arguments)`. It takes the schema's arguments, and returns an operand per result."""

    def register(function: _F) -> _F:
        table.update(dict.fromkeys(overloads(names), function))
        return function

    return register
