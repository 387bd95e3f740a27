"""Tensor subclasses, below their `__torch_function__`.

A subclass with data of its own is a plain tensor in the graph. A wrapper only has metadata, and its operators go to its
`__torch_dispatch__`, which is traced where no gradient is needed.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from framejit.guards.kinds import Equals
from framejit.guards.sources import Computed
from framejit.support.nested import leaves
from framejit.torch_internals import overrides as native
from framejit.torch_internals.tensor_layout import is_plain_tensor
from framejit.torch_internals.tensors import TensorBase
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import tensors
from framejit.tracer.torch_rules.operators import call_operator
from framejit.variables import (
    ABSENT,
    FALSE,
    NONE,
    ClassValue,
    Constant,
    ListValue,
    SubclassValue,
    TensorValue,
    TupleValue,
    Value,
)

CONSTRUCTORS = (TensorBase.as_subclass, native.make_subclass, native.make_wrapper_subclass)

# The plain tensor is an alias, with a history of its own.
_ABOUT_HISTORY = ("grad", "grad_fn", "is_leaf", "retains_grad", "requires_grad_")
_ABOUT_METADATA = """
    size dim ndimension numel nelement stride is_contiguous element_size is_floating_point is_complex get_device
    shape ndim dtype device layout requires_grad itemsize nbytes is_cpu is_cuda is_meta is_xpu is_mps is_sparse
    is_nested is_quantized is_mkldnn
""".split()  # noqa: SIM905


def _refusal(value: Value) -> breaks.GraphBreak:
    return breaks.UNUSUAL_TENSOR(f"`{value.source or value.type.__name__}`")


def most_derived_first(values: Sequence[Value]) -> list[Value]:
    """One of each type, in the order in which torch asks them."""
    ordered: list[Value] = []
    for value in values:
        if all(value.type is not other.type for other in ordered):
            bases = (place for place, other in enumerate(ordered) if other.type in value.type.__mro__)
            ordered.insert(next(bases, len(ordered)), value)
    return ordered


@contextlib.contextmanager
def overrides_off(tx: Tracer) -> Iterator[None]:
    before, tx.switched_off = tx.switched_off, max(tx.switched_off, native.SUBCLASSES)
    try:
        yield
    finally:
        tx.switched_off = before


def _is_wrapper(tx: Tracer, kind: type) -> bool:
    method = attributes.lookup(tx, kind, "__torch_dispatch__")
    return not (isinstance(method, Constant) and method.value is native.NO_DISPATCH_OVERRIDE)


def plain_of(tx: Tracer, value: Value) -> TensorValue:
    """The tensor that has its data, or for a wrapper just its metadata."""
    if isinstance(value, TensorValue):
        return value
    if not isinstance(value, SubclassValue):
        raise _refusal(value)
    if value.plain is None:
        value.plain = _outline(tx, value) if _is_wrapper(tx, value.type) else _alias(tx, value)
        value.plain.shown_as = value
    return value.plain


def _alias(tx: Tracer, value: SubclassValue) -> TensorValue:
    if not is_plain_tensor(value.real):
        raise _refusal(value)
    source = Computed(native.recast, value.source, torch.Tensor, template="{}")
    alias = tx.read(source, native.recast(value.real, torch.Tensor))
    assert isinstance(alias, TensorValue)
    return alias


def _outline(tx: Tracer, value: SubclassValue) -> TensorValue:
    if native.answers_for_its_sizes(value.real):
        raise _refusal(value)
    sizes, strides, dtype, device, requires_grad = outline = native.outline_of(value.real)
    tx.require_steady(value.source, sizes, f"the shape of `{value.source}`")
    tx.guard(Equals(Computed(native.outline_of, value.source, template="the metadata of {}"), outline))
    return tx.graph.tensor(
        tx.graph.shapes.empty_strided(sizes, strides, dtype, device).requires_grad_(requires_grad), None
    )


def _map(tx: Tracer, value: Value, change: Callable[[Value], Value]) -> Value:
    value = tx.realize(value)
    if not isinstance(value, (TupleValue, ListValue)) or value.type is torch.Size:
        return change(value)
    items = [_map(tx, item, change) for item in storage.items(tx, value)]
    return tx.new_tuple(items, value.type) if isinstance(value, TupleValue) else tx.new_list(items)


def call_below_overrides(tx: Tracer, real: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
    """An operator, or an attribute's getter, with a subclass among its arguments."""
    is_getter, found = type(real) is types.MethodWrapperType, []
    name = getattr(real.__self__ if is_getter else real, "__name__", "")

    def plain(value: Value) -> Value:
        if isinstance(value, SubclassValue):
            found.append(value)
            return plain_of(tx, value)
        return value

    args, kwargs = [_map(tx, arg, plain) for arg in args], {key: _map(tx, arg, plain) for key, arg in kwargs.items()}
    if not found or name in _ABOUT_HISTORY:
        raise _refusal(found[0]) if found else breaks.UNUSUAL_TENSOR(f"an argument of `{constants.name_of(real)}`")
    if name not in _ABOUT_METADATA and any(_is_wrapper(tx, value.type) for value in found):
        with overrides_off(tx):
            return _dispatch_each(tx, real, args, kwargs, found[0])
    modes, tx.function_modes = tx.function_modes, []
    try:
        first = args[0] if args else None
        if is_getter and isinstance(first, TensorValue):
            result = tensors.get_attribute(tx, first, real.__self__)
        else:
            result = calls.call(tx, tx.pin(real), args, kwargs)
    finally:
        tx.function_modes = modes
    return _map(tx, result, _shown)


