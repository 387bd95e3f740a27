"""Calls torch's functions on examples, going around the places where their C++ insists on concrete values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from framejit.operators.result_sizes import RESIZING
from framejit.shapes.any_batch import call_for_any_batch
from framejit.shapes.any_size import call_for_any_size
from framejit.shapes.contract import CannotInfer, NeedsData, Symbolic
from framejit.shapes.recurrent import GATES
from framejit.shapes.stand_ins import stand_in_for
from framejit.shapes.subclass_paths import require_eagers_path
from framejit.support.dtypes import FLOATS
from framejit.support.nested import tensors_in
from framejit.torch_internals import functions, transforms
from framejit.torch_internals.accelerators import GPU
from framejit.torch_internals.dispatch import has_exact_python_version, needs_static_sizes, python_dispatcher
from framejit.torch_internals.functions import network_function
from framejit.torch_internals.sym_nodes import fixes_sizes
from framejit.torch_internals.tensors import has_symbolic_sizes, is_from_data

_INDEXING = (operator.getitem, operator.setitem, torch.Tensor.__getitem__, torch.Tensor.__setitem__)
# An example has no answer to these, or a wrong one.
_ABOUT_MEMORY = (
    torch.Tensor.data_ptr,
    torch.Tensor.is_shared,
    torch.Tensor.numpy,
    torch.Tensor.share_memory_,
    torch.Tensor.storage,
    torch.Tensor.storage_offset,
    torch.Tensor.untyped_storage,
)
# Their C++ reads lengths from the second argument's memory, and with symbolic sizes fails to see that there is none.
_MAY_TAKE_LENGTHS = (*GATES, torch._pad_packed_sequence)
_ONLY_FOR_FLOATS = (torch.max_pool1d, torch.nn.functional.max_pool1d)  # but a tensor subclass is let through
_RESIZING = {function: name for name in RESIZING if (function := network_function(name))}
_DTYPES = {torch.SymBool: torch.bool, torch.SymInt: torch.int64}


def call_on_examples(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`function(*args, **kwargs)`, under whatever dispatch mode is active, keeping symbolic numbers symbolic."""
    if getattr(function, "__module__", None) == functions.HIDDEN_OPERATORS:
        function = vars(function)["function"]
    if function in _INDEXING and isinstance(args[0], torch.Tensor):
        args = (*_select_symbolic(args[0], _index_by_numbers(args[1])), *args[2:])
    elif function is torch.Tensor.tolist:
        function = _tolist
    elif function in (torch.tensor, torch.as_tensor) and args and _holds_unknowns(args[0]):
        function = _tensor
    elif function is torch.nn.functional.one_hot:
        function = _one_hot
    elif function is torch.linspace and torch.SymInt in map(type, (*args[2:], kwargs.get("steps"))):
        function = _linspace
    elif function is torch.affine_grid_generator and len(args) == 3:
        function = _affine_grid
    elif stand_in := stand_in_for(function, (*args, *kwargs.values())):
        if (result := stand_in(*args, **kwargs)) is not NotImplemented:
            return result
    elif function in _ONLY_FOR_FLOATS and not tensors_in((args, kwargs))[0].is_floating_point():
        raise CannotInfer(f"{function.__name__} takes only floats")
    elif function in _MAY_TAKE_LENGTHS and len(args) > 1 and _is_integer_tensor(args[1]):
        raise NeedsData(f"{function.__name__} reads the lengths of a packed sequence")
    elif function in _RESIZING and not kwargs and _is_symbolic_resizing(*args):
        return _resize(_RESIZING[function], *args)
    elif function in GATES and any(x.device.type == GPU for x in tensors_in((args, kwargs))):
        # On the way to cuDNN, torch would keep an example as the dropout state of the whole process.
        raise CannotInfer(f"on a GPU, {function.__name__} looks at its weights' memory")
    elif function in (functions.CROSS_ENTROPY, functions.NLL_LOSS) and not kwargs:
        _assume_one_class_for_each_place(*args[:2])
    elif function in _ABOUT_MEMORY:
        raise CannotInfer(f"{function.__name__} concerns a tensor's real memory")
    require_eagers_path(function, args, kwargs)
    call_for_any = call_for_any_batch if transforms.ARE_ACTIVE() else call_for_any_size
    if (result := call_for_any(function, args, kwargs)) is not NotImplemented:
        return result
    if not has_exact_python_version(function, args):
        return function(*args, **kwargs)
    if not fixes_sizes(function, args):
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if not needs_static_sizes(error) or transforms.ARE_ACTIVE():  # its Python rules fail under that dispatcher
                raise
    # torch has Python versions of some composite operators whose C++ refuses symbolic sizes, or fixes them.
    with python_dispatcher():
        return function(*args, **kwargs)


