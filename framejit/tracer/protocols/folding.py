"""Which callables written in C may be run while tracing, on copies of plain data."""

from __future__ import annotations

import _operator
import bisect
import builtins
import cmath
import keyword
import math
import operator
import os
import random
import re
import struct
import sys
import time
import types
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import torch

from framejit.support.type_facts import C_METHODS, is_placement
from framejit.tracer import constants
from framejit.tracer.builtin import storage, twins
from framejit.tracer.frame import GeneratorValue
from framejit.tracer.protocols import attributes, calls, iteration, operators
from framejit.tracer.state import Tracer
from framejit.variables import NOT_IMPLEMENTED, IteratorValue, Object, Value

_NUMBERS = (int, float, complex, bool)
_IMMUTABLE = (
    *_NUMBERS,
    *(str, bytes, range, slice, tuple, object, types.NoneType, types.EllipsisType, types.CodeType),
    *(re.Pattern, re.Match, torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo),
)
_IMPURE_METHODS = ("__enter__", "__exit__", "__setattr__", "__delattr__", "__sizeof__", "__reduce__", "__reduce_ex__")
_BUILTINS = "abs all any ascii bin chr divmod format hash hex len max min oct ord pow repr round sum"
_FUNCTIONS = {
    id(function): function
    for function in (
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *(f for module in (math, cmath) for f in vars(module).values() if isinstance(f, types.BuiltinFunctionType)),
        *(*_NUMBERS, str, bytes, range, str.maketrans, bytes.maketrans, sys.intern, os.fspath, operator.index),
        *(torch.device, torch.finfo, torch.iinfo, list.__repr__, dict.__repr__),
        *(keyword.iskeyword, struct.pack, struct.unpack, struct.calcsize, bisect.bisect_left, bisect.bisect_right),
    )
}
_TAKE_ITERABLES = {id(function) for function in (str.join, bytes.join, bytes, math.fsum, math.dist)}
_TAKE_INDICES = {
    *map(id, (hex, oct, bin, chr, math.gcd, math.lcm, math.factorial, math.comb, math.perm, math.isqrt, slice.indices)),
    *(id(kind.__getitem__) for kind in (str, bytes, range)),
    *(id(vars(kind)[name]) for kind in (str, bytes) for name in ("__mul__", "__rmul__")),
}
_ON_FLOATS = "sqrt exp log1p pow sin cos tan tanh atan2 fabs fmod copysign remainder hypot isclose isnan isinf isfinite"
_TAKE_FLOATS = {id(getattr(math, name)) for name in _ON_FLOATS.split()}
_ARITHMETIC = re.compile(r"__(r?(add|sub|mul|(true|floor)div|mod|divmod|pow|[lr]shift|and|or|xor)|eq|ne|[lg][te])__")
_DICT_WRITERS = ("__setitem__", "__delitem__", "pop", "popitem", "setdefault", "update", "clear")
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()))
_CONTAINERS = (list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict)


def is_pure(real: Any) -> bool:
    if id(real) in _FUNCTIONS or (isinstance(real, type) and is_placement(real)):
        return True
    if type(real) in C_METHODS or type(real) is types.ClassMethodDescriptorType:
        return real.__objclass__ in _IMMUTABLE and real.__name__ not in _IMPURE_METHODS
    if type(real) is types.BuiltinFunctionType:
        return type(real.__self__) in (str, bytes, re.Pattern)
    return False


def can_rehearse(real: Any) -> bool:
    """Whether it is harmless to call on stand-ins, to learn its error."""
    owner = getattr(real, "__objclass__", None) or getattr(real, "__self__", None)
    is_harmless = owner is builtins and real not in (eval, exec, compile, breakpoint, builtins.__build_class__)
    return is_pure(real) or owner in _CONTAINERS or owner is _operator or is_harmless or real in (range, slice)


def bypasses_order(method: Any, receiver: type) -> bool:
    """Whether it is a method of dict that leaves an OrderedDict's own list of keys out of step."""
    return method.__objclass__ is dict and method.__name__ in _DICT_WRITERS and issubclass(receiver, OrderedDict)


