"""Checks, at the first use of a kind of GPU, that one kernel of each tiling gives ATen's result there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from framejit.compiler import ops
from framejit.compiler.gpu.contract import Gpu
from framejit.compiler.gpu.launcher import Launcher
from framejit.compiler.index import Var, var
from framejit.compiler.ir import Argument, Kernel, Mode, Store
from framejit.compiler.ops import ScalarArgument
from framejit.support import cache

_SCALE = 0.5
_LONG_ROW = 10_001


class _Case(NamedTuple):
    tiling: str
    sizes: tuple[int, int]
    kernel: Kernel
    reference: Callable[[Tensor], Tensor]


def failure(gpu: Gpu) -> str | None:
    """What went wrong, if anything did. A pass is kept in the disk cache."""
    if cache.get("selftest", gpu.kind) is not None:
        return None
    if gpu.device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # waiting would break the capture
        return None
    try:
        with ThreadPoolExecutor(1) as thread:  # a new thread is free of the caller's modes and stream
            found = thread.submit(_first_difference, gpu).result()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # from the driver, if it is too old for Triton's code
        return str(error)
    if found is None:
        cache.put("selftest", gpu.kind, b"passed")
    return found


def _first_difference(gpu: Gpu) -> str | None:
    cases = {case: Launcher(case.kernel, gpu) for case in _cases(gpu.processors)}
    gpu.load([source for launcher in cases.values() for source in launcher.sources([True, True], [])])
    for case, launcher in cases.items():
        # The sums of small whole numbers are exact in any order.
        numbers = torch.arange(case.sizes[0] * case.sizes[1], dtype=torch.int32, device="cpu") % 251
        x = numbers.view(case.sizes).to(torch.bfloat16)
        expected = case.reference(x.float() * _SCALE).contiguous()
        source, result = x.to(gpu.device), torch.full_like(expected, -1).to(gpu.device)
        launcher(source.data_ptr(), result.data_ptr(), _SCALE)
        if not torch.equal(result.cpu(), expected):
            return f"a {case.tiling} kernel gave a wrong result"
    return None


def _cases(processors: int) -> Iterator[_Case]:
    source, target, scale = Argument(0, torch.bfloat16), Argument(1, torch.float32), ScalarArgument("x0")
    for tiling, rows, columns in (
        ("pointwise", 33, 70),
        ("transposing", 33, 70),
        ("persistent", 33, 70),
        ("looped", processors, _LONG_ROW),
        ("split", 1, 12 * _LONG_ROW),
        ("column-summing", 330, 70),
    ):
        row, column = var("p0", rows), var("p1", columns)
        address = row * columns + column
        value = ops.cast(ops.load(source, address), torch.float32) * ops.cast(ops.scalar(scale), torch.float32)
        dims: tuple[tuple[Var, ...], tuple[Var, ...]] = (row,), (column,)
        reference: Callable[[Tensor], Tensor]
        if tiling == "pointwise":
            dims, store, reference = ((row, column), ()), Store(target, address, value), torch.clone
        elif tiling == "transposing":
            dims, store, reference = ((row, column), ()), Store(target, column * rows + row, value), torch.t
        elif tiling == "column-summing":
            store, reference = Store(target, column, value, Mode.COLUMN_SUM), lambda x: x.sum(0)
        else:
            store, reference = Store(target, row, ops.reduce("add", value)), lambda x: x.sum(1)
        kernel = Kernel((source, target), (), (scale,), *dims, (store,), name="self_test")
        yield _Case(tiling, (rows, columns), kernel, reference)
