"""Calls of torch's operators: each is run on examples, and becomes a node of the graph."""

from __future__ import annotations

import functools
import math
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from framejit.operators import facts_named
from framejit.shapes import CannotInfer, Inferred, NeedsData, repeats
from framejit.support import higher_order
from framejit.support.nested import leaves
from framejit.support.type_facts import C_METHODS, native_base
from framejit.torch_internals import functions, gradients, transforms
from framejit.torch_internals.autograd_state import view_base, view_restriction
from framejit.torch_internals.dispatch import needs_static_sizes, takes_default_device
from framejit.torch_internals.tensors import TensorBase
from framejit.tracer import breaks, constants
from framejit.tracer.builtin import storage
from framejit.tracer.builtin.numpy_scalars import is_numpy_number
from framejit.tracer.inferences import Inference
from framejit.tracer.journal import step
from framejit.tracer.origins import CodeOwner, is_users, origin_of
from framejit.tracer.protocols import attributes
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import attention_backends, cheaper_outside
from framejit.tracer.torch_rules.graph import SYMBOLIC
from framejit.tracer.torch_rules.levels import call_into_torch, is_wrapped
from framejit.variables import (
    FALSE,
    NONE,
    ClassValue,
    Constant,
    ListValue,
    Object,
    ScalarValue,
    TensorValue,
    TupleValue,
    Unread,
    Value,
)

# Their answers or effects lie outside what examples and guards describe.
_INTERNALS = frozenset(
    """
    as_strided_ as_subclass const_data_ptr data_ptr detach_ from_file from_numpy frombuffer is_pinned is_set_to numpy
    pin_memory record_stream requires_grad_ resize_ resize_as_ retain_grad set_ storage_offset untyped_storage apply_
    map_ map2_ to_sparse to_sparse_csr to_mkldnn slice_inverse
    """.split()  # noqa: SIM905
).union(functions.PRIVATE_METHODS)
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_PASSED_AS_THEY_ARE = frozenset({int, float, bool, types.NoneType, types.EllipsisType, torch.dtype})
_MAKE_EMPTY = ("new", "new_empty", torch.empty, torch.tensor)
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_RESHAPE_IN_PLACE = ("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_")


def is_operator(real: Any) -> bool:
    if type(real) in C_METHODS:
        return real.__objclass__ is TensorBase and real.__name__ not in ("__getattribute__", "__setattr__")
    return type(real) is types.BuiltinFunctionType and functions.is_operator_function(real)


def concerns_memory(name: str) -> bool:
    return name in _INTERNALS or name in _RESHAPE_IN_PLACE or name.startswith("as_strided")


def rule_for_object(real: Any) -> Callable[..., Value] | None:
    """A handler, if an object that is not written in C is an operator all the same."""
    op = functions.registered_operator(real)
    return None if op is None else functools.partial(_call_registered, op)


