"""Creating, raising, chaining and matching exceptions."""

from __future__ import annotations

import builtins
import sys
import traceback
from collections.abc import Mapping
from typing import Any, NoReturn

from framejit.guards.sources import MISSING
from framejit.support.type_facts import native_base
from framejit.tracer import breaks, constants, interpreter
from framejit.tracer.breaks import Raised
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.variables import NONE, TRUE, ClassValue, Constant, Object, TupleValue, Value

# Their constructors parse their arguments into fields.
_STRUCTURED = (OSError, SyntaxError, UnicodeError, BaseExceptionGroup, SystemExit)
_KEYWORDS = {AttributeError: ("name", "obj"), NameError: ("name",), ImportError: ("name", "path")}
_CLASSES = [kind for kind in vars(builtins).values() if isinstance(kind, type) and issubclass(kind, BaseException)]
_METHODS = {id(vars(kind)[n]): n for kind in _CLASSES for n in ("__new__", "__init__", "__str__") if n in vars(kind)}


def is_a(raised: Raised, kind: type | tuple[type, ...]) -> bool:
    return issubclass(raised.exception.type, kind)


def call_native_constructor(tx: Tracer, real: Any, args: list[Value], kwargs: Mapping[str, Value]) -> Value | None:
    """`__new__`, `__init__` or `__str__` of any built-in exception."""
    name = _METHODS.get(id(real))
    if name is None or not args:
        return None
    first, rest = args[0], args[1:]
    kind = first.real if name == "__new__" and isinstance(first, ClassValue) else first.type
    if issubclass(kind, _STRUCTURED):
        return None if kwargs else _call_structured(tx, name, kind, first, rest)
    if name == "__str__" or not issubclass(native_base(kind), BaseException):
        return None
    if name == "__new__":
        return tx.new_object(kind, args=tx.new_tuple(rest))
    named = next((names for base, names in _KEYWORDS.items() if issubclass(real.__objclass__, base)), ())
    if not kwargs.keys() <= {*named} or not isinstance(first, Object) or first.source is not None:
        return None
    first.fields.update({field: kwargs.get(field, NONE) for field in named}, args=tx.new_tuple(rest))
    for field in {*named} - kwargs.keys() if issubclass(kind, AttributeError) else ():
        del first.fields[field]  # a lookup that it passes through fills it in, so reading it is a break
    if issubclass(real.__objclass__, ImportError):
        first.fields["msg"] = rest[0] if len(rest) == 1 else NONE
    if issubclass(first.type, StopIteration):
        first.fields["value"] = rest[0] if rest else NONE
    return NONE


def _call_structured(tx: Tracer, name: str, kind: type, first: Value, rest: list[Value]) -> Value | None:
    """A real twin of the exception parses the arguments and gives the text."""
    if name == "__new__" and kind is native_base(kind):
        return constants.wrap_exception(tx, constants.attempt(tx, kind, *(constants.unwrap(tx, a) for a in rest)))
    if not isinstance(first, Object) or first.source is not None or first.real is MISSING:
        return None
    if any(not field.startswith("__") for field in first.written_fields):
        return None
    if name == "__str__":
        return Constant(str(first.real))
    return NONE if name == "__init__" and first.born == tx.step else None


def swap_handled(tx: Tracer, exception: Value) -> Value:
    """Set the exception being handled, and return the one to restore afterwards."""
    for frame in reversed(tx.frames):
        if frame.generator is not None:
            previous, frame.generator.handled = frame.generator.handled, exception
            return previous
    previous = tx.handled or tx.outer_exception
    tx.handled = exception
    return previous


def instantiate(tx: Tracer, value: Value, complaint: str = "exceptions must derive from BaseException") -> Object:
    if isinstance(value, ClassValue) and issubclass(value.real, BaseException):
        value = calls.call(tx, value, [])
    if not (isinstance(value, Object) and issubclass(value.type, BaseException)):
        raise constants.raised(tx, TypeError, complaint)
    return value


def throw(tx: Tracer, exception: Object, cause: Value | None = None) -> NoReturn:
    """The `raise` statement."""
    require_traced(tx, exception)
    if cause is not None:
        complaint = "exception causes must derive from BaseException"
        exception.fields["__cause__"] = cause if cause is NONE else instantiate(tx, cause, complaint)
        exception.fields["__suppress_context__"] = TRUE
    exception.fields.pop("__traceback__", None)
    raise Raised(exception)


def require_traced(tx: Tracer, exception: Object) -> None:
    """Raising changes an exception's traceback and context, so CPython has to raise a real one."""
    if exception.source is not None:
        raise breaks.Cut(tx.step, runs_instruction=True)


def matches(tx: Tracer, exception: Value, pattern: Value) -> bool:
    options = [*map(tx.realize, storage.items(tx, pattern))] if isinstance(pattern, TupleValue) else [pattern]
    classes = tuple(o.real for o in options if isinstance(o, ClassValue) and issubclass(o.real, BaseException))
    if len(classes) != len(options):
        raise constants.raised(tx, TypeError, "catching classes that do not inherit from BaseException is not allowed")
    return any(kind in exception.type.__mro__ for kind in classes)


@handles(traceback.clear_frames)
def _clear_frames(tx: Tracer, entry: Value, /) -> Value | None:
    return NONE if entry.source is None else None  # traced frames are gone already


@handles(sys.exception)
def _exception(tx: Tracer) -> Value:
    return interpreter.handled(tx)


@handles(sys.exc_info)
def _exc_info(tx: Tracer) -> Value:
    exception = interpreter.handled(tx)
    if exception is NONE:
        return tx.new_tuple([NONE] * 3)
    return tx.new_tuple([tx.class_value(exception.type), exception, attributes.field(tx, exception, "__traceback__")])
