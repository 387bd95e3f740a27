"""Built-in functions and the `operator` module, as calls of the protocols."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from framejit.polyfills import builtin_functions, registry, statements
from framejit.polyfills import protocols as polyfills
from framejit.support import marks
from framejit.support.type_facts import is_python_class, name_in_errors, native_base
from framejit.tracer import breaks, constants, scalars
from framejit.tracer.breaks import Raised
from framejit.tracer.builtin import storage
from framejit.tracer.builtin.keys import address, hash_of_key, identity_key
from framejit.tracer.frame import Frame
from framejit.tracer.handlers import breaking, handles, handles_each, handles_named
from framejit.tracer.protocols import assignment, attributes, calls, exceptions, iteration, operators
from framejit.tracer.state import Tracer
from framejit.variables import ABSENT, NONE, Address, ClassValue, Constant, Object, ScalarValue, TupleValue, Value


@handles(marks.graph_break)
def _graph_break(tx: Tracer, /) -> None:
    raise breaks.EXPLICIT()


@handles(marks.disabled)
def _disabled(tx: Tracer, function: Value, /) -> None:
    """The mark is a real function's code, so CPython has to make that function."""
    raise breaks.DISABLED(constants.name_of(function.value) if isinstance(function, Constant) else "the function")


@handles(registry.fail_as)
def _fail_as(tx: Tracer, function: Constant | ClassValue, /, *args: Value, **kwargs: Value) -> None:
    constants.fail_as(tx, function.value if isinstance(function, Constant) else function.real, *args, **kwargs)


@handles(registry.give_up)
def _give_up(tx: Tracer, what: Value, /) -> None:
    raise breaks.OPAQUE_OBJECT(constants.unwrap(tx, what))


@handles(registry.is_reentered)
def _is_reentered(tx: Tracer, /) -> Value:
    own, *outer = (tx.realize(f.variables["self"]) for f in reversed(tx.frames) if f.listing is tx.frame.listing)
    is_reentered = any(operators.identical(tx, own, other) for other in outer)
    if is_reentered and own.source is not None:  # CPython may be in the middle of its text too
        raise breaks.OPAQUE_OBJECT(f"the text of `{own.source}`, which holds itself")
    return constants.boolean(is_reentered)


@handles(registry.seal)
def _seal(tx: Tracer, contents: Value, /) -> Value:
    return tx.new_object(bytes, sealed=contents)


@handles(registry.unseal)
def _unseal(tx: Tracer, data: Value, /) -> Value:
    if not isinstance(data, Object) or "sealed" not in data.fields:
        raise breaks.NATIVE_CALL("pickle.loads")
    return data.fields["sealed"]


@handles(print)
def _print(tx: Tracer, /, *values: Value, **options: Value) -> Value | None:
    if options.get("file", NONE) is NONE and any(changed.real is vars(sys) for changed in tx.changed):
        options["file"] = attributes.find_attribute(tx, tx.pin(sys), "stdout")
    file = options.get("file")
    is_own = isinstance(file, Object) and file.source is None and options.keys() <= {"sep", "end", "file", "flush"}
    return calls.call(tx, tx.pin(builtin_functions.print_), values, options) if is_own else None


@handles(registry.same_or_equal)
def _same_or_equal(tx: Tracer, left: Value, right: Value, /) -> Value:
    return constants.boolean(operators.equal(tx, left, right))


@handles(native_base)
def _native_base(tx: Tracer, kind: ClassValue, /) -> Value:
    return tx.class_value(native_base(kind.real))


@handles(statements.special_method)
def _special_method(tx: Tracer, manager: Value, name: Constant, /) -> Value:
    method = attributes.special(tx, manager, name.value)
    if method is ABSENT:
        names = ("__enter__", "__exit__", "__aenter__", "__aexit__")
        present = {part: len for part in names if attributes.defines(tx, manager, part)}
        twin = type(manager.type.__name__, (), {**present, "__qualname__": manager.type.__qualname__})
        twin.__module__ = manager.type.__module__
        constants.attempt(tx, statements.special_method, twin(), name.value)
    return method