def _call_registered(op: Any, tx: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    """An operator that is written in Python may have effects of its own, and must run once.

    CPython runs the user's own, unless `fullgraph` is asked for. `Exits` sees to those that stay in the graph.
    """
    if (kernel := functions.python_kernel(op)) is None:
        return call_operator(tx, op, args, kwargs)
    owner = origin_of(kernel.filename)
    owner = origin_of(tx.frame.listing.code.co_filename) if owner is CodeOwner.RUNTIME else owner
    if owner is CodeOwner.USER and not tx.policy.fullgraph:
        raise breaks.Cut(tx.step, runs_instruction=True)
    if not kernel.is_composite and owner is not CodeOwner.RUNTIME:
        _avoid_stand_in(tx)
        tx.graph.exits.python_operators.add(op)
    return call_operator(tx, op, args, kwargs)


def _avoid_stand_in(tx: Tracer) -> None:
    """A library may call its operator only because it is being compiled. What eager does instead can be fused."""
    filename = tx.frame.listing.code.co_filename
    askers = {frame.listing for frame in tx.asked_if_compiling if frame.listing.code.co_filename == filename}
    if askers and origin_of(filename) is CodeOwner.PACKAGE and not tx.policy.fullgraph:  # that path may have a break
        tx.policy.eager_frames.update(askers)
        raise breaks.Retrace


def call_for_constant(tx: Tracer, function: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
    """`torch.compiler.assume_constant_result`: call it now, on the real arguments, and keep the answer."""

    def real(value: Value) -> Any:
        return value.real if isinstance(value, Object) and value.source is not None else constants.unwrap(tx, value)

    result = constants.attempt(tx, function, *map(real, args), **{name: real(arg) for name, arg in kwargs.items()})
    if isinstance(result, torch.Tensor):
        return tx.query(functools.partial(lambda kept: kept, result), template=f"{function.__name__}()")
    return constants.wrap(tx, result)


def _convert(tx: Tracer, value: Value, leaf: Callable[[Value], Any]) -> Any:
    """The structure of an argument as real lists, tuples and slices, with `leaf` of each tensor and number."""
    if type(value) is TensorValue:
        return leaf(value)
    if type(value) is Constant and value.type in _PASSED_AS_THEY_ARE:
        return value.value
    value = constants.payload(tx, tx.realize(value))
    if isinstance(value, Constant):
        return value.value.item() if _is_numpy(value.type) else value.value
    if isinstance(value, (TensorValue, ScalarValue)):
        return leaf(value)
    if isinstance(value, (TupleValue, ListValue)) and native_base(value.type) is not deque:
        items = [_convert(tx, item, leaf) for item in storage.items(tx, value)]
        return tuple(items) if isinstance(value, TupleValue) else items
    if value.type is slice:
        return slice(*(_convert(tx, bound, leaf) for bound in storage.bounds(tx, value)))
    if isinstance(value, ClassValue) and value.real in _DTYPES:
        return _DTYPES[value.real]
    if isinstance(value, ClassValue) and value.type is type(torch.FloatTensor):  # FX cannot spell the class
        return f"{value.real.__module__}.{value.real.__name__}"
    if is_numpy_number(value):
        assert isinstance(value, Object)
        return leaf(tx.query(sys.modules["numpy"].generic.item, value, template="{}"))
    if constants.is_plain(tx, value):
        return constants.unwrap(tx, value)
    if isinstance(value, ClassValue):
        raise breaks.OPAQUE_OBJECT(f"a torch call with the class `{value.real.__name__}` as an argument")
    raise attributes.unknown_object(value, f"a torch call with an argument of type `{value.type.__name__}`")


def _numpy_dtype(tx: Tracer, data: Value) -> torch.dtype | None:
    """The dtype of a tensor of nested data that holds NumPy's scalars, which reach the graph as Python's."""
    leaves = [tx.realize(data)]
    for leaf in leaves:
        leaves += map(tx.realize, storage.items(tx, leaf)) if isinstance(leaf, (TupleValue, ListValue)) else ()
    kinds = {leaf.type for leaf in leaves if leaf.type in _DTYPES or _is_numpy(leaf.type)}
    if not any(map(_is_numpy, kinds)):
        return None
    dtypes = [tx.graph.example(leaf).dtype for leaf in leaves if isinstance(leaf, TensorValue)]
    try:
        return functools.reduce(torch.promote_types, dtypes + [torch.tensor([kind(0)]).dtype for kind in kinds])
    except (TypeError, ValueError, RuntimeError):
        raise breaks.OPAQUE_OBJECT("a tensor of this NumPy data") from None


def _is_numpy(kind: type) -> bool:
    return kind.__module__ == "numpy"


def _convert_all(
    tx: Tracer, args: Sequence[Value], kwargs: Mapping[str, Value], leaf: Callable[[Value], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    converted = tuple([leaf(a) if type(a) is TensorValue else _convert(tx, a, leaf) for a in args])
    return converted, {name: _convert(tx, a, leaf) for name, a in kwargs.items()} if kwargs else {}


def examples_of(tx: Tracer, args: Sequence[Value]) -> tuple[Any, ...]:
    return _convert_all(tx, args, {}, functools.partial(_example, tx))[0]


def _example(tx: Tracer, value: Value) -> Any:
    return tx.graph.example(value) if isinstance(value, TensorValue) else tx.graph.number_example(value)


def infer(tx: Tracer, target: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Inferred:
    return infer_on_examples(tx, target, *_convert_all(tx, args, kwargs, functools.partial(_example, tx)))


def infer_on_examples(tx: Tracer, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inferred:
    graph = tx.graph
    if not graph.derivatives.levels.kinds and (known := graph.shapes.recall(target, args, kwargs)) is not None:
        return known
    free = graph.shapes.free_numbers([*args, *kwargs.values()])
    try:
        with graph.derivatives.levels:
            inferred = graph.shapes.run(target, args, kwargs)
    except NeedsData:
        raise breaks.TENSOR_DATA(f"`{constants.name_of(target)}`") from None
    except CannotInfer as refusal:
        is_derivative = graph.derivatives.levels.kinds or target is gradients.gradients
        if is_derivative and needs_static_sizes(refusal.__cause__) and not tx.history.needs_fixed_sizes:
            tx.history.needs_fixed_sizes = True  # the sizes in question need not be among this call's arguments
            raise breaks.Retrace from None
        detail = str(refusal.__cause__ or refusal).strip().partition("\n")[0]
        if "its data is not allocated" in detail:  # torch's words for reading an example
            raise breaks.TENSOR_DATA(f"`{constants.name_of(target)}`") from None
        raise breaks.TENSOR_OPERATOR(f"`{constants.name_of(target)}` ({detail[:200]})") from None
    if fixed := [number.hint for number in free if number.is_fixed]:
        subject = f"a size or number that `{constants.name_of(target)}` takes"
        tx.require_steady(graph.operator_count, fixed, subject)
    if inferred.irreversible:
        raise breaks.SIDE_EFFECT(constants.name_of(target))
    if inferred.reshaped:
        raise breaks.TENSOR_INTERNALS(constants.name_of(target))
    if inferred.data_dependent and not tx.policy.symbolic_sizes:
        raise breaks.TENSOR_DATA(f"`{constants.name_of(target)}`")
    return inferred


def _is_free_number(value: Value) -> bool:
    """Eager refuses some values that no guard excludes, such as a negative integer power or one that overflows."""
    if type(value) is TensorValue or type(value) is Constant:
        return False
    if isinstance(value, (TupleValue, ListValue)):
        return any(map(_is_free_number, value.items or ()))
    if isinstance(value, Unread) and value.read_as is not None:
        value = value.read_as
    if not isinstance(value, ScalarValue) or value.example is None or value.settled:
        return False
    return value.source is not None or value.depends_on_data


@step
def call_operator(tx: Tracer, target: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
    name = getattr(target, "__name__", "")
    if name in _RESHAPE_IN_PLACE and isinstance(args[0], TensorValue) and args[0].source is None:
        return _reshape_in_place(tx, name, args[0], args[1:], kwargs)
    if name in ("resize_", "resize_as_") and not kwargs and (resized := _resize_as_view(tx, name, *args)):
        return resized
    if name in _FROM_DATA and kwargs.get("dtype", NONE) is NONE:
        dtype = _numpy_dtype(tx, args[0] if args else kwargs.get("data", kwargs.get("obj", NONE)))
        kwargs = kwargs if dtype is None else {**kwargs, "dtype": Constant(dtype)}
    if name == "new" and len(args) == 2 and args[1].type is torch.Size:  # in a graph it would be a tuple: data
        target = torch.Tensor.new_empty
    if "out" in kwargs and (filled := _fill_empty(tx, target, args, kwargs)) is not None:
        return filled
    _refuse_internals(tx, target, name, args, kwargs)
    if tx.effects and facts_named(name).chooses_attention and (enabled := attention_backends.chosen(tx)):
        if target is not torch.nn.functional.scaled_dot_product_attention:
            raise breaks.Cut(tx.step, runs_instruction=False)
        target, args = higher_order.attention_by, [constants.wrap(tx, enabled), *args]
    if (device := tx.graph.default_device) is not None and kwargs.get("device", NONE).type is types.NoneType:
        kwargs = {**kwargs, "device": Constant(device)} if takes_default_device(target) else kwargs
    if name == "tolist":
        cheaper_outside.leave_long_list(tx, args)
    inferred = _infer_once_for_all_layers(tx, target, args, kwargs)
    if inferred.written:
        cheaper_outside.leave_small_write(tx, inferred)
    if "requires_grad" not in kwargs or not constants.unwrap(tx, kwargs["requires_grad"]):
        return add_call(tx, target, args, kwargs, inferred)
    leaf = call_operator(tx, target, args, {**kwargs, "requires_grad": FALSE})
    assert isinstance(leaf, TensorValue)
    set_leaf_flag(tx, leaf, True)
    return leaf


def operate(tx: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`call_operator`, for arguments of which some are real constants."""

    def tracked(item: Any) -> Value:
        return item if isinstance(item, Value) else constants.wrap(tx, item)

    return call_operator(tx, function, [*map(tracked, args)], {name: tracked(item) for name, item in kwargs.items()})


def _infer_once_for_all_layers(tx: Tracer, target: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Inferred:
    examples, journal = _convert_all(tx, args, kwargs, functools.partial(_example, tx)), tx.journal
    if (earlier := tx.layers.inference) is not None:
        if earlier.shared is not None:
            tx.graph.forget(earlier.shared)
        return earlier.again(repeats.key_of(target, *examples), examples)
    inferred = infer_on_examples(tx, target, *examples)
    is_whole_step = journal and [*map(id, journal.arguments[:2])] == [id(target), id(args)]
    if journal and is_whole_step and repeats.is_plain(inferred) and (key := repeats.key_of(target, *examples)):
        journal.inferences.current = None if concerns_memory(target.__name__) else Inference(key, examples, inferred)
    return inferred


def set_leaf_flag(tx: Tracer, tensor: TensorValue, flag: bool) -> None:
    """`requires_grad_`, of a tensor that the graph has made."""
    tx.write_to(tensor)
    args = [tensor, Constant(flag), tx.pin(gradients.ANCHOR)]
    inferred = infer(tx, gradients.require_gradient, args, {})
    tensor.node = tx.graph.add_operator(gradients.require_gradient, [*map(tx.graph.argument, args)], {}, inferred)
    tx.graph.derivatives.leaves.setdefault(tensor, call_into_torch(tx.frames, tx.resumable_depth, tx.step))


def add_call(tx: Tracer, target: Any, args: Sequence[Value], kwargs: Mapping[str, Value], inferred: Inferred) -> Value:
    """The result of a call that has been inferred, with a node if it needs one."""
    if any(map(_is_free_number, (*args, *kwargs.values()))):
        inferred = inferred._replace(fallible=True)
    if isinstance(inferred.value, torch.Tensor) and not tx.graph.known_tensor(inferred.value):  # the usual case
        node = tx.graph.add_operator(target, *_convert_all(tx, args, kwargs, tx.graph.argument), inferred)
        return tx.graph.tensor(inferred.value, node)
    results = leaves(inferred.value)
    has_effect = inferred.written or inferred.fallible or inferred.random or inferred.data_dependent
    is_new = [
        result is None
        or isinstance(result, SYMBOLIC)
        or (isinstance(result, torch.Tensor) and not tx.graph.known_tensor(result))
        for result in results
    ]
    if not has_effect and not any(is_new) and target is not gradients.gradients:
        return track(tx, inferred.value, None)  # metadata, or a conversion that changes nothing
    fx_args, fx_kwargs = _convert_all(tx, args, kwargs, tx.graph.argument)
    if has_effect or any(result is None or isinstance(result, torch.Tensor) for result in results):
        return track(tx, inferred.value, tx.graph.add_operator(target, fx_args, fx_kwargs, inferred))
    return track(tx, inferred.value, tx.graph.add_node(target, fx_args, fx_kwargs, inferred.value))


def get_item(tx: Tracer, tensor: Value, key: Value) -> Value:
    if tx.graph.scope.is_elementwise:
        indices = storage.items(tx, key) if isinstance(key, TupleValue) else [key]
        if all(isinstance(index, TensorValue) for index in indices):
            return call_operator(tx, torch.ops.aten.index.Tensor, [tensor, tx.new_list(list(indices))], {})
    return call_operator(tx, operator.getitem, [tensor, key], {})


def _refuse_internals(tx: Tracer, target: Any, name: str, args: Sequence[Value], kwargs: Mapping[str, Value]) -> None:
    makes_leaf = "requires_grad" in kwargs and constants.unwrap(tx, kwargs["requires_grad"])
    makes_leaf = makes_leaf and (name == "asarray" or "out" in kwargs or tx.graph.modes.inference)  # of an old tensor
    has_offset = name.startswith("as_strided") and (len(args) > 3 + ("scatter" in name) or "storage_offset" in kwargs)
    has_offset = has_offset and not (args and _starts_its_storage(tx, args[0]))
    if type(target) in C_METHODS and _is_replaced(target):  # the graph would call it by name
        raise breaks.NATIVE_CALL(constants.name_of(target))
    if name in _INTERNALS or makes_leaf or has_offset:
        raise breaks.TENSOR_INTERNALS(constants.name_of(target))


def _starts_its_storage(tx: Tracer, tensor: Value) -> bool:
    """Whether offsets in its storage are those of the examples, which take an input to start its own."""
    if not isinstance(tensor := tx.realize(tensor), TensorValue):
        return False
    holder = tx.graph.input_holding(tx.graph.example(tensor))
    return holder is None or constants.unwrap(tx, tx.query(torch.Tensor.storage_offset, holder)) == 0


def _is_replaced(method: Any) -> bool:
    code = getattr(getattr(torch.Tensor, method.__name__), "__code__", None)
    return code is not None and is_users(code.co_filename)


def _reshape_in_place(tx: Tracer, name: str, tensor: TensorValue, args: Sequence[Value], kwargs: Any) -> Value:
    """Nothing outside the graph has seen this tensor yet, so it can simply become the view."""
    example = tx.graph.example(tensor)
    shows_another = is_wrapped(tensor) and tx.graph.known_tensor(transforms.unwrapped(example))
    # A view would lose the history, and would not be a leaf.
    if shows_another or (example.requires_grad and (example.is_leaf or not tx.graph.modes.grad)):
        raise breaks.TENSOR_INTERNALS(f"Tensor.{name}")
    tx.write_to(tensor)
    graph = tx.graph
    inputs = [value.real for value in graph.inputs.values() if isinstance(value, TensorValue)]
    if (graph.modes.grad or graph.changes_modes) and any(real.requires_grad for real in inputs):
        # Autograd may have saved the tensor. This changes only its version, so that the backward raises as in eager.
        may_refuse = view_restriction(example) is not None
        inferred = Inferred(None, fallible=may_refuse)
        graph.add_operator(torch.Tensor.transpose_, [graph.argument(tensor), 0, 0], {}, inferred)
    return graph.replace(tensor, operate(tx, getattr(torch.Tensor, name.removesuffix("_")), tensor, *args, **kwargs))


def is_blank(tx: Tracer, tensor: Value) -> bool:
    """Whether it is an empty tensor that the graph has just made. Nothing else shows it, so it can become another."""
    if not isinstance(tensor, TensorValue) or tensor.source is not None or tx.graph.derivatives.levels.kinds:
        return False
    example, node = tx.graph.example(tensor), tensor.node
    if node is None or node.target not in _MAKE_EMPTY or node.users or node.graph is not tx.graph.scope.graph:
        return False
    is_empty = example.dim() > 0 and all(type(size) is int and size == 0 for size in example.shape)
    return is_empty and not example.requires_grad and example.is_inference() == tx.graph.modes.inference


def _fill_empty(tx: Tracer, target: Any, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value | None:
    """An empty `out` becomes the result of the call without it, if it would be resized to just that."""
    graph, options = tx.graph, dict(kwargs)
    out = options.pop("out")
    if not (isinstance(out, TensorValue) and is_blank(tx, out)):
        return None
    if out in constants.leaves_of(tx, tx.new_list([*args, *options.values()])):
        return None
    trial = infer(tx, torch.empty_like, [out], {}).value
    examples, named = _convert_all(tx, args, options, functools.partial(_example, tx))
    try:
        graph.shapes.run(target, examples, {**named, "out": trial})
        result = graph.shapes.run(target, examples, named).value
    except CannotInfer:
        return None
    if not isinstance(result, torch.Tensor) or view_base(result) is not result or result.requires_grad:
        return None
    layouts = {(str(x.shape), str(x.stride()), x.dtype, x.device) for x in (trial, result)}
    if graph.known_tensor(result) or len(layouts) > 1:
        return None
    tx.write_to(out)
    return graph.replace(out, operate(tx, target, *args, **options))


def _resize_as_view(tx: Tracer, name: str, tensor: Value = NONE, *rest: Value) -> Value | None:
    """Older code reshapes a result with `resize_`. That is a view if the number of elements stays the same."""
    if not (isinstance(tensor, TensorValue) and rest) or tensor.source is not None or tx.graph.derivatives.levels.kinds:
        return None
    example, given = tx.graph.example(tensor), examples_of(tx, rest)
    sizes = given[0] if len(given) == 1 and isinstance(given[0], (list, tuple)) else given
    if name == "resize_as_":
        if len(given) > 1 or not isinstance(model := given[0], torch.Tensor):
            return None
        sizes = model.shape if (model.dtype, model.device) == (example.dtype, example.device) else [-1]
    if not all(type(size) is int and size > 0 for size in (*sizes, *example.shape, *example.stride())):
        return None
    is_frozen = example.requires_grad or example.is_inference() != tx.graph.modes.inference
    if is_frozen or math.prod(sizes) != example.numel() or not example.is_contiguous():
        return None
    if tuple(sizes) == example.shape:
        return tensor
    return _reshape_in_place(tx, "view_", tensor, [constants.wrap(tx, tuple(sizes))], {})


def track(tx: Tracer, example: Any, node: Node | None) -> Value:
    """Trackers for the result of `node`."""
    graph = tx.graph
    if isinstance(example, torch.Tensor):
        return graph.known_tensor(example) or graph.tensor(example, node)
    if isinstance(example, SYMBOLIC):
        return graph.number(example, node=node)
    if not isinstance(example, (list, tuple)):
        return constants.wrap(tx, example)
    items = []
    for position, item in enumerate(example):
        needs_node = node is not None and isinstance(item, (torch.Tensor, list, tuple, *SYMBOLIC))
        item_node = graph.add_node(operator.getitem, (node, position), {}, item) if needs_node else None
        items.append(track(tx, item, item_node))
    return tx.new_list(items) if isinstance(example, list) else tx.new_tuple(items, type(example))
