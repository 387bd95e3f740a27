"""`__torch_function__`, of subclasses and of modes. It is Python, and so it is traced.

The modes and switches that traced code sets never reach the real thread. So no segment ends while one is set.
"""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from framejit.support.type_facts import find_in_mro
from framejit.torch_internals import functions
from framejit.torch_internals import overrides as native
from framejit.torch_internals.autograd_state import set_grad_enabled
from framejit.torch_internals.dispatch import function_mode_count, function_modes_apply
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles, handles_each
from framejit.tracer.protocols import attributes, calls, iteration
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import held_objects, subclasses
from framejit.tracer.torch_rules.operators import is_operator
from framejit.variables import (
    ABSENT,
    NONE,
    Constant,
    ListValue,
    Object,
    ScalarValue,
    TensorValue,
    TupleValue,
    Value,
)

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MANAGERS = (torch.device, *native.SWITCHES)
_ALSO_SEEN_BY_MODES = (set_grad_enabled, torch.device)


def _is_special(kind: type) -> bool:
    may_override = kind not in _PLAIN and kind.__module__ != "builtins"
    return may_override and bool(find_in_mro(kind.__mro__, "__torch_function__", None))


def _overrides(tx: Tracer, value: Value) -> bool:
    if (kind := tx.realize(value).type) in _PLAIN or tx.switched_off:
        return False
    method = attributes.lookup(tx, kind, "__torch_function__")
    return method is not ABSENT and not (isinstance(method, Constant) and method.value is native.NO_FUNCTION_OVERRIDE)


def _parts(tx: Tracer, values: Sequence[Value]) -> Iterator[Value]:
    for value in values:
        if isinstance(value, (TupleValue, ListValue)) and value.type is not torch.Size:
            items = storage.items(tx, value)
            yield from _parts(tx, getattr(items, "parts", items))  # a rolled loop's items stand there as one
        else:
            yield value


