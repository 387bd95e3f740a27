"""Wrapper subclasses as values of the graph.

Such a value's example is a real instance around examples, so autograd and the class's own `__torch_dispatch__` act on
it as they do in eager. The back end does the same, and sees the plain operators below.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from framejit.guards.kinds import Equals, Is, WrapperMatches
from framejit.guards.sources import Computed
from framejit.shapes import Example
from framejit.support import higher_order
from framejit.support.nested import leaves
from framejit.support.type_facts import find_in_mro, native_base
from framejit.torch_internals import autograd_state, overrides
from framejit.torch_internals import wrappers as native
from framejit.torch_internals.tensor_layout import is_readable_wrapper
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage
from framejit.tracer.protocols import attributes, calls, iteration, operators
from framejit.tracer.regions.ledger import Unfit
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import attention_backends, tensors
from framejit.tracer.torch_rules.operators import add_call, concerns_memory, infer, infer_on_examples
from framejit.variables import (
    ABSENT,
    FALSE,
    ClassValue,
    ListValue,
    Object,
    ScalarValue,
    SubclassValue,
    TensorValue,
    TupleValue,
    Value,
)

_KNOW_WRAPPERS = ("", "`checkpoint`", "`autograd.Function.apply`")  # the subgraphs that the back end runs in line
_OPERAND, _RAGGED_SIZE = object(), object()  # stand for a node's next argument, and for the ragged size of that


def refusal(value: Value) -> breaks.GraphBreak:
    return breaks.UNUSUAL_TENSOR(f"`{value.source or value.type.__name__}`")


def map_values(tx: Tracer, value: Value, change: Callable[[Value], Value]) -> Value:
    value = tx.realize(value)
    if not isinstance(value, (TupleValue, ListValue)) or value.type is torch.Size:
        return change(value)
    items = [map_values(tx, item, change) for item in storage.items(tx, value)]
    return tx.new_tuple(items, value.type) if isinstance(value, TupleValue) else tx.new_list(items)


def fix_sizes(tx: Tracer, tensor: TensorValue) -> None:
    example = tx.graph.example(tensor)
    if not all(type(size) is int for size in example.shape):
        sizes = constants.unwrap(tx, tensors.shape_of(tx, tensor))
        tx.require_steady((tx.graph.operator_count, tensor.source), sizes, "a size that a tensor subclass takes")
    tx.graph.shapes.make_static(example)


def fixed(tx: Tracer, value: Value) -> Any:
    """The real object, which guards keep equal on every call."""

    def other(tx: Tracer, value: Value) -> Any:
        if isinstance(value, TupleValue):
            return tuple.__new__(value.type, [fixed(tx, item) for item in storage.items(tx, value)])
        if type(value) is Object and value.source is None and native_base(value.type) is object and not value.fields:
            twin = object.__new__(value.type)
            if value.attributes is not None:
                vars(twin).update(fixed(tx, value.attributes))
            return twin
        if not isinstance(value, Object) or value.source is None or issubclass(value.type, torch.Tensor):
            raise breaks.OPAQUE_OBJECT(f"a `{value.type.__name__}` as a setting of a tensor subclass")
        if isinstance(value, ClassValue) or value.type.__eq__ is object.__eq__ or native.is_mesh(value.type):  # type: ignore[comparison-overlap]
            tx.guard(Is(value.source, value.real))
        else:
            equals = functools.partial(_equals, value.real)
            tx.guard(Is(Computed(equals, value.source, template="{} is equal to what it was"), True))
        return value.real

    return constants.copy(tx, value, other)


def _equals(expected: Any, found: Any) -> bool:
    return found is expected or bool(found == expected)


# Instances from outside, and those that traced code has made


def alias_of(tx: Tracer, value: SubclassValue) -> TensorValue:
    """A plain tensor on the data of a subclass that has some. Its gradient goes to the subclass."""
    if value.plain is None:
        recast = overrides.arrived if native.is_in_flight(value.type) else overrides.as_plain
        if not overrides.has_own_data(value.real):
            raise refusal(value)
        alias = tx.read(Computed(recast, value.source, template="{}"), recast(value.real))
        assert isinstance(alias, TensorValue)
        value.plain, alias.shown_as = alias, value
    return value.plain


def outline_of(tx: Tracer, value: SubclassValue) -> TensorValue:
    """A tensor with a wrapper's metadata."""
    if value.plain is None:
        if overrides.answers_for_its_sizes(value.real):
            raise refusal(value)
        sizes, strides, dtype, device, requires_grad, is_inference = outline = overrides.outline_of(value.real)
        tx.require_steady(value.source, sizes, f"the shape of `{value.source}`")
        if value.source is not None and is_readable_wrapper(value.real):
            flags = requires_grad, is_inference
            tx.guard(WrapperMatches(value.source, value.type, dtype, device, *flags, sizes, strides))
        else:
            tx.guard(Equals(Computed(overrides.outline_of, value.source, template="the metadata of {}"), outline))
        example = tx.graph.shapes.empty_strided(sizes, strides, dtype, device).requires_grad_(requires_grad)
        value.plain = tx.graph.tensor(example, None)
        value.plain.shown_as = value
    return value.plain


