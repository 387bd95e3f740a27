"""Objects written in C that hold only plain data: buffers, locks, seeded generators and dates.

For one that traced code makes, the trace makes a real twin, which nothing else can reach, and calls its real methods.
If the object has to outlive the segment, CPython makes it again.
"""

from __future__ import annotations

import array
import datetime
import functools
import io
import random
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from framejit.guards.sources import MISSING
from framejit.support.type_facts import C_METHODS, LOCKS, native_base
from framejit.tracer import constants
from framejit.tracer.state import Tracer
from framejit.variables import NONE, ClassValue, Constant, IteratorValue, Object, ScalarValue, Value

_Twister: Any = random.Random.__base__
_VALUES = (datetime.date, datetime.timedelta)  # these refer to nothing, so guards can also ask an outside one
_IMMUTABLE = (*_VALUES, datetime.datetime, struct.Struct)
KINDS = frozenset({*_IMMUTABLE, *LOCKS, _Twister, bytearray, array.array, io.BytesIO, io.StringIO})
_MAKERS = {id(maker) for maker in (threading.Lock, *(vars(kind).get("__new__") for kind in KINDS)) if maker}

# These tell or change more than the object's contents: its address, its attributes, the locale or the time zone.
_IMPURE = frozenset(
    """
    __getattribute__ __setattr__ __delattr__ __del__ __sizeof__ __alloc__ __getstate__ __setstate__ __dict__ __format__
    buffer_info astimezone strftime timestamp _acquire_restore _release_save _at_fork_reinit
    """.split()  # noqa: SIM905
)
# All that does not depend on what a subclass is called, or overrides.
_FOR_SUBCLASSES = frozenset(
    """
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __hash__ __bool__ year month day days seconds microseconds
    isoformat random getrandbits seed getstate setstate
    """.split()  # noqa: SIM905
)


def is_twin(value: Value) -> bool:
    return type(value) is Object and value.source is None and type(value.real) in KINDS


def _is_outside_value(value: Value) -> bool:
    return type(value) is Object and value.source is not None and native_base(value.type) in _VALUES


def is_known(value: Value) -> bool:
    return is_twin(value) or _is_outside_value(value)


def has_method(function: Any, args: Sequence[Value]) -> bool:
    """Whether it makes such an object, or is a method of one."""
    if type(function) not in C_METHODS:
        return id(function) in _MAKERS
    return function.__objclass__ is not object and function.__name__ not in _IMPURE and is_known(args[0])


def call(tx: Tracer, function: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value | None:
    """A call of a method, or of one of `bytes`. None if the result may not be eager's."""
    name, made = function.__name__, None
    if name == "__new__":
        if not (args and isinstance(args[0], ClassValue) and _may_make(function.__self__, args[0].real)):
            return None
        if args[0].real in tx.policy.escaped_types:
            return None
        function, made, args = functools.partial(function, function.__self__), args[0].real, args[1:]
    elif name == "__exit__" and len(args) == 4:
        args = [args[0], NONE, NONE, NONE]
    given = tx.new_tuple([tx.new_tuple(list(args)), tx.new_dict(dict(kwargs))])
    parts = constants.leaves_of(tx, given)
    objects = [part for part in parts if isinstance(part, Object) and is_known(part)]
    if not all(part in objects or constants.is_plain(tx, part) for part in parts) or _is_unforeseeable(name, args):
        return None
    if any(map(_may_override, objects)) and name not in _FOR_SUBCLASSES:
        return None
    if any(part.source for part in objects):
        return None if kwargs or made is not None else _ask(tx, function, args)
    if hints := [part.hint for part in parts if isinstance(part, ScalarValue) and not part.settled]:
        tx.require_steady((tx.frame.location, given.serial), hints, "the data of this object")
    tx.journal = None  # another layer needs twins of its own
    for twin in objects:
        if type(twin.real) not in _IMMUTABLE:
            tx.write_to(twin)
    reals, keywords = constants.copy(tx, given, lambda tx, value: vars(value)["real"])
    result = constants.attempt(tx, function, *reals, **keywords)
    if made is not None:
        return _track(tx, result, made)
    return next((twin for twin in objects if twin.real is result), None) or _wrap(tx, result)


def _may_make(base: type, kind: type) -> bool:
    return kind is base or (base in (*_VALUES, _Twister) and native_base(kind) is base)


def _may_override(value: Object) -> bool:
    return value.type not in KINDS or bool(value.attributes and value.attributes.entries)


def _is_unforeseeable(name: str, args: Sequence[Value]) -> bool:
    """A seed from the operating system, a text with an address in it, or a wait for a lock."""
    real: Any = args[0].real if args and isinstance(args[0], Object) else MISSING
    if type(real) is _Twister:
        return name in ("seed", "__init__") and (len(args) == 1 or args[1] is NONE)
    if type(real) in (*LOCKS, io.BytesIO, io.StringIO) and name == "__repr__":
        return True
    return type(real) is LOCKS[0] and name.startswith(("acquire", "__enter__")) and real.locked()


def _ask(tx: Tracer, function: Any, args: Sequence[Value]) -> Value | None:
    """With an operand from outside, the guards make the call."""
    fixed = (Constant(vars(arg)["real"]) if is_twin(arg) else arg for arg in args)
    known = constants.as_query_arguments(tx, *fixed)
    if known is None or any(is_twin(arg) and native_base(arg.type) not in _VALUES for arg in args):
        return None
    return constants.attempt(tx, tx.query, function, *known)  # type: ignore[no-any-return]


def get_field(tx: Tracer, owner: Object, descriptor: Any) -> Value:
    if owner.source is not None:
        return tx.query(descriptor.__get__, owner, template="{}." + descriptor.__name__)
    return _wrap(tx, constants.attempt(tx, descriptor.__get__, owner.real))


def _track(tx: Tracer, real: Any, kind: type) -> Object:
    twin = tx.new_object(kind)
    twin.real = real
    return twin


def _wrap(tx: Tracer, real: Any) -> Value:
    if type(real) in KINDS:
        return _track(tx, real, type(real))
    if type(real).__name__.endswith("iterator"):
        return tx.new(IteratorValue(type(real), lambda: next((_wrap(tx, item) for item in real), None)))
    if type(real) in (list, tuple) and any(type(item) in KINDS for item in real):
        return (tx.new_list if type(real) is list else tx.new_tuple)([_wrap(tx, item) for item in real])
    return constants.wrap(tx, real)
