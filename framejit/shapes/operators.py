"""What is known of an operator without running it: what it writes, whether it can fail, whether it is random."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from framejit.support.nested import tensors_in

# ATen operators that check the values in their tensors.
_CHECKS_DATA = re.compile(
    r"index|gather|(?<!slice_)(?<!select_)(?<!diagonal_)(?<!strided_)scatter|embedding|^take|^put|unpool"
    r"|linalg_(?!vector_norm|cross)|cholesky|^lu_|solve|nll_loss|multi(label)?_margin|ctc_loss|binary_cross_entropy$"
    r"|assert_(?!tensor_metadata)|constrain|multinomial|bernoulli|poisson|binomial|^normal$|bincount|hist"
    r"|repeat_interleave|searchsorted|segment_reduce|padded|from_file"
)
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_UNDECLARED_DATA_SIZES = {"_pack_padded_sequence", "_padded_dense_to_jagged_forward"}
_UNDECLARED_STATISTICS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"}
_OUTSIDE_EFFECTS = {"_print", "record_stream", "from_file"}
# Their results describe the real memory of a tensor, or they replace it.
_ABOUT_MEMORY = {"is_pinned", "_pin_memory", "is_set_to", "set_", "_has_same_storage_numel", "_lazy_clone"}


class Traits(NamedTuple):
    name: str
    positions: Mapping[str, int]  # of the arguments, by name
    written: tuple[str, ...]
    scalars: frozenset[int]  # positions at which a number is data, and decides no size
    is_aten: bool
    is_composite: bool  # defined by other operators
    is_view: bool
    reshapes: bool  # changes its first argument's metadata
    has_out: bool  # has `out=` arguments, which it may resize
    reads_offset: bool
    reads_number: bool  # returns a Python number from a tensor's data
    sized_by_data: bool
    checks_data: bool
    is_seeded: bool
    is_irreversible: bool
    is_about_memory: bool


@functools.cache
def traits(op: OpOverload) -> Traits:
    name, arguments, is_aten = op._opname, op._schema.arguments, op.namespace == "aten"
    reshapes = torch.Tag.inplace_view in op.tags
    is_view = is_aten and (op.is_view or reshapes or name in _UNDECLARED_VIEWS)
    written = tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write)
    if is_aten and name in _UNDECLARED_STATISTICS:
        written += ("running_mean", "running_var")
    scalars = [index for index, argument in enumerate(arguments) if re.search("Tensor|number", str(argument.type))]
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    return Traits(
        name=name,
        positions={argument.name: index for index, argument in enumerate(arguments)},
        written=() if reshapes else written,
        scalars=frozenset(() if name in ("arange", "range") else scalars),
        is_aten=is_aten,
        is_composite=is_dispatched and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
        is_view=is_view,
        reshapes=reshapes and name != "detach_",
        has_out=any(argument.is_out for argument in arguments),
        reads_offset=is_view or name.startswith("as_strided"),
        reads_number=is_aten and torch.Tag.data_dependent_output in op.tags,
        sized_by_data=torch.Tag.dynamic_output_shape in op.tags or name in _UNDECLARED_DATA_SIZES,
        checks_data=not is_aten or _CHECKS_DATA.search(name) is not None,
        is_seeded=torch.Tag.nondeterministic_seeded in op.tags and name != "_fused_sdp_choice",
        is_irreversible=op.namespace in ("c10d", "profiler") or name in _OUTSIDE_EFFECTS,
        is_about_memory=is_aten and name in _ABOUT_MEMORY,
    )


def argument(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
    """The argument of that name, or None if it was not given."""
    position = traits(op).positions.get(name)
    return args[position] if position is not None and position < len(args) else kwargs.get(name)


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors whose data the call overwrites, whether or not the operator's schema says so."""
    known = traits(op)
    if not known.written or (known.name in _UNDECLARED_STATISTICS and argument(op, args, kwargs, "training") is False):
        return []
    return tensors_in([argument(op, args, kwargs, name) for name in known.written])


def is_fallible(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call can raise for some data although its sizes and dtypes are right."""
    known = traits(op)
    if known.name.rstrip("_") in _DIVISIONS:
        is_true_division = known.name.startswith("div") and kwargs.get("rounding_mode") is None
        by_constant = type(args[1]) is int and args[1] != 0
        return not (is_true_division or by_constant) and all(map(_is_integral, args[:2]))
    if known.name.startswith("bernoulli") and "p" in known.positions:
        return isinstance(argument(op, args, kwargs, "p"), torch.Tensor)
    if known.name.startswith("masked_fill") and isinstance(args[2], torch.Tensor):
        return bool(args[2].dtype != args[0].dtype)  # the value may not fit
    if known.name == "select":
        return isinstance(args[2], torch.SymInt) and args[2].node.hint is None
    if known.is_view or torch.Tag.pointwise in op.tags:
        return known.checks_data
    return known.checks_data or any(map(_has_size_from_data, tensors_in(args)))  # `max` refuses an empty tensor


def _has_size_from_data(tensor: torch.Tensor) -> bool:
    sizes: Any = tensor.shape if tensor._has_symbolic_sizes_strides else ()
    return any(not isinstance(size, int) and size.node.hint is None for size in sizes)


def is_random(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call may draw random numbers. A custom operator need not declare that it does."""
    known = traits(op)
    if not known.is_seeded:
        return op.namespace not in ("aten", "prim", "prims", "_c10d_functional")
    return "dropout_p" not in known.positions or bool(argument(op, args, kwargs, "dropout_p"))


def is_sized_by_data(op: OpOverload, args: Sequence[Any]) -> bool:
    if traits(op).name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return traits(op).sized_by_data


def _is_integral(operand: Any) -> bool:
    if isinstance(operand, torch.Tensor):
        return not (operand.dtype.is_floating_point or operand.dtype.is_complex)
    return isinstance(operand, int | torch.SymInt | torch.SymBool)