def has_side_effects(real: Any) -> bool:
    receiver = getattr(real, "__objclass__", None) or getattr(real, "__self__", None)
    if receiver is random.Random.__base__ or receiver is time:
        return True
    return real in (print, input, open, warnings.warn) or getattr(receiver, "__module__", "") == "_io"


def try_fold(
    tx: Tracer, real: Any, args: list[Value], kwargs: Mapping[str, Value], *, is_last_resort: bool
) -> Value | None:
    if not (is_pure(real) or _is_bound_method(real, args)):
        return None
    if id(real) in _TAKE_ITERABLES:
        args = [_listed(tx, arg, real) if place == len(args) - 1 else arg for place, arg in enumerate(args)]
    if id(real) in _TAKE_INDICES:
        args = [_as_index(tx, arg) for arg in args]
    if id(real) in _TAKE_FLOATS:
        args = [_as_float(tx, arg) for arg in args]
    is_method = type(real) in C_METHODS
    if is_method and real.__objclass__ is not object:
        # The method reads an int's or a str's contents directly, whatever a subclass overrides.
        is_formatting = "format" in real.__name__ or real is str.__mod__
        keeps = is_formatting or real.__objclass__ not in (*_NUMBERS, str, re.Pattern)
        args = [constants.payload(tx, arg) if place == 0 or not keeps else arg for place, arg in enumerate(args)]
    given = (*args, *kwargs.values())
    if all(constants.is_plain(tx, arg, mutable=is_last_resort) for arg in given):
        is_costless = is_last_resort or not any(constants.has_open_part(tx, arg) for arg in given)
        return constants.fold(tx, real, args, kwargs) if is_costless else None
    if any(map(twins.is_twin, args)) and getattr(real, "__objclass__", real) is bytes:
        return twins.call(tx, real, args, kwargs)
    if is_method and len(args) == 2 and _ARITHMETIC.fullmatch(real.__name__) and _declines(real, args[1].type):
        return NOT_IMPLEMENTED
    return None


def _is_bound_method(real: Any, args: list[Value]) -> bool:
    """Whether it is a method or property, made by pybind11, of a constant of torch's."""
    is_constant = bool(args) and (args[0].type is torch.FunctionSchema or is_placement(args[0].type))
    return is_constant and type(real) is types.BuiltinFunctionType and (real.__module__ or "torch").startswith("torch")


def _as_index(tx: Tracer, value: Value) -> Value:
    if value.type is slice:
        return storage.new_slice(tx, *(_as_index(tx, bound) for bound in storage.bounds(tx, value)))
    has_index = isinstance(value, Object) and attributes.defines(tx, value, "__index__")
    return operators.index(tx, value) if has_index else value


def _as_float(tx: Tracer, value: Value) -> Value:
    """PyFloat_AsDouble, for a `Fraction` or a number of the user's."""
    if issubclass(value.type, float):
        return constants.payload(tx, value)
    is_number = isinstance(value, Object) and attributes.defines(tx, value, "__float__")
    return calls.call(tx, tx.class_value(float), [value]) if is_number else value


def _listed(tx: Tracer, value: Value, function: Any) -> Value:
    """`bytes` looks for a buffer and for special methods first."""
    is_sure = isinstance(value, (GeneratorValue, IteratorValue)) or value.type in (list, *_VIEWS)
    if is_sure or (function is not bytes and isinstance(value, Object) and iteration.is_iterable(tx, value)):
        return tx.new_list([constants.payload(tx, tx.realize(item)) for item in iteration.unpack(tx, value)])
    return value


def _declines(method: Any, other: type) -> bool:
    """Whether an operator method of an immutable type answers NotImplemented to an operand of this type."""
    buffers = () if method.__objclass__ in _NUMBERS else (bytearray, memoryview)
    if issubclass(other, (*_NUMBERS, method.__objclass__, *buffers)):
        return False
    is_comparison = len(method.__name__) == len("__eq__") and method.__name__ != "__or__"
    return is_comparison or method.__objclass__ in _NUMBERS
