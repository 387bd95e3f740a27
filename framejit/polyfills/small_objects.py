"""Exceptions' text, properties, namespaces, and the callable objects of `operator` and `functools`."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from framejit.polyfills.registry import fail_as, give_up, polyfill


@polyfill(*(vars(kind)["__str__"] for kind in (BaseException, AttributeError, NameError) if "__str__" in vars(kind)))
def exception_str(self: BaseException, /) -> str:
    args = self.args
    return "" if not args else str(args[0] if len(args) == 1 else args)


@polyfill(KeyError.__str__)
def key_error_str(self: KeyError, /) -> str:
    return repr(self.args[0]) if len(self.args) == 1 else exception_str(self)


@polyfill(BaseException.__repr__)
def exception_repr(self: BaseException, /) -> str:
    return type(self).__name__ + (f"({self.args[0]!r})" if len(self.args) == 1 else repr(self.args))


@polyfill(BaseException.with_traceback)
def with_traceback(self: BaseException, traceback: types.TracebackType | None, /) -> BaseException:
    self.__traceback__ = traceback
    return self


@polyfill(property.getter)
def with_getter(self: property, function: Any, /) -> property:
    return type(self)(function, self.fset, self.fdel)


@polyfill(property.setter)
def with_setter(self: property, function: Any, /) -> property:
    return type(self)(self.fget, function, self.fdel)


@polyfill(property.deleter)
def with_deleter(self: property, function: Any, /) -> property:
    return type(self)(self.fget, self.fset, function)


@polyfill(types.SimpleNamespace.__init__)
def namespace_init(self: types.SimpleNamespace, /, *args: Any, **kwargs: Any) -> None:
    if args:
        give_up("a SimpleNamespace with positional arguments")
    vars(self).update(kwargs)


@polyfill(types.MethodType.__eq__)
def method_equal(self: types.MethodType, other: Any, /) -> Any:
    if type(other) is not types.MethodType:
        return NotImplemented
    return self.__self__ is other.__self__ and self.__func__ == other.__func__


def _one_or_many(get: Callable[[Any, Any], Any], keys: tuple[Any, ...]) -> Callable[[Any], Any]:
    return lambda value, /: get(value, keys[0]) if len(keys) == 1 else tuple([get(value, key) for key in keys])


def _dotted(value: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), value)


@polyfill(operator.itemgetter)
def item_getter(first: Any, /, *rest: Any) -> Callable[[Any], Any]:
    return _one_or_many(operator.getitem, (first, *rest))


@polyfill(operator.attrgetter)
def attribute_getter(first: str, /, *rest: str) -> Callable[[Any], Any]:
    if not all(isinstance(name, str) for name in (first, *rest)):
        fail_as(operator.attrgetter, first, *rest)
    return _one_or_many(_dotted, (first, *rest))


@polyfill(operator.methodcaller)
def method_caller(name: str, /, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    if not isinstance(name, str):
        fail_as(operator.methodcaller, name)
    return lambda value, /: getattr(value, name)(*args, **kwargs)