def _assume_one_class_for_each_place(scores: torch.Tensor, target: torch.Tensor) -> None:
    """The losses' C++ compares these sizes outright, and raises if they differ. One may depend on data."""
    if scores.dim() == target.dim() + 1 > 1:
        for size, expected in zip((scores.shape[0], *scores.shape[2:]), target.shape, strict=True):
            if is_from_data(size) or is_from_data(expected):
                torch._check(size == expected)


def _index_by_numbers(index: Any) -> Any:
    """Eager reads the value of a slice bound, or of an index with no dimensions."""
    if type(index) is tuple:
        return tuple(map(_index_by_numbers, index))
    if type(index) is slice:
        parts = (index.start, index.stop, index.step)
        return slice(*(part.item() if _is_integer_tensor(part) else part for part in parts))
    return index.item() if _is_integer_tensor(index) and index.dim() == 0 else index


def _select_symbolic(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Apply the symbolic ints of an index, which eager also does before any tensor index, and return what is left."""
    items = list(index) if type(index) is tuple else [index]
    if not any(type(item) is torch.SymInt for item in items):
        return tensor, index
    widths = [_indexed_dims(item) for item in items]
    skipped = tensor.dim() - sum(widths)
    widths = [skipped if item is ... else width for item, width in zip(items, widths, strict=True)]
    for position in reversed(range(len(items))):
        if type(items[position]) is torch.SymInt:
            tensor = _select(tensor, sum(widths[:position]), items.pop(position))
    return tensor, tuple(items)


def _select(tensor: torch.Tensor, dim: int, index: Any) -> torch.Tensor:
    """For an index of unknown sign, torch makes the view's offset an unknown too, which kernels cannot work out."""
    sign = index.node.hint is not None or index >= 0  # with a hint, a guard settles it
    is_open = not isinstance(sign, bool) and not sign.node.statically_known_true("", 0)
    size: Any = tensor.shape[dim] if 0 <= dim < tensor.dim() else 0
    if is_open and (type(size) is int or size.node.hint is not None) and size > 0:
        torch._check(index >= -size)
        torch._check(index < size)
        index = index % size
    return tensor.select(dim, index)


def _indexed_dims(item: Any) -> int:
    if isinstance(item, list):
        first = item[0] if item else None
        depth = _indexed_dims(first) + 1 if isinstance(first, list) else 1
        return depth if _inferred_dtype(item) is torch.bool else 1
    if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return 0 if item is None or item is ... or isinstance(item, bool | torch.SymBool) else 1


def _is_integer_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)


def _is_symbolic_resizing(input: Any = None, *options: Any) -> bool:
    """Whether it is a call as `interpolate` makes it, with sizes or else a factor for each dim."""
    if not isinstance(input, torch.Tensor) or len(options) < 2 or (options[0] is None) == (options[-1] is None):
        return False
    given = options[0] if options[-1] is None else options[-1]
    if not isinstance(given, list | tuple) or len(given) != input.dim() - 2 or tensors_in(given):
        return False
    is_symbolic = has_symbolic_sizes(input) or torch.SymInt in map(type, given)
    return is_symbolic and all(type(option) is bool for option in options[1:-1])


