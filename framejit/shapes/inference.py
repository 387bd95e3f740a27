"""Infers one operator's result: from memory, else from disk, else from a probe."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from framejit.operators import Cost, call_meets, is_fallible, is_sized_by_data, traits
from framejit.operators.result_sizes import RULES, broadcast
from framejit.shapes import absent
from framejit.shapes.contract import CannotInfer, NeedsData, Symbolic
from framejit.shapes.examples import (
    Example,
    Metadata,
    as_int,
    as_ints,
    make_example,
    reshape_example,
    stride_sources,
)
from framejit.shapes.probes import FakeProbe, KernelProbe, span_bytes, tensor_arguments
from framejit.shapes.scope import SymbolScope
from framejit.shapes.signatures import (
    Signature,
    SignedCall,
    TensorResult,
    disk_key,
    dump_result,
    load_result,
    map_numbers,
)
from framejit.shapes.torch_messages import is_our_fault, refusing
from framejit.shapes.views import hint, view_geometry
from framejit.support import cache
from framejit.support.dtypes import QUANTISED
from framejit.support.nested import leaves, map_leaves
from framejit.torch_internals.accelerators import GPU
from framejit.torch_internals.sym_nodes import SymNode
from framejit.torch_internals.tensors import has_symbolic_sizes

# Past these, importing FakeTensor is likely to cost less than running the kernel.
_MOST_PROBED_BYTES = 1 << 29
_MOST_PROBED_ELEMENTS = 1 << 27
_MOST_ELEMENTS_FOR_A_GPU = 1 << 24
_MOST_REMEMBERED = 20_000
_MISSING = object()
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_simplified = operator.attrgetter("expr")

_static_results: dict[Signature, Any] = {}


def infer(shapes: SymbolScope, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of an operator that is not composite, as examples."""
    known = traits(op)
    if known.reads_number:
        if known.name != "_local_scalar_dense":
            raise NeedsData(f"{known.name} gives a Python bool that depends on data")
        return shapes.unknown(_number_type(args[0].dtype))
    if known.name == "_has_same_storage_numel":
        return True  # else forward mode would copy a tangent, to the same effect
    if known.facts.about_memory:
        raise CannotInfer(f"{op} concerns a tensor's real memory")
    if known.name in ("lift_fresh", "lift_fresh_copy") and type(args[0]) is not Example:
        return shapes.fresh_like(args[0])
    call = SignedCall(shapes, op, args, kwargs)
    # A signature leaves out the values of symbolic numbers that are only data, so a known one does not vouch for them.
    if known.facts.precondition and any(map(_is_symbolic, (*args, *kwargs.values()))):
        with refusing():
            known.facts.precondition(shapes.run_operator, *args, **kwargs)
    result = _static_results.get(call.signature, _MISSING)
    if result is _MISSING and (result := shapes.results.get(call.signature, _MISSING)) is _MISSING:
        with refusing():
            fallible = is_fallible(op, args, kwargs)
            by_rule = _view if op in _VIEWS else _by_rule
            if (result := by_rule(shapes, call, args, fallible)) is _MISSING:
                result = _find(shapes, call.signature, is_sized_by_data(op, args, kwargs), fallible)
    examples = map_leaves(functools.partial(_rebuild, shapes, call), result)
    if known.name == "_efficientzerotensor":
        absent.mark_absent(shapes, examples)
    elif shapes.absent and (terms := absent.terms_left(shapes, op, args)) is not None:
        return absent.laid_out(shapes, terms, examples)
    return examples


def _is_symbolic(argument: Any) -> bool:
    return has_symbolic_sizes(argument) if isinstance(argument, torch.Tensor) else isinstance(argument, Symbolic)


def _number_type(dtype: torch.dtype) -> type:
    if dtype.is_complex:
        raise CannotInfer("a complex number cannot be symbolic")
    return float if dtype.is_floating_point else bool if dtype is torch.bool else int


