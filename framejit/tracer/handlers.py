"""The table of callables that the tracer carries out itself, in place of calling or inlining them."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from framejit.tracer.breaks import BreakKind
from framejit.variables import Value

HandlerT = TypeVar("HandlerT", bound=Callable[..., Any])

# By identity: looking up a user's object must not call its `__hash__`.
_HANDLERS: dict[int, tuple[Any, Callable[..., Any]]] = {}
_BY_NAME: dict[tuple[str, str], Callable[..., Any]] = {}


class TorchRules:
    """What the protocols leave to `torch_rules`. That is written in terms of them, so `rules` fills these in."""

    call_operator: Callable[..., Value]
    intercept: Callable[..., Value | None]  # a call that a mode or a subclass has a say in
    get_item: Callable[..., Value]
    get_attribute: Callable[..., Value]
    own_attribute: Callable[..., Value]  # of a wrapper subclass that the graph has made
    set_attribute: Callable[..., None]
    call_for_constant: Callable[..., Value]
    ask: Callable[..., Value | None]  # a call of one of torch's getters
    is_operator: Callable[[Any], bool]
    finders: tuple[Callable[[Any], Callable[..., Any] | None], ...]  # each gives the handler for an object, or None


TORCH_RULES = TorchRules()


def handles(*targets: Any) -> Callable[[HandlerT], HandlerT]:
    """Register `handler(tx, *args, **kwargs)`, which takes trackers, for calls of the real `targets`.

    It returns a tracker, a Frame to run in its place, or None to decline.
    """

    def register(handler: HandlerT) -> HandlerT:
        for target in targets:
            _HANDLERS[id(target)] = (target, handler)
        return handler

    return register


def handles_each(*targets: Any) -> Callable[[HandlerT], HandlerT]:
    """The same for `handler(target, tx, *args, **kwargs)`, which is also told which of the targets was called."""

    def register(handler: HandlerT) -> HandlerT:
        for target in targets:
            bound = handles(target)(functools.partial(handler, target))
            bound.__module__ = handler.__module__  # which says whether it is one step of a layer's journal
        return handler

    return register


def handles_named(module: str, *names: str) -> Callable[[HandlerT], HandlerT]:
    """The same for a function in a module that is slow to import, and so is left for the user to import."""

    def register(handler: HandlerT) -> HandlerT:
        _BY_NAME.update(((module, name), handler) for name in names)
        return handler

    return register


def handler_for(real: Any) -> Callable[..., Any] | None:
    entry = _HANDLERS.get(id(real))
    if entry is None and type(real) is types.FunctionType:
        module, name = real.__module__, real.__qualname__
        # A wrapper of the user's may have copied the name.
        if (module, name) in _BY_NAME and ("." in name or getattr(sys.modules.get(module), name, None) is real):
            return _BY_NAME[module, name]
    return None if entry is None else entry[1]


def breaking(kind: BreakKind, subject: str) -> Callable[..., None]:
    """A handler for which every call is a graph break."""

    def refuse(tx: object, /, *args: Value, **kwargs: Value) -> None:
        raise kind(subject)

    return refuse


def methods(name: str, *classes: type) -> list[Any]:
    """The method `name` of each class that defines it."""
    return [vars(kind)[name] for kind in classes if name in vars(kind)]