def _name(tx: Tracer, name: Value) -> str:
    if not issubclass(name.type, str):
        constants.fail_as(tx, getattr, NONE, name)
    text: str = constants.unwrap(tx, name)
    return text


@handles(getattr)
def _getattr(tx: Tracer, owner: Value, name: Value, default: Value = ABSENT, /) -> Value:
    if default is ABSENT:
        return attributes.get_attribute(tx, owner, _name(tx, name))
    found = attributes.find_attribute(tx, owner, _name(tx, name))
    return default if found is ABSENT else found


@handles(hasattr)
def _hasattr(tx: Tracer, owner: Value, name: Value, /) -> Value:
    return constants.boolean(attributes.find_attribute(tx, owner, _name(tx, name)) is not ABSENT)


@handles(setattr)
def _setattr(tx: Tracer, owner: Value, name: Value, value: Value, /) -> Value:
    assignment.set_attribute(tx, owner, _name(tx, name), value)
    return NONE


@handles(delattr)
def _delattr(tx: Tracer, owner: Value, name: Value, /) -> Value:
    return _setattr(tx, owner, name, ABSENT)


@handles(vars)
def _vars(tx: Tracer, owner: Value = ABSENT, /) -> Value | None:
    if owner is ABSENT:
        return calls.call(tx, Constant(locals), [])
    found = attributes.find_attribute(tx, owner, "__dict__")
    return None if found is ABSENT else found


@handles(dir)
def _dir(tx: Tracer, owner: Value = ABSENT, /) -> Value | None:
    if owner is not ABSENT:
        return None
    return calls.call(tx, Constant(sorted), [calls.call_method(tx, calls.call(tx, Constant(locals), []), "keys")])


@handles(globals)
def _globals(tx: Tracer, /) -> Value:
    return attributes.field(tx, tx.frame.function, "__globals__")


@handles(callable)
def _callable(tx: Tracer, value: Value, /) -> Value:
    return constants.boolean(attributes.defines(tx, value, "__call__"))


@handles(id)
def _id(tx: Tracer, value: Value, /) -> Value:
    if isinstance(value, Object) and value.source is not None:
        return tx.query(id, value)
    key = id(value.value) if isinstance(value, Constant) else value
    return address(tx, key)


@handles(object.__hash__)
def _identity_hash(tx: Tracer, value: Value, /) -> Value | None:
    if not isinstance(value, Object):
        return None
    return tx.query(object.__hash__, value) if value.source else hash_of_key(tx, identity_key(tx, value))


@handles(hash)
def _hash(tx: Tracer, value: Value, /) -> Value | None:
    if isinstance(value, (Constant, ScalarValue)):
        return None
    method = attributes.special(tx, value, "__hash__")
    if method is NONE:
        raise constants.raised(tx, TypeError, f"unhashable type: '{name_in_errors(value.type)}'")
    result = constants.payload(tx, calls.call(tx, method, []))
    if not issubclass(result.type, int):
        raise constants.raised(tx, TypeError, "__hash__ method should return an integer")
    if isinstance(result, Address):
        return result
    number = int(constants.unwrap(tx, result))
    return Constant(number if number != -1 and -(2**63) <= number < 2**63 else hash(number))


@handles(tuple.__hash__)
def _tuple_hash(tx: Tracer, value: TupleValue, /) -> Value:
    return hash_of_key(tx, tuple(storage.to_key(tx, item) for item in storage.items(tx, value)))


@handles(iter)
def _iter(tx: Tracer, source: Value, sentinel: Value = ABSENT, /) -> Value:
    if sentinel is ABSENT:
        return iteration.get_iterator(tx, source)
    if not attributes.defines(tx, source, "__call__"):
        constants.fail_as(tx, iter, source, NONE)
    return calls.call_polyfill(tx, polyfills.iterate_until, source, sentinel)


@handles(next)
def _next(tx: Tracer, iterator: Value, default: Value = ABSENT, /) -> Value:
    try:
        return iteration.call_next(tx, iterator)
    except Raised as raised:
        if default is ABSENT or not exceptions.is_a(raised, StopIteration):
            raise
        return default


@handles(bool)
def _bool(tx: Tracer, value: Value = NONE, /) -> Value:
    return operators.to_bool(tx, value)