def _resize(name: str, input: torch.Tensor, sizes: Any, *options: Any) -> Any:
    """What the overload `vec` does, whose C++ would fix the sizes."""
    *flags, factors = options
    scales = [None] * len(sizes) if factors is None else [*map(float, factors)]
    if sizes is None:
        pairs = zip(input.shape[2:], map(float, factors), strict=True)
        sizes = [size * int(scale) if scale.is_integer() else torch.sym_int(size * scale) for size, scale in pairs]
    return getattr(torch.ops.aten, name).default(input, sizes, *flags, *scales)


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """torch leaves out its check of the classes when they are a tensor subclass, as an example is."""
    if type(num_classes) is int and num_classes == -1 and input.dtype is torch.int64 and input.numel():
        count = input.max().clamp_min(0).item() + 1
        torch._check(count >= 1)
        result = (input.unsqueeze(-1) == torch.arange(count, device=input.device)).long()
    else:
        result = torch.nn.functional.one_hot(input, num_classes)
    torch._assert_async(((input >= 0) & (input < result.shape[-1])).all())
    return result


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> torch.Tensor:
    """The operator takes no symbolic number of steps. Each half counts from its own end, so both ends are exact."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    is_usual = all(type(x) in (int, float) and abs(x) < 1e4 for x in (start, end)) and {*options} <= {"dtype", "device"}
    if not (is_usual and dtype in (torch.float32, torch.float64) and steps.node.hint is not None and steps >= 2):
        return torch.linspace(start, end, steps, **options)
    at = torch.arange(steps, dtype=torch.float64, device=options.get("device"))
    rising, falling = (end - start) * at / (steps - 1), (end - start) * (steps - 1 - at) / (steps - 1)
    return torch.where(at < steps // 2, start + rising, end - falling).to(dtype)


def _affine_grid(theta: torch.Tensor, size: Sequence[Any], align_corners: bool) -> torch.Tensor:
    """The operator's backward takes no symbolic sizes, so with those it only makes the grid of the identity."""
    axes = len(size) - 2
    has_symbols = any(isinstance(length, torch.SymInt) for length in size)
    if not (has_symbols and theta.requires_grad and theta.dtype in FLOATS and theta.shape == (size[0], axes, axes + 1)):
        return torch.affine_grid_generator(theta, size, align_corners)
    identity = torch.eye(axes, axes + 1, dtype=theta.dtype, device=theta.device).unsqueeze(0)
    base = torch.affine_grid_generator(identity, (1, *size[1:]), align_corners)
    *factors, shift = theta.mT[:, *[None] * axes].unbind(-2)
    return sum(factor * base.narrow(-1, axis, 1) for axis, factor in enumerate(factors)) + shift


def _tolist(tensor: torch.Tensor) -> Any:
    return tensor.item() if tensor.dim() == 0 else [_tolist(tensor[row]) for row in range(len(tensor))]


def _holds_unknowns(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(isinstance(item, torch.Tensor) or _holds_unknowns(item) for item in data)
    return isinstance(data, Symbolic)


def _tensor(
    data: Any, dtype: torch.dtype | None = None, device: Any = None, requires_grad: bool = False
) -> torch.Tensor:
    """`torch.tensor` of symbolic numbers and one-element tensors, as operators."""
    dtype = dtype or _inferred_dtype(data)

    def build(item: Any) -> torch.Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([build(part) for part in item])
        if isinstance(item, torch.Tensor):
            if item.device.type != "cpu":
                raise CannotInfer("torch.tensor of a list of tensors that are not on the CPU")
            return item.detach().reshape(()).to(device=device, dtype=dtype)
        return torch.scalar_tensor(item, dtype=dtype, device=device)

    tensor = build(data)
    return tensor.requires_grad_() if requires_grad else tensor


def _inferred_dtype(data: Any) -> torch.dtype:
    if isinstance(data, list | tuple):
        dtype = torch.bool
        for item in data:
            dtype = torch.promote_types(dtype, _inferred_dtype(item))
        return dtype
    if isinstance(data, torch.Tensor):
        return data.dtype
    if isinstance(data, Symbolic):
        return _DTYPES.get(type(data), torch.get_default_dtype())
    return torch.result_type(data, data)
