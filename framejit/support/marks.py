"""The marks that users put on functions and tensors, and how the tracer recognises them. Reading runs no user code."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

DYNAMIC_DIMS = "_framejit_dynamic_dims"


class Jitted:
    """A jitted callable. What it wraps is `__wrapped__` in its instance dict."""

    __slots__ = ()


def jitted_target(value: object) -> Callable[..., Any] | None:
    target: Callable[..., Any] | None = vars(value)["__wrapped__"] if issubclass(type(value), Jitted) else None
    return target


def disabled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is never traced. The frame hook knows it by its file, and leaves its callees alone too."""

    def run_uncompiled(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    copied = ("__dict__",) if type(function) is types.FunctionType else ()
    return functools.update_wrapper(run_uncompiled, function, updated=copied)


DISABLED_CODE = disabled(len).__code__


def graph_break() -> None:
    """End the graph here and start a new one. Outside jitted code this does nothing."""
