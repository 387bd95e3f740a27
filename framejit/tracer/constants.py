"""Converts between trackers and real values, to let CPython do the work where that is harmless."""

from __future__ import annotations

import re
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from framejit.guards.sources import Computed
from framejit.support import interrupts
from framejit.support.type_facts import (
    is_constant,
    is_immutable_class,
    native_base,
)
from framejit.tracer import breaks
from framejit.tracer.breaks import Raised
from framejit.tracer.builtin import storage
from framejit.tracer.journal import step
from framejit.tracer.regions.ledger import Unfit
from framejit.tracer.state import Tracer
from framejit.variables import (
    FALSE,
    NONE,
    TRUE,
    ClassValue,
    Constant,
    DictValue,
    IteratorValue,
    ListValue,
    Object,
    ScalarValue,
    SetValue,
    TupleValue,
    Value,
)

_MAX_DEPTH = 24  # also what ends the walk through a container that holds itself
_IMMUTABLE_CONTAINERS = (tuple, torch.Size, frozenset, slice, range)
_CONTAINERS = (*_IMMUTABLE_CONTAINERS, list, dict, set)
_OTHER_CONSTANTS = (range, re.Match, types.GenericAlias)
_PAYLOADS: dict[type, Callable[[Any], Any]] = {int: int.__index__, float: float.__float__, str: str.__str__}
_ITERATORS = {type(iter(sample)) for sample in ("", "é", b"", range(0), range(1 << 64))} | {reversed}


def boolean(flag: object) -> Constant:
    return TRUE if flag else FALSE


def payload(tx: Tracer, value: Value) -> Value:
    """The plain int, float or str inside an instance of a subclass, such as an IntEnum member. Else `value`."""
    if type(value) is Object and issubclass(value.type, (int, float, str)):
        if "payload" not in value.fields:
            if value.source is None:
                raise breaks.OPAQUE_OBJECT("this use of a text that has the address of a new object in it")
            extract = next(extract for base, extract in _PAYLOADS.items() if issubclass(value.type, base))
            value.fields["payload"] = tx.read(Computed(extract, value.source, template="{}"), extract(value.real))
        return value.fields["payload"]
    return value


def _parts(tx: Tracer, value: Value) -> Iterable[Value]:
    if isinstance(value, (TupleValue, ListValue)):
        return storage.items(tx, value)
    if isinstance(value, DictValue):
        entries = storage.entries(tx, value)
        return [*(storage.from_key(tx, key) for key in entries), *entries.values()]
    if isinstance(value, SetValue):
        return [storage.from_key(tx, key) for key in storage.members(tx, value)]
    assert isinstance(value, Object)
    return storage.bounds(tx, value)


def is_plain(tx: Tracer, value: Value, *, mutable: bool = True, depth: int = 0) -> bool:
    """Whether `value` is data whose whole meaning a real copy would keep, aside from its identity."""
    value = tx.realize(value)
    if isinstance(value, (Constant, ScalarValue)):
        return True
    if isinstance(value, ClassValue):
        return is_immutable_class(value.real)
    if depth < _MAX_DEPTH and value.type in (_CONTAINERS if mutable else _IMMUTABLE_CONTAINERS):
        return all(is_plain(tx, part, mutable=mutable, depth=depth + 1) for part in _parts(tx, value))
    return False


def has_open_part(tx: Tracer, value: Value) -> bool:
    """Whether unwrapping this immutable plain data would fix a number that is still free."""
    value = tx.realize(value)
    if isinstance(value, ScalarValue):
        return not value.settled and value.type is not str
    is_container = isinstance(value, Object) and value.type in _IMMUTABLE_CONTAINERS
    return is_container and any(has_open_part(tx, part) for part in _parts(tx, value))


def unwrap(tx: Tracer, value: Value) -> Any:
    """A real copy of plain data."""
    return copy(tx, value, _refuse)


def leaves_of(tx: Tracer, value: Value, depth: int = 0) -> list[Value]:
    """What is inside nested built-in containers, slices and ranges."""
    value = tx.realize(value)
    if isinstance(value, Object) and depth < _MAX_DEPTH and value.type in _CONTAINERS:
        return [leaf for part in _parts(tx, value) for leaf in leaves_of(tx, part, depth + 1)]
    return [value]


def _refuse(tx: Tracer, value: Value) -> Any:
    if isinstance(value, ClassValue) and is_immutable_class(value.real):
        return value.real
    if (inner := payload(tx, value)) is not value:
        return unwrap(tx, inner)
    if issubclass(value.type, torch.Tensor):
        raise breaks.TENSOR_DATA("using a tensor as a Python value")
    raise breaks.OPAQUE_OBJECT(f"this use of an object of type `{value.type.__name__}`")


def copy(tx: Tracer, value: Value, other: Callable[[Tracer, Value], Any], depth: int = 0) -> Any:
    """A real copy, with `other` of each part that is not plain data."""
    value = tx.realize(value)
    if isinstance(value, Constant):
        return value.value
    if isinstance(value, ScalarValue):
        return tx.settle(value)
    kind = value.type
    if depth >= _MAX_DEPTH or kind not in _CONTAINERS:
        return other(tx, value)
    parts = [copy(tx, part, other, depth + 1) for part in _parts(tx, value)]
    if kind is dict:
        return dict(zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True))
    return kind(*parts) if kind in (slice, range) else kind(parts)


