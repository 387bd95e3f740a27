"""torch.distributed's questions about process groups, which functional collectives ask on their way into the graph."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from framejit.torch_internals.functions import GROUP_QUESTIONS
from framejit.torch_internals.wrappers import DTENSOR_MODULE
from framejit.tracer import breaks, constants
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import calls, operators
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import wrappers
from framejit.variables import FALSE, NONE, Constant, Value

_CONVERSIONS = {f"DTensor.{name}" for name in ("from_local", "to_local", "redistribute", "full_tensor")}


def rule_for(real: Any) -> Callable[..., Value | None] | None:
    if type(real) is not types.FunctionType:
        return None
    if real.__module__ == DTENSOR_MODULE and real.__qualname__ in _CONVERSIONS:
        return lambda tx, /, *args, **kwargs: _in_graph(tx, real, args, kwargs)
    return functools.partial(_ask, real) if (real.__module__, real.__name__) in GROUP_QUESTIONS else None


def _ask(question: Callable[..., Any], tx: Tracer, /, *args: Value, **kwargs: Value) -> Value | None:
    """The guards ask again."""
    known = constants.as_query_arguments(tx, *args, *kwargs.values())
    if known is None or kwargs.keys() - {"group"}:
        return None
    try:
        return tx.query(question, *known)
    except (RuntimeError, ValueError):  # there is no such group: tracing the function raises that to the user
        return None


def _in_graph(tx: Tracer, function: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value | None:
    """With `run_check`, `from_local` calls collectives that work in place."""
    return None if operators.truth(tx, kwargs.get("run_check", FALSE)) else wrappers.call(tx, function, args, kwargs)


# pybind11 keeps its methods, such as a placement's, in objects of this type.
_INSTANCE_METHOD: Any = type(vars(torch.FunctionSchema)["__str__"])


@handles(_INSTANCE_METHOD.__get__)
def _bind(tx: Tracer, method: Value, instance: Value, kind: Value, /) -> Value | None:
    if not isinstance(instance, Constant):
        raise breaks.NATIVE_CALL(f"{instance.type.__name__}.{wrappers.fixed(tx, method).__name__}")
    return None if instance is NONE else tx.new_method(method, instance)


@handles(_INSTANCE_METHOD.__call__)
def _call(tx: Tracer, method: Value, /, *args: Value, **kwargs: Value) -> Value | None:
    if not (args and isinstance(args[0], Constant)):
        return None
    return calls.call(tx, Constant(wrappers.fixed(tx, method).__func__), args, kwargs)