def _shown(value: Value) -> Value:
    return (isinstance(value, TensorValue) and value.shown_as) or value


# Wrappers


def _dispatch_each(tx: Tracer, real: Any, args: Sequence[Value], kwargs: Mapping[str, Value], wrapper: Value) -> Value:
    """torch turns the call into ATen operators, and hands each to the subclass."""
    known: dict[int, Value] = {}

    def stand_in(tx: Tracer, value: Value) -> Any:
        if not isinstance(value, TensorValue):
            return constants.unwrap(tx, value)
        example = tx.graph.example(value)
        if example.requires_grad and tx.graph.modes.grad:
            raise _refusal(wrapper)
        sizes, strides = (constants.unwrap(tx, calls.call_method(tx, value, name)) for name in ("size", "stride"))
        tensor = torch.empty_strided(sizes, strides, dtype=example.dtype, device="meta")
        known[id(tensor)], devices[0] = _shown(value), example.device
        return tensor

    def tracked(real: Any) -> Value:
        if isinstance(real, (list, tuple)):
            return (tx.new_list if isinstance(real, list) else tx.new_tuple)([*map(tracked, real)])
        if isinstance(real, torch.Tensor) and id(real) not in known:
            raise _refusal(wrapper)
        is_meta = isinstance(real, torch.device) and real.type == "meta"
        return (
            known[id(real)] if isinstance(real, torch.Tensor) else constants.wrap(tx, devices[0] if is_meta else real)
        )

    devices: dict[int, torch.device] = {}
    if tx.function_modes or any(is_on for is_on, _ in tx.graph.modes.autocast):
        raise _refusal(wrapper)
    stand_ins = constants.copy(tx, tx.new_tuple([tx.new_list(list(args)), tx.new_dict(dict(kwargs))]), stand_in)
    try:
        result, operators = native.dispatched_calls(real, *stand_ins)
    except (RuntimeError, TypeError, ValueError, IndexError):
        raise _refusal(wrapper) from None
    for op, op_args, op_kwargs, outputs in operators:
        values = _dispatch(tx, op, [*map(tracked, op_args)], {key: tracked(arg) for key, arg in op_kwargs.items()})
        reals, parts = leaves(outputs), constants.leaves_of(tx, values)
        if len(reals) != len(parts) or not all(isinstance(output, torch.Tensor) for output in reals):
            raise _refusal(wrapper)
        known |= dict(zip(map(id, reals), parts, strict=True))
    return tracked(result)