def wrap(tx: Tracer, real: Any) -> Value:
    """Track a real value that nothing else refers to, or an immutable one."""
    kind = type(real)
    if real is None:
        return NONE
    if is_constant(real) or issubclass(kind, _OTHER_CONSTANTS):
        return Constant(real)
    if kind in (tuple, torch.Size):
        return tx.new_tuple([wrap(tx, item) for item in real], kind)
    if kind is list:
        return tx.new_list([wrap(tx, item) for item in real])
    if kind is dict:
        return tx.new_dict({storage.to_key(tx, wrap(tx, key)): wrap(tx, item) for key, item in real.items()})
    if kind in (set, frozenset):
        step = storage.set_step(None, "constant" if kind is frozenset else "set", frozenset(real))
        return storage.new_set(tx, kind, real, step)
    if kind is slice:
        return storage.new_slice(tx, *(wrap(tx, bound) for bound in (real.start, real.stop, real.step)))
    if kind in _ITERATORS:
        return tx.new(IteratorValue(kind, lambda: next((wrap(tx, item) for item in real), None), real.__length_hint__))
    if isinstance(real, type):
        return tx.class_value(real)
    if (numpy := sys.modules.get("numpy")) and isinstance(real, (numpy.number, numpy.bool_)):
        return Constant(real)
    raise breaks.OPAQUE_OBJECT(f"an object of type `{kind.__name__}`")


@step
def as_query_arguments(tx: Tracer, *values: Value) -> list[Object | Constant] | None:
    """The values as `tx.query` takes them, if all are constants or outside objects that the trace has not changed."""
    known: list[Object | Constant] = []
    for value in values:
        if (
            isinstance(value, Object)
            and value.source is not None
            and tx.changed.keys().isdisjoint({value, value.attributes})
        ):
            known.append(value)
        elif isinstance(value, (Constant, ScalarValue)) or is_plain(tx, value, mutable=False):
            known.append(Constant(unwrap(tx, value)))
        else:
            return None
    return known


def fold(tx: Tracer, function: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value] = {}) -> Value:
    """Call a pure function on plain data, now."""
    reals = [unwrap(tx, arg) for arg in args]
    result = attempt(tx, function, *reals, **{name: unwrap(tx, arg) for name, arg in kwargs.items()})
    for arg, real in zip(args, reals, strict=True):
        if real is result:
            return arg
    return wrap(tx, result)


def attempt(tx: Tracer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a real function, and raise its exception in the traced program."""
    try:
        return interrupts.call_foreign(function, *args, **kwargs)
    except (breaks.GraphBreak, breaks.Cut, breaks.Retrace, Unfit, Raised, RecursionError, MemoryError):
        raise
    except Exception as error:
        if native_base(type(error)) is not type(error) or " at 0x" in str(error):
            raise breaks.OPAQUE_OBJECT(f"this `{type(error).__name__}`") from None
        raise Raised(wrap_exception(tx, error)) from None


def wrap_exception(tx: Tracer, error: BaseException) -> Object:
    """Track a built-in exception, with the fields that its constructor parsed. `real` is a twin, for its text."""
    exception = tx.new_object(type(error), args=wrap(tx, error.args))
    exception.real = error.with_traceback(None)
    for base in type(error).__mro__[:-2]:
        for name, member in vars(base).items():
            if type(member) is types.MemberDescriptorType and name != "obj":
                exception.fields[name] = wrap(tx, member.__get__(error))
    return exception


def raised(tx: Tracer, kind: type, *args: Value | str) -> Raised:
    """An exception of the traced program, ready for `raise`."""
    arguments = tx.new_tuple([Constant(arg) if isinstance(arg, str) else arg for arg in args])
    exception = tx.new_object(kind, args=arguments)
    if kind is StopIteration:
        exception.fields["value"] = arguments.items[0] if arguments.items else NONE
    return Raised(exception)


def fail_as(tx: Tracer, function: Callable[..., Any], /, *args: Value, **kwargs: Value) -> NoReturn:
    """Raise what `function` raises for arguments that the caller knows to be of the wrong type.

    The real function runs on stand-ins, so that the message is this Python's own.
    """
    keywords = {name: copy(tx, arg, _stand_in) for name, arg in kwargs.items()}
    attempt(tx, function, *(copy(tx, arg, _stand_in) for arg in args), **keywords)
    raise breaks.NATIVE_CALL(name_of(function))


def _stand_in(tx: Tracer, value: Value) -> Any:
    if isinstance(value, ClassValue):
        names = {"__module__": value.real.__module__, "__qualname__": value.real.__qualname__}
        return value.real if is_immutable_class(value.real) else type(value.real.__name__, (), names)
    if value.type is types.FunctionType:
        return lambda *args, **kwargs: None
    if value.type is types.GeneratorType:
        return (item for item in "")
    if value.type in (types.ModuleType, types.MappingProxyType):
        return value.type("")
    base = native_base(value.type)
    if base not in (object, list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict):
        raise breaks.OPAQUE_OBJECT(f"this use of an object of type `{value.type.__name__}`")
    return base() if base is value.type else type(value.type.__name__, (base,), {})()


def name_of(function: Any) -> str:
    """As the user would write it."""
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None) or type(function).__name__
    name, module = re.sub(r"^(pybind11_\w+|PyCapsule)\.", "", name), getattr(function, "__module__", None)
    if "." not in name and type(module) is str and module != "builtins" and type(function) is not types.FunctionType:
        name = re.sub(r"^torch\._C\._(linalg|fft|special)\.\1_", r"torch.\1.", f"{module}.{name}")
        name = re.sub(r"\._\w+(?=\.)", "", name.replace("._C._nn.", ".nn.functional.")).lstrip("_")
    return re.sub(r"^(_VariableFunctionsClass|TensorBase)\.", lambda m: "torch." if m[1][0] == "_" else "Tensor.", name)
