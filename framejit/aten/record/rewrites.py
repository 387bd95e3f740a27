"""Operators that are always recorded as others, so that the functional graph has few forms.

A rewrite takes the recorder, the operator and its arguments. It returns NotImplemented to leave the call as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.aten.record import layouts, sums
from framejit.aten.record.builder import Builder
from framejit.aten.record.collectives import Start, is_under_way, wait
from framejit.aten.record.mutations import out_names, reallocate, require_apart
from framejit.aten.record.numbers import require_float32_range
from framejit.aten.record.tape import options_of
from framejit.aten.record.uncertain_copies import UncertainCopy, may_be_a_view
from framejit.aten.record.values import TapeValue, Unrecordable
from framejit.aten.run.random_fills import RandomFill
from framejit.operators import argument, is_fallible, traits
from framejit.shapes import absent
from framejit.support.nested import map_leaves
from framejit.torch_internals import autograd_state
from framejit.torch_internals.tensors import has_symbolic_sizes

aten = torch.ops.aten

_RECENT_EFFECTS = 64

Rewrite = Callable[..., Any]
_rewrites: dict[str, Rewrite] = {}  # by the name of an ATen operator, for all its overloads without `out`


@functools.cache
def rewrite_of(op: OpOverload) -> Rewrite | None:
    if op.namespace == "_c10d_functional":
        return _collective
    if op.namespace != "aten" or out_names(op):
        return None
    name = traits(op).name
    return _unroll_foreach if name.startswith("_foreach_") else _rewrites.get(name)


def _rewrite(names: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        _rewrites.update(dict.fromkeys(names.split(), function))
        return function

    return register


@_rewrite("zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full scalar_tensor")
def _filled(recorder: Builder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """These depend on no tensor's data, so a backward that uses them saves nothing."""
    name = traits(op).name
    given = argument(op, args, kwargs, "s" if name == "scalar_tensor" else "fill_value")
    fill = int("ones" in name) if given is None else given
    example = recorder.shapes.run_operator(op, args, kwargs)
    if kwargs.get("pin_memory"):
        return NotImplemented
    return recorder.allocate_results(recorder.tape.full(example, fill))


