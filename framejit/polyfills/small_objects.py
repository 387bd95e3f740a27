"""Exceptions' text, properties, namespaces, and the callable objects of `operator` and `functools`."""

from __future__ import annotations

import copyreg
import datetime
import functools
import operator
import sys
import types
import typing
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from framejit.polyfills.registry import UNSET, fail_as, give_up, polyfill
from framejit.polyfills.statements import special_method
from framejit.support.type_facts import native_base


@polyfill(*(vars(kind)["__str__"] for kind in (BaseException, AttributeError, NameError) if "__str__" in vars(kind)))
def exception_str(self: BaseException, /) -> str:
    args = self.args
    return "" if not args else str(args[0] if len(args) == 1 else args)


@polyfill(ImportError.__str__)
def import_error_str(self: ImportError, /) -> str:
    return self.msg if type(self.msg) is str else exception_str(self)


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


@polyfill(BaseException.add_note)
def add_note(self: BaseException, note: str, /) -> None:
    if not isinstance(note, str):
        give_up("a note that is no string")
    if (notes := getattr(self, "__notes__", UNSET)) is UNSET:
        notes = self.__notes__ = []
    if not isinstance(notes, list):
        raise TypeError("Cannot add note: __notes__ is not a list")
    list.append(notes, note)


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


@polyfill(types.MethodType.__repr__)
def method_repr(self: types.MethodType, /) -> str:
    if type(self.__func__) is not types.FunctionType:
        give_up("the text of this method")
    return f"<bound method {self.__func__.__qualname__} of {self.__self__!r}>"


@polyfill(staticmethod.__repr__, classmethod.__repr__)
def wrapper_repr(self: Any, /) -> str:
    return f"<{'staticmethod' if isinstance(self, staticmethod) else 'classmethod'}({self.__func__!r})>"


@polyfill(datetime.date.__str__)
def date_str(self: datetime.date, /) -> str:
    return self.isoformat()


@polyfill(datetime.date.__format__)
def format_date(self: datetime.date, spec: Any, /) -> str:
    if spec != "":
        give_up("a format of a date, which depends on the locale")
    return str(self)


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


def _slot_names(kind: type) -> list[str]:
    if hasattr(kind, "__slotnames__"):  # copyreg's own cache
        return kind.__slotnames__  # type: ignore[no-any-return]
    names = []
    for base in kind.__mro__:
        slots = getattr(base, "__slots__", ())
        for name in (slots,) if isinstance(slots, str) else slots:
            if name.startswith("__") and name not in ("__dict__", "__weakref__"):
                give_up("copying an object with private slots")
            if not name.startswith("__") and name not in names:
                names.append(name)
    return names


@polyfill(object.__getstate__)
def get_state(self: Any, /) -> Any:
    attributes = dict(getattr(self, "__dict__", ())) or None
    values = [(name, getattr(self, name, UNSET)) for name in _slot_names(type(self))]
    slots = {name: value for name, value in values if value is not UNSET}
    return (attributes, slots) if slots else attributes


@polyfill(object.__reduce_ex__)
def reduce_for_copying(self: Any, protocol: int, /) -> Any:
    kind: Any = type(self)
    if kind.__reduce__ is not object.__reduce__:
        return self.__reduce__()
    if protocol < 2:
        return vars(copyreg)["_reduce_ex"](self, protocol)
    if hasattr(kind, "__getnewargs_ex__") or native_base(kind) not in (object, list, dict, tuple, int, float, str):
        give_up(f"copying an object of type `{kind.__name__}`")
    args = self.__getnewargs__() if hasattr(kind, "__getnewargs__") else ()
    if not isinstance(args, tuple):
        give_up("a `__getnewargs__` that returns no tuple")
    items = iter(self) if isinstance(self, list) else None
    entries = iter(self.items()) if isinstance(self, dict) else None
    return copyreg.__newobj__, (kind, *args), self.__getstate__(), items, entries  # type: ignore[attr-defined]


@polyfill(OrderedDict.__reduce__)
def reduce_ordered(self: OrderedDict[Any, Any], /) -> Any:
    return type(self), (), self.__getstate__(), None, iter(self.items())


@polyfill(defaultdict.__reduce__)
def reduce_default(self: defaultdict[Any, Any], /) -> Any:
    return type(self), () if self.default_factory is None else (self.default_factory,), None, None, iter(self.items())


@polyfill(types.SimpleNamespace.__reduce__)
def reduce_namespace(self: types.SimpleNamespace, /) -> Any:
    return type(self), (), vars(self)


@polyfill(range.__reduce__, slice.__reduce__)
def reduce_bounds(self: Any, /) -> Any:
    return type(self), (self.start, self.stop, self.step)