def _rebuild(shapes: SymbolScope, call: SignedCall, item: Any) -> Any:
    if type(item) is not TensorResult:
        return item
    if item.base is None:
        return make_example(shapes, item.metadata, item.offset)
    base = call.tensors[item.base]
    if type(base) is not Example:
        raise CannotInfer("the result shares memory with a real tensor")
    offset = item.offset if call.signature.places else shapes.extent(as_int(base._offset) + as_int(item.offset))
    if not item.is_base:
        return make_example(shapes, item.metadata, offset, base)
    after, before = (item.metadata, offset), (base._metadata, base._offset)
    known = traits(call.signature.op)
    # Two symbols that differ may have been found equal since.
    if (known.reshapes or known.has_out) and map_numbers(after, _simplified) != map_numbers(before, _simplified):
        reshape_example(base, item.metadata, offset)
    return base


def _by_rule(shapes: SymbolScope, call: SignedCall, args: Sequence[Any], fallible: bool) -> Any:
    """The result with the sizes that `operators/result_sizes.py` gives, if it has a rule that applies."""
    signature, known = call.signature, traits(call.signature.op)
    rule = broadcast if known.is_pointwise and len(signature.op._schema.returns) == 1 else RULES.get(known.name)
    if not known.is_aten or signature.kwargs or known.written or known.is_view or known.is_seeded:
        return _MISSING
    concrete = _at_hints(signature) if rule else None
    if rule is None or concrete is None or concrete == signature or not _suits_kernel(concrete):
        return _MISSING
    try:
        exact = _static_result(shapes, concrete, fallible)
    except (RuntimeError, IndexError):  # FakeTensor guards on what makes it fail
        return _MISSING
    if (type(exact) is TensorResult and 0 in exact.metadata.sizes) or (sizes := rule(*args)) is None:
        return _MISSING
    involved = [size for shape in (*sizes, *(tensor.shape for tensor in call.tensors)) for size in shape]
    may_guard = not (known.is_pointwise or known.name == "cat")  # FakeTensor does these two with no guard
    if not all(size > 1 if may_guard else _is_above_one(size) for size in involved if not isinstance(size, int)):
        return _MISSING
    items = exact if isinstance(exact, tuple) else (exact,)
    results = tuple(item and _resized(shapes, item, shape) for item, shape in zip(items, sizes, strict=True))
    result = shapes.results[signature] = results if isinstance(exact, tuple) else results[0]
    return result


def _view(shapes: SymbolScope, call: SignedCall, args: Sequence[Any], fallible: bool) -> Any:
    signature = call.signature
    if (concrete := _at_hints(signature)) in (None, signature) or signature.kwargs or not args[0].dim():
        return _MISSING
    try:
        exact: Any = KernelProbe(shapes, concrete).result() if concrete and _suits_kernel(concrete) else _MISSING
    except RuntimeError:  # FakeTensor guards on what makes it fail
        return _MISSING
    if exact is _MISSING or 0 in exact.metadata.sizes:
        return _MISSING
    geometry = view_geometry(args[0], as_ints(shapes.extents(args[1])), exact.metadata.sizes)
    if geometry is None or tuple(map(hint, geometry[1])) != exact.metadata.strides:
        return _MISSING
    metadata = exact.metadata._replace(sizes=shapes.extents(geometry[0]), strides=shapes.extents(geometry[1]))
    offset = signature.places[0].offset if signature.places else exact.offset  # the kernel's holds for this call alone
    result = shapes.results[signature] = dataclasses.replace(exact, metadata=metadata, offset=offset)
    return result


def _is_above_one(size: Any) -> bool:
    """A size such as `n - 1` gets no guard, which would keep a loop of two trips out of the graph for all lengths."""
    is_above = size > 1
    if isinstance(is_above, bool) or size.node.expr.is_Symbol:
        return bool(is_above)
    return bool(is_above.node.statically_known_true("", 0))