@_rewrite("_efficientzerotensor")
def _absent(recorder: Builder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return recorder.allocate_results(recorder.tape.full(recorder.shapes.run_operator(op, args, kwargs), 0))


@_rewrite(" ".join(absent.ARITHMETIC))
def _with_absent(recorder: Builder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if not recorder.shapes.absent or (terms := absent.terms_left(recorder.shapes, op, args)) is None:
        return NotImplemented
    if not terms:
        return _absent(recorder, op, *args, **kwargs)
    if terms[0] is args[1] and (traits(op).name == "sub" or kwargs.get("alpha", 1) != 1):
        return NotImplemented
    example = recorder.shapes.run_operator(op, args, kwargs)
    return recorder.memory.allocate(example, recorder.tape.conform(recorder.value_of(terms[0]), example))


@_rewrite("add")
def _add(recorder: Builder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if (result := _with_absent(recorder, op, *args, **kwargs)) is not NotImplemented or kwargs or len(args) != 2:
        return result
    total, term = map(recorder.value_of, args)
    may_gain = isinstance(total, TapeValue) and isinstance(term, TapeValue) and sums.gains_in_place(total, term)
    if not may_gain or recorder.region_depth:  # a loop's backward takes the terms apart itself
        return NotImplemented
    example = recorder.shapes.run_operator(op, args, kwargs)
    return recorder.memory.allocate(example, recorder.tape.conform(sums.added(recorder.tape, total, term), example))


@_rewrite("_new_zeros_with_same_feature_meta")
def _zeros_for_tangent(recorder: Builder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """A tangent lies in its storage as its primal does."""
    example = recorder.shapes.run_operator(op, args, kwargs)
    sizes, strides, offset = list(example.shape), list(example.stride()), example.storage_offset()
    if layouts.same([offset], [0]):
        return recorder.allocate_results(recorder.tape.full(example, 0))
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    zeros = recorder.call(aten.new_zeros.default, example, [span])
    return recorder.call(aten.as_strided.default, zeros, sizes, strides, offset)


@_rewrite("_has_same_storage_numel")
def _same_storage_size(recorder: Builder, op: OpOverload, *args: Any) -> Any:
    return recorder.shapes.run_operator(op, args, {})


@_rewrite("empty empty_like new_empty new_empty_strided empty_permuted")
def _empty(recorder: Builder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("pin_memory"):
        return NotImplemented
    return recorder.allocate_results(recorder.tape.empty(recorder.shapes.run_operator(op, args, kwargs)))


@_rewrite("rand_like randn_like")
def _random_like(recorder: Builder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    fill = aten.uniform_.default if traits(op).name == "rand_like" else aten.normal_.default
    kwargs.pop("generator", None)
    return recorder.call(fill, recorder.call(aten.empty_like.default, *args, **kwargs))


@_rewrite("bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_")
def _random_fill(recorder: Builder, op: OpOverload, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    example = layouts.dense_like(recorder.shapes, tensor)
    if op is aten.bernoulli_.float and tensor.device.type == "cpu":
        # The draws do not depend on the dtype, and dropout's backward then saves one byte for each.
        example = recorder.shapes.empty_strided(example.shape, example.stride(), torch.bool, example.device)
    fill = RandomFill(op, options_of(example), layouts.is_dense(tensor))
    arguments = (list(tensor.shape), list(tensor.stride()), *map(recorder.value_of, args))
    recorder.memory.write(recorder.memory.alias(tensor), recorder.tape.add(fill, arguments, kwargs, example, True))
    return tensor


@_rewrite("clone")
def _clone(recorder: Builder, op: OpOverload, tensor: torch.Tensor, **options: Any) -> Any:
    source = recorder.memory.alias(tensor)
    if not may_be_a_view(source, options.get("memory_format")):
        return NotImplemented
    copy = recorder.allocate_results(recorder.tape.call(op, recorder.value_of(tensor), **options))
    storages = source.storage, recorder.memory.alias(copy).storage
    recorder.uncertain_copies.append(UncertainCopy(storages[0], storages[0].value, storages[1]))
    return copy


@_rewrite("bmm")
def _complex_products(recorder: Builder, op: OpOverload, *args: Any) -> Any:
    """Where neither rows nor columns are contiguous, as after `einsum`, ATen would copy one matrix at a time."""
    if not (op is aten.bmm.default and args[0].is_complex() and args[0].is_cpu):
        return NotImplemented
    scattered = [min(x.shape[1:]) > 1 and 1 not in x.stride()[1:] for x in args if not has_symbolic_sizes(x)]
    if len(scattered) < 2 or not any(scattered):
        return NotImplemented
    dense = functools.partial(recorder.call, aten.clone.default, memory_format=torch.contiguous_format)
    return recorder.call(op, *(dense(x) if needed else x for x, needed in zip(args, scattered, strict=True)))


@_rewrite("copy_")
def _copy_into(recorder: Builder, op: OpOverload, target: torch.Tensor, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, torch.Tensor):
        return recorder.call(aten.fill_.Scalar, target, source)
    require_apart(recorder.memory, [target], [target, source], may_coincide=True)
    shares_storage = recorder.memory.alias(target).storage is recorder.memory.alias(source).storage
    if shares_storage and layouts.same_layout(target, source):
        return target  # as in `x[0] += 1`
    return recorder.assign(target, source)


@_rewrite("fill_ zero_")
def _fill(recorder: Builder, op: OpOverload, target: torch.Tensor, fill: Any = 0) -> Any:
    if not isinstance(fill, torch.Tensor):
        fill = recorder.call(aten.full_like.default, target, fill)
    return recorder.assign(target, fill)


@_rewrite("addcdiv addcmul")
def _with_checked_factor(recorder: Builder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """ATen refuses a factor that overflows, but the operators that these are decomposed into do not."""
    if is_fallible(op, args, kwargs):
        recorder.tape.add(require_float32_range, (kwargs["value"],), {}, None, effect=True)
    return NotImplemented


@_rewrite("_index_put_impl_")
def _index_put(recorder: Builder, op: OpOverload, *args: Any) -> Any:
    return recorder.call(aten.index_put_.default, *args[:4])


@_rewrite("_local_scalar_dense")
def _item(recorder: Builder, op: OpOverload, tensor: torch.Tensor) -> Any:
    """The same value gives the same symbol, so that the two views in `x[i] += y` are known to be one."""
    value = recorder.value_of(tensor)
    source = value.base
    if source.target is aten.full.default and not source.operands and source.example.dtype is tensor.dtype:
        return torch.full((), source.args[1], dtype=tensor.dtype, device="cpu").item()
    # Each region and each node of a backward has its own effects, and sees no other's numbers.
    recent = recorder.tape.effects[-_RECENT_EFFECTS:]
    return next((read.example for read in recent if read.target is op and read.args[0] is value), NotImplemented)


@_rewrite("split unsafe_split split_with_sizes unsafe_split_with_sizes")
def _split(recorder: Builder, op: OpOverload, tensor: torch.Tensor, sizes: Any, dim: int = 0) -> Any:
    parts, start = recorder.shapes.run_operator(op, (tensor, sizes, dim), {}), 0
    recorder.tape.numbers.check_assumptions()
    for part in parts:
        end = start + part.shape[dim]
        recorder.memory.view(part, recorder.memory.alias(tensor), aten.slice.Tensor, (dim, start, end))
        start = end
    return parts


@_rewrite("unbind")
def _unbind(recorder: Builder, op: OpOverload, tensor: torch.Tensor, dim: int = 0) -> Any:
    return [recorder.call(aten.select.int, tensor, dim, index) for index in range(tensor.shape[dim])]


@_rewrite("as_strided_ squeeze_ t_ transpose_ unsqueeze_")
def _reshape_in_place(recorder: Builder, op: OpOverload, tensor: torch.Tensor, *args: Any) -> Any:
    packet = getattr(aten, traits(op).name.removesuffix("_"))
    view = aten.transpose.int if op is aten.transpose_.default else getattr(packet, op._overloadname)
    parent = recorder.memory.retire(tensor)
    return recorder.memory.view(recorder.shapes.run_operator(op, (tensor, *args), {}), parent, view, args)


@_rewrite("resize_ resize_as_")
def _resize(recorder: Builder, op: OpOverload, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    sizes = args[0].shape if isinstance(args[0], torch.Tensor) else args[0]
    if layouts.same(tensor.shape, sizes) and kwargs.get("memory_format") is None:
        return tensor
    if not layouts.same([tensor.numel()], [0]):
        raise Unrecordable("a tensor with elements is resized")
    reallocate(recorder.memory, [tensor], op, (tensor, *args), kwargs)
    return tensor


@_rewrite("detach_")
def _detach_in_place(recorder: Builder, op: OpOverload, tensor: torch.Tensor) -> Any:
    return tensor


@_rewrite("native_batch_norm _native_batch_norm_legit")
def _batch_norm(recorder: Builder, op: OpOverload, *args: Any) -> Any:
    if op is aten._native_batch_norm_legit.no_stats:
        return recorder.call(aten.native_batch_norm.default, *args[:3], None, None, *args[3:])
    if not args[5]:
        return recorder.call(aten._native_batch_norm_legit_no_training.default, *args[:5], *args[6:])
    native = aten.native_batch_norm.default
    return NotImplemented if op is native else recorder.call(native, *args)


@_rewrite("cudnn_batch_norm")
def _cudnn_batch_norm(recorder: Builder, op: OpOverload, x: torch.Tensor, *args: Any) -> Any:
    """The size of cuDNN's workspace cannot be predicted, and the native form can become generated code."""
    workspace = recorder.call(aten.new_empty.default, x, [0], dtype=torch.uint8)
    return *recorder.call(aten.native_batch_norm.default, x, *args), workspace


@_rewrite("cudnn_batch_norm_backward")
def _cudnn_batch_norm_backward(recorder: Builder, op: OpOverload, x: torch.Tensor, gradient: Any, *rest: Any) -> Any:
    *parameters, epsilon, _ = rest
    return recorder.call(aten.native_batch_norm_backward.default, gradient, x, *parameters, True, epsilon, [True] * 3)


def _collective(recorder: Builder, op: OpOverload, *args: Any) -> Any:
    if traits(op).name == "_wrap_tensor_autograd":  # eager waits when the result is first used, and so does the graph
        waited = recorder.call(torch.ops._c10d_functional.wait_tensor.default, args[0])
        return recorder.call(aten.clone.default, waited)
    if traits(op).name == "wait_tensor":
        alias = recorder.memory.alias(args[0]).root
        if not is_under_way(alias.storage.value):
            raise Unrecordable("a collective is waited for in another graph than the one that started it")
        example = recorder.shapes.fresh_like(alias.tensor)
        alias.storage.value = recorder.tape.add(wait, (alias.storage.value,), {}, example, effect=True)
        return args[0]
    if traits(op).written or not op._schema.returns:
        raise Unrecordable(f"{op} works in place")
    example = recorder.shapes.run_operator(op, args, {})
    value = recorder.tape.add(Start(op), map_leaves(recorder.value_of, args), {}, example, effect=True)
    return recorder.allocate_results(value)


def _unroll_foreach(recorder: Builder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name = traits(op).name.removeprefix("_foreach_")
    function = _FOREACH_ELEMENTS.get(name) or getattr(torch.Tensor if name.endswith("_") else torch, name, None)
    if function is None or (name.startswith("addc") and op._overloadname == "Tensor"):
        return NotImplemented
    count = len(next(item for item in args if isinstance(item, Sequence)))
    rows = [[item[index] if isinstance(item, Sequence) else item for item in args] for index in range(count)]
    results = [recorder.run(function, *row, **kwargs) for row in rows]
    if not name.endswith("_"):
        return results
    autograd_state.bump_versions(args[0])  # in eager the kernel does this, not autograd
    return None


# Where the operator on one tensor has another name, or takes its arguments otherwise.
_FOREACH_ELEMENTS: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda base, first, second, value=1: base.addcdiv(first, second, value=value),
    "addcdiv_": lambda base, first, second, value=1: base.addcdiv_(first, second, value=value),
    "addcmul": lambda base, first, second, value=1: base.addcmul(first, second, value=value),
    "addcmul_": lambda base, first, second, value=1: base.addcmul_(first, second, value=value),
    "maximum": torch.clamp_min,
    "maximum_": torch.Tensor.clamp_min_,
    "minimum": torch.clamp_max,
    "minimum_": torch.Tensor.clamp_max_,
    "norm": lambda tensor, order=2, dtype=None: torch.linalg.vector_norm(tensor, order, dtype=dtype),
}