def whole_of(tx: Tracer, value: Value) -> TensorValue:
    """A tensor of any class, as the graph's operators take it."""
    if isinstance(value, TensorValue):
        return value
    if not isinstance(value, SubclassValue) or value.written_fields or value.attributes in tx.changed:
        raise refusal(value)
    if native.is_in_flight(value.type) or not overrides.has_dispatch(value.type):
        return alias_of(tx, value)
    if not native.is_wrapper_class(value.type):
        raise refusal(value)
    if value.source is None and value.parts is None:  # traced code may still change it, so it is put together each time
        structure, inside = _take_apart(tx, value)
        [whole] = iteration.unpack(tx, _add_node(tx, _named(structure, value.type.__name__), inside))
        assert isinstance(whole, TensorValue)
        whole.shown_as = value
        return whole
    if value.plain is None or value.plain.example is None or type(value.plain.example) is Example:
        value.plain = _input(tx, value)
        value.plain.shown_as = value
    return value.plain


def _take_apart(tx: Tracer, value: SubclassValue) -> tuple[native.Structure, list[TensorValue]]:
    tx.graph.has_wrappers = True
    outline = outline_of(tx, value)
    names, context = iteration.unpack(tx, calls.call_method(tx, value, "__tensor_flatten__"))
    parts, inside = {}, []
    for name in constants.unwrap(tx, names):
        part = tx.realize(attributes.get_attribute(tx, value, name))
        parts[name] = torch.Tensor if issubclass(part.type, torch.Tensor) else fixed(tx, part)
        inside += [whole_of(tx, part)] if issubclass(part.type, torch.Tensor) else []
    if native.is_jagged(value.type):
        native.prepare_jagged()
    else:
        for tensor in (outline, *inside):
            fix_sizes(tx, tensor)
    example = tx.graph.example(outline)
    return native.Structure(value.type, example.shape, example.stride(), fixed(tx, context), parts), inside


def _input(tx: Tracer, value: SubclassValue) -> TensorValue:
    """The plain tensors inside it become inputs too."""
    graph, real = tx.graph, value.real
    if native.has_mask(real):
        raise refusal(value)
    structure, inside = _take_apart(tx, value)
    with autograd_state.inference_mode(real.is_inference()):
        example = _rebuilt(tx, value, structure, [*map(graph.example, inside)], real)
        if real.is_leaf:
            example.requires_grad_(real.requires_grad)
        else:
            native.give_history(example)
    for tensor in inside:
        graph.argument(tensor)
    return graph.adopt(TensorValue(torch.Tensor, value.source, real), example)


def _rebuilt(tx: Tracer, value: Value, structure: native.Structure, inside: Sequence[Any], like: Any) -> torch.Tensor:
    """The back end relies on `__tensor_unflatten__` to lose nothing."""
    rebuilt: torch.Tensor = infer_on_examples(tx, _named(structure, value.type.__name__), inside, {}).value[0]
    parts = [part for tensor in inside for part in native.plain_parts(tensor)]
    if not native.is_like(like, rebuilt) or [*map(id, native.plain_parts(rebuilt))] != [*map(id, parts)]:
        raise refusal(value)
    return rebuilt


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The rules that go by a function's name would not understand its arguments."""

    def call(*args: Any) -> Any:
        return function(*args)

    call.__module__, call.__name__, call.__qualname__ = "subclass", f"wrapped_{name.strip('_')}", name
    return call


def _add_node(tx: Tracer, target: Any, operands: Sequence[Value]) -> Value:
    return add_call(tx, target, operands, {}, infer(tx, target, operands, {}))


# Calls


def call(
    tx: Tracer, function: Any, args: Sequence[Value], kwargs: Mapping[str, Value], keeps_symbols: bool = False
) -> Value:
    """A node for a function that is run on the examples, instead of being traced."""
    graph = tx.graph
    require_plain_scope(tx)
    if concerns_memory(function.__name__) or operators.truth(tx, kwargs.get("requires_grad", FALSE)):
        raise breaks.TENSOR_INTERNALS(constants.name_of(function))
    graph.has_wrappers, tx.journal = True, None
    if function is scaled_dot_product_attention and tx.effects and (enabled := attention_backends.chosen(tx)):
        function, args = higher_order.attention_by, [constants.wrap(tx, enabled), *args]
    target, operands = _bound(tx, function, args, kwargs)
    given = [operand for operand in operands if isinstance(operand, TensorValue)]
    if not (keeps_symbols or any(native.is_jagged(type(graph.example(tensor))) for tensor in given)):
        for operand in operands:
            if isinstance(operand, TensorValue):
                fix_sizes(tx, operand)
            elif operand.type is int:
                constants.unwrap(tx, operand)
    before = {tensor: _state(graph.example(tensor)) for tensor in given if tensor.shown_as}
    result = map_values(tx, _add_node(tx, target, operands), functools.partial(_shown, tx))
    for whole, (*layout, version) in before.items():
        value, (*new_layout, new_version) = whole.shown_as, _state(graph.example(whole))
        assert value is not None
        is_written = new_version != version
        if new_layout != layout or (is_written and (value.plain is not whole or native.is_in_flight(value.type))):
            raise refusal(value)
        if is_written and whole.source is not None:
            graph.written_inputs[whole] = None
    return result


