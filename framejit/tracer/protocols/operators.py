"""Operators: arithmetic, comparison, truth, identity, hashing and subscripts."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from framejit.support.type_facts import C_CALLABLES, name_in_errors
from framejit.tracer import breaks, constants, scalars
from framejit.tracer.builtin import numpy_arrays, numpy_scalars, storage
from framejit.tracer.handlers import TORCH_RULES
from framejit.tracer.journal import step
from framejit.tracer.origins import is_users
from framejit.tracer.protocols import attributes, calls, iteration
from framejit.tracer.state import Tracer
from framejit.variables import (
    ABSENT,
    NONE,
    NOT_IMPLEMENTED,
    Address,
    ClassValue,
    Constant,
    DictValue,
    ListValue,
    Object,
    ScalarValue,
    SubclassValue,
    TensorValue,
    TupleValue,
    Value,
)

BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
UNARY = ("neg", "pos", "invert", "abs")
MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}

_SEQUENCES = (list, tuple, str, bytes, deque)
_SINGLETONS = (bool, types.NoneType, types.EllipsisType, types.NotImplementedType)


def _function(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    return function


def _declined(result: Value) -> bool:
    return result.type is types.NotImplementedType


def _try_method(tx: Tracer, owner: Value, name: str, other: Value) -> Value:
    method = attributes.special(tx, owner, name)
    return NOT_IMPLEMENTED if method is ABSENT else calls.call(tx, method, [other])


def _special_or_fail(tx: Tracer, name: str, function: Callable[..., Any], owner: Value, *operands: Value) -> Value:
    """Call the special method behind `function(owner, *operands)`, or raise that call's error if there is none."""
    method = attributes.special(tx, owner, name)
    if method is ABSENT:
        constants.fail_as(tx, function, owner, *operands)
    return calls.call(tx, method, operands)


def _is_torchs_own(tx: Tracer, value: Value, name: str) -> bool:
    """Whether it is a tensor, whose special method of this name nobody has replaced."""
    if not isinstance(value, TensorValue) or tx.sees_modes:
        return False
    method = attributes.lookup(tx, value.type, f"__{name}__")
    if method.type is types.FunctionType:
        return not is_users(constants.unwrap(tx, attributes.field(tx, method, "__code__")).co_filename)
    return isinstance(method, Constant)


def _is_number(value: Value) -> bool:
    is_plain = isinstance(value, (Constant, ScalarValue)) and issubclass(value.type, (int, float, complex))
    return is_plain or numpy_scalars.is_numpy_number(value)


def _is_tensor_operation(tx: Tracer, left: Value, right: Value, name: str, reflected: str) -> bool:
    if isinstance(left, TensorValue):
        return (isinstance(right, TensorValue) or _is_number(right)) and _is_torchs_own(tx, left, name)
    return isinstance(right, TensorValue) and _is_number(left) and _is_torchs_own(tx, right, reflected)


def _on_primitives(tx: Tracer, name: str, left: Value, right: Value) -> Value | None:
    if scalars.is_scalar(left) and scalars.is_scalar(right):
        if name == "divmod" and left.type is right.type is int and any(map(scalars.is_open, (left, right))):
            return tx.new_tuple([scalars.compute(tx, part, left, right) for part in (operator.floordiv, operator.mod)])
        return scalars.compute(tx, _function(name), left, right)
    has_numpy = numpy_scalars.is_outside_scalar(left) or numpy_scalars.is_outside_scalar(right)
    if has_numpy and (result := numpy_scalars.compute(tx, _function(name), left, right)) is not None:
        return result
    if name in ("eq", "ne") and Address in (type(left), type(right)) and left.type is right.type:
        return constants.boolean((left is right) == (name == "eq"))
    if isinstance(left, (Constant, ScalarValue)) and isinstance(right, (Constant, ScalarValue)):
        if name in ("eq", "ne") and (left is NONE or right is NONE):
            return constants.boolean((left is right) == (name == "eq"))
        return constants.fold(tx, _function(name), [left, right])
    return None


def _is_sequence_slot(tx: Tracer, value: Value, name: str) -> bool:
    """Concatenation and repetition come after the other operand's arithmetic."""
    method = attributes.lookup(tx, value.type, name)
    return isinstance(method, Constant) and getattr(method.value, "__objclass__", None) in _SEQUENCES