def _resized(shapes: SymbolScope, exact: TensorResult, sizes: Sequence[Any]) -> Any:
    if 0 in exact.metadata.sizes and tuple(map(hint, sizes)) != exact.metadata.sizes:
        return exact  # an empty placeholder for a result that was not asked for
    assert tuple(map(hint, sizes)) == exact.metadata.sizes
    strides = _in_order_of(exact.metadata, list(sizes), as_ints(exact.metadata.strides))
    metadata = exact.metadata._replace(sizes=shapes.extents(sizes), strides=shapes.extents(strides))
    return dataclasses.replace(exact, metadata=metadata)


def _find(shapes: SymbolScope, signature: Signature, sized_by_data: bool, fallible: bool) -> Any:
    if any(type(item) is torch.dtype and item in QUANTISED for item in leaves((signature.args, signature.kwargs))):
        raise CannotInfer("quantised tensors are not traced")  # FakeTensor would give a plain one
    if not traits(signature.op).is_aten:  # not remembered, since a custom operator can be redefined
        return FakeProbe(shapes, signature).result()
    concrete = _at_hints(signature)
    if concrete == signature and not sized_by_data:
        return _static_result(shapes, signature, fallible)
    unknowns = shapes.unknown_count()
    ask = functools.partial(_ask_fake_tensor, shapes, signature, concrete, sized_by_data, fallible)
    if concrete is None or sized_by_data or not shapes.owns_symbols or not shapes.solver.environment.records_guards():
        result = ask()
    else:
        from framejit.shapes.stored import recalled  # which imports sympy

        result = recalled(shapes.solver, signature, ask)
    if shapes.unknown_count() == unknowns:  # else each call has sizes of its own
        shapes.results[signature] = result
    return result


def _ask_fake_tensor(
    shapes: SymbolScope, signature: Signature, concrete: Signature | None, sized_by_data: bool, fallible: bool
) -> Any:
    try:
        result = FakeProbe(shapes, signature).result()
        if concrete is not None and _suits_kernel(concrete):
            exact = (_on_zeros if sized_by_data else _static_result)(shapes, concrete, fallible)
            result = result if exact is _MISSING else _corrected(shapes, result, exact)
    except Exception as error:
        if concrete is None or sized_by_data or is_our_fault(error):
            raise
        # Not every operator has a rule for symbolic sizes, or a right one.
        result = _static_result(shapes, concrete, fallible)
        map_numbers(signature, SymNode.int_)
    return result


def _static_result(shapes: SymbolScope, signature: Signature, fallible: bool) -> Any:
    if signature in _static_results:
        return _static_results[signature]
    if traits(signature.op).is_view:  # quicker than the disk
        result = KernelProbe(shapes, signature).result()
    else:
        key = disk_key(signature)
        if (stored := cache.get("shape", key)) is not None:
            result = load_result(stored)
        else:
            result = _probe(shapes, signature, fallible)
            cache.put("shape", key, dump_result(result).encode())
    if len(_static_results) >= _MOST_REMEMBERED:
        _static_results.clear()
    _static_results[signature] = result
    return result


def _probe(shapes: SymbolScope, signature: Signature, fallible: bool) -> Any:
    result = _on_zeros(shapes, signature, fallible) if _suits_kernel(signature) else _on_cpu_instead(shapes, signature)
    return FakeProbe(shapes, signature).result() if result is _MISSING else result


def _on_cpu_instead(shapes: SymbolScope, signature: Signature) -> Any:
    """For a small call on a GPU, so that a small function need not wait for FakeTensor's import."""
    op, kwargs, tensors = signature.op, dict(signature.kwargs), tensor_arguments(signature)
    devices, facts = {tensor.device for tensor in tensors}, traits(op).facts
    if [device.type for device in devices] != [GPU] or kwargs.get("device") is not None:
        return _MISSING
    most = _MOST_ELEMENTS_FOR_A_GPU // (8 if facts.cost is Cost.HEAVY else 1)
    if _result_elements(signature, tensors) > most or not call_meets(facts.same_on_gpu, op, signature.args, kwargs):
        return _MISSING
    try:
        result = KernelProbe(shapes, signature).result()
    except (RuntimeError, IndexError):  # the GPU may still take these arguments
        return _MISSING
    return map_leaves(lambda x: dataclasses.replace(x, metadata=x.metadata._replace(device=tensors[0].device)), result)


