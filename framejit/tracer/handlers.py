"""The table of callables that the tracer carries out itself, in place of calling or inlining them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

HandlerT = TypeVar("HandlerT", bound=Callable[..., Any])

# By identity: looking up a user's object must not call its `__hash__`.
_HANDLERS: dict[int, tuple[Any, Callable[..., Any]]] = {}


def handles(*targets: Any) -> Callable[[HandlerT], HandlerT]:
    """Register `handler(tx, *args, **kwargs)`, which takes trackers, for calls of the real `targets`.

    It returns a tracker, a Frame to run in its place, or None to decline.
    """

    def register(handler: HandlerT) -> HandlerT:
        for target in targets:
            _HANDLERS[id(target)] = (target, handler)
        return handler

    return register


def handler_for(real: Any) -> Callable[..., Any] | None:
    entry = _HANDLERS.get(id(real))
    return None if entry is None else entry[1]


def methods(name: str, *classes: type) -> list[Any]:
    """The method `name` of each class that defines it."""
    return [vars(kind)[name] for kind in classes if name in vars(kind)]
