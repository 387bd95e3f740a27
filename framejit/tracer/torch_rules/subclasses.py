"""Tensor subclasses, below their `__torch_function__`.

A subclass with data of its own is a plain tensor in the graph. A wrapper only has metadata, and its operators go to its
`__torch_dispatch__`, which is traced. Where gradients are needed, `wrappers` takes over.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from framejit.support.nested import leaves
from framejit.torch_internals import overrides as native
from framejit.torch_internals.autograd_state import bump_versions
from framejit.torch_internals.tensors import TensorBase
from framejit.torch_internals.wrappers import is_in_flight, is_jagged, is_torchs_own
from framejit.tracer import breaks, constants
from framejit.tracer.handlers import handles
from framejit.tracer.protocols import attributes, calls
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import subgraphs, tensors, wrappers
from framejit.tracer.torch_rules.operators import call_operator, set_leaf_flag
from framejit.tracer.torch_rules.wrappers import refusal
from framejit.variables import (
    ABSENT,
    FALSE,
    NONE,
    ClassValue,
    Constant,
    SubclassValue,
    TensorValue,
    Value,
)

CONSTRUCTORS = (TensorBase.as_subclass, native.make_subclass, native.make_wrapper_subclass)

_DISPATCH = "`__torch_dispatch__`"
# The plain tensor is an alias, with a history of its own.
_ABOUT_HISTORY = ("grad", "grad_fn", "is_leaf", "retains_grad", "requires_grad_")
_ABOUT_METADATA = """
    size dim ndimension numel nelement stride is_contiguous element_size is_floating_point is_complex get_device
    shape ndim dtype device layout requires_grad itemsize nbytes is_cpu is_cuda is_meta is_xpu is_mps is_sparse
    is_nested is_quantized is_mkldnn
""".split()  # noqa: SIM905
_ALSO_OF_JAGGED = ("dtype", "device", "requires_grad")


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
    return not (is_in_flight(kind) or (isinstance(method, Constant) and method.value is native.NO_DISPATCH_OVERRIDE))


def plain_of(tx: Tracer, value: Value) -> TensorValue:
    """The tensor that has its data, or for a wrapper its metadata."""
    if isinstance(value, TensorValue):
        return value
    if not isinstance(value, SubclassValue):
        raise refusal(value)
    return (wrappers.outline_of if _is_wrapper(tx, value.type) else wrappers.alias_of)(tx, value)


def call_below_overrides(tx: Tracer, real: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
    """An operator, or an attribute's getter, with a subclass among its arguments."""
    is_getter = type(real) is types.MethodWrapperType
    name = getattr(real.__self__ if is_getter else real, "__name__", "")
    parts = constants.leaves_of(tx, tx.new_list([*args, *kwargs.values()]))
    found = [part for part in parts if isinstance(part, SubclassValue)]
    if name == "grad" and found and found[0].source is not None and not native.has_override(found[0].type):
        return found[0].fields.get(name) or attributes.read_field(tx, found[0], real.__self__)
    if not found or name in _ABOUT_HISTORY:
        raise refusal(found[0]) if found else breaks.UNUSUAL_TENSOR(f"an argument of `{constants.name_of(real)}`")
    wrapped = [value for value in found if _is_wrapper(tx, value.type)]
    if wrapped and (name not in _ABOUT_METADATA or (is_jagged(wrapped[0].type) and name not in _ALSO_OF_JAGGED)):
        return _call_on_wrappers(tx, real, args, kwargs, wrapped, parts)
    plain_args, plain_kwargs = _plain_arguments(tx, args, kwargs)
    modes, tx.function_modes = tx.function_modes, []
    try:
        if is_getter and isinstance(first := plain_args[0], TensorValue):
            result = tensors.get_attribute(tx, first, real.__self__)
        else:
            result = calls.call(tx, tx.pin(real), plain_args, plain_kwargs)
    finally:
        tx.function_modes = modes
    if any(is_in_flight(value.type) and value.plain in tx.graph.written_inputs for value in found):
        raise refusal(found[0])  # only its alias would get the new history
    return wrappers.map_values(tx, result, _shown)


def _plain_arguments(tx: Tracer, args: Sequence[Value], kwargs: Mapping[str, Value]) -> tuple[list[Value], Any]:
    def plain(value: Value) -> Value:
        return wrappers.map_values(tx, value, lambda v: plain_of(tx, v) if isinstance(v, SubclassValue) else v)

    return [*map(plain, args)], {name: plain(value) for name, value in kwargs.items()}


def _shown(value: Value) -> Value:
    return (isinstance(value, TensorValue) and value.shown_as) or value


# Wrappers


def _call_on_wrappers(
    tx: Tracer, real: Any, args: Sequence[Value], kwargs: Mapping[str, Value], found: list[Any], parts: list[Value]
) -> Value:
    """Tracing gives plain operators, and replays effects. But it gives no gradients, and torch's own are too large."""
    graph = tx.graph
    if all(is_torchs_own(value.type) for value in found):
        return wrappers.call(tx, real, args, kwargs)
    given = [plain_of(tx, part) for part in parts if isinstance(part, (TensorValue, SubclassValue))]
    if not (graph.modes.grad and any(graph.example(tensor).requires_grad for tensor in given)):
        with overrides_off(tx):
            return _dispatch_each(tx, real, *_plain_arguments(tx, args, kwargs), found[0])
    # A trace that is thrown away guards what the method reads, and shows that it has no effects.
    wrappers.require_plain_scope(tx)
    for part in parts:
        if isinstance(part, (TensorValue, SubclassValue)):
            graph.argument(wrappers.whole_of(tx, part))
    before = len(graph.inputs), len(tx.effects), graph.operator_count, graph.operators.copy()
    with overrides_off(tx), subgraphs.under(tx, graph.modes._replace(grad=False)), graph.subgraph(_DISPATCH):
        _dispatch_each(tx, real, *_plain_arguments(tx, args, kwargs), found[0])
    if (len(graph.inputs), len(tx.effects)) != before[:2]:
        raise refusal(found[0])
    graph.operator_count, graph.operators = before[2:]
    return wrappers.call(tx, real, args, kwargs)