@polyfill(BaseException.__reduce__)
def reduce_exception(self: BaseException, /) -> Any:
    return (type(self), self.args, vars(self)) if vars(self) else (type(self), self.args)


@polyfill(BaseException.__setstate__)
def set_exception_state(self: BaseException, state: Any, /) -> None:
    if type(state) is not dict:
        give_up("this state of an exception")
    for name, value in state.items():
        setattr(self, name, value)


@polyfill(set.__reduce__, frozenset.__reduce__)
def reduce_set(self: Any, /) -> Any:
    return type(self), (list(self),), self.__getstate__()


@polyfill(dir)
def dir_(value: Any, /) -> list[str]:
    return sorted(special_method(value, "__dir__")())


@polyfill(type.__dir__)
def class_dir(kind: type, /) -> list[str]:
    return list({name: None for base in kind.__mro__ for name in vars(base)})


@polyfill(types.ModuleType.__dir__)
def module_dir(self: types.ModuleType, /) -> Any:
    if not isinstance(vars(self), dict):
        give_up("`dir` of a module whose `__dict__` is no dict")
    return vars(self)["__dir__"]() if "__dir__" in vars(self) else list(vars(self))


@polyfill(object.__dir__)
def object_dir(self: Any, /) -> list[str]:
    own = getattr(self, "__dict__", None)
    if not isinstance(self.__class__, type):
        give_up("`dir` of an object whose `__class__` is no class")
    return list(dict.fromkeys([*(own if isinstance(own, dict) else ()), *class_dir(self.__class__)]))


@polyfill(types.MethodType.__ne__)
def method_unequal(self: types.MethodType, other: Any, /) -> Any:
    equal = method_equal(self, other)
    return equal if equal is NotImplemented else not equal


def _ordering(compare: Any) -> Any:
    def method(self: Any, other: Any) -> Any:
        if type(other) is not KeyWrapper:
            raise TypeError("other argument must be K instance")
        return compare(self.order(self.obj, other.obj), 0)

    return method


class KeyWrapper:
    __slots__ = ("obj", "order")
    __lt__, __le__, __eq__, __ne__, __gt__, __ge__ = (
        _ordering(getattr(operator, name)) for name in ("lt", "le", "eq", "ne", "gt", "ge")
    )

    def __init__(self, order: Any, obj: Any) -> None:
        self.order, self.obj = order, obj


@polyfill(functools.cmp_to_key)
def cmp_to_key(mycmp: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    return lambda obj: KeyWrapper(mycmp, obj)


@polyfill(type(functools.cache(len)))
def lru_cache(user_function: Any, maxsize: int | None, typed: bool, cache_info_type: Any) -> Any:
    """The table is in order of use."""
    table: dict[Any, Any] = {}
    counts = [0, 0]

    def cached(*args: Any, **kwargs: Any) -> Any:
        key: Any = (args, *kwargs.items(), *(map(type, (*args, *kwargs.values())) if typed else ()))
        key = args[0] if len(key) == len(args) == 1 and type(args[0]) in (int, str) else key
        try:
            result = UNSET if maxsize == 0 else table.pop(key, UNSET)
        except TypeError:
            give_up("an argument of a cached function that cannot be hashed")
        counts[result is UNSET] += 1
        if result is UNSET:
            result = user_function(*args, **kwargs)
        if maxsize is not None and len(table) == maxsize > 0 and key not in table:
            del table[next(iter(table))]
        if maxsize != 0:
            table.setdefault(key, result)
        return result

    def cache_clear() -> None:
        table.clear()
        counts[:] = 0, 0

    if not callable(user_function) or not (maxsize is None or (type(maxsize) is int and maxsize >= 0)):
        give_up("these arguments of `lru_cache`")
    vars(cached).update(cache_clear=cache_clear, cache_info=lambda: cache_info_type(*counts, maxsize, len(table)))
    return cached


if sys.version_info >= (3, 12):  # Generic is written in C, and only calls back into `typing`
    for _name in ("class_getitem", "init_subclass"):
        polyfill(vars(typing.Generic)[f"__{_name}__"])(vars(typing)[f"_generic_{_name}"])


def _referent(reference: Any) -> Any:
    if (target := weakref.ref.__call__(reference)) is None:
        give_up("a weak reference to an object that is gone")
    return target


@polyfill(weakref.ref.__hash__)
def reference_hash(self: Any, /) -> int:
    return hash(_referent(self))


@polyfill(weakref.ref.__eq__)
def reference_equal(self: Any, other: Any, /) -> Any:
    return _referent(self) == _referent(other) if issubclass(type(other), weakref.ref) else NotImplemented


@polyfill(weakref.ref.__ne__)
def reference_unequal(self: Any, other: Any, /) -> Any:
    return _referent(self) != _referent(other) if issubclass(type(other), weakref.ref) else NotImplemented
