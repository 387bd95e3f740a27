"""Jagged nested tensors: their shape, their few overrides, and attention. Their operators are those of any wrapper."""

from __future__ import annotations

import functools
from typing import Any

import torch

from framejit.guards.sources import Computed
from framejit.support import jagged_attention
from framejit.torch_internals import wrappers as native
from framejit.tracer.builtin import storage
from framejit.tracer.handlers import handles, handles_named
from framejit.tracer.protocols import attributes, calls, iteration, operators
from framejit.tracer.state import Tracer
from framejit.tracer.torch_rules import subclasses, tensors, wrappers
from framejit.variables import NONE, Constant, DictValue, TensorValue, Unread, Value

_OVERRIDDEN = ("flatten", "rms_norm")
_ABOUT_MEMORY = ("apply_", "share_memory_", "is_shared")


@handles_named(native.JAGGED_MODULE, "NestedTensor.__torch_function__")
def _override(tx: Tracer, kind: Value, function: Value, _: Value, args: Value, kwargs: Value = NONE, /) -> Value:
    real: Any = function.value if isinstance(function, Constant) else wrappers.fixed(tx, function)
    name = real.__self__.__name__ if real.__name__ == "__get__" else real.__name__
    given = [*map(tx.realize, iteration.unpack(tx, args))]
    keywords: Any = dict(storage.entries(tx, kwargs)) if isinstance(kwargs, DictValue) else {}
    if real is torch.nn.functional.scaled_dot_product_attention:
        return wrappers.call(tx, _attention, given, keywords)
    if name in _OVERRIDDEN:
        override = functools.partial(_call_override, wrappers.fixed(tx, kind), real)
        return wrappers.call(tx, functools.update_wrapper(override, real), given, keywords)
    if name in _ABOUT_MEMORY:
        raise wrappers.refusal(given[0])
    if name in ("shape", "size") and native.is_jagged(given[0].type):
        shape, dim = _shape(tx, given[0]), [*given[1:], *keywords.values()]
        return operators.get_item(tx, shape, *dim) if dim and dim != [NONE] else shape
    with subclasses.overrides_off(tx):
        return calls.call(tx, function, given, keywords)


def _call_override(kind: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return kind.__torch_function__(function, (kind,), args, kwargs)


def _shape(tx: Tracer, tensor: Value) -> Value:
    """The ragged size is an object of torch's, which belongs to the offsets."""
    dim = native.ragged_dim(tx.graph.example(wrappers.whole_of(tx, tensor)))
    values, offsets = (tx.realize(attributes.get_attribute(tx, tensor, name)) for name in native.JAGGED_PARTS)
    assert isinstance(values, TensorValue) and isinstance(offsets, TensorValue)
    [count], sizes = (list(iteration.unpack(tx, tensors.shape_of(tx, part))) for part in (offsets, values))
    if offsets.source is None:
        raise wrappers.refusal(tensor)
    source = Computed(native.ragged_size, offsets.source, template="the ragged size of {}")
    sizes[dim - 1] = Unread(source, native.ragged_size(offsets.real))
    return tx.new_tuple([operators.binary(tx, "sub", count, Constant(1)), *sizes], torch.Size)


@handles(torch.nested.nested_tensor_from_jagged)
def _from_values(tx: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    native.prepare_jagged()
    return wrappers.call(tx, torch.nested.nested_tensor_from_jagged, args, kwargs, keeps_symbols=True)


def _attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """It runs on examples, so what it raises is a graph break."""
    options = dict(zip(("attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
    scale = options.pop("scale", None)
    inputs = query, key, value
    if not all(native.is_jagged(type(tensor)) and tensor.is_cpu and tensor.dim() == 4 for tensor in inputs):
        raise NotImplementedError("jagged attention is compiled for three jagged tensors with heads, on the CPU")
    if options.pop("attn_mask", None) is not None or any(options.values()) or torch.is_autocast_enabled("cpu"):
        raise NotImplementedError("jagged attention is compiled without a mask, dropout or autocast")
    kinds = {(native.ragged_dim(tensor), tensor.dtype, int(tensor.shape[1]), int(tensor.shape[3])) for tensor in inputs}
    if len(kinds) > 1 or native.ragged_dim(query) != 2 or key.shape != value.shape or query.shape[0] != key.shape[0]:
        raise NotImplementedError("jagged attention is compiled for [batch, heads, ragged, width], all alike")
    by_position = [tensor.transpose(1, 2) for tensor in inputs]
    is_suitable = all(tensor.is_contiguous() for tensor in by_position) and query.is_floating_point()
    if not (is_suitable and native.has_math_attention()):
        raise NotImplementedError("eager has no kernel for this jagged attention")
    values = (tensor.values() for tensor in by_position)
    output, _ = jagged_attention.FORWARD(*values, query.offsets(), key.offsets(), scale)
    return native.jagged_view(output, query).transpose(1, 2)