def require_plain_scope(tx: Tracer) -> None:
    graph = tx.graph
    if graph.scope.may_change:
        raise Unfit("it uses a tensor subclass")
    if graph.derivatives.levels.kinds or tx.function_modes:
        raise breaks.TORCH_STATE("a function mode or a transform around a subclass")
    if any(scope.purpose not in _KNOW_WRAPPERS for scope in graph.scopes):
        raise breaks.SUBGRAPH(f"{graph.scope.purpose} uses a tensor subclass")


def _state(example: torch.Tensor) -> tuple[Any, ...]:
    layout = native.layout_of(example) if native.has_parts(example) else None
    return layout, [*map(id, native.plain_parts(example))], autograd_state.version(example)


def _bound(tx: Tracer, function: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> tuple[Any, list[Value]]:
    """A function of just the tensors and the open numbers, since FX cannot spell such arguments as a device mesh."""
    operands: list[Value] = []

    def template(value: Value) -> Any:
        value = tx.realize(value)
        if isinstance(value, (TupleValue, ListValue)) and value.type in (tuple, list, torch.Size):
            return value.type, [*map(template, storage.items(tx, value))]
        if isinstance(value.source, Computed) and value.source.function is native.ragged_size:
            operands.append(tx.already_read(value.source.arguments[0]) or ABSENT)
            return _RAGGED_SIZE, None
        if issubclass(value.type, torch.Tensor) or (isinstance(value, ScalarValue) and value.type in (int, float)):
            operands.append(value if isinstance(value, ScalarValue) else whole_of(tx, value))
            return _OPERAND, None
        return None, fixed(tx, value)

    arguments = [*map(template, args)], {name: template(value) for name, value in kwargs.items()}
    return _named(functools.partial(_fill, function, *arguments), function.__name__), operands


def _fill(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *operands: Any) -> Any:
    remaining = iter(operands)

    def fill(template: tuple[Any, Any]) -> Any:
        kind, contents = template
        if kind is _OPERAND or kind is _RAGGED_SIZE:
            return next(remaining) if kind is _OPERAND else native.ragged_size(next(remaining))
        return contents if kind is None else kind([*map(fill, contents)])

    result = function(*[*map(fill, args)], **{name: fill(template) for name, template in kwargs.items()})
    for leaf in leaves(result):
        if isinstance(leaf, torch.SymInt) and leaf.node.is_nested_int():
            raise NotImplementedError("it gives a ragged size")
        if native.has_mask(leaf):
            native.keep_masks_apart(leaf)
    return result


# Results


def _shown(tx: Tracer, value: Value) -> Value:
    """What the traced program sees of an operator's result."""
    if not isinstance(value, TensorValue):
        return value
    if value.shown_as is None and type(example := tx.graph.example(value)) is not Example:
        result = value.shown_as = tx.new(SubclassValue(type(example)))
        if not native.has_parts(example):
            raise refusal(result)
        structure, inside = native.take_apart(example)
        _rebuilt(tx, result, structure, inside, example)
        names = [name for name in structure.parts if isinstance(getattr(example, name), torch.Tensor)]
        result.plain, result.parts = value, {name: _shown(tx, _part(tx, value, name)) for name in names}
    return value.shown_as or value


def _part(tx: Tracer, whole: TensorValue, name: str) -> Value:
    graph, example = tx.graph, getattr(whole.example, name)
    known = graph.known_tensor(example)
    return known or graph.tensor(example, graph.add_node(getattr, (graph.argument(whole), name), {}, example))


def own_attribute(tx: Tracer, result: SubclassValue, name: str) -> Value:
    """An attribute of an operator's result: a part, or what its example has in `__dict__` or a slot. Else ABSENT."""
    assert result.plain is not None and result.parts is not None
    example, member = result.plain.example, find_in_mro(result.type.__mro__, name, None)
    if name in result.parts or name in result.written_fields:
        return result.fields[name] if name in result.written_fields else result.parts[name]
    if not (name in vars(example) or (type(member) is types.MemberDescriptorType and hasattr(example, name))):
        return ABSENT
    real = getattr(example, name)
    if any(isinstance(leaf, (torch.Tensor, torch.SymInt)) for leaf in leaves(real)) or type(real) in (list, dict, set):
        raise refusal(result)
    return tx.query(functools.partial(lambda kept: kept, real), template=f"{result.type.__name__}.{name}")