# The special methods that each function tries, in order.
_CONVERSIONS: dict[Any, tuple[str, ...]] = {
    int: ("__int__", "__index__"),
    float: ("__float__", "__index__"),
    **{function: (f"__{function.__name__}__",) for function in (round, math.floor, math.ceil, math.trunc)},
}


@handles_each(*_CONVERSIONS)
def _convert(function: Any, tx: Tracer, value: Value = ABSENT, /, *rest: Value, **kwargs: Value) -> Value | None:
    if value.type is function and not rest and not kwargs:
        return value
    if not isinstance(value, Object) or kwargs or (rest and function is not round):
        return None
    for name in _CONVERSIONS[function]:
        if (method := attributes.special(tx, value, name)) is not ABSENT:
            result = calls.call(tx, method, [arg for arg in rest if arg is not NONE])
            if not isinstance(function, type):
                return result
            if result.type is not (int if name == "__index__" else function):
                raise breaks.OPAQUE_OBJECT(f"a `{name}` that returns another type")
            return result if result.type is function else scalars.compute(tx, function, result)
    if function in (math.floor, math.ceil) and any(attributes.defines(tx, value, name) for name in _CONVERSIONS[float]):
        return calls.call(tx, Constant(function), [calls.call(tx, tx.class_value(float), [value])])
    if not isinstance(function, type) and is_python_class(value.type):
        constants.fail_as(tx, function, value, *rest)
    return None


@handles_each(min, max)
def _extremum(function: Any, tx: Tracer, /, *args: Value, **kwargs: Value) -> Value | None:
    # Between sizes the polyfill decides, so that the result is still known to be one of them.
    on_sizes = any(isinstance(a, ScalarValue) and a.source is None and not a.depends_on_data for a in args)
    shape = args[0] if len(args) == 1 and args[0].type is torch.Size else None
    if isinstance(shape, TupleValue) and len(sizes := storage.items(tx, shape)) > 2:
        args = tuple(map(tx.realize, sizes))  # a whole shape has too many orders to compile each
    if len(args) < 2 or kwargs or on_sizes or not all(map(scalars.is_scalar, args)):
        return None
    return scalars.compute(tx, function, *args)


@handles(operator.call)
def _call(tx: Tracer, function: Value, /, *args: Value, **kwargs: Value) -> Value | Frame:
    return calls.begin_call(tx, function, args, kwargs)


def _binary_handler(name: str, in_place: bool = False) -> Callable[..., Value]:
    return lambda tx, left, right, /: operators.binary(tx, name, left, right, in_place=in_place)


def _comparison_handler(name: str) -> Callable[..., Value]:
    return lambda tx, left, right, /: operators.compare(tx, name, left, right)


def _unary_handler(name: str) -> Callable[..., Value]:
    return lambda tx, operand, /: operators.unary(tx, name, operand)


for _op in operators.BINARY:
    handles(getattr(operator, f"__{_op}__"))(_binary_handler(_op))
    handles(getattr(operator, f"__i{_op}__"))(_binary_handler(_op, in_place=True))
for _op in operators.MIRRORED:
    handles(getattr(operator, _op))(_comparison_handler(_op))
for _op in operators.UNARY:
    handles(getattr(operator, _op))(_unary_handler(_op))
handles(abs)(_unary_handler("abs"))
handles(operator.inv)(_unary_handler("invert"))
handles(divmod)(_binary_handler("divmod"))
handles(pow)(_binary_handler("pow"))
handles(operator.truth)(lambda tx, value, /: operators.to_bool(tx, value))
handles(len)(operators.length)
handles(operator.index)(operators.index)
handles(operator.getitem)(operators.get_item)


for _inspector in (breakpoint, sys.settrace):
    handles(_inspector)(breaking(breaks.DEBUGGER, _inspector.__name__))
handles_named("pdb", "set_trace")(breaking(breaks.DEBUGGER, "set_trace"))


@handles(sys.getsizeof)
def _size_in_memory(tx: Tracer, /, *args: Value) -> None:
    """It depends on an object's history, and on which other objects have been made."""
    raise breaks.WholeSegment(breaks.DEBUGGER, "`sys.getsizeof` needs real objects from here on")
