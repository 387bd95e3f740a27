"""Small NumPy arrays that traced code computes from constants. NumPy does the work, once, while tracing.

The real array belongs to the trace alone. If it has to outlive the segment, CPython makes it again.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from framejit.support.type_facts import C_METHODS
from framejit.tracer import breaks, constants
from framejit.tracer.state import Tracer
from framejit.variables import Constant, IteratorValue, Object, ScalarValue, Value

MOST_ELEMENTS = 16_384

# Each gives new values or a view, and has no effect. The same names serve for the methods of arrays.
_PURE = frozenset(
    """
    all allclose amax amin any append arange argmax argmin argsort argwhere around array array_equal array_split asarray
    ascontiguousarray astype atleast_1d atleast_2d bincount blackman broadcast_to clip column_stack concatenate convolve
    copy count_nonzero cross cumprod cumsum diag diagonal diff dot dstack expand_dims eye flatnonzero flatten flip
    fliplr flipud full full_like geomspace hamming hanning hstack identity indices inner interp isclose isin isscalar
    item ix_ kaiser kron linspace logspace max mean median meshgrid min moveaxis ndim nonzero ones ones_like outer pad
    percentile prod ravel repeat reshape roll rot90 round searchsorted shape size split squeeze stack std sum swapaxes
    take tensordot tile tolist trace transpose tri tril tril_indices triu triu_indices unique var vstack where zeros
    zeros_like
    """.split()  # noqa: SIM905
)
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_SPECIAL = {f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")}
_SPECIAL |= {f"__{name}__" for name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "abs", "invert", "bool", "len")}
_SPECIAL |= {"__getitem__", "__setitem__", "__contains__", "__iter__"}
_FIELDS = ("shape", "ndim", "size", "dtype", "T")


def is_array(value: Value) -> bool:
    return type(value) is Object and value.source is None and _is_numpys(value.type, "ndarray")


def is_any_array(value: Value) -> bool:
    """One of those, or a plain array from outside."""
    return type(value) is Object and value.type is getattr(sys.modules.get("numpy"), "ndarray", None)


def _is_numpys(kind: type, name: str) -> bool:
    return kind.__module__.startswith("numpy") and issubclass(kind, getattr(sys.modules["numpy"], name))


def is_pure(real: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy is None or not type(real).__module__.startswith(("numpy", "builtins")):
        return False
    if type(real) in C_METHODS:
        is_numpys = _is_numpys(real.__objclass__, "ndarray") or _is_numpys(real.__objclass__, "generic")
        return is_numpys and (real.__name__ in _PURE or real.__name__ in _SPECIAL)
    name = getattr(real, "__name__", None)
    return is_elementwise(real) or (name in _PURE and vars(numpy).get(name) is real)


def is_elementwise(real: Any) -> bool:
    """A ufunc, or a type such as `float32`, which converts numbers."""
    return type(real) is sys.modules["numpy"].ufunc or (type(real) is type and _is_numpys(real, "number"))


def array_of(tx: Tracer, value: Value) -> Any:
    """The real array."""
    assert isinstance(value, Object)
    if any(sys.modules["numpy"].may_share_memory(value.real, lent) for lent in tx.lent_arrays):
        raise breaks.OPAQUE_OBJECT("a NumPy array that shares its memory with a tensor")
    return value.real


def fold(tx: Tracer, function: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value | None:
    """None if an argument is not constant, or NumPy would warn or raise."""
    arrays: dict[int, Value] = {}
    given = tx.new_tuple([tx.new_tuple(list(args)), tx.new_dict(dict(kwargs))])
    parts = constants.leaves_of(tx, given)
    if not all(is_array(part) or _is_constant(tx, part) for part in parts):
        return None
    if hints := [part.hint for part in parts if isinstance(part, ScalarValue) and not part.settled]:
        tx.require_steady(tx.frame.location, hints, f"an argument of `{constants.name_of(function)}`")

    def real(tx: Tracer, value: Value) -> Any:
        arrays[id(getattr(value, "real", None))] = value
        return array_of(tx, value) if is_array(value) else constants.unwrap(tx, value)

    reals, keywords = constants.copy(tx, given, real)
    for array in filter(is_array, arrays.values()) if _may_write(function, keywords) else ():
        tx.write_to(array)  # type: ignore[arg-type]
    try:
        with sys.modules["numpy"].errstate(all="raise"):
            result = function(*reals, **keywords)
    except (ArithmeticError, LookupError, TypeError, ValueError, Warning):
        raise breaks.NATIVE_CALL(constants.name_of(function)) from None
    if function.__name__ == "__iter__":
        return tx.new(IteratorValue(type(result), lambda: next((_wrap(tx, item) for item in result), None)))
    return arrays[id(result)] if id(result) in arrays and result is not None else _wrap(tx, result)


def _is_constant(tx: Tracer, value: Value) -> bool:
    return constants.is_plain(tx, value) and not (isinstance(value, ScalarValue) and value.depends_on_data)


def _may_write(function: Any, keywords: Mapping[str, Any]) -> bool:
    return "out" in keywords or function.__name__ == "__setitem__" or function.__name__[3:-2] in _OPERATORS


def get_field(tx: Tracer, array: Value, descriptor: Any) -> Value:
    if descriptor.__name__ not in _FIELDS:
        raise breaks.OPAQUE_OBJECT(f"`ndarray.{descriptor.__name__}`")
    return _wrap(tx, descriptor.__get__(array_of(tx, array)))


def _wrap(tx: Tracer, real: Any) -> Value:
    if type(real) in (list, tuple):
        items = [_wrap(tx, item) for item in real]
        return tx.new_list(items) if type(real) is list else tx.new_tuple(items)
    if _is_numpys(type(real), "dtype"):
        return Constant(real)
    if type(real) is not sys.modules["numpy"].ndarray:
        return constants.wrap(tx, real)
    if real.size > MOST_ELEMENTS or real.dtype.kind not in "biuf":
        raise breaks.OPAQUE_OBJECT(f"a NumPy array that is not real numbers, or has over {MOST_ELEMENTS:,} of them")
    array = tx.new_object(type(real))
    array.real = real
    return array
