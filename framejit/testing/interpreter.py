"""Runs generated Triton source on CPU memory under Triton's interpreter, whose private parts are used only here.

The interpreter has no libdevice, truncates to bfloat16, reduces one element at a time, and trips over NumPy 2's
stricter conversions. This fills those gaps.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra.cuda import libdevice
from triton.runtime import interpreter

from framejit.compiler.gpu import toolchain
from framejit.compiler.gpu.contract import MULTIPLE, Parameter, TritonSource
from framejit.compiler.ops import MATH

_BUILDER = interpreter.interpreter_builder
_lock = threading.Lock()  # the interpreter patches `triton.language` while it runs
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in (*MATH, "pow", "atan2", "fmod", "copysign")},
    **{"fdiv_rn": torch.div, "ddiv_rn": torch.div, "fsqrt_rn": torch.sqrt, "dsqrt_rn": torch.sqrt},
    "rint": torch.round,
    "fma": lambda a, b, c: (a.double() * b + c).to(a.dtype),
}


class Interpreter:
    """A small GPU, so that modest sizes reach the tilings meant for large ones."""

    device = torch.device("cpu")
    processors = 4
    kind = f"the interpreter of {toolchain.VERSION}"

    def new_stream(self) -> torch.cuda.Stream:
        raise RuntimeError("Triton's interpreter has no streams")

    def load(self, sources: Sequence[TritonSource]) -> list[Callable[..., None]]:
        return [functools.partial(interpret, source) for source in sources]


def interpret(source: TritonSource, programs: int, *arguments: float) -> None:
    function = _function(source)
    with _lock, _patched(function), np.errstate(all="ignore"):
        values = [_argument(*pair) for pair in zip(source.parameters, arguments, strict=True)]
        _BUILDER.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            _BUILDER.set_grid_idx(program, 0, 0)
            function(*values)


@functools.lru_cache(maxsize=256)
def _function(source: TritonSource) -> Any:
    return toolchain.define(source)[source.name]


def _argument(parameter: Parameter, value: float) -> Any:
    assert not parameter.is_multiple or value % MULTIPLE == 0, f"{parameter.name} is no multiple of {MULTIPLE}"
    dtype = tl.str_to_ty(parameter.type, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


@contextlib.contextmanager
def _patched(function: Any) -> Iterator[None]:
    scope = interpreter._patch_lang(function)
    try:
        interpreter._patch_builtin(libdevice, _BUILDER, scope)
        scope.set_attr(tl, "reduce", _reduce)
        scope.set_attr(tl, "associative_scan", _scan)
        scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        scope.set_attr(_BUILDER, "options", interpreter.InterpreterOptions(debug=True, sanitize_overflow=False))
        scope.set_attr(_BUILDER, "create_assert", _assert)
        scope.set_attr(_BUILDER, "create_dot", _dot)
        scope.set_attr(_BUILDER, "create_splat", _splat)
        scope.set_attr(_BUILDER, "get_all_ones_value", _all_ones)
        scope.set_attr(_BUILDER, "create_extern_elementwise", _call_libdevice)
        scope.set_attr(_BUILDER, "cast_impl", functools.partial(_cast, _BUILDER.cast_impl))
        yield
    finally:
        scope.restore()


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(f"device-side assert triggered: {message}")


def _splat(block: Any, scalar: Any) -> Any:
    """The interpreter's own would give the result of a comparison its operands' dtype."""
    return interpreter.TensorHandle(np.full(block.shape, scalar.data), scalar.dtype.scalar)


def _dot(left: Any, right: Any, total: Any, *options: Any) -> Any:
    """The interpreter's own would multiply the bits of bfloat16 numbers."""
    factors = (_BUILDER.cast_impl(x, tl.float32).data for x in (left, right))
    return interpreter.TensorHandle(np.matmul(*factors) + total.data, tl.float32)


def _all_ones(dtype: Any) -> Any:
    return interpreter.TensorHandle(~np.zeros(1, interpreter._get_np_dtype(dtype)), dtype.scalar)


def _call_libdevice(library: str, path: str, symbol: str, operands: list[Any], result: Any, is_pure: bool) -> Any:
    name = symbol.removeprefix("__nv_")
    function = _LIBDEVICE.get(name) or _LIBDEVICE[name.removesuffix("f")]
    value = function(*(torch.from_numpy(operand.data.copy()) for operand in operands))
    return interpreter.TensorHandle(value.numpy(), result.scalar)


def _cast(original: Callable[[Any, Any], Any], source: Any, dtype: Any) -> Any:
    if source.dtype.scalar == tl.bfloat16:
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if dtype.scalar == tl.bfloat16:
        rounded = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)
    return original(source, dtype)


def _tensor(data: Any, dtype: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _reduce(tile: Any, axis: int, combine: Callable[[Any, Any], Any], keep_dims: bool = False) -> Any:
    """Reduce by combining halves, as a GPU does."""
    while tile.handle.data.shape[axis] > 1:
        tile = combine(*(_tensor(half, tile.dtype) for half in np.split(tile.handle.data, 2, axis)))
    if keep_dims:
        return tile
    if len(tile.shape) == 1:
        return tl.tensor(tile.handle, tile.dtype)
    return _tensor(tile.handle.data.squeeze(axis), tile.dtype)


def _scan(tile: Any, axis: int, combine: Callable[[Any, Any], Any]) -> Any:
    data = tile.handle.data
    for level in range(data.shape[axis].bit_length() - 1):
        earlier = np.roll(data, 1 << level, axis)
        combined = combine(_tensor(earlier, tile.dtype), _tensor(data, tile.dtype)).handle.data
        data = np.where(np.indices(data.shape)[axis] >> level, combined, data)
    return _tensor(data, tile.dtype)
