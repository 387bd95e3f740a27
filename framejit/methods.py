"""The methods of a jitted module. Each runs in CPython, and what it reaches runs compiled.

So `generate` keeps its own loop, and its encoder and decoder become graphs. The original is not changed: the frame
hook catches those calls, and only while such a method runs in this thread.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Generator
from typing import Any

import torch

from framejit import sessions
from framejit.frames import hook, trampoline
from framejit.frames.reached import Reached
from framejit.sessions import Session
from framejit.support import marks


class _Reach(marks.Jitted):
    """Calls its first argument on the others. Traced code inlines that call, as it does any jitted callable's."""

    def __init__(self, session: Session) -> None:
        self.__wrapped__, self._runners = trampoline.call, (session.runner, session.helpers)

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not sessions.is_enabled():
            return function(*args, **kwargs)
        return hook.call_reaching_modules(Reached(*self._runners), function, *args, **kwargs)


def reach(session: Session | None) -> Callable[..., Any]:
    return trampoline.call if session is None else _Reach(session)


class _Method:
    """In a wrapper's type, it stands for a function of the original's class."""

    def __init__(self, base: type, name: str, function: types.FunctionType) -> None:
        def method(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            return wrapper._framejit_reach(getattr(base, name), wrapper, *args, **kwargs)

        def generator(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (yield from _Resumed(wrapper._framejit_reach, getattr(base, name)(wrapper, *args, **kwargs)))

        self._base, self._name, self._original = base, name, function
        self._function = functools.wraps(function)(generator if inspect.isgeneratorfunction(function) else method)

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        found = getattr(self._base, self._name)
        if wrapper is None:
            return found
        if found is self._original:
            return types.MethodType(self._function, wrapper)
        return getattr(super(type(wrapper), wrapper), self._name)  # the class has been patched since


class _Resumed:
    """A generator, each of whose steps compiles the modules that it calls."""

    def __init__(self, reach: Callable[..., Any], generator: Generator[Any, Any, Any]) -> None:
        self.send, self.throw = functools.partial(reach, generator.send), functools.partial(reach, generator.throw)
        self.close = generator.close

    def __iter__(self) -> _Resumed:
        return self

    def __next__(self) -> Any:
        return self.send(None)


def stand_ins(base: type, wrapper: type) -> dict[str, _Method]:
    """For the methods that `base` adds to `nn.Module`'s, but for those that `wrapper` has itself."""
    members = {name: member for kind in reversed(base.__mro__) for name, member in vars(kind).items()}
    return {
        name: _Method(base, name, member)
        for name, member in members.items()
        if _is_plain(member) and not (hasattr(wrapper, name) or name.startswith("__"))
    }


def _is_plain(function: object) -> bool:
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return type(function) is types.FunctionType and not is_async


def borrowed(reach: Callable[..., Any], bound: types.MethodType) -> Any:
    """A method of another module, which the original's `__getattr__` has given."""
    if not _is_plain(bound.__func__) or hasattr(torch.nn.Module, bound.__func__.__name__):
        return bound

    @functools.wraps(bound.__func__)
    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return reach(bound.__func__, module, *args, **kwargs)

    return types.MethodType(method, bound.__self__)