def binary(tx: Tracer, name: str, left: Value, right: Value, *, in_place: bool = False) -> Value:
    """binary_op1 and binary_iop1."""
    applied = "i" + name if in_place and isinstance(left, TensorValue) else name
    if _is_tensor_operation(tx, left, right, applied, "r" + name):
        return TORCH_RULES.call_operator(tx, _function(applied), [left, right], {})
    is_arithmetic = scalars.is_scalar(left) and scalars.is_scalar(right) and str not in (left.type, right.type)
    if (result := _on_primitives(tx, "i" * (in_place and not is_arithmetic) + name, left, right)) is not None:
        return result
    forward, reflected = (left, f"__{name}__", right), (right, f"__r{name}__", left)
    attempts = [forward]
    if right.type is not left.type:
        overrides = left.type in right.type.__mro__ and not identical(
            tx, attributes.lookup(tx, right.type, reflected[1]), attributes.lookup(tx, left.type, reflected[1])
        )
        attempts.insert(0 if overrides else 1, reflected)
    if in_place:
        attempts.insert(0, (left, f"__i{name}__", right))
    if name in ("add", "mul"):
        attempts.sort(key=lambda attempt: _is_sequence_slot(tx, attempt[0], attempt[1]))
    for attempt in attempts:
        if not _declined(result := _try_method(tx, *attempt)):
            return result
    constants.fail_as(tx, _function("i" * in_place + name), left, right)


def unary(tx: Tracer, name: str, operand: Value) -> Value:
    function = abs if name == "abs" else _function(name)
    if _is_torchs_own(tx, operand, name):
        return TORCH_RULES.call_operator(tx, _function(name), [operand], {})
    if scalars.is_scalar(operand):
        return scalars.compute(tx, function, operand)
    return _special_or_fail(tx, f"__{name}__", function, operand)


def compare(tx: Tracer, name: str, left: Value, right: Value) -> Value:
    """do_richcompare."""
    if _is_tensor_operation(tx, left, right, name, MIRRORED[name]):
        return TORCH_RULES.call_operator(tx, _function(name), [left, right], {})
    if (result := _on_primitives(tx, name, left, right)) is not None:
        return result
    kind = attributes.true_type(left)
    if kind is attributes.true_type(right) and not (kind is left.type is right.type):
        raise breaks.OPAQUE_OBJECT("this comparison of two methods written in C")
    attempts = [(left, f"__{name}__", right), (right, f"__{MIRRORED[name]}__", left)]
    if right.type is not left.type and left.type in right.type.__mro__:
        attempts.reverse()
    for owner, method, other in attempts:
        if isinstance(owner, TensorValue) and name in ("eq", "ne") and other.type in (str, types.NoneType):
            continue
        if owner.type in C_CALLABLES and other.type is not owner.type:
            continue
        if not _declined(result := _try_method(tx, owner, method, other)):
            return result
    if name in ("eq", "ne"):
        return constants.boolean(identical(tx, left, right) == (name == "eq"))
    constants.fail_as(tx, _function(name), left, right)


def equal(tx: Tracer, left: Value, right: Value) -> bool:
    """PyObject_RichCompareBool: identity counts as equality."""
    left, right = tx.realize(left), tx.realize(right)
    if ((isinstance(left, Object) or _is_nan(left)) and identical(tx, left, right)) or left is right:
        return True
    return truth(tx, compare(tx, "eq", left, right))


def _is_nan(value: Value) -> bool:
    real = value.value if isinstance(value, Constant) else value.hint if isinstance(value, ScalarValue) else None
    return isinstance(real, (float, complex)) and real != real


@functools.partial(step, subjects=2)
def identical(tx: Tracer, left: Value, right: Value) -> bool:
    if left is right:
        return True
    if left.type is not right.type:
        return False
    if left.source is not None and right.source is not None and left.type not in _SINGLETONS:
        same = _real(left) is _real(right)
        if not isinstance(left, ClassValue):
            tx.guard_same(left.source, right.source, same)
        return same
    if isinstance(left, (Constant, ScalarValue)) and isinstance(right, (Constant, ScalarValue)):
        return bool(constants.unwrap(tx, left) is constants.unwrap(tx, right))
    if isinstance(left, TupleValue) and isinstance(right, TupleValue) and left.type is tuple:
        return not storage.items(tx, left) and not storage.items(tx, right)
    if isinstance(left, TensorValue) and isinstance(right, TensorValue) and tx.graph.regions.is_in_use:
        tx.graph.regions.require_distinct(tx.graph.example(left), tx.graph.example(right))
    return False


def _real(value: Value) -> Any:
    assert isinstance(value, (ScalarValue, Object))
    return value.hint if isinstance(value, ScalarValue) else value.real


def truth(tx: Tracer, value: Value) -> bool:
    """PyObject_IsTrue."""
    if value.type is types.NotImplementedType:  # it warns or raises
        raise breaks.OPAQUE_OBJECT("`NotImplemented` as a condition")
    if isinstance(value, (Constant, ScalarValue)):
        return scalars.truth(tx, value)
    if isinstance(value, TensorValue):
        raise breaks.TENSOR_BRANCH()
    if isinstance(value, (DictValue, ListValue, TupleValue)) and value.type in storage.PLAIN_CONTAINERS:
        return not storage.is_empty(tx, value)
    method = attributes.special(tx, value, "__bool__")
    if method is not ABSENT:
        result = calls.call(tx, method, [])
        if result.type is not bool:
            raise constants.raised(
                tx, TypeError, f"__bool__ should return bool, returned {name_in_errors(result.type)}"
            )
        return truth(tx, result)
    return not attributes.defines(tx, value, "__len__") or truth(tx, length(tx, value))