def _dispatch_each(tx: Tracer, real: Any, args: Sequence[Value], kwargs: Mapping[str, Value], wrapper: Value) -> Value:
    """torch turns the call into ATen operators, and hands each to the subclass."""
    known: dict[int, Value] = {}

    def stand_in(tx: Tracer, value: Value) -> Any:
        if not isinstance(value, TensorValue):
            return constants.unwrap(tx, value)
        example = tx.graph.example(value)
        if example.requires_grad and tx.graph.modes.grad:
            raise refusal(wrapper)
        wrappers.fix_sizes(tx, value)
        tensor = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="meta")
        known[id(tensor)], devices[0] = _shown(value), example.device
        return tensor

    def tracked(real: Any) -> Value:
        if isinstance(real, (list, tuple)):
            return (tx.new_list if isinstance(real, list) else tx.new_tuple)([*map(tracked, real)])
        if isinstance(real, torch.Tensor) and id(real) not in known:
            raise refusal(wrapper)
        is_meta = isinstance(real, torch.device) and real.type == "meta"
        return (
            known[id(real)] if isinstance(real, torch.Tensor) else constants.wrap(tx, devices[0] if is_meta else real)
        )

    devices: dict[int, torch.device] = {}
    if tx.function_modes or any(is_on for is_on, _ in tx.graph.modes.autocast):
        raise refusal(wrapper)
    stand_ins = constants.copy(tx, tx.new_tuple([tx.new_list(list(args)), tx.new_dict(dict(kwargs))]), stand_in)
    try:
        result, operators = native.dispatched_calls(real, *stand_ins)
    except (RuntimeError, TypeError, ValueError, IndexError):
        raise refusal(wrapper) from None
    for op, op_args, op_kwargs, outputs in operators:
        values = _dispatch(tx, op, [*map(tracked, op_args)], {key: tracked(arg) for key, arg in op_kwargs.items()})
        reals, parts = leaves(outputs), constants.leaves_of(tx, values)
        if len(reals) != len(parts) or not all(isinstance(output, torch.Tensor) for output in reals):
            raise refusal(wrapper)
        known |= dict(zip(map(id, reals), parts, strict=True))
    return tracked(result)


def _dispatch(tx: Tracer, op: Any, args: list[Value], kwargs: dict[str, Value]) -> Value:
    given = tx.new_tuple(args), tx.new_dict(dict(kwargs))
    parts = [part for group in given for part in constants.leaves_of(tx, group) if isinstance(part, SubclassValue)]
    askable = most_derived_first([part for part in parts if _is_wrapper(tx, part.type)])
    if not askable:
        return calls.call(tx, tx.pin(op), args, kwargs)
    if native.writes(op) and args and isinstance(args[0], SubclassValue) and args[0].source is not None:
        tx.effects.append((bump_versions, (tx.new_list(args[:1]),)))  # the graph only counts writes to its parts
    kinds = tx.new_tuple([tx.class_value(value.type) for value in askable])
    for value in askable:
        result = calls.call_method(tx, value, "__torch_dispatch__", tx.pin(op), kinds, *given)
        outputs = [part for part in constants.leaves_of(tx, result) if isinstance(part, TensorValue)]
        if tx.graph.modes.grad and any(tx.graph.example(output).requires_grad for output in outputs):
            break  # eager runs it below autograd
        if result.type is not types.NotImplementedType:
            return result
    raise refusal(askable[0])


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


def _make_parameter(tx: Tracer, data: Value, requires_grad: Value) -> Value | None:
    """The graph has a plain leaf in its place. If the parameter outlives the segment, CPython makes it."""
    if not isinstance(data, TensorValue) or requires_grad.type is not bool or not tx.is_ordinary:
        return None
    is_inference = tx.graph.modes.inference or tx.graph.example(data).is_inference()
    if is_inference or torch.nn.Parameter in tx.policy.escaped_types:
        return None
    tx.journal, parameter = None, call_operator(tx, torch.Tensor.detach, [data], {})
    assert isinstance(parameter, TensorValue)
    if constants.unwrap(tx, requires_grad):
        set_leaf_flag(tx, parameter, True)
    parameter.type = torch.nn.Parameter
    return parameter


@handles(native.make_subclass)
def _make_subclass(tx: Tracer, kind: Value, data: Value, /, require_grad: Value = FALSE) -> Value | None:
    if isinstance(kind, ClassValue) and kind.real is torch.nn.Parameter:
        return _make_parameter(tx, data, require_grad)
    is_tensor = issubclass(data.type, torch.Tensor)
    needs_no_gradient = is_tensor and not constants.unwrap(tx, require_grad)
    return _recast(tx, data, kind, torch.Tensor.detach) if needs_no_gradient else None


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