def _on_zeros(shapes: SymbolScope, signature: Signature, fallible: bool) -> Any:
    try:
        return KernelProbe(shapes, signature).result()
    except (CannotInfer, NotImplementedError):  # whatever the data
        raise
    except Exception as error:
        # Zeros are bad data for some operators, and some random ones take no private generator.
        known = traits(signature.op)
        if (fallible or (known.is_seeded and "generator" not in known.positions)) and not is_our_fault(error):
            return _MISSING
        raise


def _suits_kernel(signature: Signature) -> bool:
    known = traits(signature.op)
    if known.is_view:
        return True
    tensors = tensor_arguments(signature)
    devices = [tensor.device for tensor in tensors] + [dict(signature.kwargs).get("device")]
    return (
        not known.facts.irreversible
        and all(device is None or torch.device(device).type == "cpu" for device in devices)
        and sum(span_bytes(tensor, 0) for tensor in tensors) <= _MOST_PROBED_BYTES
        and _result_elements(signature, tensors) <= _MOST_PROBED_ELEMENTS
    )


def _result_elements(signature: Signature, tensors: list[Metadata]) -> int:
    """An estimate, for the operators whose result can dwarf their arguments' memory."""
    if (position := traits(signature.op).positions.get("size", len(signature.args))) < len(signature.args):
        sizes = signature.args[position]
        return math.prod(sizes) if type(sizes) is tuple else 0
    shapes = [as_ints(tensor.sizes) for tensor in tensors]
    if traits(signature.op).is_pointwise:
        return math.prod(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))
    return max(map(math.prod, shapes), default=0)


def _at_hints(signature: Signature) -> Signature | None:
    """The signature with this call's value for each symbol, or None if one depends on data."""
    hints: dict[SymNode, object] = {}
    concrete: Signature = map_numbers(signature, lambda number: hints.setdefault(number, number.hint))
    return None if None in hints.values() else concrete


def _corrected(shapes: SymbolScope, predicted: Any, exact: Any) -> Any:
    """FakeTensor's symbolic result, with the dtypes and the order of strides that eager's kernel gives."""
    if isinstance(predicted, list | tuple):
        return type(predicted)([_corrected(shapes, *pair) for pair in zip(predicted, exact, strict=True)])
    if type(predicted) is not TensorResult or type(exact) is not TensorResult:
        return predicted if isinstance(predicted, Symbolic) else exact
    sizes, strides = as_ints(predicted.metadata.sizes), as_ints(predicted.metadata.strides)
    hints = tuple(map(hint, sizes))
    pairs = zip(hints, exact.metadata.sizes, strict=True)
    if len(hints) != len(exact.metadata.sizes) or any(value not in (None, size) for value, size in pairs):
        if None in hints or 0 not in exact.metadata.sizes:
            raise CannotInfer(f"the sizes are predicted as {sizes} but are {exact.metadata.sizes}")
        return exact  # an empty placeholder for a result that was not asked for
    if None not in hints and tuple(map(hint, strides)) != exact.metadata.strides:
        strides = _in_order_of(exact.metadata, sizes, strides)
    metadata = exact.metadata._replace(sizes=predicted.metadata.sizes, strides=tuple(map(shapes.extent, strides)))
    return dataclasses.replace(exact, metadata=metadata, offset=predicted.offset)


def _in_order_of(exact: Metadata, sizes: list[Any], guessed: list[Any]) -> list[Any]:
    """Strides for symbolic sizes that follow from one another as the exact ones do."""
    strides, exact_strides = list(guessed), as_ints(exact.strides)
    for dim, inner in stride_sources(as_ints(exact.sizes), exact_strides).items():
        if inner is not None:
            strides[dim] = sizes[inner] * strides[inner]
        elif hint(strides[dim]) != exact_strides[dim]:
            strides[dim] = exact_strides[dim]
    return strides