def to_bool(tx: Tracer, value: Value, *, negated: bool = False) -> Value:
    """`bool(value)` or `not value`. For a number this is arithmetic, and decides nothing."""
    if isinstance(value, ScalarValue) and value.type is not str:
        is_itself = value.type is bool and not negated
        return value if is_itself else scalars.compute(tx, operator.eq if negated else operator.ne, value, Constant(0))
    return constants.boolean(truth(tx, value) != negated)


def length(tx: Tracer, value: Value) -> Value:
    result = index(tx, _special_or_fail(tx, "__len__", len, value))
    count = result.value if isinstance(result, Constant) else _real(result)
    if count is not None and not 0 <= count <= sys.maxsize:
        constants.fold(tx, lambda n: len(type("Sized", (), {"__len__": lambda _: n})()), [result])
    return result


def index(tx: Tracer, value: Value) -> Value:
    """PyNumber_Index. The result is an exact int, perhaps still open."""
    value = constants.payload(tx, value)
    if value.type is int:
        return value
    if isinstance(value, (Constant, ScalarValue)):
        return constants.fold(tx, lambda number: int(operator.index(number)), [value])
    result = _special_or_fail(tx, "__index__", operator.index, value)
    if issubclass(result.type, int) and result.type is not int:
        raise breaks.OPAQUE_OBJECT("an `__index__` that returns a subclass of int")
    if result.type is not int:
        raise constants.raised(tx, TypeError, f"__index__ returned non-int (type {name_in_errors(result.type)})")
    return result


def as_int(tx: Tracer, value: Value) -> int:
    number: int = constants.unwrap(tx, index(tx, value))
    return number


def contains(tx: Tracer, container: Value, item: Value) -> bool:
    """PySequence_Contains."""
    if container.type is range and isinstance(container, Constant) and item.type is int and scalars.is_known(item):
        return truth(tx, scalars.compute(tx, operator.contains, container, item))
    method = attributes.special(tx, container, "__contains__")
    if method is NONE:
        raise constants.raised(tx, TypeError, f"'{name_in_errors(container.type)}' object is not a container")
    if method is not ABSENT:
        return truth(tx, calls.call(tx, method, [item]))
    if not iteration.is_iterable(tx, container):
        constants.fail_as(tx, operator.contains, container, item)
    return search(tx, container, item)


def search(tx: Tracer, iterable: Value, wanted: Value) -> bool:
    return any(equal(tx, item, wanted) for item in iteration.iterate(tx, iterable))


def _tensor_index(tx: Tracer, index: Value) -> Value:
    """A tensor's index, with tensors for arrays. A list of `uint8` is a mask, which one of ints is not."""
    if "numpy" not in sys.modules:
        return index
    if isinstance(index, (TupleValue, ListValue)):
        if any(leaf.type is sys.modules["numpy"].uint8 for leaf in constants.leaves_of(tx, index)):
            raise breaks.OPAQUE_OBJECT("an index that holds a `numpy.uint8`")
        parts = [*map(tx.realize, storage.items(tx, index))] if index.type is tuple else []
        if any(map(numpy_arrays.is_any_array, parts)):
            return tx.new_tuple([_tensor_index(tx, part) for part in parts])
    if not numpy_arrays.is_any_array(index):
        return index
    tensor = calls.call(tx, Constant(torch.tensor), [index])
    assert isinstance(tensor, TensorValue)
    example = tx.graph.example(tensor)
    return tensor if example.dim() and example.dtype in (torch.int64, torch.int32, torch.bool) else index


def _has_subclass(tx: Tracer, *values: Value) -> bool:
    parts = (part for v in values for part in (storage.items(tx, v) if isinstance(v, TupleValue) else [v]))
    return any(isinstance(tx.realize(part), SubclassValue) for part in parts)


def get_item(tx: Tracer, container: Value, key: Value) -> Value:
    """PyObject_GetItem."""
    if _is_torchs_own(tx, container, "getitem") and not _has_subclass(tx, key):
        return TORCH_RULES.get_item(tx, container, _tensor_index(tx, key))
    method = attributes.special(tx, container, "__getitem__")
    if method is ABSENT and isinstance(container, ClassValue):
        method = attributes.find_attribute(tx, container, "__class_getitem__")
        if container.real is type:
            raise breaks.OPAQUE_OBJECT("a subscripted `type`")
    if method is ABSENT:
        constants.fail_as(tx, operator.getitem, container, key)
    return tx.realize(calls.call(tx, method, [key]))


def set_item(tx: Tracer, container: Value, key: Value, value: Value) -> None:
    if _is_torchs_own(tx, container, "setitem") and not _has_subclass(tx, key, value):
        TORCH_RULES.call_operator(tx, operator.setitem, [container, _tensor_index(tx, key), value], {})
    else:
        _special_or_fail(tx, "__setitem__", operator.setitem, container, key, value)


def delete_item(tx: Tracer, container: Value, key: Value) -> None:
    _special_or_fail(tx, "__delitem__", operator.delitem, container, key)