def intercept(tx: Tracer, real: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value | None:
    """The result of a call of one of torch's functions, if a mode is active or an argument is unusual."""
    is_getter = type(real) is types.MethodWrapperType
    is_known = is_getter or is_operator(real) or real is functions.sparse_mm
    if not (is_known or functions.registered_operator(real) is not None):
        if real is torch.autograd.grad and tx.sees_modes:
            raise breaks.TORCH_STATE("a torch function mode")
        if not (tx.sees_modes and any(real is function for function in _ALSO_SEEN_BY_MODES)):
            return None
    parts = [*_parts(tx, [*args, *kwargs.values()])]
    special = [tx.realize(part) for part in parts if _is_special(part.type)]
    if real in subclasses.CONSTRUCTORS:
        return None
    if not (special or tx.sees_modes):
        candidates = (tx.realize(part) for part in parts if part.type in held_objects.HELD_TYPES)
        held: list[Any] = [*filter(held_objects.is_held, candidates)]
        return held_objects.call(tx, real, args, kwargs, held) if held else None
    if tx.graph.derivatives.levels.kinds:
        raise breaks.TORCH_STATE("a torch.func transform around a subclass or mode")
    overriding = [value for value in special if _overrides(tx, value)]
    if overriding or tx.sees_modes:
        seen = _probe(tx, real, args, kwargs)
        if seen is not None and (tx.sees_modes or seen.reaches_arguments):
            return _dispatch(tx, seen, overriding * seen.reaches_arguments, args, kwargs)
    return subclasses.call_below_overrides(tx, real, args, kwargs) if special else None


def _stand_in(tx: Tracer, value: Value) -> Any:
    value = constants.payload(tx, tx.realize(value))
    if isinstance(value, ScalarValue):
        return value.type(1) if value.depends_on_data else value.hint
    if isinstance(value, (TupleValue, ListValue)):
        return (tuple if isinstance(value, TupleValue) else list)(_stand_in(tx, v) for v in storage.items(tx, value))
    if value.type is torch.SymInt:  # a ragged size
        return 1
    if value.type is slice:
        return slice(*(_stand_in(tx, bound) for bound in storage.bounds(tx, value)))
    if isinstance(value, TensorValue):
        return torch.empty((), dtype=tx.graph.example(value).dtype, device="meta")
    if _is_special(value.type):
        return torch.empty((), device="meta").as_subclass(native.Overriding if _overrides(tx, value) else torch.Tensor)
    return constants.unwrap(tx, value)


def _probe(tx: Tracer, real: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> native.Interception | None:
    stand_ins = [_stand_in(tx, arg) for arg in args], {name: _stand_in(tx, arg) for name, arg in kwargs.items()}
    try:
        return native.interception(real, *stand_ins)
    except (TypeError, ValueError, IndexError, RuntimeError) as refusal:
        raise breaks.TENSOR_OPERATOR(f"`{constants.name_of(real)}` ({str(refusal)[:100]})") from None


def _dispatch(
    tx: Tracer, seen: native.Interception, overriding: list[Value], args: Sequence[Value], kwargs: Mapping[str, Value]
) -> Value:
    """handle_torch_function_no_python_arg_parser."""
    ordered = subclasses.most_derived_first(overriding)
    function = Constant(seen.function) if type(seen.function) is types.MethodWrapperType else tx.pin(seen.function)
    listed = args[:1] if seen.lists_receiver and args[0].type is torch.Tensor else ordered
    given = [function, tx.new_tuple([tx.class_value(value.type) for value in listed]), tx.new_tuple(list(args))]
    given += [tx.new_dict(dict(kwargs))] * seen.passes_keywords
    if tx.sees_modes:
        mode = tx.function_modes.pop()
        try:
            result = calls.call_method(tx, mode[0], "__torch_function__", *given)
        finally:
            tx.function_modes.append(mode)
        if result.type is not types.NotImplementedType:
            return result
    for value in ordered:
        if attributes.lookup(tx, value.type, "__torch_function__").type is not classmethod:
            raise breaks.UNUSUAL_TENSOR(f"`{value.source or value.type.__name__}`")
        result = calls.call_method(tx, value, "__torch_function__", *given)
        if result.type is not types.NotImplementedType:
            return result
    raise breaks.TENSOR_OPERATOR(f"`{constants.name_of(seen.function)}` (no override takes it)")


@handles(types.MethodWrapperType.__call__)
def _call_getter(tx: Tracer, getter: Value, tensor: Value, /) -> Value | None:
    """An override gets `Tensor.shape.__get__` for `x.shape`."""
    if not isinstance(getter, Constant) or getter.value.__name__ != "__get__":
        return None
    return attributes.get_field(tx, tensor, getter.value.__self__)


@handles(torch.overrides.has_torch_function_unary, torch.overrides.has_torch_function_variadic)
def _has_torch_function(tx: Tracer, /, *values: Value) -> Value:
    return constants.boolean(any(tx.sees_modes or _overrides(tx, value) for value in values))


@handles(torch.overrides.has_torch_function)
def _any_has_torch_function(tx: Tracer, values: Value, /) -> Value | None:
    return _has_torch_function(tx, *storage.items(tx, values)) if isinstance(values, (TupleValue, ListValue)) else None


@handles(torch.overrides.handle_torch_function)
def _handle(tx: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    """Tracing must not resume in the middle of it."""
    function = tx.pin(torch.overrides.handle_torch_function)
    assert isinstance(function, Object)
    return calls.finish(tx, calls.inline(tx, function, args, kwargs))


@handles(torch.overrides.get_default_nowrap_functions)
def _unwrapped_getters(tx: Tracer, /) -> Value:
    return constants.wrap(tx, frozenset(torch.overrides.get_default_nowrap_functions()))


@handles(native.NO_FUNCTION_OVERRIDE)
def _without_override(tx: Tracer, function: Value, kinds: Value, args: Value, kwargs: Value = NONE, /) -> Value:
    keywords: Any = {} if kwargs is NONE else storage.entries(tx, kwargs)  # type: ignore[arg-type]
    with subclasses.overrides_off(tx):
        return calls.call(tx, function, iteration.unpack(tx, args), keywords)


# The thread's state


@handles(native.push_mode)
def _push(tx: Tracer, mode: Value, /) -> Value:
    tx.function_modes.append((mode, tx.new_object(mode.type)))
    return NONE


@handles(native.pop_mode)
def _pop(tx: Tracer, /) -> Value | None:
    return tx.function_modes.pop()[0] if tx.function_modes else None


handles(function_mode_count)(lambda tx, /: Constant(function_mode_count() + len(tx.function_modes)))
handles(function_modes_apply)(lambda tx, /: constants.boolean(tx.sees_modes))
handles(native.subclasses_apply)(lambda tx, /: constants.boolean(tx.switched_off == native.NOTHING))
handles(native.nothing_applies)(lambda tx, /: constants.boolean(tx.switched_off == native.EVERYTHING))


@handles(*(kind.__enter__ for kind in _MANAGERS))
def _enter(tx: Tracer, manager: Value, /) -> Value | None:
    """`with torch.device(...)`, or one of the switches."""
    is_device = manager.type is torch.device
    if manager.source is not None or (is_device and tx.switched_off == native.EVERYTHING):
        return None
    tx.function_blocks.append((tx.new_object(manager.type), tx.switched_off, tx.graph.default_device))
    if is_device:
        tx.graph.default_device = constants.unwrap(tx, manager)
        return manager
    tx.switched_off = max(tx.switched_off, native.SWITCHES[manager.type])
    if tx.switched_off == native.EVERYTHING:
        tx.graph.default_device = None
    return NONE


@handles(*(kind.__exit__ for kind in _MANAGERS))
def _exit(tx: Tracer, manager: Value, /, *exception: Value) -> Value | None:
    if not tx.function_blocks or tx.function_blocks[-1][0].type is not manager.type:
        return None
    _, tx.switched_off, tx.graph.default_device = tx.function_blocks.pop()
    return NONE


handles_each(*native.SWITCHES)(lambda kind, tx, /: tx.new_object(kind))
