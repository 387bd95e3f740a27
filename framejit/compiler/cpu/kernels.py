"""Chooses the loops for a kernel of the loop IR."""

from __future__ import annotations

import dataclasses

from framejit.compiler import index as indexing
from framejit.compiler import ir
from framejit.compiler.cpu.analysis import has_fixed_order, unroll_short_dim, vector_dim
from framejit.compiler.cpu.columns import ColumnKernel
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.pointwise import Pointwise
from framejit.compiler.cpu.rows import RowKernel
from framejit.compiler.cpu.scope import Scope

_LONGEST_IN_REGISTERS = 32
_LARGEST_WINDOW = 256  # as of a pool


def write_kernel(kernel: ir.Kernel, k: KernelFunction) -> None:
    # Dims of size 1 may have been dropped; the loops need one to run over.
    needs_row = any(v.op in ("reduce", "scan") for v in kernel.values) or has_fixed_order(kernel)
    if needs_row and not kernel.reduced:
        kernel = dataclasses.replace(kernel, reduced=(indexing.var("once", 1),))
    elif not kernel.reduced and not kernel.parallel:
        kernel = dataclasses.replace(kernel, parallel=(indexing.var("once", 1),))
    unrolled = None if kernel.reduced else unroll_short_dim(kernel)
    kernel, along = (unrolled, unrolled.parallel[-1]) if unrolled else (kernel, vector_dim(kernel, k.target))
    scope = Scope(k, kernel)
    row = indexing.product(variable.size for variable in kernel.reduced)
    if along in kernel.reduced:
        RowKernel(scope, along).write()
    elif isinstance(row, int) and row <= (_LARGEST_WINDOW if len(kernel.reduced) > 1 else _LONGEST_IN_REGISTERS):
        Pointwise(scope, along).write()
    else:
        ColumnKernel(scope, along).write()
