"""torch.distributed's questions about process groups, which functional collectives ask on their way into the graph."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from framejit.torch_internals.functions import GROUP_QUESTIONS
from framejit.tracer import constants
from framejit.tracer.state import Tracer
from framejit.variables import Value


def rule_for(real: Any) -> Callable[..., Value | None] | None:
    is_question = type(real) is types.FunctionType and (real.__module__, real.__name__) in GROUP_QUESTIONS
    return functools.partial(_ask, real) if is_question else None


def _ask(question: Callable[..., Any], tx: Tracer, /, *args: Value, **kwargs: Value) -> Value | None:
    """The guards ask again."""
    known = constants.as_query_arguments(tx, *args, *kwargs.values())
    if known is None or kwargs.keys() - {"group"}:
        return None
    try:
        return tx.query(question, *known)
    except (RuntimeError, ValueError):  # there is no such group: tracing the function raises that to the user
        return None
