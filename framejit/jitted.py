"""What `jit` returns for anything but a module: a callable that stands in for its target."""

from __future__ import annotations

import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Self

from framejit import sessions
from framejit.frames import hook, trampoline
from framejit.frames.options import Request
from framejit.sessions import Session
from framejit.support import marks
from framejit.torch_internals import dynamo


class JittedCallable(hook.Entry, marks.Jitted):
    """Its attributes are the target's."""

    def __new__(cls, target: Callable[..., Any], session: Session) -> Self:
        if isinstance(target, types.FunctionType) and not dynamo.is_disabled(target):
            self = super().__new__(cls, session, target)
        else:
            self = super().__new__(cls, session, trampoline.call, target)
        names = ("__module__", "__name__", "__qualname__", "__doc__")
        vars(self).update({name: getattr(target, name) for name in names if hasattr(target, name)}, __wrapped__=target)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # functools.update_wrapper assigns __wrapped__, but the tracer must go on finding what really runs.
        if name in vars(self) and name != "__wrapped__":
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"<jitted {self.__wrapped__!r}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return jit_callable, (self.__wrapped__, self._framejit_runner.request)

    def __deepcopy__(self, memo: dict[int, Any]) -> JittedCallable:
        target = copy.deepcopy(self.__wrapped__, memo)
        return self if target is self.__wrapped__ else jit_callable(target, self._framejit_runner.request)


class JittedFunction(JittedCallable):
    """It binds to instances, and pickles by name, as a function does."""

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name: str = self.__qualname__
        home = sys.modules.get(self.__module__)
        found: object = functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), home)
        return name if found is self else super().__reduce__()


def wrap(target: Callable[..., Any], session: Session) -> JittedCallable:
    binds = hasattr(type(target), "__get__") and not isinstance(target, types.MethodType | functools.partial)
    return (JittedFunction if binds else JittedCallable)(target, session)


def jit_callable(target: Callable[..., Any], request: Request) -> JittedCallable:
    if isinstance(target, JittedCallable):
        target = target.__wrapped__
    return wrap(target, sessions.find(target, request))