def _dispatch(tx: Tracer, op: Any, args: list[Value], kwargs: dict[str, Value]) -> Value:
    given = tx.new_tuple(args), tx.new_dict(dict(kwargs))
    parts = [part for group in given for part in constants.leaves_of(tx, group) if isinstance(part, SubclassValue)]
    wrappers = most_derived_first([part for part in parts if _is_wrapper(tx, part.type)])
    if not wrappers:
        return calls.call(tx, tx.pin(op), args, kwargs)
    kinds = tx.new_tuple([tx.class_value(value.type) for value in wrappers])
    for value in wrappers:
        result = calls.call_method(tx, value, "__torch_dispatch__", tx.pin(op), kinds, *given)
        outputs = [part for part in constants.leaves_of(tx, result) if isinstance(part, TensorValue)]
        if tx.graph.modes.grad and any(tx.graph.example(output).requires_grad for output in outputs):
            break  # eager runs it below autograd
        if result.type is not types.NotImplementedType:
            return result
    raise _refusal(wrappers[0])


@handles(native.correct_aliasing)
def _correct_aliasing(tx: Tracer, op: Value, args: Value, kwargs: Value, result: Value, /) -> Value | None:
    """For a view, it makes two wrappers share a storage that has no data."""
    return None if native.writes(getattr(op, "real", None)) else result


# Making instances


def _instance(tx: Tracer, kind: ClassValue, plain: Value, maker: Any, *args: Value, **kwargs: Value) -> Value:
    assert isinstance(plain, TensorValue)
    if attributes.lookup(tx, kind.real, "__del__") is not ABSENT:
        raise breaks.OPAQUE_OBJECT(f"the lifetime of a `{kind.real.__name__}`, which has a `__del__`")
    instance = plain.shown_as = tx.new(SubclassValue(kind.real))
    instance.plain, instance.recipe = plain, (maker, args, kwargs)
    return instance


def _recast(tx: Tracer, tensor: Value, kind: Value, op: Any) -> Value | None:
    if not (isinstance(kind, ClassValue) and issubclass(kind.real, torch.Tensor)) or kind.real is torch.nn.Parameter:
        return None
    if tx.graph.derivatives.levels.kinds or _is_wrapper(tx, kind.real) or _is_wrapper(tx, tensor.type):
        return None
    plain = call_operator(tx, op, [plain_of(tx, tensor)], {})
    return plain if kind.real is torch.Tensor else _instance(tx, kind, plain, native.recast, plain, kind)


@handles(TensorBase.as_subclass)
def _as_subclass(tx: Tracer, tensor: Value, /, cls: Value) -> Value | None:
    return _recast(tx, tensor, cls, torch.ops.aten.alias.default)


@handles(native.make_subclass)
def _make_subclass(tx: Tracer, kind: Value, data: Value, /, require_grad: Value = FALSE) -> Value | None:
    is_tensor = issubclass(data.type, torch.Tensor)
    return (
        _recast(tx, data, kind, torch.Tensor.detach) if is_tensor and not constants.unwrap(tx, require_grad) else None
    )


@handles(native.make_wrapper_subclass)
def _make_wrapper(tx: Tracer, kind: Value, size: Value, /, strides: Value = NONE, **options: Value) -> Value | None:
    plain_options: dict[str, Value] = {name: options[name] for name in ("dtype", "device") if name in options}
    usual = (None, False, 0, torch.strided)
    if not all(constants.unwrap(tx, options[name]) in usual for name in options.keys() - plain_options.keys()):
        return None
    if not isinstance(kind, ClassValue) or not _is_wrapper(tx, kind.real):
        return None
    maker, sizes = (torch.empty, [size]) if strides is NONE else (torch.empty_strided, [size, strides])
    outline = call_operator(tx, maker, sizes, plain_options)
    return _instance(tx, kind, outline, native.make_wrapper_subclass, kind, *sizes, **plain_options)
