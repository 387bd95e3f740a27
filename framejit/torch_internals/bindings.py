"""The functions in C through which Python calls ATen's operators.

`torch.sort` and its kin parse their arguments several times faster than `torch.ops.aten.sort.default` does.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from framejit.support.nested import map_leaves
from framejit.torch_internals import dispatch

_HOMES = ("_VariableFunctions", "_nn", "_linalg", "_special", "TensorBase")


class NativeFunction(NamedTuple):
    """A name that holds in any process: a path below `torch._C`, or an operator that has no faster function."""

    name: str | OpOverload

    def find(self) -> Callable[..., Any]:
        return operator.attrgetter(self.name)(torch._C) if isinstance(self.name, str) else self.name._op


def tensor_method(name: str) -> NativeFunction:
    return NativeFunction(f"TensorBase.{name}")


def fastest(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NativeFunction:
    """For calls whose arguments have these types, dtypes and ranks. A function must be seen to pass them on to `op`."""
    wanted = _dispatched(op, args, kwargs)
    for home in _HOMES if wanted else ():
        function = getattr(getattr(torch._C, home), op._opname, None)
        if function and _dispatched(function, args, kwargs) == wanted:
            return NativeFunction(f"{home}.{op._opname}")
    return NativeFunction(op)


class _Stop(Exception):
    """As a dispatch mode, it stops a call at its first operator."""

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> None:
        raise _Stop(op, map_leaves(lambda x: id(x) if isinstance(x, torch.Tensor) else repr(x), (args, kwargs)))


def _dispatched(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...] | None:
    try:
        with dispatch.only_kernels(), dispatch.active(_Stop()):
            function(*args, **kwargs)
    except _Stop as stop:
        return stop.args
    except (TypeError, ValueError, RuntimeError):  # it takes other arguments
        pass
    return None
